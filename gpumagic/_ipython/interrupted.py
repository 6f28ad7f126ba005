"""IPython swallows an interrupt that lands in a hook. These pass it on to the cell, so that Run All stops."""

import ast
from collections.abc import Callable
from functools import wraps
from typing import Any

from gpumagic._interrupts import interrupts_held
from gpumagic._ipython.output import fail_cell

Hook = Callable[[Any, Any], None]  # a method of the session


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
            if cell := session.cells.current:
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
