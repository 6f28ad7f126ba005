"""What the extension does around each cell.

To keep `%load_ext` quick, the session is made when it is first needed, and only then is the rest of gpumagic imported.
"""

import ast
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import TYPE_CHECKING, Any

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.interrupts import holds_interrupts, interrupts_held
from gpumagic._device.protocols import CudaError
from gpumagic._ipython.cells import Cell, Cells
from gpumagic._ipython.errors import fail_cell
from gpumagic._ipython.internals import is_cell_of_a_file
from gpumagic._setup.runtime import this_runtime

if TYPE_CHECKING:
    from gpumagic._ipython.session import Session

Hook = Callable[[Any, Any], None]  # a method of `Hooks`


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


def _before_cell(hook: Hook) -> Hook:
    """Holds an interrupt back during the hook, and then passes it on to the cell."""

    @wraps(hook)
    def passing_on(hooks: Any, info: Any) -> None:
        try:
            with interrupts_held():
                hook(hooks, info)
        except KeyboardInterrupt:
            interruption = _Interruption(hooks.shell)
            # A cell with a syntax error is never transformed.
            cell = hooks.cells.current
            if cell:
                cell.at_end.append(interruption.remove)

    return passing_on


def _after_cell(hook: Hook) -> Hook:
    """Holds an interrupt back during the hook, and then fails the cell with it."""

    @wraps(hook)
    def passing_on(hooks: Any, result: Any) -> None:
        try:
            with interrupts_held():
                hook(hooks, result)
        except KeyboardInterrupt:
            if result is not None and result.success:
                fail_cell(hooks.shell, result, KeyboardInterrupt("the cell had run, and was being measured"))

    return passing_on


def hooks_of(shell: Any) -> "Hooks | None":
    """Gives the shell's hooks, or None unless the extension is loaded."""
    magics = shell.magics_manager.registry.get("GpuMagics")
    return magics.hooks if magics else None


class Hooks:
    """The extension's handlers of one shell's events."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.runtime = this_runtime()
        self.cells = Cells()
        self.patches = ExitStack()  # of the shell, undone by unloading
        # The runtime has no libraries while it is parked.
        self._libraries = self.runtime.libraries
        self._session: Session | None = None

    @property
    def session(self) -> "Session":
        """Gives the session, which it makes if there is none."""
        from gpumagic._ipython.session import Session

        if self._session is None:
            session = Session(self.shell, self.cells, self._libraries)
            # A subshell's thread may have made one meanwhile.
            self._session = self._session or session
        return self._session

    @property
    def active_session(self) -> "Session | None":
        """Gives the session, or None as long as it would have nothing to do."""
        return self.session if self.runtime.suspension or self.runtime.spilling else self._session

    @_before_cell
    def pre_run_cell(self, info: Any) -> None:
        cell = self.cells.begin(info)
        with warn_on_fault("start measuring"):
            session = self.active_session
            # A tool's request, such as an editor's for its view of the variables, is no cell of the user's.
            is_from_tool = hasattr(self.shell, "kernel") and not info.store_history
            if cell.outermost and is_from_tool and not is_cell_of_a_file():
                return
            if session and cell.outermost and not self.runtime.suspension:
                session.release_own_traceback(cell)
            if session and cell.outermost and self.runtime.spilling:
                session.spilling.begin_cell()
            if cell.outermost and self.runtime.libraries():
                self._note_start()
            if session and session.is_tracking and cell.outermost:
                session.tracker.track(cell)

    def pre_execute(self) -> None:
        """Begins a cell of `%run x.ipynb` or `ipython x.ipynb`. IPython announces neither its start nor its end."""
        with warn_on_fault("start measuring"):
            if not is_cell_of_a_file():
                return
            result = self.cells.unannounced()
            if result:
                if self.active_session:
                    self.session.auto_resume.admit_cell_of_file(result.info)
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
        session = self.active_session
        if session is None:
            return
        if result:
            session.auto_resume.end_cell_of_file(result)
        else:
            session.auto_resume.after_request()

    @_after_cell
    def post_run_cell(self, result: Any) -> None:
        self.cells.end(result)
        if self.active_session:
            self.session.auto_resume.after_request()
        error = getattr(result, "error_in_exec", None)
        if error is not None:
            with warn_on_fault("explain the error"):
                if self.runtime.libraries():
                    self.session.explain_failure(result.info, error)
        if self.active_session and not (self.cells.current or self.cells.is_any_running):
            with warn_on_fault("bring back what has spilled"):
                self.session.spilling.end_cell(has_succeeded=error is None)
        if self.active_session:
            self.session.stop_if_unused()

    @holds_interrupts
    def close(self) -> None:
        try:
            self.cells.end_all()
        finally:
            if self._session:
                self._session.close()
            self.patches.close()
            self.runtime.gpu_monitor.close()

    def _note_start(self) -> None:
        """Notes what cannot be seen later: the bytes that were live before the cell, and each context's stack limit.

        A CUDA kernel may raise a limit that the user chose.
        """
        runtime = self.runtime
        runtime.had_error_at_start = getattr(sys, "last_value", None) is not None
        for ordinal in runtime.driver.contexts():
            with suppress(CudaError), runtime.driver.use_device(ordinal):
                runtime.note_stack_limit(ordinal, runtime.driver.stack(ordinal).limit)
                pools = [pool for library in runtime.libraries() for pool in library.pools(ordinal)]
                runtime.live_at_start[ordinal] = sum(pool.needed_bytes for pool in pools)
