"""The views of a cell's report: in full, and as one line."""

from gpumagic._core.units import format_delta, format_size
from gpumagic._records.report import GpuReport, Report
from gpumagic._render.breakdown import breakdown_sections
from gpumagic._render.ledger import bar_of, change_lines, free_fact, host_section, no_gpu_section, notes_of, title_of
from gpumagic._render.traces import added_sections, lines_section
from gpumagic._render.view import Section, view

_IN_ONE_LINE = 3


def _total(report: GpuReport) -> str:
    if report.delta_bytes is not None:
        return f"{format_size(report.after.process_bytes)} ({format_delta(report.delta_bytes)})"
    total, before, after = "unknown", report.before.memory, report.after.memory
    return f"{total} (whole GPU {format_delta(after.used_bytes - before.used_bytes)})" if before and after else total


def _peak(report: GpuReport) -> str:
    sampled = " (sampled)" if report.peak_live_method == "sampled" else ""
    return f"peak in use {format_size(report.peak_live_bytes)}{sampled}"


def _section(report: GpuReport, top: int) -> Section:
    before, after = report.before.process_bytes, report.after.process_bytes
    start = f"{format_size(before)} → " if report.delta_bytes else ""
    facts = [f"this process {start}{_total(report)}", _peak(report)]
    if (report.peak_process_bytes or 0) > max(before or 0, after or 0):
        facts.append(f"process peak {format_size(report.peak_process_bytes)} (sampled)")
    lines = change_lines(report.changes, top)
    facts += free_fact(report.after)
    return Section(title_of(report.gpu), facts, bar_of(report.after.rows), lines, notes_of(report.after))


@view.register
def _(report: Report) -> list[Section]:
    if not report.gpus:
        return [no_gpu_section(report.no_gpu_reason), *host_only(report)]
    sections = []
    for gpu in report.gpus:
        sections.append(_section(gpu, report.top))
        sections += breakdown_sections(gpu.breakdown, gpu.gpu, report.top) if gpu.breakdown else ()
        sections += [lines_section(gpu.lines)] if gpu.lines else ()
    return [*sections, *host_only(report)]


def host_only(report: Report) -> list[Section]:
    return [host_section(report.host_after, report.host_before), *added_sections(report)]


def one_line(report: Report) -> list[Section]:
    """Nothing, unless GPU memory changed or the driver has stopped giving figures."""
    sections = []
    for gpu in report.gpus:
        if changes := [change for change in gpu.changes if change.delta_bytes]:
            changes.sort(key=lambda change: change.part in ("cache", "outside"))
            told = [f"{change.name} {format_delta(change.delta_bytes)}" for change in changes[:_IN_ONE_LINE]]
            told += [f"{rest} more"] if (rest := len(changes) - len(told)) else []
            sections.append(Section(gpu.gpu.label, [_total(gpu), ", ".join(told), _peak(gpu)]))
        if gpu.before.process_bytes and gpu.after.process_bytes is None:
            sections.append(Section(notes=gpu.after.notes))
    return sections
