"""One trial: three runs of the cell with one value, or one run as far as an optimiser's third step."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.interrupts import interrupts_held
from gpumagic._fit.room import Limits, Room
from gpumagic._heap.objects import all_instances
from gpumagic._heap.roots import Namespace, Root, Roots
from gpumagic._libraries.fitting import OUT_OF_RANGE
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import FailedAllocation, message_of
from gpumagic._oom.diagnose import diagnose
from gpumagic._process.runtime import Runtime
from gpumagic._profile.measurement import QuickMeasurement
from gpumagic._profile.sampler import ChildSamples
from gpumagic._records.explanations import OutOfMemory
from gpumagic._records.fit import Trial
from gpumagic._records.kinds import Kind
from gpumagic._records.report import GpuReport
from gpumagic._snapshot.counters import read_counters

REPEATS = 3
_MOST_STEPS = 12  # while another optimiser may still come
OLD = "the old "
_LONGEST_ERROR = 200
OldValues = Callable[[], Mapping[str, object]]  # gives those of the variables that the trial has replaced


class EnoughSteps(BaseException):
    """Ends a run of the cell. It is no `Exception`, so that a training loop's own handlers let it through."""


class _TrialNamespace:
    """The user's variables, with the old values that are kept to be put back, and the trial's error."""

    def __init__(self, namespace: Namespace, old_values: OldValues) -> None:
        self._namespace = namespace
        self._old_values = old_values
        self.error: BaseException | None = None

    def roots(self) -> Roots:
        roots = self._namespace.roots()
        added = [Root(OLD + name, (value,)) for name, value in self._old_values().items()]
        if self.error:
            added.append(Root("the trial's traceback", (self.error,), Kind.TRACEBACK))
        return replace(roots, entries=[*roots.entries, *added])

    def can_delete(self, name: str) -> bool:
        return self._namespace.can_delete(name)

    def drop(self, kind: Kind, names: Collection[str]) -> None:
        self._namespace.drop(kind, names)


def _describe_error(error: BaseException) -> str:
    message = message_of(error).strip().partition("\n")[0][:_LONGEST_ERROR]
    return f"{type(error).__name__}: {message}".removesuffix(": ")


class RunningTrial:
    """The guards, the limits and the measurement of one trial. It starts when it is made."""

    def __init__(
        self, runtime: Runtime, namespace: Namespace, old_values: OldValues, value: int, margin: float
    ) -> None:
        self._runtime = runtime
        self._namespace = _TrialNamespace(namespace, old_values)
        self._trial = Trial(value, fits=False, start_bytes=0)
        self.is_over = False
        self._steps = Counter[int]()  # of this run, by optimiser
        self._live_after_runs: list[int] = []
        self._is_warm = False
        self._run_started = self._step_started = 0.0
        self._children: list[ChildSamples] = []  # of each measurement
        with ExitStack() as self._hooks:
            self._measurement = self._new_measurement()
            self._hooks.callback(lambda: self._measurement.abandon())
            self._before = self._measurement.before
            self._limits = Limits(runtime, self._before, margin)
            self._guards = self._hooks.enter_context(ExitStack())
            self._guards.enter_context(self._limits.applied())
            for library in runtime.libraries():
                self._guard(library)
            self._guards.enter_context(runtime.libraries.on_import(self._guard))
            self._hooks = self._hooks.pop_all()

    def _new_measurement(self) -> QuickMeasurement:
        measurement = QuickMeasurement(self._runtime, self._namespace)
        children = ChildSamples(self._runtime)
        measurement.peaks.sample_children(children)
        self._children.append(children)
        return measurement

    def _guard(self, library: Library) -> None:
        self._guards.enter_context(library.fitting.guard(partial(self._stepped, library)))

    def begin_run(self) -> None:
        self._steps.clear()
        self._run_started = time.perf_counter()

    def _wait(self) -> None:
        for library in self._runtime.libraries():
            library.fitting.wait()
        for ordinal in self._runtime.driver.contexts():
            self._runtime.driver.synchronize(ordinal)

    def _warm_up(self) -> None:
        """Measures from here on, the first time. cuDNN and compilers try out what they will never use again."""
        if not self._is_warm:
            self._is_warm = True
            with interrupts_held(), warn_on_fault("measure a trial"):
                self._measurement.abandon()
                self._measurement = self._new_measurement()

    def _stepped(self, library: Library, optimiser: object) -> None:
        self._steps[id(optimiser)] += 1
        steps = self._steps[id(optimiser)]
        if steps < max(self._steps.values()):
            return
        self._wait()
        seconds = time.perf_counter() - self._step_started
        if steps >= _MOST_STEPS or (steps >= REPEATS and not self._waits_for_others(library, optimiser)):
            if not self.is_over:
                self._end(seconds=seconds, was_cut_short=True)
            raise EnoughSteps
        self._warm_up()
        self._step_started = time.perf_counter()

    def _waits_for_others(self, library: Library, optimiser: object) -> bool:
        """Says whether an optimiser of other weights has yet to step twice, as a GAN's generator may."""
        training = library.training
        if training is None:
            return False
        own = set(map(id, training.weights_in([optimiser])))
        for other in all_instances([training.optimiser_type]):
            weights = training.weights_in([other])
            if weights and own.isdisjoint(map(id, weights)) and self._steps[id(other)] < REPEATS - 1:
                return True
        return False

    def end_run(self) -> None:
        """Waits for the run's work. That raises any error which the work has had meanwhile."""
        self._wait()
        seconds = time.perf_counter() - self._run_started
        self._live_after_runs.append(sum(counters.live_bytes for counters in read_counters(self._runtime).gpus))
        if len(self._live_after_runs) < REPEATS:
            self._warm_up()
        elif not self.is_over:
            growth = min(later - earlier for earlier, later in pairwise(self._live_after_runs))
            self._end(seconds=seconds, growth_bytes=max(0, growth))

    def run_out(self) -> None:
        self._end(ran_out=True)

    def fail(self, error: Exception) -> None:
        description = _describe_error(error)
        # TorchScript and a DataLoader's workers pass an error on inside their own.
        is_index = isinstance(error, IndexError) or OUT_OF_RANGE in message_of(error)
        self._end(error=description, is_out_of_range=is_index)

    def _end(self, **fields: object) -> None:
        self.is_over = True
        self._trial = replace(self._trial, **fields)  # type: ignore[arg-type]

    def diagnose(self, error: BaseException, failed: FailedAllocation) -> OutOfMemory:
        """Explains an out-of-memory error, as if the pool had only the user's own limit."""
        key = failed.library, failed.ordinal or 0
        failed = failed._replace(limit_bytes=self._limits.users_limits.get(key, failed.limit_bytes))
        self._namespace.error = error
        try:
            return diagnose(self._runtime, self._namespace, error, failed, is_trial=True)
        finally:
            self._namespace.error = None

    def finish(self, budget: int | None) -> tuple[Trial, GpuReport | None, Room]:
        """Takes the guards out. Gives the trial with the report and the room of the GPU that it used most."""
        with self._hooks:
            self._guards.close()
            report = self._measurement.finish(top=0)
        starts = {ledger.gpu.uuid: ledger.needed_bytes for ledger in self._before.ledgers}
        gpu = max(report.gpus, key=lambda gpu: gpu.peak_live_bytes - starts.get(gpu.gpu.uuid, 0), default=None)
        if gpu is None:
            return self._trial, None, Room()
        room = self._limits.room(self._measurement.after, gpu.after, budget)
        start = starts.get(gpu.gpu.uuid, 0)
        uncounted = 0 if room.is_budget else gpu.after.spilled_bytes
        trial = replace(self._trial, start_bytes=start - uncounted, kept_bytes=gpu.after.needed_bytes - start)
        if trial.seconds is None:
            return trial, gpu, room
        ran_out = any(other.failed_allocations for other in report.gpus)
        peak = gpu.peak_live_bytes - uncounted
        is_within_goal = room.goal is None or peak <= room.goal
        children_bytes = self._children[-1].peak_bytes
        are_children_within = budget is None or children_bytes <= budget
        trial = replace(
            trial,
            fits=is_within_goal and are_children_within and not ran_out,
            children_peak_bytes=children_bytes,
            ran_out=ran_out,
            peak_bytes=peak,
            is_exact=gpu.peak_live_method == "exact",
            peak_bound_bytes=None if gpu.peak_bound_bytes is None else gpu.peak_bound_bytes - uncounted,
        )
        return trial, gpu, room

    @property
    def has_used_children(self) -> bool:
        """Says whether child processes were seen to take or to free GPU memory."""
        return any(children.has_changed for children in self._children)

    def abandon(self) -> None:
        self._hooks.close()
