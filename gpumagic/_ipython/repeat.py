"""Runs a cell's body several times for --repeat, still as a plain cell."""

import ast
import copy
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gpumagic._errors import warn_on_fault
from gpumagic._ipython.header import is_header_call

if TYPE_CHECKING:
    from gpumagic._ipython.progress import ProgressLine
    from gpumagic._measure.repetition import Runs


def _is_repeating_header(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(
            ast.Call(ast.Attribute(attr="run_cell_magic"), [ast.Constant("gpumem"), flags, ast.Constant(body)])
        ) if isinstance(body, str | None) and is_header_call(body):
            # The flag may come from a variable, which IPython fills in only when the header runs.
            return isinstance(flags, ast.Constant) and bool(re.search(r"--repeat|[${]", str(flags.value).lower()))
    return False


class RepeatRewriter(ast.NodeTransformer):
    """Puts a copy of the body in a loop over what the header returns. The body itself is the last run."""

    def visit(self, node: ast.AST) -> Any:
        if not (isinstance(node, ast.Module) and node.body and _is_repeating_header(header := node.body[0])):
            return node
        assert isinstance(header, ast.Expr)
        body = [one for one in node.body[1:] if not (isinstance(one, ast.ImportFrom) and one.module == "__future__")]
        # An empty tuple as the target binds no name.
        runs = ast.BoolOp(ast.Or(), [header.value, ast.Tuple([], ast.Load())])
        loop = ast.For(ast.Tuple([], ast.Store()), runs, copy.deepcopy(body) or [ast.Pass()], [])
        node.body[0] = ast.copy_location(loop, header)
        return node


def all_but_the_last(runs: "Runs", count: int, progress: "ProgressLine") -> Iterator[tuple[()]]:
    for number in range(1, count):
        yield ()
        with warn_on_fault("measure a run"):
            runs.note_run()
        progress.show(f"Run {number + 1:,} of {count:,}. Interrupt to stop early.")
