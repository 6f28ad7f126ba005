"""Sets the variable before each run of a cell, measures the run, and restores the variable."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum
from numbers import Integral

from gpumagic._core.errors import BadArgument, Refused, warn_on_fault
from gpumagic._core.interrupts import interrupts_held
from gpumagic._core.units import format_size
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.readings import Layout, PoolRules
from gpumagic._libraries.watching import Detail
from gpumagic._process.runtime import Runtime
from gpumagic._profile.capacity import capacity, stuck_bytes
from gpumagic._profile.fit.search import MOST_RUNS, Search, first_value
from gpumagic._profile.fit.trials import Trials
from gpumagic._profile.life_cycle import Run
from gpumagic._profile.measurement import Measurement
from gpumagic._records.fit import Fit, Trial, Verdict
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Item, size_of_rows
from gpumagic._records.report import GpuReport
from gpumagic._snapshot.counters import GpuCounters
from gpumagic._snapshot.paths import type_name
from gpumagic._snapshot.take import take_raw_snapshot

_WORTH_A_RESET = 2**26


def _require_no_leftovers(runtime: Runtime, namespace: Namespace) -> None:
    """Refuses if the last traceback holds much. After an out-of-memory error, it has most of the room."""
    gc.collect()
    for ledger in take_raw_snapshot(runtime, namespace, quick=True).ledgers:
        size = size_of_rows(row for row in ledger.rows if row.kind == Kind.TRACEBACK)
        if size >= max(_WORTH_A_RESET, ledger.live_bytes // 10):
            raise Refused(
                f"the last traceback holds {format_size(size)}, which would make the answer too small. "
                "Run `%gpureset` first; the cell has not run"
            )


def _large_changes(report: GpuReport) -> tuple[Item, ...]:
    variables = (change for change in report.changes if change.kind == Kind.VARIABLE and change.delta_bytes)
    large = (change for change in variables if change.after_bytes * 20 > report.peak_live_bytes)
    return tuple(Item(change.name, change.after_bytes) for change in large)


def _busiest_pool(runtime: Runtime, counters: GpuCounters | None) -> tuple[PoolRules | None, Layout | None]:
    """Gives the rules and the layout of the pool that a run used most.

    After a run that began with empty caches, that is the one with the largest cache.
    """
    pools = counters.pools if counters else ()
    busiest = max(pools, key=lambda pool: pool.reserved_bytes - pool.live_bytes, default=None)
    for library in runtime.libraries():
        if busiest and library.name == busiest.library:
            rules = library.allocator.pool_rules()
            layout = busiest.layout() if rules and busiest.layout else None
            return rules, layout
    return None, None


class FitRuns(Run[Fit]):
    """The runs of a cell under `--fit`."""

    def __init__(
        self,
        runtime: Runtime,
        namespace: Namespace,
        variables: MutableMapping[str, object],
        name: str,
        budget: int | None,
        empty_caches: Callable[[], None],
    ) -> None:
        """Checks the variable, and empties the caches.

        Each run begins with empty caches, since blocks of another value's sizes would fragment the pool.
        """
        if name not in variables:
            raise BadArgument(f"--fit varies a variable that the cell reads, but there is none named {name}")
        original = variables[name]
        if not isinstance(original, Integral) or isinstance(original, bool | Enum):
            raise BadArgument(f"--fit tries whole numbers, but {name} is of type {type_name(original)}")
        _require_no_leftovers(runtime, namespace)
        self._runtime = runtime
        self._namespace = namespace
        self._variables = variables
        self._budget = budget
        with warn_on_fault("empty the caches"):
            empty_caches()
        self._original = original
        self._empty_caches = empty_caches
        self._fit = Fit(name, int(original), Verdict.UNKNOWN, runs=0)
        self._trials: dict[str, Trials] = defaultdict(Trials)  # by the GPU's UUID
        self._stuck_bytes: dict[str, list[int]] = defaultdict(list)  # likewise, after each run
        self._measurement: Measurement | None = None
        self._checks = ExitStack()

    def values(self) -> Iterator[int]:
        """Sets the variable to each value to try, and yields that. The caller runs the cell once for each."""
        value: int | None = first_value(self._fit.original_value)
        previous = None
        while value and self._fit.runs < MOST_RUNS:
            with interrupts_held(), warn_on_fault("start measuring"):
                self._checks.close()
                for library in self._runtime.libraries():
                    if library.training:
                        self._checks.enter_context(library.training.checking_indices())
                self._measurement = Measurement(
                    self._runtime, self._namespace, Detail.EVENTS, previous=previous, is_kept=False
                )
            if self._measurement is None:
                return
            self._fit = replace(self._fit, runs=self._fit.runs + 1, unfinished_value=value)
            self._variables[self._fit.name] = value
            yield value
            self._fit = replace(self._fit, unfinished_value=None)
            previous = self._measurement
            tried = value
            value = None  # so that a fault below ends the runs
            with interrupts_held(), warn_on_fault("measure a run"):
                value = self._note_run(previous, tried)
                self._empty_caches()

    def _note_run(self, measurement: Measurement, value: int) -> int | None:
        report = measurement.finish(top=0)
        self._measurement = None
        for gpu in report.gpus:
            start = gpu.before.live_bytes
            is_exact = gpu.peak_live_method == "exact"
            kept = gpu.after.live_bytes - start
            trial = Trial(value, start, gpu.peak_live_bytes, kept, report.seconds, is_exact, gpu.failed_allocations > 0)
            rules, layout = _busiest_pool(self._runtime, measurement.after.counters.of(gpu.gpu))
            self._trials[gpu.gpu.uuid].add(trial, measurement.peaks.peak(gpu.gpu).events, rules, layout)
        # Of several GPUs, the one that the cell uses most decides.
        busiest = max(report.gpus, key=lambda gpu: gpu.peak_live_bytes - gpu.before.live_bytes, default=None)
        counters = None if busiest is None else measurement.after.counters.of(busiest.gpu)
        if busiest is None or counters is None:
            self._fit = replace(self._fit, verdict=Verdict.NO_GPU, no_gpu_reason=report.no_gpu_reason)
            return None
        trials = self._trials[busiest.gpu.uuid]
        self._fit = replace(self._fit, gpu=busiest.gpu, trials=tuple(trials.all), left=_large_changes(busiest))
        if trials.piles_up and self._fit.left:
            self._fit = replace(self._fit, verdict=Verdict.PILES_UP, value=None, needed_bytes=None, formula=())
            return None
        # The gaps around what a run keeps are part of its fragmentation, and must not count twice.
        stuck = self._stuck_bytes[busiest.gpu.uuid]
        stuck.append(stuck_bytes(busiest.after))
        most = capacity(self._runtime, measurement.before.counters.of(busiest.gpu), counters, busiest.after, min(stuck))
        if most is None:
            return None
        search = Search(trials.all, self._fit.original_value, most, self._budget, trials.moments())
        needed = search.best or next(iter(search.points), None)
        self._fit = replace(
            self._fit,
            verdict=search.verdict(),
            value=search.best.value if search.best else None,
            needed_bytes=needed.size if needed and not needed.trial.ran_out else None,
            limit_bytes=search.limit,
            is_budget=search.is_budget,
            formula=search.formula(),
            fragmentation_bytes=needed.trial.fragmentation_bytes if needed else 0,
        )
        return search.next_value()

    def finish(self, succeeded: bool) -> Fit:
        self.abandon()
        return self._fit

    def abandon(self) -> None:
        self._variables[self._fit.name] = self._original
        self._checks.close()
        measurement = self._measurement
        if measurement:
            self._measurement = None
            measurement.abandon()
