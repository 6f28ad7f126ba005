"""Knows which cell is running, since cells nest (%%capture) and can run on several threads (subshells)."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpumagic._core.errors import warn_on_fault
from gpumagic._ipython.internals import cell_depths_by_thread, cell_frames, result_if_silent


@dataclass
class Cell:
    """One run of a cell."""

    source: str
    id: str | None  # the notebook's, where the front end sends one
    outermost: bool
    # Each is called with IPython's result, the latest first.
    at_end: list[Callable[[Any], None]] = field(default_factory=list)
    measured: str | None = None  # the flags of its %%gpumem
    fit: Any = None  # the search of its --fit
    is_judged: bool = False  # it has --fit or --budget, whose verdict must cover all of it
    reported: bool = False  # it has shown GPU figures, so tracking adds no line
    depth: int = 1
    stays_parked: bool = False  # it starts with %%gpupark
    silent_result: Any = None  # IPython's result object, for a cell whose end it will not announce


def _depth() -> int:
    return len(cell_frames())


class _Stack(threading.local):
    def __init__(self) -> None:
        self.cells: list[Cell] = []


class Cells:
    """The cells that are running. Unless a member says otherwise, it is about those of the calling thread."""

    def __init__(self) -> None:
        self._stack = _Stack()
        # By thread, the cells that IPython has announced, and those that began before the extension was loaded.
        # The stacks will not do, since a cell that awaits is on none.
        self._counts = cell_depths_by_thread()
        self._busy_since = time.monotonic()
        self.start_lock = threading.RLock()  # while it is held, no cell begins on another thread
        self.end_listeners: list[Callable[[], None]] = []  # called after each cell, on its thread

    @property
    def _running(self) -> list[Cell]:
        return self._stack.cells

    @property
    def is_any_running(self) -> bool:
        """Says whether a cell is running on any thread."""
        return any(list(self._counts.values()))

    @property
    def busy_seconds(self) -> float:
        """Says for how long cells have been running, on any thread, without a pause."""
        return time.monotonic() - self._busy_since if self.is_any_running else 0.0

    @property
    def current(self) -> Cell | None:
        """Gives the innermost cell.

        It is None in a silent request that is no cell of a file, and in the cell that loads the extension.
        """
        return self._running[-1] if self._running else None

    def begin(self, info: Any) -> Cell:
        if not info.silent:
            with self.start_lock:
                if not self.is_any_running:
                    self._busy_since = time.monotonic()
                self._counts[threading.get_ident()] += 1
        depth = max(1, _depth())
        # An interrupt that lands in IPython's own code can keep a cell's end from being announced.
        self._end_beyond(depth - 1, None)
        cell_id = getattr(info, "cell_id", None)
        self._running.append(Cell(info.raw_cell, cell_id, outermost=not self._running, depth=depth))
        return self._running[-1]

    def unannounced(self) -> Any:
        """Gives the result object of the innermost running cell, if that is silent and has not begun here."""
        frames = cell_frames()
        if not frames or (self._running and self._running[-1].depth >= len(frames)):
            return None
        return result_if_silent(frames[0])

    def ended_silently(self) -> Any:
        """Gives the result of the innermost cell, if that is silent and has just ended."""
        cell = self.current
        if cell and cell.silent_result and cell.depth > _depth():
            return cell.silent_result
        return None

    def is_parked_on_purpose(self) -> bool:
        return any(cell.stays_parked for cell in self._running)

    def is_judged(self) -> bool:
        return any(cell.is_judged for cell in self._running)

    def end(self, result: Any) -> None:
        # A blank cell has an end but no beginning.
        is_blank = result is not None and not (result.info.raw_cell or "").strip()
        if is_blank:
            return
        try:
            self._end_beyond(_depth(), result)
        finally:
            if result is None or not result.info.silent:
                thread = threading.get_ident()
                self._counts[thread] = max(0, self._counts[thread] - 1)
                for listener in list(self.end_listeners):
                    listener()

    def end_all(self) -> None:
        self._end_beyond(0, None)

    def _end_beyond(self, depth: int, result: Any) -> None:
        """Ends the cells that lie deeper than that. The result is that of the outermost of them."""
        if self._running and self._running[-1].depth > depth:
            cell = self._running.pop()
            try:
                is_last = not (self._running and self._running[-1].depth > depth)
                self._finish(cell, result if is_last else None)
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


class BetweenCells:
    """An action that runs on the kernel's main thread, once no cell is running on any thread.

    A click can arrive mid-cell: on a subshell's thread, or while a cell awaits.
    The main thread matters too, since some caches are per thread, and the cells filled that one's.
    """

    def __init__(self, kernel: Any, cells: Cells) -> None:
        self._kernel = kernel
        self._cells = cells
        self._action: Callable[[], None] | None = None
        cells.end_listeners.append(self._schedule)

    def run(self, action: Callable[[], None] | None) -> None:
        """Runs the action once no cell is running. It replaces any action that is still waiting."""
        self._action = action
        self._schedule()

    def close(self) -> None:
        self._action = None
        self._cells.end_listeners.remove(self._schedule)

    def _schedule(self) -> None:
        if self._action:
            self._kernel.io_loop.add_callback(self._attempt)

    def _attempt(self) -> None:
        with self._cells.start_lock:
            if self._action and not self._cells.is_any_running:
                action, self._action = self._action, None
                action()
