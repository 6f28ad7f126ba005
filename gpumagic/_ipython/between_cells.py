"""Runs an action on the kernel's main thread, while no cell is running on any thread."""

import threading
import time
from collections.abc import Callable
from typing import Any

from gpumagic._ipython.internals import cell_depths_by_thread


class BetweenCells:
    """An action that waits until no cell is running.

    A click can arrive mid-cell: on a subshell's thread, or while a cell awaits.
    The main thread matters too, since some caches are per thread, and the cells filled that one's.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._lock = threading.RLock()
        self._depths = cell_depths_by_thread()  # these cells began before anyone listened
        self._began_at = time.monotonic()
        self._action: Callable[[], None] | None = None
        shell.events.register("pre_run_cell", self._begin)
        shell.events.register("post_run_cell", self._end)

    @property
    def is_cell_running(self) -> bool:
        return any(list(self._depths.values()))

    @property
    def cell_seconds(self) -> float:
        """Says for how long cells have been running without a pause."""
        return time.monotonic() - self._began_at if self.is_cell_running else 0.0

    def run(self, action: Callable[[], None] | None) -> None:
        """Runs the action once no cell is running. It replaces any action that is still waiting."""
        self._action = action
        self._shell.kernel.io_loop.add_callback(self._attempt)

    def close(self) -> None:
        self._action = None
        self._shell.events.unregister("pre_run_cell", self._begin)
        self._shell.events.unregister("post_run_cell", self._end)

    def _attempt(self) -> None:
        # Held throughout, so that a subshell's next cell waits for the action.
        with self._lock:
            if self._action and not self.is_cell_running:
                action, self._action = self._action, None
                action()

    def _begin(self, info: Any) -> None:
        with self._lock:
            if not self.is_cell_running:
                self._began_at = time.monotonic()
            self._depths[threading.get_ident()] += 1

    def _end(self, result: Any) -> None:
        # A blank cell has an end but no beginning.
        if result is not None and not (result.info.raw_cell or "").strip():
            return
        with self._lock:
            thread = threading.get_ident()
            self._depths[thread] = max(0, self._depths[thread] - 1)
        if self._action:
            self._shell.kernel.io_loop.add_callback(self._attempt)
