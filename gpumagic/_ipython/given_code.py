"""%%gpumem on code that is handed to `run_cell_magic`, which is what an exported notebook calls."""

import ast
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gpumagic._errors import warn_on_fault
from gpumagic._interrupts import interrupts_held
from gpumagic._ipython.cluster import ClusterCell
from gpumagic._ipython.output import without_traceback
from gpumagic._ipython.parsers import wants_cluster
from gpumagic._ipython.session import Session
from gpumagic._measure.inquiry import budget_error
from gpumagic._measure.sites import Source

EarlierRuns = Iterable[tuple[()]]


def measure_code(session: Session, flags: Namespace, body: str) -> object:
    shell = session.shell
    code = shell.transform_cell(body)
    name = shell.compile.cache(code)
    statements = shell.transform_ast(shell.compile.ast_parse(code, name)).body
    whole = shell.compile(ast.Module(list(statements), []), name, "exec")
    last = statements.pop().value if statements and isinstance(statements[-1], ast.Expr) else None
    names, source = (shell.user_global_ns, shell.user_ns), Source(name, "<module>", code.splitlines())
    with _on_cluster(session, flags) if wants_cluster(flags) else _in_kernel(session, flags, source, body) as runs:
        for () in runs:
            exec(whole, *names)
        exec(shell.compile(ast.Module(statements, []), name, "exec"), *names)
        return last and eval(shell.compile(ast.Expression(last), name, "eval"), *names)


@contextmanager
def _in_kernel(session: Session, flags: Namespace, source: Source, body: str) -> Iterator[EarlierRuns]:
    measured, report, succeeded = None, None, False
    try:
        with interrupts_held(), warn_on_fault("start measuring"):
            measured = session.start(flags, source)
        yield (measured and measured.earlier_runs()) or ()
        succeeded = True
    finally:
        try:
            with interrupts_held(), warn_on_fault("finish measuring"):
                report = measured and session.finish(measured, body, None, succeeded)
        finally:
            # An interrupt can come before it is held.
            if measured:
                measured.inquiry.abandon()
    if report and (error := budget_error(report)):
        raise without_traceback(error)


@contextmanager
def _on_cluster(session: Session, flags: Namespace) -> Iterator[EarlierRuns]:
    cell = ClusterCell(session, flags)
    try:
        yield ()
    finally:
        error = cell.finish()
    if error:
        raise without_traceback(error)
