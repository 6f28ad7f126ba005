"""Keeps the arrays among the locals of a program's main function until the report, as if they were globals.

Otherwise they go when it returns, and a peak would show their memory as temporaries, with no model to advise on.
"""

import ast
import linecache
import multiprocessing
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from gpumagic._heap.roots import frame_locals
from gpumagic._oom.source import parsed
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import readable_libraries, working_threads
from gpumagic._snapshot.walk import Reach, Walker

_NEED_NO_MEMORY = {"print", "exit", "sys.exit", "SystemExit"}


def _only_prints_or_exits(statement: ast.stmt) -> bool:
    called = {ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)}
    return isinstance(statement, ast.Expr | ast.Raise) and called <= _NEED_NO_MEMORY


def _last_call(statements: list[ast.stmt], functions: Collection[str]) -> tuple[str, int] | None:
    """Gives the one of these functions that the last statement with any work names, and that statement's line."""
    last = next((statement for statement in reversed(statements) if not _only_prints_or_exits(statement)), None)
    if isinstance(last, ast.If) and not last.orelse:
        return _last_call(last.body, functions)
    if isinstance(last, ast.Try) and not (last.orelse or last.finalbody):
        # A handler's error keeps the function's frame in any case.
        return _last_call(last.body, functions)
    if not isinstance(last, ast.Expr | ast.Raise | ast.Assign):
        return None
    names = (node.id for node in ast.walk(last) if isinstance(node, ast.Name))
    name = next(filter(functions.__contains__, names), None)
    return (name, last.lineno) if name else None


def _main_call(filename: str) -> tuple[str, int] | None:
    tree = parsed("".join(linecache.getlines(filename)))
    statements = [node for node in ast.iter_child_nodes(tree) if isinstance(node, ast.stmt)]
    return _last_call(statements, {node.name for node in statements if isinstance(node, ast.FunctionDef)})


def _is_work_left(runtime: Runtime) -> bool:
    """Says whether Python will wait for a child, or for a thread that can use the GPU, before it exits."""
    awaited = {thread.ident for thread in threading.enumerate() if not thread.daemon}
    if any(thread.ident in awaited for thread in working_threads(runtime)):
        return True
    return any(not child.daemon for child in multiprocessing.active_children())


class MainFunction:
    """The function that a program ends by calling."""

    def __init__(self, program_globals: dict[str, Any]) -> None:
        self._globals = program_globals
        self._top_frame: FrameType | None = None
        self._call: tuple[str, int] | None = None
        self._frame: FrameType | None = None
        self._kept: dict[str, Any] = {}

    def variables(self) -> dict[str, Any]:
        return frame_locals(self._frame) if self._frame else self._kept

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Watches the calls until that function begins, unless a debugger or a coverage tool does."""
        if sys.gettrace() is None:
            sys.settrace(self._note_call)
        try:
            yield
        finally:
            self._stop()

    def _stop(self) -> None:
        self._top_frame = None
        if sys.gettrace() == self._note_call:
            sys.settrace(None)

    def _note_call(self, frame: FrameType, event: str, argument: object) -> None:
        if frame.f_globals is not self._globals:
            return
        if self._top_frame is None:
            self._top_frame = frame
            self._call = _main_call(frame.f_code.co_filename)
        if self._call is None:
            self._stop()
            return
        name, line = self._call
        # Any earlier call's memory must be free for what follows it.
        if frame.f_code.co_name == name and self._top_frame.f_lineno >= line:
            self._frame = frame
            self._stop()

    def keep_only_arrays(self, runtime: Runtime) -> None:
        """Lets the other locals go, once the main code has ended, so that files and pipes close as under `python`.

        Work that is left may need the memory, or wait for something to close, so beside that nothing is kept.
        """
        variables = self.variables()
        self.release()
        if not variables or _is_work_left(runtime):
            return
        with runtime.looking():
            walker = Walker(readable_libraries(runtime).libraries, Reach.DATA, runtime.settings.walk_limit)
            self._kept = {name: value for name, value in variables.items() if walker.walk([value]).spans}

    def release(self) -> None:
        self._frame = None
        self._kept = {}
