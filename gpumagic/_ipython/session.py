"""What the extension keeps for one shell, once it has been used."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.units import format_size
from gpumagic._ipython.auto_resume import AutoResume
from gpumagic._ipython.cells import Cell, Cells
from gpumagic._ipython.errors import plain_errors
from gpumagic._ipython.hooks import hooks_of
from gpumagic._ipython.internals import cell_sources, has_message_handlers
from gpumagic._ipython.namespace import ShellNamespace
from gpumagic._ipython.output import say, show
from gpumagic._ipython.progress import progress_in
from gpumagic._ipython.spilling import CellSpilling
from gpumagic._ipython.tracking import Tracker
from gpumagic._ipython.why import FormerRow
from gpumagic._libraries.protocol import Libraries
from gpumagic._oom.diagnose import diagnose, find_failed_allocation
from gpumagic._oom.tracebacks import drop_out_of_memory_traceback
from gpumagic._profile.measurement import Measurement, report_of_now
from gpumagic._records.idle import IdleSettings
from gpumagic._records.report import Report
from gpumagic._render.out_of_memory import note_sections
from gpumagic._render.report import one_line
from gpumagic._render.spill import view_after_unloading
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.counters import read_counters
from gpumagic._snapshot.take import RawSnapshot

_MOST_FORMER_ROWS = 50
_LOOKS_AT_THE_ERROR = re.compile(r"^\s*%(debug|tb|gpumem|gpureset)\b", re.MULTILINE)


class Timer(Protocol):
    """The idle timer, as a session keeps it."""

    is_acting: bool

    def apply(self, settings: IdleSettings) -> None: ...

    def restart(self) -> None: ...


def session_of(shell: Any) -> "Session | None":
    """Gives the shell's session, or None unless the extension is loaded."""
    hooks = hooks_of(shell)
    return hooks.session if hooks else None


def _has_new_variables(report: Report) -> bool:
    for gpu in report.gpus:
        for change in gpu.changes:
            if change.status != "brought back" and change.part == "variable" and change.delta_bytes > 0:
                return True
    return False


class Session:
    """The extension's state in one shell."""

    def __init__(self, shell: Any, cells: Cells, libraries: Libraries) -> None:
        self.shell = shell
        self.runtime = this_runtime()
        self.namespace = ShellNamespace(shell)
        self.cells = cells
        self.prints_lines = False
        # While there are any, every cell is measured, and each is called with the cell, its result and its report.
        self.listeners: list[Callable[[Cell, Any, Report], None]] = []
        self.tracker = Tracker(self.runtime, self.namespace, self._tracked)
        self.auto_resume = AutoResume(shell, self.runtime, self.namespace, cells, libraries, self._data_moved)
        self.spilling = CellSpilling(shell, self.runtime, self.namespace, cells, self._data_moved)
        self.idle_timer: Timer | None = None
        # The timer runs on ipykernel's event loop.
        self.can_idle = has_message_handlers(shell)
        self.failed_report: Report | None = None  # of a measured cell that has just run out of memory
        self.has_said_why_no_gpu = False
        # The id and the text of the cell that last ran out of memory, and the id of its error.
        self._out_of_memory: tuple[str | None, str, int] | None = None
        self.patches = ExitStack()  # of the shell, undone by unloading
        self.last_rows: dict[str, FormerRow] = {}  # for `%gpumem why`

    def stop_if_unused(self) -> None:
        """Stops measuring between cells, if no one wants it any more."""
        if not (self.is_tracking or self.cells.current):
            self.tracker.stop()

    def resume_for_unloading(self) -> None:
        with plain_errors(), progress_in(self.shell) as progress:
            self.auto_resume.resume(progress)

    def close(self) -> None:
        self.tracker.stop()
        if self.runtime.spilling:
            with warn_on_fault("turn spilling off"):
                state, moved = self.spilling.turn_off()
                show(view_after_unloading(state, moved))
        self.patches.close()
        self.auto_resume.close()

    def _data_moved(self) -> None:
        """Tells the listeners that data has moved. Inside a cell, its own report says so."""
        if self.cells.current is None:
            self.tracker.stop()
            self.announce_reclaim()

    @property
    def is_tracking(self) -> bool:
        return self.prints_lines or bool(self.listeners)

    def will_explain(self, result: Any) -> bool:
        """Says whether a cell with this result gets the note after an out-of-memory error."""
        error = getattr(result, "error_in_exec", None)
        return self.runtime.settings.explain_oom and find_failed_allocation(self.runtime, error) is not None

    def explain_failure(self, info: Any, error: BaseException) -> None:
        """Shows the note, if this is an out-of-memory error."""
        report, self.failed_report = self.failed_report, None
        failed = find_failed_allocation(self.runtime, error)
        if failed:
            self._out_of_memory = getattr(info, "cell_id", None), info.raw_cell, id(error)
            if self.runtime.settings.explain_oom:
                show(note_sections(diagnose(self.runtime, self.namespace, error, failed), report))

    def release_own_traceback(self, cell: Cell) -> None:
        """Drops the traceback of the out-of-memory error that this same cell had. It would take this run's room."""
        if self._out_of_memory is None:
            return
        cell_id, source, error_id = self._out_of_memory
        is_same_cell = cell.source == source or (cell_id is not None and cell.id == cell_id)
        if not is_same_cell or error_id != id(getattr(sys, "last_value", None)):
            return
        # It has been rewritten in order to look at the error.
        if _LOOKS_AT_THE_ERROR.search(cell.source):
            return
        self._out_of_memory = None
        before = self._needed_bytes()
        drop_out_of_memory_traceback(self.runtime, self.namespace)
        freed = before - self._needed_bytes()
        amount = f", which freed {format_size(freed)}" if freed > 0 else ""
        say(f"The traceback of this cell's out-of-memory error was dropped{amount}.")

    def _needed_bytes(self) -> int:
        return sum(gpu.needed_bytes for gpu in read_counters(self.runtime).gpus)

    def remember(self, *raw_snapshots: RawSnapshot) -> None:
        latest = {}
        cell_count = len(cell_sources(self.shell))
        for raw_snapshot in raw_snapshots:
            for rows in raw_snapshot.ids_by_row.values():
                for (_, name), ids in rows.items():
                    latest[name] = FormerRow(ids, cell_count)
        # A variable that was deleted before the last report can still be asked about.
        gone = [entry for entry in self.last_rows.items() if entry[0] not in latest]
        self.last_rows = dict(gone[-_MOST_FORMER_ROWS:]) | latest

    def record(self, report: Report, measurement: Measurement, source: str, result: Any) -> None:
        """Keeps what `%gpumem why` and `%gpumem history` need of a measured cell."""
        if measurement.after is not measurement.before:
            self.remember(measurement.before, measurement.after)
        count = getattr(result, "execution_count", None)
        self.runtime.log.add(report, source, count, self.runtime.settings.history_length)

    def _tracked(self, cell: Cell, result: Any, report: Report, measurement: Measurement) -> None:
        has_changed = measurement.after is not measurement.before
        is_news = has_changed and (not cell.reported or _has_new_variables(report))
        if self.prints_lines and is_news and not self.will_explain(result):
            show(one_line(report))
        self.record(report, measurement, cell.source, result)
        self.announce(cell, result, report)

    def announce(self, cell: Cell, result: Any, report: Report) -> None:
        for listener in list(self.listeners):
            with warn_on_fault("pass a report on"):
                listener(cell, result, report)

    def announce_reclaim(self) -> None:
        """Tells the listeners of an empty cell, since they hear only of cells and a Reclaim button runs none."""
        if self.idle_timer:
            # For Jupyter, any message is activity.
            if self.idle_timer.is_acting:
                return
            self.idle_timer.restart()
        if self.listeners:
            with warn_on_fault("pass a report on"):
                report = report_of_now(self.runtime, self.namespace)
                self.announce(Cell("", None, outermost=True), None, report)
