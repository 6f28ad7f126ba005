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
    before = report.before.memory
    after = report.after.memory
    if before and after:
        return f"unknown (whole GPU {format_delta(after.used_bytes - before.used_bytes)})"
    return "unknown"


def _peak(report: GpuReport) -> str:
    sampled = " (sampled)" if report.peak_live_method == "sampled" else ""
    return f"peak in use {format_size(report.peak_live_bytes)}{sampled}"


def _section(report: GpuReport, top: int) -> Section:
    before = report.before.process_bytes
    after = report.after.process_bytes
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
        if gpu.breakdown:
            sections += breakdown_sections(gpu.breakdown, gpu.gpu, report.top)
        if gpu.lines:
            sections.append(lines_section(gpu.lines))
    return [*sections, *host_only(report)]


def host_only(report: Report) -> list[Section]:
    return [host_section(report.host_after, report.host_before), *added_sections(report)]


def one_line(report: Report) -> list[Section]:
    """Gives a line for each GPU whose memory changed, and the notes of each whose driver has stopped giving figures."""
    sections = []
    for gpu in report.gpus:
        changes = [change for change in gpu.changes if change.delta_bytes]
        if changes:
            changes.sort(key=lambda change: change.part in ("cache", "outside"))
            listed = [f"{change.name} {format_delta(change.delta_bytes)}" for change in changes[:_IN_ONE_LINE]]
            rest = len(changes) - len(listed)
            if rest:
                listed.append(f"{rest} more")
            sections.append(Section(gpu.gpu.label, [_total(gpu), ", ".join(listed), _peak(gpu)]))
        if gpu.before.process_bytes and gpu.after.process_bytes is None:
            sections.append(Section(notes=gpu.after.notes))
    return sections
