"""The view of the history."""

from gpumagic._records.history import CellRecord, History
from gpumagic._render.view import Column, Grid, Section, view
from gpumagic._units import format_delta, format_size

_CHARTED = 100
_RUNS_THAT_MAKE_A_LEAK = 3


def _number(cell: CellRecord) -> str:
    return "" if cell.execution_count is None else f"[{cell.execution_count}]"


def _row(cell: CellRecord) -> tuple[str, ...]:
    remark = ""
    if cell.growing_runs >= _RUNS_THAT_MAKE_A_LEAK:
        remark = f"grew in each of its last {cell.growing_runs} runs; try `%%gpumem --repeat 5`"
    figures = ["", "", "", ""]
    if cell.gpu:
        change = "" if cell.delta_bytes is None else format_delta(cell.delta_bytes)
        peak = format_size(cell.peak_live_bytes) + "*" * (cell.peak_live_method == "sampled")
        figures = [format_size(cell.process_bytes), change, format_size(cell.live_bytes), peak]
    return _number(cell), *figures, format_size(cell.host_bytes), cell.source, remark


def _section(gpu: str | None, cells: list[CellRecord], top: int) -> Section:
    listed = cells[max(0, len(cells) - top) :]
    chart = [
        Column(f"{_number(one)} {one.source}", one.live_bytes or 0, one.process_bytes or one.live_bytes or 0)
        for one in cells[-_CHARTED:]
        if gpu
    ]
    facts = [f"{len(cells):,} measured cell{'s' * (len(cells) != 1)}"]
    facts += [f"the last {len(listed)} listed"] if len(listed) < len(cells) else []
    notes = ["* sampled"] if any(cell.peak_live_method == "sampled" for cell in listed) else []
    # A leaking cell must be seen even if it last ran before the listed ones.
    leaks = {cell.source: cell for cell in cells}
    listed = [c for c in leaks.values() if c.growing_runs >= _RUNS_THAT_MAKE_A_LEAK and c not in listed] + listed
    headings = ("cell", "process", "change", "in use", "peak", "host RAM", "", "")
    return Section(
        gpu or "No GPU", facts, chart=chart, grid=Grid(headings, ">>>>>>`<", list(map(_row, listed))), notes=notes
    )


@view.register
def _(history: History) -> list[Section]:
    if not history.cells:
        return [Section(notes=["No cell has been measured yet. `%gpumem on` measures them all."])]
    gpus: list[str | None] = list(dict.fromkeys(cell.gpu for cell in history if cell.gpu)) or [None]
    return [_section(gpu, [cell for cell in history if cell.gpu in (gpu, None)], history.top) for gpu in gpus]
