"""The Python interface, with or without IPython."""

import linecache
import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from gpumagic._errors import BadArgument, warn_on_fault
from gpumagic._ipython.progress import progress_in
from gpumagic._measure.inquiry import Inquiry, Options, budget_error
from gpumagic._measure.ledger import snapshot_of, take_census
from gpumagic._measure.roots import FunctionNamespace, Namespace, ScriptNamespace
from gpumagic._measure.sites import Source
from gpumagic._reclaim.parking.commands import run_park, run_resume
from gpumagic._reclaim.plan import Request
from gpumagic._reclaim.reset import run_reset
from gpumagic._reclaim.selection import select_gpus
from gpumagic._records.history import History
from gpumagic._records.ledger import Snapshot
from gpumagic._records.parking import ParkReport
from gpumagic._records.report import Report
from gpumagic._records.reset import ResetReport
from gpumagic._setup.machine import this_machine
from gpumagic._sizes import parse_size


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython.core.interactiveshell" in sys.modules else None


def _namespace_of(caller: FrameType) -> Namespace:
    if (shell := _shell()) is None:
        return FunctionNamespace(caller, ScriptNamespace(caller.f_globals))
    from gpumagic._ipython.namespace import ShellNamespace

    return FunctionNamespace(caller, ShellNamespace(shell))


class Measured:
    """What `measure` yields. `report` is None until the block has ended."""

    report: Report | None = None

    def __repr__(self) -> str:
        return "<no report yet>" if self.report is None else repr(self.report)


def _checked_budget(budget: int | str | None) -> int | None:
    if isinstance(budget, str):
        return parse_size(budget)
    if budget is not None and (
        isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 <= budget < math.inf
    ):
        raise BadArgument(f'budget must be a number of bytes or a size such as "2GiB", not {budget!r}')
    return budget and int(budget)


def _source_at(caller: FrameType) -> Source:
    code, line = caller.f_code, caller.f_lineno
    return Source(code.co_filename, code.co_name, linecache.getlines(code.co_filename, caller.f_globals), line, line)


def measure(
    *, top: int | None = None, lines: bool = False, native: bool = False, budget: int | str | None = None
) -> AbstractContextManager[Measured]:
    """Measure what a block of code does to GPU memory. Blocks can nest.

    >>> with gpumagic.measure(budget="2GiB") as measured:
    ...     spectrum = cupy.fft.fft(signal)
    >>> measured.report.gpus[0].peak_live_bytes

    The keywords mirror the flags of ``%%gpumem``. A block that raises still gets its report.
    One that does not, but peaks above `budget`, raises `BudgetExceeded` at its end.
    """
    caller = sys._getframe(1)
    options = Options(this_machine().settings.top_or_default(top), lines, native, _checked_budget(budget))
    return _measuring(_namespace_of(caller), options, _source_at(caller))


@contextmanager
def _measuring(namespace: Namespace, options: Options, source: Source) -> Iterator[Measured]:
    machine, measured, inquiry = this_machine(), Measured(), None
    with warn_on_fault("start measuring"):
        inquiry = Inquiry(machine, namespace, options, source)
    try:
        yield measured
    finally:
        if inquiry:
            with warn_on_fault("finish measuring"):
                measured.report = inquiry.finish()
                place = f"{source.function}, {Path(source.filename).name}:{source.first_line}"
                machine.log.add(measured.report, place, None, machine.settings.history_length)
    if measured.report and (error := budget_error(measured.report)):
        raise error


def history() -> History:
    """The cells and `measure` blocks measured so far. `pandas.DataFrame(gpumagic.history())` loads them."""
    return this_machine().log.read()


def snapshot(*, top: int | None = None) -> Snapshot:
    """What holds GPU memory now. `top` is how many holders the text and HTML forms list."""
    machine = this_machine()
    top = machine.settings.top_or_default(top)
    return snapshot_of(machine, take_census(machine, _namespace_of(sys._getframe(1))), top)


def reset(
    *names: str,
    dry_run: bool = False,
    keep_traceback: bool = False,
    keep_outputs: bool = False,
    stack: bool = False,
    device: int | str | None = None,
    compact: bool = False,
    context: bool = False,
    force: bool = False,
) -> ResetReport:
    """Give back all GPU memory that can safely go, and also delete the global variables that are named.

    The keywords mirror the flags of ``%gpureset``. Raises `Refused` where no reset is safe.
    """
    if not all(isinstance(name, str) for name in names):
        raise BadArgument('give variables by name, as in reset("model"); nothing was freed')
    machine = this_machine()
    uuids = None if device is None else select_gpus(machine, device)
    request = Request(
        tuple(dict.fromkeys(names)), dry_run, keep_traceback, keep_outputs, stack, uuids, compact, context, force
    )
    with progress_in(_shell()) as progress:
        return run_reset(machine, _namespace_of(sys._getframe(1)), request, progress)


def park() -> ParkReport:
    """Leave the GPU entirely, now, keeping all state in host RAM. Raises `Refused` where that cannot be done.

    Until `resume`, any use of the GPU blocks. In IPython the next cell resumes by itself.
    """
    with progress_in(shell := _shell()) as progress:
        if shell is None:
            return run_park(this_machine(), _namespace_of(sys._getframe(1)), progress)
        from gpumagic._ipython.extension import load

        return load(shell).gate.park(progress)


def resume() -> ParkReport:
    """Come back to the GPU. Without room it raises `Refused`, stays parked, and can be called again."""
    with progress_in(_shell()) as progress:
        return run_resume(this_machine(), progress)
