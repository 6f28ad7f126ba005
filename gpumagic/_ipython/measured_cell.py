"""One run of a %%gpumem cell, from its header to its report."""

import argparse
import ast
import linecache
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from types import CodeType
from typing import Any

from gpumagic._core.errors import BudgetExceeded, GpuMagicError, warn_on_fault
from gpumagic._fit.run import FitRun
from gpumagic._fit.target import Target
from gpumagic._ipython.cells import Cell
from gpumagic._ipython.cluster import cluster_to_measure
from gpumagic._ipython.errors import fail_cell, plain_errors, without_traceback
from gpumagic._ipython.header import LOOP_AND_LAST_RUN, ONLY_A_LOOP
from gpumagic._ipython.output import deliver, hint_at_cluster, show
from gpumagic._ipython.parsers import CELL, wants_cluster
from gpumagic._ipython.progress import ProgressLine, progress_in
from gpumagic._ipython.session import Session
from gpumagic._process.sites import Source
from gpumagic._profile.budgets import warn_if_unchecked
from gpumagic._profile.life_cycle import LifeCycle
from gpumagic._profile.profiler import Options, Profiler
from gpumagic._records.cluster import ClusterReport
from gpumagic._records.fit import Fit
from gpumagic._records.report import Report
from gpumagic._render.report import host_only
from gpumagic._render.view import view

_OTHER_FLAGS = ("peak", "lines", "native", "repeat", "dask", "client")
_FLAGS_OF_FIT = ("min", "max", "step")
EarlierRuns = Iterator[tuple[()]]
_BELOW_A_MAGIC = re.compile(r"\s*(%%.*\n\s*)+%%gpumem\b")


def _checked_fit(session: Session, flags: Namespace, code: str) -> FitRun:
    for flag in _OTHER_FLAGS:
        if getattr(flags, flag):
            CELL.error(f"--fit does not go with --{flag}")
    cell = ast.Module([], [])
    with suppress(SyntaxError):
        cell = ast.parse(session.shell.transform_cell(code))
    with plain_errors():
        target = Target(flags.fit, session.shell.user_ns, cell)
        values = target.values(flags.min, flags.max, flags.step or 1)
    if flags.store == target.variable:
        CELL.error(f"-o would replace {flags.store}, which --fit varies; choose another name")
    return FitRun(session.runtime, session.namespace, target, values, flags.budget)


class _MeasuredCell:
    """The life cycle that a cell's flags ask for, and the showing of its report."""

    def __init__(self, session: Session, flags: argparse.Namespace, source: Source, code: str) -> None:
        self._session = session
        self._flags = flags
        self._source = source
        self._code = code
        self._progress = ProgressLine(session.shell)
        self._profiler: Profiler | None = None
        self.fit: FitRun | None = None
        self.report: Report | ClusterReport | Fit | None = None
        self.result: Any = None  # IPython's, once the cell has ended
        top = session.runtime.settings.top_or_default(flags.top)
        self._options = Options(
            top, flags.lines, flags.native, flags.budget, flags.repeat, flags.peak, bool(flags.store)
        )
        self._options = replace(self._options, explains_budget=flags.budget is not None and not flags.native)
        self.life_cycle: LifeCycle[Any] = LifeCycle(self._start, self._deliver)
        for flag in _FLAGS_OF_FIT:
            if getattr(flags, flag) and not flags.fit:
                CELL.error(f"--{flag} goes only with --fit")
        if flags.fit is not None:
            fit = _checked_fit(session, flags, code)
            self.fit = fit
            self.life_cycle = LifeCycle(lambda: fit, self._deliver_fit)
        elif wants_cluster(flags):
            cluster = cluster_to_measure(session, flags)
            self.life_cycle = LifeCycle(
                lambda: cluster.measure(top, flags.budget), self._deliver_as_it_is, is_remote=True
            )

    def _start(self) -> Profiler:
        self._profiler = Profiler(self._session.runtime, self._session.namespace, self._options, self._source)
        return self._profiler

    def earlier_runs(self) -> EarlierRuns:
        """Yields once for each run of the body: with --repeat for all but the last, and with --fit for all."""
        if self.fit:
            shell = self._session.shell
            with plain_errors(), progress_in(shell) as progress:
                self.fit.prepare(shell.user_ns, self._code, progress)
            for value in self.fit.values():
                self._progress.show(f"Trying {self._flags.fit} = {value:,}. Interrupt to stop early.")
                yield ()
        for number in range(1, self._flags.repeat or 1):
            if self._profiler is None:
                return
            yield ()
            with warn_on_fault("measure a run"):
                self._profiler.note_run()
            self._progress.show(f"Run {number + 1:,} of {self._flags.repeat:,}. Interrupt to stop early.")

    def _deliver(self, report: Report) -> None:
        session = self._session
        self.report = report
        assert self._profiler
        self._progress.clear()
        session.record(report, self._profiler.measurement, self._code, self.result)
        if self._flags.store:
            session.shell.user_ns[self._flags.store] = report
        if session.will_explain(self.result):
            # The note takes its place.
            session.failed_report = None if self._flags.quiet else report
        elif not self._flags.quiet:
            if report.no_gpu_reason and session.has_said_why_no_gpu:
                show(host_only(report))
            else:
                show(view(report))
            if not report.gpus:
                hint_at_cluster()
            if report.no_gpu_reason:
                session.has_said_why_no_gpu = True

    def _deliver_fit(self, fit: Fit) -> None:
        assert self.fit
        if self.fit.report and self.fit.measurement:
            self._session.record(self.fit.report, self.fit.measurement, self._code, self.result)
        self._deliver_as_it_is(fit)

    def _deliver_as_it_is(self, report: ClusterReport | Fit) -> None:
        self._progress.clear()
        self.report = report
        deliver(self._session.shell, self._flags, report)

    def close(self) -> None:
        """Drops the life cycle, and warns of a budget that went unchecked."""
        # It refers back to this object, which would leave the report to the garbage collector.
        del self.life_cycle
        if self.fit or isinstance(self.report, Fit):
            return
        if self._flags.quiet or self.report is None:
            budget = self.report.budget if self.report else None
            warn_if_unchecked(self._flags.budget, budget, "%%gpumem", 1)


def _source_of_running_cell(shell: Any, raw: str) -> Source:
    frame = sys._getframe()
    # A function of the user's can lie between the header's call and this one.
    while frame.f_back and not (frame.f_globals is shell.user_global_ns and "gpumem" in frame.f_code.co_consts):
        frame = frame.f_back
    # The code starts at the header, whatever blank lines or magics stand above it.
    lines = raw.splitlines()
    header = next((index for index, line in enumerate(lines) if line.lstrip().startswith("%%gpumem")), 0)
    return Source(frame.f_code.co_filename, "<module>", lines[header:], first_line=2)


def _show_header_in_tracebacks(source: Source) -> None:
    """Puts the header in place of the call that it became.

    It goes in as a comment, since IPython parses these lines to mark an error.
    """
    lines = linecache.getlines(source.filename)
    if lines and lines[0].startswith("get_ipython().run_cell_magic('gpumem'"):
        lines[0] = f"# {source.text_of(1)}\n"


def _compiled_body(shell: Any, source: Source) -> CodeType:
    module = ast.parse(shell.transform_cell("\n".join(source.lines)), source.filename)
    del module.body[0]  # the header's call
    return compile(module, source.filename, "exec", dont_inherit=True)


def measure_running_cell(
    session: Session, cell: Cell, line: str, flags: argparse.Namespace, loop: str | None
) -> EarlierRuns | None:
    """Starts measuring the cell whose rewritten header has called.

    With --repeat or --fit, it returns what the loop of earlier runs goes over.
    """
    source = _source_of_running_cell(session.shell, cell.source)
    lacks_loop = bool(flags.fit or flags.repeat) and loop not in (LOOP_AND_LAST_RUN, ONLY_A_LOOP)
    if lacks_loop and (flags.fit or not _BELOW_A_MAGIC.match(cell.source)):
        CELL.error("this cell cannot be run again from under another magic; put %%gpumem in the first line")
    if bool(flags.fit) != (loop == ONLY_A_LOOP):
        CELL.error("write --fit itself in the first line, and not in a variable")
    _show_header_in_tracebacks(source)
    measured = _MeasuredCell(session, flags, source, cell.source)

    def finish(result: Any) -> None:
        measured.result = result
        cell.fit = None
        error: GpuMagicError | None
        try:
            error = measured.life_cycle.finish(result is not None and result.success)
        finally:
            measured.close()
        if isinstance(measured.report, Report):
            session.announce(cell, result, measured.report)
        else:
            # The panel has not been told what the cell did to this kernel.
            session.announce_reclaim()
        if measured.fit:
            error = measured.fit.loss
        if error:
            _fail(session, result, error)

    cell.at_end.append(finish)
    cell.measured = line
    cell.fit = measured.fit
    cell.is_judged = flags.budget is not None or measured.fit is not None
    # %%prun takes the cell as text, so no loop could be put around the body.
    body = _compiled_body(session.shell, source) if lacks_loop else None
    measured.life_cycle.start()
    if body:
        for () in measured.earlier_runs():
            exec(body, session.shell.user_global_ns, session.shell.user_ns)
        return None
    return measured.earlier_runs() if flags.repeat or flags.fit else None


def _fail(session: Session, result: Any, error: GpuMagicError) -> None:
    fail_cell(session.shell, result, error)

    def fail_outer(outer_result: Any) -> None:
        if outer_result:
            fail_cell(session.shell, outer_result, error)

    # %%capture hides the failure of the cell within it, and would let a run go on.
    outer = session.cells.current
    if outer and outer.source.lstrip().startswith("%%capture"):
        outer.at_end.append(fail_outer)


def measure_code(session: Session, flags: argparse.Namespace, body: str) -> object:
    """Runs and measures code that is handed to `run_cell_magic`, which is what an exported notebook calls."""
    shell = session.shell
    code = shell.transform_cell(body)
    name = shell.compile.cache(code)
    statements = shell.transform_ast(shell.compile.ast_parse(code, name)).body
    last_expression = ast.parse("None", mode="eval").body
    if statements and isinstance(statements[-1], ast.Expr):
        last_expression = statements.pop().value
    leading = shell.compile(ast.Module(statements, []), name, "exec")
    last = shell.compile(ast.Expression(last_expression), name, "eval")
    namespaces = (shell.user_global_ns, shell.user_ns)
    measured = _MeasuredCell(session, flags, Source(name, "<module>", code.splitlines()), body)
    try:
        with measured.life_cycle.around():
            if measured.fit:
                for () in measured.earlier_runs():
                    with measured.fit:
                        exec(leading, *namespaces)
                        measured.fit.keep(eval(last, *namespaces))
                return None
            for () in measured.earlier_runs():
                exec(leading, *namespaces)
                eval(last, *namespaces)
            exec(leading, *namespaces)
            return eval(last, *namespaces)
    except BudgetExceeded as error:
        raise without_traceback(error) from None
    finally:
        measured.close()
        if measured.fit and measured.fit.loss:
            raise without_traceback(measured.fit.loss)
