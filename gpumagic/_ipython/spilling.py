"""Spilling around each cell: the reserve before it, the line during it, and the way back after it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpumagic._core.errors import GpuMagicError, warn_on_fault
from gpumagic._heap.roots import Namespace
from gpumagic._ipython.cells import Cells
from gpumagic._ipython.internals import has_message_handlers
from gpumagic._ipython.output import show
from gpumagic._ipython.progress import progress_in
from gpumagic._ipython.spill_line import SpillLine
from gpumagic._moving.spilling import switch
from gpumagic._moving.spilling.watch import SpillWatch
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import working_threads
from gpumagic._records.moving import OffloadReport
from gpumagic._records.spill import SpillState
from gpumagic._render.spill import is_news, return_notes
from gpumagic._render.view import Section

_IDLE_SECONDS = 600  # until the unused reserve is returned, whatever the settings for an idle kernel are


class CellSpilling:
    """Spilling in one shell."""

    def __init__(
        self, shell: Any, runtime: Runtime, namespace: Namespace, cells: Cells, moved: Callable[[], None]
    ) -> None:
        self._shell = shell
        self._runtime = runtime
        self._namespace = namespace
        self._cells = cells
        self._moved = moved
        self._watch: SpillWatch | None = None
        self._line = SpillLine(shell)
        self._cell_count = 0

    def turn_on(self, size: int | None) -> SpillState:
        state = switch.turn_on(self._runtime, size)
        if self._cells.is_any_running:
            self._start_watch()
        return state

    def turn_off(self) -> tuple[SpillState, OffloadReport | None]:
        watch, self._watch = self._watch, None
        report = watch.finish() if watch else None
        if report and report.is_worth_telling:
            self._line.show(report)
        with progress_in(self._shell) as progress:
            return switch.turn_off(self._runtime, self._namespace, progress)

    def begin_cell(self) -> None:
        self._cell_count += 1
        switch.start(self._runtime)
        self._start_watch()

    def _start_watch(self) -> None:
        spilling = self._runtime.spilling
        if spilling and spilling.watch is None:
            self._line = SpillLine(self._shell)
            self._watch = SpillWatch(self._runtime, spilling, self._line.show)

    def end_cell(self, *, has_succeeded: bool) -> None:
        watch, self._watch = self._watch, None
        if watch is None:
            return
        report = watch.finish()
        moved = None
        try:
            # A failed cell's traceback takes the room, and an interrupted one is to end at once.
            if has_succeeded and not self._runtime.suspension:
                with suppress(GpuMagicError), progress_in(self._shell) as progress:
                    moved = switch.bring_back(self._runtime, self._namespace, progress)
        finally:
            if report and report.is_worth_telling:
                left_bytes = self._runtime.spilled_bytes() if has_succeeded else 0
                self._line.show(replace(report, moved=moved, left_bytes=left_bytes, is_cut_short=not has_succeeded))
            elif moved and is_news(moved):
                show([Section(notes=list(return_notes(moved, self._runtime.spilled_bytes())))])
        if moved:
            self._moved()
        if has_message_handlers(self._shell):
            loop = self._shell.kernel.io_loop
            loop.add_callback(loop.call_later, _IDLE_SECONDS, partial(self._give_back_if_idle, self._cell_count))

    def _give_back_if_idle(self, cell_count: int) -> None:
        with self._cells.start_lock, warn_on_fault("return the reserve"):
            is_idle = cell_count == self._cell_count and not self._cells.is_any_running
            if is_idle and not working_threads(self._runtime):
                switch.stop(self._runtime)
