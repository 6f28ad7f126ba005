"""The view of the history."""

from gpumagic._core.units import format_delta, format_size
from gpumagic._records.history import CellRecord, History
from gpumagic._render.view import Column, Grid, Section, view

_CHARTED = 100
_RUNS_THAT_MAKE_A_LEAK = 3
_MOST_LEAKS = 5


def _number(cell: CellRecord) -> str:
    return "" if cell.execution_count is None else f"[{cell.execution_count}]"


def _in_use(cell: CellRecord) -> int:
    return (cell.live_bytes or 0) + cell.spilled_bytes


def _row(cell: CellRecord) -> tuple[str, ...]:
    figures = ["", "", "", ""]
    if cell.gpu:
        change = "" if cell.delta_bytes is None else format_delta(cell.delta_bytes)
        peak = format_size(cell.peak_live_bytes)
        if cell.peak_live_method == "sampled":
            peak += "*"
        figures = [format_size(cell.process_bytes), change, format_size(_in_use(cell)), peak]
    return _number(cell), *figures, format_size(cell.host_bytes), f"{cell.seconds:,.2f}", cell.source


def _column(cell: CellRecord) -> Column:
    live = _in_use(cell)
    peak = cell.peak_live_bytes or 0
    return Column(
        f"{_number(cell)} {cell.source}", [("in use", live), ("more at the peak", peak - live)], _number(cell)
    )


def _leak(cell: CellRecord) -> str:
    name = " ".join(filter(None, [_number(cell), cell.source.replace("`", "'")]))
    return f"{name} grew in each of its last {cell.growing_runs} runs; try `%%gpumem --repeat 5`"


def _section(gpu: str | None, cells: list[CellRecord], top: int) -> Section:
    listed = cells[max(0, len(cells) - top) :]
    facts = [f"{len(cells):,} measured cell{'s' * (len(cells) != 1)}"]
    if len(listed) < len(cells):
        facts.append(f"the last {len(listed)} listed")
    notes = ["* sampled"] if any(cell.peak_live_method == "sampled" for cell in listed) else []
    spilled = max((cell.spilled_bytes for cell in cells[-_CHARTED:]), default=0)
    if spilled:
        notes.append(f"What is in use includes up to {format_size(spilled)} that had spilled to host RAM.")
    # Below the table, where a narrow window cannot hide them, and also for cells that are too old to be listed.
    leaks = [cell for cell in cells if cell.is_latest_run and cell.growing_runs >= _RUNS_THAT_MAKE_A_LEAK]
    notes += map(_leak, leaks[-_MOST_LEAKS:])
    headings = ("cell", "process", "change", "in use", "peak", "host RAM", "seconds", "")
    chart = list(map(_column, cells[-_CHARTED:])) if gpu else []
    grid = Grid(headings, ">>>>>>>~", list(map(_row, listed)))
    return Section(gpu or "No GPU", facts, chart=chart, grid=grid, notes=notes)


@view.register
def _(history: History) -> list[Section]:
    if not history.cells:
        return [Section(notes=["No cell has been measured yet. `%gpumem on` measures them all."])]
    gpus: list[str | None] = list(dict.fromkeys(cell.gpu for cell in history if cell.gpu))
    sections = []
    for gpu in gpus or [None]:
        cells = [cell for cell in history if cell.gpu in (gpu, None)]
        sections.append(_section(gpu, cells, history.top))
    return sections
