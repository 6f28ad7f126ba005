"""Runs a cell's body several times for --repeat, still as a plain cell."""

import ast
import copy
import re
from typing import Any

from gpumagic._ipython.header import is_header_call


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
