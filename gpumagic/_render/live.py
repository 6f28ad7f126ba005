"""The parts of the live widget."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from gpumagic._core.units import format_size
from gpumagic._records.devices import Level, Levels
from gpumagic._records.ledger import Ledger, Snapshot
from gpumagic._records.reset import ResetReport
from gpumagic._render import html
from gpumagic._render.ledger import host_title, no_gpu_section, row_lines, title_of
from gpumagic._render.view import Line, Section, view

BUSY_HTML = '<span role="status">A cell is running. A click takes effect when it ends.</span>'
_CHILDREN_COLOUR = "#d08a3c"
_OTHERS_COLOUR = "#8e6bbf"
_TRACK_COLOUR = "rgba(128,128,128,0.3)"


def _shares(level: Level) -> Iterator[tuple[str, str, int]]:
    pooled = level.live_bytes + level.cache_bytes
    colours = html.PART_COLOURS
    yield "in use", colours["variable"], level.live_bytes
    yield "cache", colours["cache"], level.cache_bytes
    if level.process_bytes is not None:
        yield "outside the pools", colours["outside"], level.process_bytes - pooled
    yield "child processes", _CHILDREN_COLOUR, level.children_bytes
    if level.memory:
        # Without the driver's figure, this kernel's context cannot be told from other processes.
        name = "outside the pools, and other processes" if level.process_bytes is None else "other processes"
        yield name, _OTHERS_COLOUR, level.memory.used_bytes - (level.process_bytes or pooled) - level.children_bytes
        yield "free", _TRACK_COLOUR, level.memory.free_bytes


def _gauge(level: Level) -> str:
    facts = [] if level.process_bytes is None else [f"this process {format_size(level.process_bytes)}"]
    memory = level.memory
    if memory:
        facts.append(f"{format_size(memory.used_bytes)} of {format_size(memory.total_bytes)} used")
    shares = [(name, colour, size) for name, colour, size in _shares(level) if size > 0]
    total = sum(size for *_, size in shares)
    pieces = "".join(
        f'<div style="width:{size / total:.2%};min-width:2px;background:{colour}"></div>' for _, colour, size in shares
    )
    keys = "".join(
        f'<span style="white-space:nowrap"><span style="display:inline-block;width:9px;height:9px;margin-right:6px;'
        f'background:{colour}"></span>{name} {format_size(size)}</span>'
        for name, colour, size in shares
    )
    return (
        '<div style="font-size:13px;line-height:1.45;margin-bottom:6px;font-variant-numeric:tabular-nums">'
        f"<div>{html.heading_of(title_of(level.gpu), facts)}</div>"
        f'<div aria-hidden="true" style="display:flex;height:14px;margin:4px 0;border-radius:3px;overflow:hidden">'
        f'{pieces}</div><div style="display:flex;flex-wrap:wrap;gap:0 14px;font-size:12px">{keys}</div></div>'
    )


def gauges_html(levels: Levels) -> str:
    if not levels.gpus:
        return html.write([no_gpu_section(levels.no_gpu_reason)])
    return "".join(map(_gauge, levels.gpus))


def holders_view(ledgers: Sequence[Ledger], top: int) -> list[Section]:
    sections = []
    for ledger in ledgers:
        # The bar has the cache and the rest, and has them live.
        rows = [row for row in ledger.rows if row.part not in ("cache", "outside")]
        # Without swatches, since the bar above cannot tell one kind of holder from another.
        lines = [replace(line, part="") for line in row_lines(rows, top)]
        if lines:
            where = f" on {ledger.gpu.label}" if len(ledgers) > 1 else ""
            sections.append(Section(f"Largest holders{where}", ["after the last cell"], lines=lines))
        if ledger.offloaded:
            lines = [replace(line, part="") for line in row_lines(ledger.offloaded, top)]
            sections.append(Section(host_title(ledger), lines=lines))
    return sections


def reclaim_view(report: ResetReport) -> list[Section]:
    sections = []
    for gpu in report.gpus:
        verb = "Would give back about" if report.dry_run else "Gave back"
        title = f"{verb} {format_size(gpu.freed_bytes)}" if gpu.freed_bytes else "Nothing to give back"
        steps = sorted(gpu.steps, key=lambda step: -step.freed_bytes)
        lines = [Line(format_size(step.freed_bytes), step.name, step.detail) for step in steps]
        notes = [f"Skipped {skipped.name}: {skipped.reason}." for skipped in gpu.skipped]
        sections.append(Section(f"{title} on {gpu.gpu.label}", lines=lines, notes=notes))
        rows = gpu.kept_cache
        if rows:
            kept = [replace(line, part="") for line in row_lines(rows, 0)]
            sections.append(Section("Reclaim cannot free", lines=kept))
    losses = list(report.dropped_outputs)
    if report.dropped_traceback:
        losses.append("the last traceback")
    if losses:
        verb = "This drops" if report.dry_run else "Dropped"
        listed = " and ".join(filter(None, [", ".join(losses[:-1]), losses[-1]]))
        sections.append(Section(notes=[f"{verb} {listed}. Your variables stay."]))
    return sections or [no_gpu_section(report.no_gpu_reason)]


def notice_html(sections: Sequence[Section], is_question: bool) -> str:
    colour = html.PART_COLOURS["hidden" if is_question else "outside"]
    style = f"border-left:3px solid {colour};padding-left:10px;margin-bottom:4px"
    return f'<div role="status" style="{style}">{html.write(sections)}</div>' if sections else ""


def table_view(snapshot: Snapshot, time: datetime) -> list[Section]:
    note = f"Not live: these figures are from {time:%Y-%m-%d %H:%M:%S %Z}. Run `%gpumem watch` for live ones."
    return [*view(snapshot), Section(notes=[note])]


def _live(widget_class: str) -> str:
    """Gives the selector of a live widget. JupyterLab goes on showing a widget whose kernel has gone, but marks it."""
    return f".{widget_class}:not(.jupyter-widgets-disconnected)"


def hide_table_html(table_class: str, widget_class: str) -> str:
    """Gives the style that hides the table. Only the widget has it, so the table shows wherever none is live."""
    table = f":is(.{table_class}, .jp-OutputArea-child:has(.{table_class}))"
    return f"<style>body:has({_live(widget_class)}) {table} {{display:none}}</style>"


def saved_html(sections: Sequence[Section], table_class: str, widget_class: str) -> str:
    """Gives the table to save. Its style hides the next output if that has JupyterLab's error in the widget's place."""
    next_output = f".jp-OutputArea-child:has(.{table_class}) + .jp-OutputArea-child"
    style = f"<style>{next_output}:not(:has({_live(widget_class)})) {{display:none}}</style>"
    return f'<div class="{table_class}">{style}{html.write(sections)}</div>'
