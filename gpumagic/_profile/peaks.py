"""The highest that memory rose between two ledgers."""

import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from gpumagic._device.protocols import CudaError
from gpumagic._errors import warn_on_fault
from gpumagic._interrupts import interrupts_held
from gpumagic._libraries.protocol import Activity, Detail, Library, Locator, SiteEvent, Watch
from gpumagic._libraries.tracing import in_order, levels_of
from gpumagic._records.devices import Gpu
from gpumagic._snapshot.counters import ProcessCounters, read_counters_in_background
from gpumagic._snapshot.runtime import Runtime

_ROUNDING_BYTES = 2 * 2**20
_FULL_READING_EVERY = 25  # samples, in case the cell has begun to use another GPU or allocator


def is_within_rounding(difference: int, peak: int) -> bool:
    """Whether the way in which allocators round their blocks can explain a difference between two figures."""
    return difference <= peak * 0.05 + _ROUNDING_BYTES


class Sampler(threading.Thread):
    """A thread that samples what no library counts: the driver's figure, and the sum over several libraries.

    It starts when it is made, and samples while `is_wanted`. Its peaks are by the GPU's UUID.
    """

    def __init__(self, runtime: Runtime, slowness: int = 1) -> None:
        super().__init__(name="gpumagic sampler", daemon=True)
        self._runtime, self._slowness = runtime, slowness
        self.is_wanted = False
        self._skipped = 0
        # Not an Event, whose own lock a forked child may inherit as held.
        self._done: SimpleQueue[None] = SimpleQueue()
        self.begin_with(ProcessCounters(()), [])
        self.start()

    def begin_with(self, counters: ProcessCounters, free_bytes: list[int]) -> None:
        """Forgets the peaks. These readings spare it a first one of its own."""
        self._last, self._totals = counters, free_bytes
        self.process_bytes: Counter[str] = Counter()
        self.live_bytes: Counter[str] = Counter()

    def run(self) -> None:
        while not self._is_done(self._runtime.settings.sample_interval * self._slowness):
            # A reading can fail while the cell changes what is being read. The next one may not.
            with suppress(Exception):
                if self.is_wanted and self._may_have_moved():
                    self._sample()

    def _may_have_moved(self) -> bool:
        """The driver holds back the cell's CUDA calls for as long as it lists the processes."""
        self._skipped = (self._skipped + 1) % _FULL_READING_EVERY
        if not (self._last.gpus and all(pool.has_exact_peak for one in self._last.gpus for pool in one.pools)):
            return True
        before, self._totals = self._totals, []
        with self._runtime.exclusive, suppress(CudaError):
            driver = self._runtime.driver  # only now, since parking replaces it while it has the lock
            self._totals = list(map(driver.free_bytes, driver.contexts()))
        return not (self._totals and self._skipped) or self._totals != before

    def _sample(self) -> None:
        # Taken first, so that a reading which straddles `begin_with` is forgotten too.
        process, live = self.process_bytes, self.live_bytes
        self._last = read_counters_in_background(self._runtime)
        for gpu_counters in self._last.gpus:
            uuid = gpu_counters.gpu.uuid
            process[uuid] = max(process[uuid], gpu_counters.process_bytes or 0)
            live[uuid] = max(live[uuid], gpu_counters.live_bytes)

    def _is_done(self, seconds: float) -> bool:
        try:
            self._done.get(timeout=seconds)
        except Empty:
            return False
        return True

    def finish(self) -> None:
        self._done.put(None)
        self.join(timeout=1)


class Peak(NamedTuple):
    """The peak of one GPU's pools."""

    live_bytes: int
    exact: bool
    process_bytes: int
    allocated: bool
    events: Sequence[SiteEvent]  # in order, of the libraries that could give them all
    has_all_events: bool


class PeakWatch:
    """The libraries' watches and the sampler, for one measurement."""

    def __init__(
        self,
        runtime: Runtime,
        before: ProcessCounters,
        free_bytes: list[int],
        detail: Detail,
        locate: Locator | None,
        sampler: Sampler | None,
    ) -> None:
        """A `sampler` that is handed in goes on running afterwards."""
        self._runtime, self._before = runtime, before
        ordinals = [
            gpu_counters.gpu.cuda_index for gpu_counters in before.gpus if gpu_counters.gpu.cuda_index is not None
        ]
        busy = {pool.library for gpu_counters in before.gpus for pool in gpu_counters.pools}
        # Two libraries' peaks need not fall together, so only their events give the peak of the sum.
        if detail is Detail.EXACT and len(busy) > 1:
            detail = Detail.SUM
        self._activities: dict[str, Mapping[int, Activity]] = {}
        watches: list[Watch] = []

        def start_events() -> None:
            with interrupts_held(), warn_on_fault("watch the libraries together"):
                for watch in watches:
                    watch.start_events()

        def finish(name: str, watch: Watch) -> None:
            ordinals: Collection[int] = ()
            try:
                ordinals = runtime.driver.contexts().keys()
            finally:
                # Its hooks have to come out even if the driver has failed.
                with runtime.sparing_captures():
                    activities = watch.stop(ordinals)
                if activities is not None:
                    self._activities[name] = activities

        with ExitStack() as stack:

            def start(library: Library) -> None:
                with runtime.sparing_captures():
                    watch = library.watch(ordinals, detail, locate)
                if watch:
                    self._running.callback(finish, library.name, watch)
                    watches.append(watch)
                    watch.call_before_first_event(start_events)

            self._running = stack
            for library in runtime.libraries():
                start(library)
            if detail is not Detail.CHEAP:
                stack.enter_context(runtime.libraries.on_import(start))
            self._sampler = sampler or Sampler(runtime)
            self._sampler.begin_with(before, free_bytes)
            stack.callback(self.pause_sampling if sampler else self._sampler.finish)
            self._running = stack.pop_all()

    def resume_sampling(self) -> None:
        self._sampler.is_wanted = True

    def pause_sampling(self) -> bool:
        """Returns whether the driver's figure has stayed at or below its first reading."""
        self._sampler.is_wanted = False
        sampled = self._sampler.process_bytes
        return all(
            sampled[gpu_counters.gpu.uuid] <= (gpu_counters.process_bytes or 0) for gpu_counters in self._before.gpus
        )

    def stop(self) -> None:
        self._running.close()

    def peak(self, gpu: Gpu) -> Peak:
        before = self._before.of(gpu)
        start, pools = (before.live_bytes, before.pools) if before else (0, ())
        ordinal = -1 if gpu.cuda_index is None else gpu.cuda_index
        moved = {name: devices[ordinal] for name, devices in self._activities.items() if ordinal in devices}
        all_watched = ordinal >= 0 and len(self._activities) == len(self._runtime.libraries())
        exact = all_watched and all(activity.exact for activity in moved.values())
        traces = [activity.events for activity in moved.values() if activity.events is not None]
        events = in_order(traces)
        has_all_events = all_watched and len(traces) == len(moved)
        if len(moved) <= 1:
            peak = start + sum(activity.rise for activity in moved.values())
        elif has_all_events:
            peak = max(levels_of(events, start))
        else:
            exact = False
            peak = max(a.rise + sum(p.live_bytes for p in pools if p.library == name) for name, a in moved.items())
        allocated = not all_watched or any(activity.allocated for activity in moved.values())
        live, process = self._sampler.live_bytes[gpu.uuid], self._sampler.process_bytes[gpu.uuid]
        # A sample above the peak, by more than the allocators' rounding, shows that something went unwatched.
        exact = exact and is_within_rounding(live - peak, peak)
        return Peak(max(peak, live), exact, process, allocated, events, has_all_events)
