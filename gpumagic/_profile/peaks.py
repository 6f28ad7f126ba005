"""The highest that memory rose between two ledgers."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.interrupts import interrupts_held
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.tracing import in_order, levels_of
from gpumagic._libraries.watching import Activity, Detail, Locator, SiteEvent, Watch
from gpumagic._process.runtime import Runtime
from gpumagic._profile.sampler import ChildSamples, Sampler, Samples, draining
from gpumagic._records.devices import Gpu
from gpumagic._snapshot.counters import ProcessCounters

_ROUNDING_BYTES = 2 * 2**20


def is_within_rounding(difference: int, peak: int) -> bool:
    """Says whether the way in which allocators round their blocks can explain a difference between two figures."""
    return difference <= peak * 0.05 + _ROUNDING_BYTES


class Peak(NamedTuple):
    """The peak of one GPU's pools."""

    live_bytes: int
    exact: bool
    process_bytes: int
    allocated: bool
    events: Sequence[SiteEvent]  # in order, of the libraries that could give them all
    has_all_events: bool
    bound_bytes: int | None  # what the live bytes are proven not to have exceeded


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
        """Starts the watches. A `sampler` that is handed in goes on running afterwards."""
        self._runtime = runtime
        self._before = before
        ordinals = [
            gpu_counters.gpu.cuda_index for gpu_counters in before.gpus if gpu_counters.gpu.cuda_index is not None
        ]
        busy_libraries = {pool.library for gpu_counters in before.gpus for pool in gpu_counters.pools}
        # Two libraries' peaks need not fall together, so only their events give the peak of the sum.
        if detail is Detail.EXACT and len(busy_libraries) > 1:
            detail = Detail.SUM
        self._activities: dict[str, Mapping[int, Activity]] = {}
        self._draining = ExitStack()
        watches: list[Watch] = []

        def switch_events(are_needed: bool) -> None:
            with interrupts_held(), warn_on_fault("watch the libraries together"):
                for watch in watches:
                    watch.switch_events(are_needed)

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

        def keep_up() -> None:
            for watch in list(watches):
                # A watch that fails here finds its events incomplete at the end.
                with suppress(Exception):
                    watch.keep_up()

        with ExitStack() as stack:

            def start(library: Library) -> None:
                with runtime.sparing_captures():
                    watch = library.watch(ordinals, detail, locate)
                if watch:
                    self._running.callback(finish, library.name, watch)
                    watches.append(watch)
                    watch.control_events(switch_events)

            self._running = stack
            for library in runtime.libraries():
                start(library)
            if detail is not Detail.CHEAP:
                stack.enter_context(runtime.libraries.on_import(start))
            self._sampler = sampler or Sampler(runtime)
            self._samples = Samples(runtime, before, free_bytes)
            if sampler:
                stack.callback(self.pause_sampling)
            else:
                stack.callback(self._sampler.finish)
            if locate:
                self._draining.enter_context(draining(runtime, keep_up))
            self._running = stack.pop_all()

    def sample_children(self, children: ChildSamples) -> None:
        self._samples.children = children

    def resume_sampling(self) -> None:
        self._sampler.samples = self._samples

    def pause_sampling(self) -> bool:
        """Pauses the sampling, and says whether the driver's figure has stayed at or below its first reading."""
        self._sampler.samples = None
        sampled = self._samples.process_bytes
        return all(
            sampled[gpu_counters.gpu.uuid] <= (gpu_counters.process_bytes or 0) for gpu_counters in self._before.gpus
        )

    def stop(self) -> None:
        with self._running:
            self._draining.close()

    def peak(self, gpu: Gpu) -> Peak:
        before = self._before.of(gpu)
        start = before.needed_bytes if before else 0
        pools = before.pools if before else ()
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
            peak = max(
                activity.rise + sum(pool.needed_bytes for pool in pools if pool.library == name)
                for name, activity in moved.items()
            )
        allocated = not all_watched or any(activity.allocated for activity in moved.values())
        sampled_live = self._samples.live_bytes[gpu.uuid]
        sampled_process = self._samples.process_bytes[gpu.uuid]
        bound = None
        if exact:
            bound = peak
        elif all_watched and all(activity.bound is not None for activity in moved.values()):
            bound = start + sum(activity.bound or 0 for activity in moved.values())
        # A sample above that, by more than the allocators' rounding, shows that something went unwatched.
        if bound is not None and not is_within_rounding(sampled_live - bound, bound):
            exact = False
            bound = None
        return Peak(max(peak, sampled_live), exact, sampled_process, allocated, events, has_all_events, bound)
