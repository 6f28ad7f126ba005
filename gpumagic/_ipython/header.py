"""Turns a %%gpumem or %%gpupark cell into a plain cell whose first line calls the magic.

Any way of running the body from inside a magic changes its errors, its `await` or its last expression.
"""

import ast
import copy
import re
from typing import Any

_HEADER = re.compile(r"%%(gpumem|gpupark)(\s.*)?", re.DOTALL)
# Passed as the body. Not an empty one, which Colab's shell replaces by a space.
REST_OF_CELL = "# the rest of this cell"
# In its place, once the call stands at the head of a loop over the body. Under %%prun it never does.
LOOP_AND_LAST_RUN = "# a loop, then the last run"
ONLY_A_LOOP = "# only a loop"
# Within that loop, it asks for the context of a run.
ONE_RUN = "# one run"


def is_header_call(body: object) -> bool:
    """Says whether the magic was called by a rewritten header."""
    return body in (REST_OF_CELL, LOOP_AND_LAST_RUN, ONLY_A_LOOP)


class HeaderRewriter:
    """The input transformer that turns a cell magic's first line into a call."""

    # Keeps the terminal from using it to decide whether the input is complete.
    has_side_effects = True

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        header = _HEADER.fullmatch(lines[0]) if lines else None
        blanks = next((index for index, line in enumerate(lines[1:]) if line.strip()), None)
        if header is None or blanks is None:
            return lines
        # IPython strips leading blank lines, but the line numbers must stay those of the editor.
        body = self._shell.input_transformer_manager.transform_cell("".join(lines[1 + blanks :]))
        if len(body.splitlines()) == 1:
            with self._shell.builtin_trap:
                body = self._shell.prefilter_manager.prefilter_lines(body) + "\n"
        magic = header[1]
        flags = (header[2] or "").strip()
        call = f"get_ipython().run_cell_magic({magic!r}, {flags!r}, {REST_OF_CELL!r})\n"
        return [call, *["\n"] * blanks, *body.splitlines(keepends=True)]


def _flags_of(statement: ast.stmt) -> str:
    """Gives the flags of a rewritten header, and an empty string for any other statement."""
    match statement:
        case ast.Expr(
            ast.Call(
                ast.Attribute(attr="run_cell_magic"), [ast.Constant("gpumem"), ast.Constant(flags), ast.Constant(body)]
            )
        ) if is_header_call(body):
            return str(flags)
    return ""


def _copies_of(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Copies the statements without recursion, which a sum of a few hundred terms would exhaust."""
    copies = list(map(copy.copy, statements))
    pending: list[ast.AST] = list(copies)
    while pending:
        node = pending.pop()
        for name, value in ast.iter_fields(node):
            if isinstance(value, list):
                setattr(node, name, list(map(copy.copy, value)))
            elif isinstance(value, ast.AST):
                setattr(node, name, copy.copy(value))
        pending += ast.iter_child_nodes(node)
    return copies


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def with_loop(node: ast.AST) -> ast.AST:
    """Puts a copy of the body in a loop over what the header returns. The body itself is the last run.

    Under `--fit` only the loop is left, and each run is in a context that decides whether its error ends the cell.
    """
    if not (isinstance(node, ast.Module) and node.body):
        return node
    header, *statements = node.body
    flags = _flags_of(header)
    is_fit = re.search(r"(?<!\S)--fit\b", flags.partition("#")[0], re.IGNORECASE)
    # The flag may come from a variable, which IPython fills in only when the header runs.
    if not (is_fit or re.search(r"--repeat|[${]", flags.lower())):
        return node
    assert isinstance(header, ast.Expr)
    assert isinstance(header.value, ast.Call)
    header.value.args[2] = ast.Constant(ONLY_A_LOOP if is_fit else LOOP_AND_LAST_RUN)
    # An empty tuple as the target binds no name.
    runs = ast.BoolOp(ast.Or(), [header.value, ast.Tuple([], ast.Load())])
    loop = ast.For(ast.Tuple([], ast.Store()), runs, [ast.Pass()], [])
    ast.fix_missing_locations(ast.copy_location(loop, header))
    body = [statement for statement in statements if not _is_future_import(statement)]
    body = body or loop.body
    loop.body = _in_one_run(body, header) if is_fit else _copies_of(body)
    node.body = [loop] if is_fit else [loop, *statements]
    return node


def _in_one_run(body: list[ast.stmt], header: ast.stmt) -> list[ast.stmt]:
    run = f"get_ipython().run_cell_magic('gpumem', '', {ONE_RUN!r})"
    block: Any = ast.parse(f"with {run}: {run}.keep()").body[0]
    for part in ast.walk(block):
        ast.copy_location(part, header)
    (keeping,) = block.body
    block.body = list(body)
    if isinstance(body[-1], ast.Expr):
        keeping.value.args = [body[-1].value]
        block.body[-1] = keeping
    return [block]
