"""Sets the variable before each run of a cell, measures the run, and restores the variable."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from dataclasses import replace

from gpumagic._errors import BadArgument, warn_on_fault
from gpumagic._heap.roots import Namespace
from gpumagic._interrupts import interrupts_held
from gpumagic._libraries.protocol import Detail
from gpumagic._profile.capacity import capacity
from gpumagic._profile.fit.search import MOST_RUNS, Search, first_value
from gpumagic._profile.life_cycle import Run
from gpumagic._profile.measurement import Measurement
from gpumagic._records.fit import Fit, Trial, Verdict
from gpumagic._snapshot.paths import type_name
from gpumagic._snapshot.runtime import Runtime


class FitRuns(Run[Fit]):
    """The runs of a cell under `--fit`."""

    def __init__(
        self,
        runtime: Runtime,
        namespace: Namespace,
        variables: MutableMapping[str, object],
        name: str,
        budget: int | None,
    ) -> None:
        if name not in variables:
            raise BadArgument(f"--fit varies a variable that the cell reads, but there is none named {name}")
        if type(original := variables[name]) is not int:
            raise BadArgument(f"--fit tries whole numbers, but {name} is of type {type_name(original)}")
        self._runtime, self._namespace, self._variables, self._budget = runtime, namespace, variables, budget
        self._fit = Fit(name, original, Verdict.UNKNOWN, runs=0)
        self._trials: dict[str, list[Trial]] = defaultdict(list)  # by the GPU's UUID
        self._measurement: Measurement | None = None

    def values(self) -> Iterator[int]:
        """The caller runs the cell once for each."""
        value: int | None = first_value(self._fit.original_value)
        while value and self._fit.runs < MOST_RUNS:
            with interrupts_held(), warn_on_fault("start measuring"):
                self._measurement = Measurement(self._runtime, self._namespace, Detail.EXACT)
            if self._measurement is None:
                return
            self._variables[self._fit.name], self._fit = value, replace(self._fit, runs=self._fit.runs + 1)
            yield value
            tried, value = value, None
            with interrupts_held(), warn_on_fault("measure a run"):
                value = self._note_run(self._measurement, tried)

    def _note_run(self, measurement: Measurement, value: int) -> int | None:
        report, self._measurement = measurement.finish(top=0), None
        for one in report.gpus:
            start, is_exact = one.before.live_bytes, one.peak_live_method == "exact"
            kept = one.after.live_bytes - start
            self._trials[one.gpu.uuid].append(Trial(value, start, one.peak_live_bytes, kept, report.seconds, is_exact))
        # Of several GPUs, the one that the cell uses most decides.
        busiest = max(report.gpus, key=lambda one: one.peak_live_bytes - one.before.live_bytes, default=None)
        if busiest is None or (counters := measurement.after.counters.of(busiest.gpu)) is None:
            self._fit = replace(self._fit, verdict=Verdict.NO_GPU, no_gpu_reason=report.no_gpu_reason)
            return None
        trials = self._trials[busiest.gpu.uuid]
        self._fit = replace(self._fit, gpu=busiest.gpu, trials=tuple(trials))
        most = capacity(self._runtime, measurement.before.counters.of(busiest.gpu), counters, busiest.after)
        if most is None:
            return None
        search = Search(trials, self._fit.original_value, most, self._budget)
        needed = search.best or next(iter(search.points), None)
        self._fit = replace(
            self._fit,
            verdict=search.verdict(),
            value=search.best.value if search.best else None,
            needed_bytes=needed.size if needed else None,
            limit_bytes=search.limit,
            is_budget=search.is_budget,
            formula=search.formula(),
        )
        return search.next_value()

    def finish(self, succeeded: bool) -> Fit:
        self.abandon()
        return self._fit

    def abandon(self) -> None:
        self._variables[self._fit.name] = self._fit.original_value
        if measurement := self._measurement:
            self._measurement = None
            measurement.abandon()
