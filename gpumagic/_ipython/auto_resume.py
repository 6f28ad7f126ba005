"""Decides what a parked kernel does with each cell, and parks at the end of one."""

import ast
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from traceback import format_exception_only
from typing import Any

from IPython.core.error import InputRejected

from gpumagic._core import errors
from gpumagic._core.errors import GpuMagicError
from gpumagic._core.interrupts import gets_signals
from gpumagic._heap.roots import Namespace
from gpumagic._ipython.cells import Cells
from gpumagic._ipython.errors import fail_cell, without_traceback
from gpumagic._ipython.internals import has_message_handlers, last_error_kept, register_first, starts_debugger
from gpumagic._ipython.output import say, show
from gpumagic._ipython.parked_cells import runs_while_parked
from gpumagic._ipython.parked_editor import PARKED, ParkedEditor
from gpumagic._ipython.parked_widgets import WidgetMessages
from gpumagic._ipython.progress import progress_in
from gpumagic._libraries.protocol import Libraries
from gpumagic._moving.parking.park import restore, run_park, run_resume
from gpumagic._process.runtime import Progress, Runtime, no_progress
from gpumagic._records.moving import ParkReport
from gpumagic._render.moving import after_cell, resumed_by_cell
from gpumagic._render.view import view

_HAS_MORE_CODE = re.compile(r"^%gpupark\b.*\n(?:.*\n)*?[ \t]*[^\s#]", re.MULTILINE)
_FORBIDDEN_WAIT = re.compile(r"stream.?capture|stream is capturing", re.IGNORECASE)
_WAY_OUT = (
    "The cell did not run. Run it again later; `%gpuresume --wait` waits for room.\n"
    "To run host-only code now, start a cell with `%%gpupark`."
)


class Refused(InputRejected, errors.Refused):
    """A refusal to run a cell.

    IPython runs a cell whatever its event hooks raise, but not if a transformer raises this.
    """


class AutoResume:
    """The hooks that park after a cell, and resume before the next."""

    def __init__(
        self,
        shell: Any,
        runtime: Runtime,
        namespace: Namespace,
        cells: Cells,
        libraries: Libraries,
        moved: Callable[[], None],
    ) -> None:
        self._shell = shell
        self._runtime = runtime
        self._namespace = namespace
        self._cells = cells
        self._moved = moved
        self._libraries = libraries
        self._patches = ExitStack()
        self._kept_error = ExitStack()
        self._request_blockers: ExitStack | None = None
        self._refusal = PARKED  # of the request that is running; empty if it may
        self._is_interrupted = False
        self._is_unfinished = False  # from parking until `resume`, which also brings the arrays back
        self._last_action: Callable[[Any], None] | None = None  # what the end of the running cell brings
        self.tell_resumed: Callable[[ParkReport], None] = lambda report: show(view(report))

    @cached_property
    def widgets(self) -> WidgetMessages | None:
        """Takes over the widgets' messages when it is first read. It is None outside a Jupyter kernel."""
        if not has_message_handlers(self._shell):
            return None
        widgets = WidgetMessages(self._shell, self._runtime, self._libraries, self._resume_for_widget)
        self._patches.enter_context(widgets.installed())
        return widgets

    def _resume_for_widget(self) -> None:
        if self._cells.current or not gets_signals():
            # A cell may be running, under which no array may move.
            self._resume_under_cell(wait=False)
        else:
            self.resume(no_progress)

    def close(self) -> None:
        self._patches.close()

    def park(self, progress: Progress, *, offload: bool = False, force: bool = False) -> ParkReport:
        try:
            return run_park(self._runtime, self._namespace, progress, offload=offload, force=force)
        finally:
            self._is_unfinished = bool(self._runtime.suspension)
            self._refusal = "" if self._cells.current else PARKED
            self.sync_blockers()

    def resume(self, progress: Progress, *, wait: bool = False) -> ParkReport:
        try:
            return run_resume(self._runtime, self._namespace, progress, wait=wait)
        finally:
            self._is_unfinished &= bool(self._runtime.suspension)
            self.sync_blockers()

    def sync_blockers(self) -> None:
        """Blocks or allows the requests, whoever has moved the data."""
        if self._runtime.suspension and not self._request_blockers:
            self._request_blockers = ExitStack()
            if self.widgets:
                self._request_blockers.callback(self.widgets.run_waiting)
            self._request_blockers.enter_context(ParkedEditor(self._shell, self._runtime).installed())
            # First, since another extension's hook may use the GPU.
            register_first(self._shell, "pre_run_cell", self._admit)
        elif self._request_blockers and not self._runtime.suspension:
            blockers, self._request_blockers = self._request_blockers, None
            self._shell.events.unregister("pre_run_cell", self._admit)
            blockers.close()
        else:
            return
        self._moved()

    def after_request(self) -> None:
        self._kept_error.close()
        if self._runtime.suspension:
            self._runtime.suspension.cover_new_handlers()
        elif self._is_unfinished and not (self._cells.current or self._last_action):
            self._finish_resuming()
        if self._cells.current is None:
            self._refusal = PARKED
        self.sync_blockers()

    def _admit(self, info: Any) -> None:
        if self._cells.current:
            return
        if self._runtime.suspension:
            # What stays out of the history is a tool's request, such as a variable inspector's.
            self._resume_unless_needless(info.raw_cell, may_resume=info.store_history)
        elif self._is_unfinished:
            self._finish_resuming()

    def _finish_resuming(self) -> None:
        """Brings back the arrays, where the context has come back under other code. They work wherever they are."""
        with suppress(GpuMagicError, KeyboardInterrupt):
            self.resume(no_progress)

    def admit_cell_of_file(self, info: Any) -> None:
        if self._runtime.suspension and not self._cells.is_parked_on_purpose():
            self._resume_unless_needless(info.raw_cell, may_resume=True)

    def end_cell_of_file(self, result: Any) -> None:
        """Ends a file's cell. If another cell runs the file, it resumes, since the rest of that may need the GPU."""
        if not self._cells.current:
            self._end_cell(result)
        elif self._runtime.suspension and not self._cells.is_parked_on_purpose():
            try:
                with progress_in(self._shell) as progress:
                    show(view(self.resume(progress)))
            except (GpuMagicError, KeyboardInterrupt) as error:
                fail_cell(self._shell, result, error)

    def _resume_unless_needless(self, source: str, *, may_resume: bool) -> None:
        suspension = self._runtime.suspension
        is_for_saving = suspension and suspension.has_rescued_values and may_resume
        if is_for_saving or runs_while_parked(source, self._shell):
            self._refusal = ""
        elif suspension and may_resume:
            try:
                with progress_in(self._shell) as progress:
                    self.tell_resumed(self.resume(progress))
            except GpuMagicError as error:
                advice = "The cell did not run." if suspension.is_data_lost else _WAY_OUT
                self._refusal = f"{error}\n{advice}"
            except KeyboardInterrupt:
                self._refusal = "Interrupted while resuming. Nothing is lost, and the cell did not run."
                self._is_interrupted = True

    def raise_if_refused(self, request: ast.Module) -> None:
        """Keeps a request from running. It is called while IPython transforms its code."""
        if self._runtime.suspension and starts_debugger(request):
            # The user has clicked. Even without room, the debugger can start, and then says that it reads no values.
            with suppress(GpuMagicError):
                self.resume(no_progress)
            return
        interrupted, self._is_interrupted = self._is_interrupted, False
        if interrupted or (self._runtime.suspension and self._refusal):
            self._kept_error.enter_context(last_error_kept(self._shell))
            raise without_traceback(Refused(self._refusal))

    def park_after_cell(self, *, offload: bool, force: bool) -> None:
        self._at_end_of_cell(partial(self._park_now, offload, force))
        if self._cells.current and not self._cells.current.outermost:
            say("It parks when the cell that runs this one ends.")
        elif self._cells.current and _HAS_MORE_CODE.search(self._cells.current.source):
            say("It parks when this cell ends. To run code while it is parked, start the cell with `%%gpupark`.")

    def park_for_cell(self, *, offload: bool, force: bool) -> None:
        if not self._runtime.suspension:
            self._park_and_tell(offload, force)
        cell = self._cells.current
        if cell:
            cell.stays_parked = True
            suspension = self._runtime.suspension
            if suspension:
                hooks = ExitStack()
                cell.at_end.append(lambda _: hooks.close())
                hooks.enter_context(suspension.before_gpu_use(self._resume_under_cell))
        self._at_end_of_cell(self._tell_state)

    def _at_end_of_cell(self, action: Callable[[Any], None]) -> None:
        # Last, since another extension's hook may use the GPU.
        if self._last_action is None:
            self._shell.events.register("post_run_cell", self._end_cell)
        self._last_action = action

    def _end_cell(self, result: Any) -> None:
        if self._last_action and not self._cells.current:
            action, self._last_action = self._last_action, None
            self._shell.events.unregister("post_run_cell", self._end_cell)
            action(result)

    def _park_and_tell(self, offload: bool, force: bool) -> None:
        with progress_in(self._shell) as progress:
            report = self.park(progress, offload=offload, force=force)
        show(after_cell(report))

    def _park_now(self, offload: bool, force: bool, result: Any) -> None:
        if self._runtime.suspension:
            self._tell_state(result)
        elif result is not None and not isinstance(result.error_in_exec, KeyboardInterrupt):
            try:
                self._park_and_tell(offload, force)
            except GpuMagicError as error:
                fail_cell(self._shell, result, error)
            except KeyboardInterrupt:
                state = "is parked" if self._runtime.suspension else "was not parked"
                say(f"Interrupted. Nothing is lost, and the kernel {state}.")

    def _resume_under_cell(self, *, wait: bool = True) -> None:
        if self._runtime.suspension:
            with progress_in(self._shell) as progress:
                restore(self._runtime, progress if wait else no_progress, wait=wait)

    def _tell_state(self, result: Any) -> None:
        suspension = self._runtime.suspension
        error = result.error_in_exec if result else None
        has_cell_resumed = suspension.finish_if_restored() if suspension else self._is_unfinished
        if has_cell_resumed:
            # Only now that the call has ended may the arrays move. They work wherever they are.
            with suppress(GpuMagicError, KeyboardInterrupt), progress_in(self._shell) as progress:
                self.resume(progress)
            show(resumed_by_cell(self._runtime.offloaded_bytes()))
        elif suspension and error and _FORBIDDEN_WAIT.search("".join(format_exception_only(error))):
            say(f"{suspension.note} This cell used the GPU while parked. Remove `%%gpupark`, and run it again.")
        elif suspension:
            say(suspension.note)
