"""Knows which cell is running, since cells nest (%%capture) and can run on several threads (subshells)."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from gpumagic._errors import warn_on_fault


@dataclass
class Cell:
    source: str
    id: str | None  # the notebook's, where the front end sends one
    outermost: bool
    # Each is called with IPython's result, the latest first.
    at_end: list[Callable[[Any], None]] = field(default_factory=list)
    measured: str | None = None  # the flags of its %%gpumem
    reported: bool = False  # it has shown GPU figures, so tracking adds no line
    depth: int = 1


def _depth() -> int:
    """How many cells IPython is running on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    depth = 0
    while frame:
        depth += frame.f_code.co_name == "run_cell_async"
        frame = frame.f_back
    return depth


class Cells(threading.local):
    def __init__(self) -> None:
        self._running: list[Cell] = []

    @property
    def current(self) -> Cell | None:
        """None in a silent request, and in the cell that loads the extension."""
        return self._running[-1] if self._running else None

    def begin(self, source: str, cell_id: str | None) -> Cell:
        depth = max(1, _depth())
        # An interrupt that lands in IPython's own code can keep a cell's end from being announced.
        self._end_beyond(depth - 1, None)
        self._running.append(Cell(source, cell_id, outermost=not self._running, depth=depth))
        return self._running[-1]

    def end(self, result: Any) -> None:
        # A blank cell has an end but no beginning.
        is_blank = result is not None and not (result.info.raw_cell or "").strip()
        if not is_blank:
            self._end_beyond(_depth(), result)

    def end_all(self) -> None:
        self._end_beyond(0, None)

    def _end_beyond(self, depth: int, result: Any) -> None:
        """The result is that of the outermost of them."""
        if self._running and self._running[-1].depth > depth:
            cell = self._running.pop()
            try:
                self._finish(cell, None if self._running and self._running[-1].depth > depth else result)
            finally:
                self._end_beyond(depth, result)

    def _finish(self, cell: Cell, result: Any) -> None:
        if cell.at_end:
            try:
                with warn_on_fault("finish measuring"):
                    cell.at_end.pop()(result)
            finally:
                # Even after an interrupt, each hook that was installed must come out again.
                self._finish(cell, result)
