"""Keeps the locals of a program's main function until the report, as if they were globals.

Otherwise they go when it returns, and a peak would show their memory as temporaries, with no model to advise on.
"""

import ast
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from gpumagic._heap.roots import frame_locals
from gpumagic._oom.source import parsed


def _last_call(filename: str) -> tuple[str, int] | None:
    """Gives the program's own function that its last statement names, and that statement's line."""
    tree = parsed("".join(linecache.getlines(filename)))
    functions = {node.name for node in ast.iter_child_nodes(tree) if isinstance(node, ast.FunctionDef)}
    statements = list(ast.iter_child_nodes(tree))
    while statements and isinstance(statements[-1], ast.If) and not statements[-1].orelse:
        statements = [*statements[-1].body]
    if not (statements and isinstance(statements[-1], ast.Expr | ast.Raise)):
        return None
    names = (node.id for node in ast.walk(statements[-1]) if isinstance(node, ast.Name))
    name = next(filter(functions.__contains__, names), None)
    return (name, statements[-1].lineno) if name else None


class MainFunction:
    """The function that a program ends by calling."""

    def __init__(self, program_globals: dict[str, Any]) -> None:
        self._globals = program_globals
        self._top_frame: FrameType | None = None
        self._call: tuple[str, int] | None = None
        self._frame: FrameType | None = None

    def variables(self) -> dict[str, Any]:
        return frame_locals(self._frame) if self._frame else {}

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
            self._call = _last_call(frame.f_code.co_filename)
        if self._call is None:
            self._stop()
            return
        name, line = self._call
        # Any earlier call's memory must be free for what follows it.
        if frame.f_code.co_name == name and self._top_frame.f_lineno >= line:
            self._frame = frame
            self._stop()

    def release(self) -> None:
        self._frame = None
