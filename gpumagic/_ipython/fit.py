"""Checks a `%%gpumem --fit` cell before it runs."""

import ast
from argparse import Namespace
from contextlib import suppress
from functools import partial

from gpumagic._freeing.checks import release_pools_if_safe
from gpumagic._ipython.errors import plain_errors
from gpumagic._ipython.parsers import CELL
from gpumagic._ipython.session import Session
from gpumagic._profile.fit.runs import FitRuns

_OTHER_FLAGS = ("peak", "lines", "native", "repeat", "dask", "client")
_OWN_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.comprehension)


def _assigns(module: ast.Module, name: str) -> bool:
    # Without recursion, which a sum of a few hundred terms would exhaust.
    pending: list[ast.AST] = [module]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
            return True
        if not isinstance(node, _OWN_SCOPES):
            pending += ast.iter_child_nodes(node)
    return False


def checked_fit(session: Session, flags: Namespace, code: str) -> FitRuns:
    for flag in _OTHER_FLAGS:
        if getattr(flags, flag):
            CELL.error(f"--fit does not go with --{flag}")
    # Every run would have the cell's own value, which may be the one that does not fit.
    with suppress(SyntaxError):
        if _assigns(ast.parse(session.shell.transform_cell(code)), flags.fit):
            CELL.error(f"--fit cannot vary {flags.fit}, since this cell sets it; set it in an earlier cell")
    with plain_errors():
        return FitRuns(
            session.runtime,
            session.namespace,
            session.shell.user_ns,
            flags.fit,
            flags.budget,
            partial(release_pools_if_safe, session.runtime),
        )
