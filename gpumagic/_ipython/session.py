"""What the extension keeps for one shell, and what it does around each cell.

What measures and renders is imported where it is first needed, to keep %load_ext quick.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, Protocol

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.interrupts import holds_interrupts, interrupts_held
from gpumagic._device.protocols import CudaError
from gpumagic._ipython.auto_resume import AutoResume
from gpumagic._ipython.cells import Cell, Cells
from gpumagic._ipython.internals import has_message_handlers, is_cell_of_a_file
from gpumagic._ipython.namespace import ShellNamespace
from gpumagic._ipython.output import fail_cell, show, view
from gpumagic._ipython.tracking import Tracker
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.allocations import AllocationId

_MOST_FORMER_ROWS = 50
Hook = Callable[[Any, Any], None]  # a method of the session
if TYPE_CHECKING:
    from gpumagic._profile.measurement import Measurement
    from gpumagic._records.idle import IdleSettings
    from gpumagic._records.report import Report
    from gpumagic._snapshot.take import RawSnapshot


class Timer(Protocol):
    """The idle timer, as a session keeps it."""

    settings: IdleSettings
    is_acting: bool

    def restart(self) -> None: ...


class _Interruption(ast.NodeTransformer):
    """Takes the place of the code of the cell that is about to run."""

    def __init__(self, shell: Any) -> None:
        self._transformers = shell.ast_transformers
        self._transformers.append(self)

    def visit(self, node: ast.AST) -> ast.AST:
        self.remove()
        return ast.parse("raise KeyboardInterrupt")

    def remove(self, result: Any = None) -> None:
        if self in self._transformers:
            self._transformers.remove(self)


def before_cell(hook: Hook) -> Hook:
    @wraps(hook)
    def passing_on(session: Any, info: Any) -> None:
        try:
            with interrupts_held():
                hook(session, info)
        except KeyboardInterrupt:
            interruption = _Interruption(session.shell)
            # A cell with a syntax error is never transformed.
            cell = session.cells.current
            if cell:
                cell.at_end.append(interruption.remove)

    return passing_on


def after_cell(hook: Hook) -> Hook:
    @wraps(hook)
    def passing_on(session: Any, result: Any) -> None:
        try:
            with interrupts_held():
                hook(session, result)
        except KeyboardInterrupt:
            if result is not None and result.success:
                fail_cell(session.shell, result, KeyboardInterrupt("the cell had run, and was being measured"))

    return passing_on


def session_of(shell: Any) -> Session | None:
    """Gives the shell's session, or None unless the extension is loaded."""
    magics = shell.magics_manager.registry.get("GpuMagics")
    return magics.session if magics else None


def _has_new_variables(report: Report) -> bool:
    for gpu in report.gpus:
        for change in gpu.changes:
            if change.status != "brought back" and change.part == "variable" and change.delta_bytes > 0:
                return True
    return False


class Session:
    """The extension's state and hooks in one shell."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.runtime = this_runtime()
        self.namespace = ShellNamespace(shell)
        self.cells = Cells()
        self.prints_lines = False
        # While there are any, every cell is measured, and each is called with the cell, its result and its report.
        self.listeners: list[Callable[[Cell, Any, Report], None]] = []
        self._tracker = Tracker(self.runtime, self.namespace, self._tracked)
        self.auto_resume = AutoResume(shell, self.runtime, self.namespace, self.cells, self._data_moved)
        self.idle_timer: Timer | None = None
        # The timer runs on ipykernel's event loop.
        self.can_idle = has_message_handlers(shell)
        self.has_said_why_no_gpu = False
        self.patches = ExitStack()  # of the shell, undone by unloading
        # For `%gpumem why`: the allocations that each row had when it was last in a report.
        self.last_rows: dict[str, frozenset[AllocationId]] = {}

    @before_cell
    def pre_run_cell(self, info: Any) -> None:
        cell = self.cells.begin(info.raw_cell, getattr(info, "cell_id", None))
        with warn_on_fault("start measuring"):
            is_from_tool = hasattr(self.shell, "kernel") and not info.store_history
            if cell.outermost and is_from_tool and not is_cell_of_a_file():
                # A tool's request, such as an editor's for its view of the variables, is no cell of the user's.
                self._tracker.something_ran = True
            elif self._is_tracking() and cell.outermost:
                self._tracker.track(cell)
            elif self.runtime.libraries():
                self._note_stack_limits()

    def pre_execute(self) -> None:
        """Begins a cell of `%run x.ipynb` or `ipython x.ipynb`. IPython announces neither its start nor its end."""
        with warn_on_fault("start measuring"):
            if not is_cell_of_a_file():
                return
            result = self.cells.unannounced()
            if result:
                self.auto_resume.admit_cell_of_file(result.info)
                self._begin_silent(result)

    def running_cell(self) -> Cell | None:
        """Gives the innermost cell, even if it is silent."""
        result = self.cells.unannounced()
        if result:
            self._begin_silent(result)
        return self.cells.current

    def _begin_silent(self, result: Any) -> None:
        self.pre_run_cell(result.info)
        cell = self.cells.current
        if cell:
            cell.silent_result = result

    def post_execute(self) -> None:
        """Ends a silent cell, or any other request. IPython also calls it after widgets' callbacks."""
        result = self.cells.ended_silently()
        if result:
            self.post_run_cell(result)
            self.auto_resume.end_cell_of_file(result)
            return
        if self.cells.current is None:
            self._tracker.something_ran = True
        self.auto_resume.after_request()

    @after_cell
    def post_run_cell(self, result: Any) -> None:
        self.cells.end(result)
        self.auto_resume.after_request()
        error = getattr(result, "error_in_exec", None) if self.runtime.settings.explain_oom else None
        if error is not None:
            with warn_on_fault("explain the error"):
                self._explain_failure(error)
        self.stop_if_unused()

    def stop_if_unused(self) -> None:
        """Stops measuring between cells, if no one wants it any more."""
        if not (self._is_tracking() or self.cells.current):
            self._tracker.stop()

    @holds_interrupts
    def close(self) -> None:
        try:
            self.cells.end_all()
        finally:
            self._tracker.stop()
            self.runtime.gpu_monitor.close()

    def _data_moved(self) -> None:
        """Tells the listeners that data has moved. Inside a cell, its own report says so."""
        if self.cells.current is None:
            self._tracker.stop()
            self.announce_reclaim()

    def _is_tracking(self) -> bool:
        return self.prints_lines or bool(self.listeners)

    def _note_stack_limits(self) -> None:
        """Notes each context's stack limit. One that the user chose cannot be seen once a kernel raises it further."""
        for ordinal in self.runtime.driver.contexts():
            with suppress(CudaError):
                self.runtime.note_stack_limit(ordinal, self.runtime.driver.stack(ordinal).limit)

    def _explain_failure(self, error: BaseException) -> None:
        if not self.runtime.libraries():
            return
        from gpumagic._oom.diagnose import diagnose, find_failed_allocation

        failed = find_failed_allocation(self.runtime, error)
        if failed:
            show(view(diagnose(self.runtime, self.namespace, error, failed)))

    def remember(self, *raw_snapshots: RawSnapshot) -> None:
        latest = {}
        for raw_snapshot in raw_snapshots:
            for rows in raw_snapshot.ids_by_row.values():
                for (_, name), ids in rows.items():
                    latest[name] = ids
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
        if has_changed and self.prints_lines and (not cell.reported or _has_new_variables(report)):
            from gpumagic._render.report import one_line

            show(one_line(report))
        self.record(report, measurement, cell.source, result)
        self.announce(cell, result, report)

    def announce(self, cell: Cell, result: Any, report: Report) -> None:
        for listener in list(self.listeners):
            with warn_on_fault("pass a report on"):
                listener(cell, result, report)

    def announce_reclaim(self) -> None:
        """Tells the listeners of an empty cell, since they hear only of cells and a Reclaim button runs none."""
        self._tracker.something_ran = True
        if self.idle_timer:
            # For Jupyter, any message is activity.
            if self.idle_timer.is_acting:
                return
            self.idle_timer.restart()
        if self.listeners:
            with warn_on_fault("pass a report on"):
                from gpumagic._profile.measurement import report_of_now

                report = report_of_now(self.runtime, self.namespace)
                self.announce(Cell("", None, outermost=True), None, report)
