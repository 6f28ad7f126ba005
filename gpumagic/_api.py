"""The Python interface, with or without IPython."""

import linecache
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from gpumagic._core.errors import BadArgument
from gpumagic._core.units import checked_reserve, checked_size
from gpumagic._dask.clients import check_measure, check_reset, checked_client
from gpumagic._freeing.plan import Request
from gpumagic._heap.roots import FunctionNamespace, Namespace, ScriptNamespace
from gpumagic._ipython.progress import progress_in
from gpumagic._ipython.spill_line import SpillLine
from gpumagic._moving.offload import checked_request, run_offload
from gpumagic._moving.parking.park import run_park, run_resume
from gpumagic._moving.spilling.block import spilling_within
from gpumagic._process.sites import Source
from gpumagic._profile.budgets import warn_if_unchecked
from gpumagic._profile.life_cycle import LifeCycle
from gpumagic._profile.profiler import Options, Profiler
from gpumagic._records.cluster import ClusterReport, ClusterReset, ClusterSnapshot
from gpumagic._records.history import History
from gpumagic._records.ledger import Snapshot
from gpumagic._records.moving import OffloadReport, ParkReport
from gpumagic._records.report import Report
from gpumagic._records.reset import ResetReport
from gpumagic._records.spill import SpillReport
from gpumagic._reset.run import run_reset, select_gpus
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.children import children_now
from gpumagic._snapshot.paths import type_name
from gpumagic._snapshot.take import snapshot_of, take_raw_snapshot

if TYPE_CHECKING:
    from distributed import Client

    from gpumagic._dask.cluster import Cluster

AnyReport = TypeVar("AnyReport", Report, ClusterReport, SpillReport)


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython.core.interactiveshell" in sys.modules else None


def _namespace_of(caller: FrameType) -> Namespace:
    shell = _shell()
    if shell is None:
        return FunctionNamespace(caller, ScriptNamespace(caller.f_globals))
    from gpumagic._ipython.namespace import ShellNamespace

    return FunctionNamespace(caller, ShellNamespace(shell))


def _cluster_of(client: object, caller: FrameType) -> "Cluster":
    checked = checked_client(client, "client")
    from gpumagic._dask.cluster import Cluster

    return Cluster(checked, _namespace_of(caller), this_runtime().settings)


class Measured(Generic[AnyReport]):
    """What `measure` and `spill` yield. `report` is None until the block has ended."""

    report: AnyReport | None = None

    def __repr__(self) -> str:
        return "<no report yet>" if self.report is None else repr(self.report)


def _source_at(caller: FrameType) -> Source:
    code = caller.f_code
    line = caller.f_lineno
    return Source(code.co_filename, code.co_name, linecache.getlines(code.co_filename, caller.f_globals), line, line)


@overload
def measure(
    *,
    top: int | None = ...,
    peak: bool = ...,
    lines: bool = ...,
    native: bool = ...,
    budget: int | str | None = ...,
    client: None = ...,
) -> AbstractContextManager[Measured[Report]]: ...
@overload
def measure(
    *, top: int | None = ..., budget: int | str | None = ..., client: "Client"
) -> AbstractContextManager[Measured[ClusterReport]]: ...
def measure(
    *,
    top: int | None = None,
    peak: bool = False,
    lines: bool = False,
    native: bool = False,
    budget: int | str | None = None,
    client: "Client | None" = None,
) -> AbstractContextManager[Measured[Report]] | AbstractContextManager[Measured[ClusterReport]]:
    """Measure what a block of code does to GPU memory. Blocks can nest.

    >>> with gpumagic.measure(budget="2GiB") as measured:
    ...     spectrum = cupy.fft.fft(signal)
    >>> measured.report.gpus[0].peak_live_bytes

    The keywords mirror the flags of ``%%gpumem``. A block that raises still gets its report.
    One that does not, but peaks above `budget`, raises `BudgetExceeded` at its end.
    A budget that cannot be checked, as without a GPU, gives a `RuntimeWarning`.
    With a Dask `client`, its workers are measured instead of this process.
    """
    caller = sys._getframe(1)
    runtime = this_runtime()
    source = _source_at(caller)
    size = None if budget is None else checked_size(budget, "budget")
    options = Options(runtime.settings.top_or_default(top), lines, native, size, peak=peak)
    measured = Measured[Any]()
    if client is not None:
        check_measure(lines=lines, native=native, peak=peak)
        start = partial(_cluster_of(client, caller).measure, options.top, options.budget)
        remote_life_cycle = LifeCycle(start, partial(setattr, measured, "report"), is_remote=True)
        return _measuring(remote_life_cycle, measured, source, size)

    def deliver(report: Report) -> None:
        measured.report = report
        place = f"{source.function}, {Path(source.filename).name}:{source.first_line}"
        runtime.log.add(report, place, None, runtime.settings.history_length)

    life_cycle = LifeCycle(partial(Profiler, runtime, _namespace_of(caller), options, source), deliver)
    return _measuring(life_cycle, measured, source, size)


@contextmanager
def _measuring(
    life_cycle: LifeCycle[Any], measured: Measured[Any], source: Source, budget: int | None
) -> Iterator[Measured[Any]]:
    with life_cycle.around():
        yield measured
    check = measured.report.budget if measured.report else None
    warn_if_unchecked(budget, check, source.filename, source.first_line)


def history() -> History:
    """List the cells and `measure` blocks measured so far. `pandas.DataFrame(gpumagic.history())` loads them."""
    return this_runtime().log.read()


@overload
def snapshot(*, top: int | None = ..., client: None = ...) -> Snapshot: ...
@overload
def snapshot(*, top: int | None = ..., client: "Client") -> ClusterSnapshot: ...
def snapshot(*, top: int | None = None, client: "Client | None" = None) -> Snapshot | ClusterSnapshot:
    """Find what holds GPU memory now, here or on a Dask `client`'s workers. `top` is how many holders are listed."""
    runtime = this_runtime()
    top = runtime.settings.top_or_default(top)
    if client is not None:
        return _cluster_of(client, sys._getframe(1)).snapshot(top)
    namespace = _namespace_of(sys._getframe(1))
    return snapshot_of(runtime, take_raw_snapshot(runtime, namespace), top, children_now(runtime, namespace))


@overload
def reset(
    *names: str,
    dry_run: bool = ...,
    keep_traceback: bool = ...,
    keep_outputs: bool = ...,
    stack: bool = ...,
    device: int | str | None = ...,
    compact: bool = ...,
    context: bool = ...,
    force: bool = ...,
    client: None = ...,
) -> ResetReport: ...
@overload
def reset(
    *, dry_run: bool = ..., stack: bool = ..., device: int | str | None = ..., client: "Client"
) -> ClusterReset: ...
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
    client: "Client | None" = None,
) -> ResetReport | ClusterReset:
    """Give back all GPU memory that can safely go, and also delete the global variables that are named.

    The keywords mirror the flags of ``%gpureset``. Raises `Refused` where no reset is safe.
    With a Dask `client`, its workers are reset instead of this process, and keep every task result.
    """
    if not all(isinstance(name, str) for name in names):
        raise BadArgument('give variables by name, as in reset("model"); nothing was freed')
    runtime = this_runtime()
    request = Request(tuple(dict.fromkeys(names)), dry_run, keep_traceback, keep_outputs, stack)
    request = replace(request, compact=compact, context=context, force=force)
    if client is not None:
        check_reset(request)
        return _cluster_of(client, sys._getframe(1)).reset(request, device)
    uuids = None if device is None else select_gpus(runtime, device)
    with progress_in(_shell()) as progress:
        return run_reset(runtime, _namespace_of(sys._getframe(1)), replace(request, uuids=uuids), progress)


def offload(*objects: object, all: bool = False, undo: bool = False, dry_run: bool = False) -> OffloadReport:
    """Keep the arrays of these objects in host RAM, where the GPU can still use them, more slowly.

    The keywords mirror the flags of ``%gpuoffload``. Raises `Refused` where nothing can move safely.
    """
    if any(isinstance(target, str) for target in objects):
        raise BadArgument("give the objects themselves, as in offload(model), and not their names")
    namespace = _namespace_of(sys._getframe(1))
    names = {id(root.values[0]): root.name for root in reversed(namespace.roots().entries)}
    targets = {
        names.get(id(target)) or f"{type_name(target)} (argument {position})": target
        for position, target in enumerate(objects, 1)
    }
    # The search for exports cannot see this tuple, and would take it for one.
    del objects
    with progress_in(_shell()) as progress:
        return run_offload(this_runtime(), namespace, checked_request(targets, all, undo, dry_run), progress)


def spill(size: int | str | None = None) -> AbstractContextManager[Measured[SpillReport]]:
    """Within a block, allocate in a reserve of host RAM when the GPU is full, instead of failing.

    >>> with gpumagic.spill("8GiB") as spilled:
    ...     train()

    Without a `size`, it takes a quarter of the free host RAM, and at most 16 GiB. One that does not fit raises
    `Refused`. It says when something spills, and `spilled.report` stays None if nothing did.
    """
    return _SpillBlock(_spilling(_namespace_of(sys._getframe(1)), checked_reserve(size)))


class _SpillBlock(AbstractContextManager[Measured[SpillReport]]):
    """What `spill` gives. It warns if it is never entered, since the other functions act at once."""

    def __init__(self, block: AbstractContextManager[Measured[SpillReport]]) -> None:
        self._block = block
        self._was_entered = False

    def __enter__(self) -> Measured[SpillReport]:
        self._was_entered = True
        return self._block.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._block.__exit__(*error)

    def __repr__(self) -> str:
        return "gpumagic.spill() acts only in a block: write `with gpumagic.spill():`"

    def __del__(self) -> None:
        if not self._was_entered:
            warnings.warn(repr(self), RuntimeWarning, stacklevel=2)


@contextmanager
def _spilling(namespace: Namespace, size: int | None) -> Iterator[Measured[SpillReport]]:
    measured = Measured[SpillReport]()
    line = SpillLine(_shell())

    with spilling_within(this_runtime(), namespace, size, line.show, partial(setattr, measured, "report")) as state:
        line.show_obstacles(state)
        yield measured


def park(*, offload: bool = False, force: bool = False) -> ParkReport:
    """Leave the GPU entirely, now, keeping all state in host RAM. Raises `Refused` where that cannot be done.

    With `offload`, the arrays are offloaded first, so that coming back needs only the context's room.
    With `force`, it parks although some values have no safety copy.
    Until `resume`, any use of the GPU blocks or fails. In IPython the next cell resumes by itself.
    """
    shell = _shell()
    with progress_in(shell) as progress:
        if shell is None:
            return run_park(this_runtime(), _namespace_of(sys._getframe(1)), progress, offload=offload, force=force)
        from gpumagic._ipython.extension import load

        return load(shell).session.auto_resume.park(progress, offload=offload, force=force)


def resume(*, wait: bool = False) -> ParkReport:
    """Come back to the GPU. Without room it raises `Refused` and stays parked, or with `wait` waits for room."""
    shell = _shell()
    with progress_in(shell) as progress:
        if shell is None:
            return run_resume(this_runtime(), _namespace_of(sys._getframe(1)), progress, wait=wait)
        from gpumagic._ipython.extension import load

        return load(shell).session.auto_resume.resume(progress, wait=wait)
