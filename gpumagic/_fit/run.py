"""The trials of a cell under `--fit`, from saving the state to putting it back for the last time."""

from collections.abc import Collection, Iterator, MutableMapping
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from traceback import clear_frames
from typing import Any

from gpumagic._core.errors import GpuMagicError, Refused, warn_on_fault, without_frames
from gpumagic._core.interrupts import holds_interrupts, interrupts_held, uninterrupted
from gpumagic._fit.room import MARGIN, Room, empty_caches
from gpumagic._fit.search import Search
from gpumagic._fit.state import SavedState
from gpumagic._fit.target import Target
from gpumagic._fit.trial import OLD, EnoughSteps, RunningTrial
from gpumagic._freeing.checks import failed_gpus, libraries_with_graphs, refuse_beside, require_working_cuda
from gpumagic._heap.roots import Namespace
from gpumagic._moving.spilling.switch import paused
from gpumagic._moving.transfer import failing_as
from gpumagic._oom.diagnose import find_failed_allocation
from gpumagic._oom.failed_call import with_causes
from gpumagic._oom.tracebacks import collect_garbage, drop_out_of_memory_traceback
from gpumagic._process.runtime import Progress, Runtime
from gpumagic._process.threads import working_threads
from gpumagic._profile.life_cycle import Run
from gpumagic._profile.measurement import Measurement, QuickMeasurement
from gpumagic._records.fit import Fit, Trial, Verdict
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger, size_of_rows
from gpumagic._records.messages import Message
from gpumagic._records.report import Report
from gpumagic._snapshot.counters import read_counters
from gpumagic._wording import fit_notes

_WORTH_NAMING = 0.05  # of the limit


def _what_takes_room(trial: Trial, ledger: Ledger, room: Room, made_names: Collection[str]) -> Iterator[Message]:
    least = (room.limit_bytes or 0) * _WORTH_NAMING
    leftovers = [row for row in ledger.rows if row.kind in (Kind.OUTPUT, Kind.TRACEBACK)]
    if size_of_rows(leftovers) > least:
        yield fit_notes.leftovers_take_room([row.name for row in leftovers], size_of_rows(leftovers))
    old = [row for row in ledger.rows if row.name.startswith(OLD)]
    if size_of_rows(old) > least:
        yield fit_notes.old_values_take_room([row.name.removeprefix(OLD) for row in old], size_of_rows(old))
    results = [row for row in ledger.rows if row.kind == Kind.VARIABLE and row.name in made_names]
    # With a lower peak, a run has let go of the last one's results before it made its own.
    may_be_doubled = 2 * size_of_rows(results) <= (trial.peak_bytes or 0) - trial.start_bytes
    if size_of_rows(results) > least and may_be_doubled and not trial.was_cut_short:
        yield fit_notes.results_take_room([row.name for row in results], size_of_rows(results))
    if room.others_bytes:
        yield fit_notes.left_for_others(room.others_bytes)


class FitRun(Run[Fit]):
    """The search for one cell. For each of `values()`, the caller runs the cell inside `with` this object."""

    def __init__(
        self, runtime: Runtime, namespace: Namespace, target: Target, values: range, budget: int | None
    ) -> None:
        self._runtime = runtime
        self._namespace = namespace
        self._target = target
        self._values = values
        self._budget = budget
        self._fit = Fit(target.name, target.original_value, Verdict.UNKNOWN, runs=0)
        self._search = Search((), values, target.original_value, None)
        self._state: SavedState | None = None
        self._pause = ExitStack()  # of spilling, under which every value would fit
        self._has_graphs = False
        self._has_changed_state = False
        self._running: RunningTrial | None = None
        self._result: object = None
        self._error: BaseException | None = None
        self._room_notes: tuple[Message, ...] = ()
        self.measurement: Measurement | None = None  # of the whole cell
        self.report: Report | None = None
        self.loss: GpuMagicError | None = None  # why not all is as it was

    @holds_interrupts
    def prepare(self, variables: MutableMapping[str, Any], cell: str, progress: Progress) -> None:
        """Makes room, and saves the state. Raises `Refused` if that could not be put back."""
        runtime = self._runtime
        refuse_beside(working_threads(runtime), "put the arrays back after each trial")
        require_working_cuda(runtime, wait=True)
        self._pause.enter_context(paused(runtime))
        with warn_on_fault("start measuring"):
            self.measurement = QuickMeasurement(runtime, self._namespace)
        if drop_out_of_memory_traceback(runtime, self._namespace):
            self._fit = replace(self._fit, notes=(fit_notes.TRACEBACK_DROPPED,))
        else:
            collect_garbage(runtime)
        # A graph that a trial makes goes with that trial's variables.
        self._has_graphs = bool(libraries_with_graphs(runtime))
        if not self._has_graphs:
            empty_caches(runtime)
        self._state = SavedState(runtime, self._namespace, variables, cell, progress)

    def values(self) -> Iterator[int]:
        """Yields the value of each run of the cell."""
        value = self._search.next_value()
        while value is not None and self._begin_trial(value):
            while self._running and not self._running.is_over:
                yield value
            value = self._end_trial()

    @holds_interrupts
    def _begin_trial(self, value: int) -> bool:
        with warn_on_fault("start a trial"):
            # Nothing is left to try below the smallest value, so that may take all.
            margin = MARGIN if value > self._values[0] else 0
            self._running = RunningTrial(self._runtime, self._namespace, self._old_values, value, margin)
            self._fit = replace(self._fit, runs=self._fit.runs + 1, unfinished_value=value)
            self._has_changed_state = True
            return True
        return False

    def _old_values(self) -> dict[str, object]:
        return self._state.replaced_values() if self._state else {}

    def __enter__(self) -> None:
        assert self._running
        assert self._fit.unfinished_value
        self._target.set(self._fit.unfinished_value)
        self._running.begin_run()

    def keep(self, result: object) -> None:
        """Keeps the value of the cell's last line until the run ends, since JAX puts an error in its results."""
        self._result = result

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> bool:
        assert self._running
        try:
            if error is not None:
                return self._is_outcome(self._running, error)
            try:
                self._running.end_run()
            except Exception as late_error:
                if not self._is_outcome(self._running, late_error):
                    raise
            return False
        finally:
            self._result = None

    def _is_outcome(self, trial: RunningTrial, error: BaseException) -> bool:
        """Ends the trial if the error is its outcome, and says so. Any other error ends the search."""
        if self._cuda_fault():
            # At once, since freeing a pinned tensor would now abort the process.
            self._put_back()
            return False
        self._error = error
        if isinstance(error, Exception):
            self._note_error(trial, error)
        is_outcome = trial.is_over and isinstance(error, Exception | EnoughSteps)
        if is_outcome:
            self._release_error()
        return is_outcome

    def _release_error(self) -> None:
        """Frees what the frames of the trial's error hold. One that ends the search needs them until it is shown."""
        error, self._error = self._error, None
        for cause in with_causes(error):
            clear_frames(cause.__traceback__)

    def _note_error(self, trial: RunningTrial, error: Exception) -> None:
        failed = find_failed_allocation(self._runtime, error)
        if failed:
            trial.run_out()
            if self._search.best is None:
                with warn_on_fault("explain the error"):
                    self._fit = replace(self._fit, diagnosis=trial.diagnose(error, failed))
        # Any other error with the user's own value is the cell's fault, and not the value's.
        elif self._fit.trials and not trial.is_over:
            trial.fail(error)

    def _cuda_fault(self) -> str:
        try:
            return next((counters.fault for counters in failed_gpus(self._runtime, wait=True)), "")
        except Refused:
            return ""

    def _end_trial(self) -> int | None:
        """Notes the trial, puts the state back, and gives the next value."""
        value = None
        with interrupts_held():
            with warn_on_fault("measure a trial"):
                value = self._note_trial()
            self._put_back()
        return None if self.loss else value

    def _note_trial(self) -> int | None:
        assert self._running
        trial, gpu, room = self._running.finish(self._budget)
        self._fit = replace(self._fit, unfinished_value=None)
        has_allocated = trial.seconds is None or (trial.peak_bytes or 0) > trial.start_bytes
        if self._running.has_used_children and not has_allocated:
            self._fit = replace(self._fit, verdict=Verdict.IN_A_CHILD, trials=(), value=None, formula=())
            return None
        if gpu is None and not trial.ran_out:
            reason = read_counters(self._runtime).no_gpu_reason
            self._fit = replace(self._fit, verdict=Verdict.NO_GPU, no_gpu_reason=reason)
            return None
        trials = (*self._fit.trials, trial)
        self._search = Search(trials, self._values, self._fit.original_value, room.goal)
        self._fit = replace(self._fit, trials=trials, verdict=self._search.verdict(), formula=self._search.formula())
        if gpu and (self._search.best is trial or self._search.best is None):
            self._note_answer(trial, gpu.after, room)
        return self._search.next_value()

    def _note_answer(self, trial: Trial, ledger: Ledger, room: Room) -> None:
        assert self._state
        self._room_notes = tuple(_what_takes_room(trial, ledger, room, self._state.made_names()))
        smallest = min(self._fit.trials, key=attrgetter("value"))
        shown = trial if trial.fits else smallest
        self._fit = replace(
            self._fit,
            gpu=ledger.gpu,
            value=trial.value if trial.fits else None,
            needed_bytes=None if shown.ran_out else shown.peak_bytes,
            limit_bytes=room.limit_bytes,
            is_budget=room.is_budget,
            margin_bytes=room.margin_bytes,
        )

    def _put_back(self) -> None:
        running, self._running = self._running, None
        if running:
            with warn_on_fault("end a trial"):
                running.abandon()
        if not (self._state and self._has_changed_state):
            return
        self._has_changed_state = False
        with uninterrupted():
            fault = self._cuda_fault()
            try:
                with failing_as("--fit could not put everything back: {}"):
                    self._restore(self._state, fault)
            except GpuMagicError as error:
                self.loss = self.loss or without_frames(error)

    def _restore(self, state: SavedState, fault: str) -> None:
        if fault:
            value = self._fit.unfinished_value or self._fit.trials[-1].value
            self.loss = GpuMagicError(fit_notes.cuda_failed(self._fit.name, value, fault, is_rescued=state.rescue()))
            self._target.put_back()
            return
        self._release_error()
        # A magic within the cell may have shown the trial's error, and kept it.
        drop_out_of_memory_traceback(self._runtime, self._namespace)
        try:
            state.put_back()
        finally:
            self._target.put_back()
        for ordinal in self._runtime.driver.contexts():
            self._runtime.driver.synchronize(ordinal)
        collect_garbage(self._runtime)
        if not self._has_graphs:
            empty_caches(self._runtime)

    def finish(self, succeeded: bool) -> Fit | None:
        self._put_back()
        if self._state is None:
            return None
        fit = self._fit
        notes = [*fit.notes, *self._room_notes]
        if not self.loss:
            notes += [fit_notes.state_is_back(fit.name, fit.original_value), *self._state.gaps()]
        self._state = None
        if self.measurement:
            with warn_on_fault("finish measuring"):
                self.report = self.measurement.finish(top=0)
        if fit.verdict is Verdict.PILES_UP:
            fit = replace(fit, value=None, needed_bytes=None, formula=())
        if fit.verdict is not Verdict.NOTHING_FITS:
            fit = replace(fit, diagnosis=None)
        return replace(fit, notes=tuple(notes))

    @holds_interrupts
    def abandon(self) -> None:
        with self._pause:
            self._put_back()
            self._state = None
            if self.measurement:
                self.measurement.abandon()
