"""Follows PyTorch's live bytes through its own peak counter, which costs nothing for each operation.

If the cell resets the counters, they are read just before and just after. Events come from the allocator's history.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from inspect import unwrap
from typing import Any

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.patching import around_calls, replaced
from gpumagic._heap.objects import collector_paused
from gpumagic._libraries.torch.allocator import count_of_events, has_counters, is_native
from gpumagic._libraries.torch.history import AllocatorHistory, HistoryTracer, Stacks, events_in
from gpumagic._libraries.tracing import MAX_EVENTS, levels_of
from gpumagic._libraries.watching import Activity, Detail, Locator, SiteEvent, Watch

_READERS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
PEAK_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
_RESETS = (*PEAK_RESETS, "_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats")
_CACHING_SWITCH = "_cuda_cudaCachingAllocator_enable"
_UNUSED = dict.fromkeys(("current", "peak", "allocated", "freed", "events", "frees"), 0)


def _raise_peaks(counters: dict[str, Any], earlier: dict[str, Any]) -> None:
    if "peak" in counters:
        counters["peak"] = max(counters["peak"], earlier["peak"])
        return
    for name, part in counters.items():
        if type(part) is dict and name in earlier:
            _raise_peaks(part, earlier[name])


class PeakCounters:
    """Restarts the counters for a measurement, while the user goes on reading what they would have read.

    A counter cannot be set. So the earlier peaks are merged into every reading, until the user resets them too.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._earlier: dict[object, dict[str, Any]] = {}  # by device
        self._patches = ExitStack()
        self._read_plainly: Callable[[int], Any] | None = None

    def read(self, ordinal: int) -> Any:
        """Reads a device's counters, with the peaks since the last restart."""
        read = self._read_plainly or self._torch.cuda.memory_stats_as_nested_dict
        return read(ordinal)

    def restart(self, ordinal: int) -> None:
        core = self._torch._C
        if not (hasattr(core, _READERS[0]) and hasattr(core, PEAK_RESETS[0])):
            return
        earlier = core._cuda_memoryStats(ordinal)
        core._cuda_resetPeakMemoryStats(ordinal)
        if not self._earlier:
            self._read_plainly = core._cuda_memoryStats
            for name in filter(partial(hasattr, core), _READERS):
                self._patches.enter_context(replaced(core, name, self._corrected(getattr(core, name))))
            for name in filter(partial(hasattr, core), PEAK_RESETS):
                self._patches.enter_context(around_calls(core, name, self._forget))
        self._earlier[ordinal] = earlier

    @contextmanager
    def leaving_out(self, ordinal: int) -> Iterator[None]:
        """Keeps what is allocated and freed within a block out of every peak."""
        self.restart(ordinal)
        try:
            yield
        finally:
            unwrap(self._torch._C._cuda_resetPeakMemoryStats)(ordinal)

    def _corrected(self, read: Callable[[int], Any]) -> Callable[[int], Any]:
        @wraps(read)
        def corrected(ordinal: int) -> Any:
            counters = read(ordinal)
            _raise_peaks(counters, self._earlier.get(ordinal, {}))
            return counters

        return corrected

    def _forget(self, ordinal: object = None) -> AbstractContextManager[None]:
        forgotten = self._earlier.pop(ordinal, None)
        if forgotten and not self._earlier:
            self._patches.close()
            self._read_plainly = None
        return nullcontext()


class _Tally:
    """What one device's counters have shown, over the stretches between the user's resets of them."""

    def __init__(self, counters: Mapping[str, int]) -> None:
        self.start = counters  # of the present stretch
        self._first_level = counters["current"]
        self.rise = self.event_count = self.free_count = 0
        self.earlier_events: list[SiteEvent] | None = []  # what stands for the time before the history began
        self.is_exact = True
        self.has_moved = False
        self.has_allocated = False
        self.most_rise: int | None = 0

    def add_stretch(self, end: Mapping[str, int], counts_allocations: bool) -> None:
        start = self.start
        # A peak from before the watch hides any lower one.
        is_own_peak = end["peak"] > start["peak"] or end["peak"] == start["peak"] <= self._first_level + self.rise
        # A peak that fell was reset by compiled code, and covers only the rest of the stretch.
        has_fallen = end["peak"] < start["peak"]
        seen = end["peak"] if is_own_peak or has_fallen else end["current"]
        self.rise = max(self.rise, seen - self._first_level)
        self.is_exact &= is_own_peak
        if has_fallen:
            self.most_rise = None
        elif self.most_rise is not None:
            self.most_rise = max(self.most_rise, end["peak"] - self._first_level)
        self.has_moved |= end != start or not counts_allocations
        self.has_allocated |= end["allocated"] != start["allocated"] or not counts_allocations
        self.event_count += end["events"] - start["events"]
        self.free_count += end["frees"] - start["frees"]
        self.start = end

    def begin_history(self) -> None:
        """Sums up the time before the history as a rise and a fall.

        For a joint peak, it is enough to know how high the level has been so far, and where it is now.
        """
        fall = self.start["current"] - self._first_level - self.rise
        self.earlier_events = [(0, 0, self.rise, None), (0, 0, fall, None)] if self.is_exact else None
        self.event_count = self.free_count = 0


class CounterWatch(Watch):
    """The `Watch` for PyTorch's caching allocator."""

    def __init__(
        self,
        torch: Any,
        peaks: PeakCounters,
        history: AllocatorHistory,
        ordinals: Collection[int],
        detail: Detail,
        locate: Locator | None,
    ) -> None:
        self._torch = torch
        self._peaks = peaks
        self._history = history
        self._locate = locate
        self._borrowed = False
        self._awaits_others = detail is Detail.SUM
        # Call stacks take too much host RAM to be left in the history until the end.
        self._reads_meanwhile = bool(locate) and detail is Detail.EVENTS
        self._tracer: HistoryTracer | None = None
        self._traced: dict[int, list[SiteEvent]] = defaultdict(list)
        needs_history = detail in (Detail.EVENTS, Detail.EVENTS_AT_END)
        self._tallies: dict[int, _Tally] = defaultdict(lambda: _Tally(_UNUSED))
        if self._has_counters():
            self._tallies.update({ordinal: _Tally(self._restarted(ordinal)) for ordinal in ordinals})
            if needs_history:
                self._borrow()
        elif needs_history and not torch.cuda.is_initialized():
            history.call_at_start(self._borrow)
        self._hooks = ExitStack()
        for name in filter(partial(hasattr, torch._C), _RESETS):
            self._hooks.enter_context(around_calls(torch._C, name, self._across_reset))
        self._was_caching_switched = False
        if hasattr(torch._C, _CACHING_SWITCH):
            self._hooks.enter_context(around_calls(torch._C, _CACHING_SWITCH, self._note_switch))

    def _counters(self, ordinal: int) -> Mapping[str, int]:
        counters = self._peaks.read(ordinal)
        counts = {"events": count_of_events(counters), "frees": counters["allocation"]["all"]["freed"]}
        return {**counters["allocated_bytes"]["all"], **counts}

    def _restarted(self, ordinal: int) -> Mapping[str, int]:
        counters = self._counters(ordinal)
        # The async backend's counters are the driver's, which other libraries read directly.
        if counters["peak"] == counters["current"] or not is_native(self._torch):
            return counters
        self._peaks.restart(ordinal)
        return self._counters(ordinal)

    def _note_switch(self, *_: object, **__: object) -> AbstractContextManager[None]:
        self._was_caching_switched = True
        return nullcontext()

    def _has_counters(self) -> bool:
        return bool(self._torch.cuda.is_initialized()) and has_counters(self._torch)

    def _borrow(self) -> None:
        if self._history.can_be_borrowed:
            self._history.borrow(Stacks.ALLOCATIONS if self._locate else Stacks.NONE)
            self._borrowed = True
            if self._reads_meanwhile and self._history.is_ours:
                self._tracer = HistoryTracer(self._torch, self._history, Stacks.ALLOCATIONS)

    def keep_up(self) -> None:
        if self._tracer and self._tracer.is_filling():
            self._take_from(self._tracer)

    def _take_from(self, tracer: HistoryTracer) -> None:
        for ordinal, events in tracer.take(self._locate or (lambda _: None)).items():
            self._traced[ordinal] += events
        if any(len(events) > MAX_EVENTS for events in self._traced.values()):
            tracer.is_complete = False
        if not tracer.is_complete:
            self._traced.clear()

    def _give_back(self) -> None:
        if self._tracer:
            self._tracer.stop()
        if self._borrowed:
            self._borrowed = False
            self._history.give_back()

    def switch_events(self, are_needed: bool) -> None:
        if not are_needed:
            self._give_back()
        elif self._awaits_others and self._has_counters():
            self._awaits_others = False
            self._borrow()
            if not self._borrowed:
                return
            for ordinal, tally in self._tallies.items():
                tally.add_stretch(self._counters(ordinal), counts_allocations=True)
                tally.begin_history()

    @contextmanager
    def _across_reset(self, ordinal: object = None, *_: object, **__: object) -> Iterator[None]:
        if not (type(ordinal) is int and self._has_counters() and 0 <= ordinal < self._torch.cuda.device_count()):
            yield
            return
        tally = self._tallies[ordinal]
        with warn_on_fault("watch PyTorch"):
            tally.add_stretch(self._counters(ordinal), is_native(self._torch))
        try:
            yield
        finally:
            with warn_on_fault("watch PyTorch"):
                tally.start = self._counters(ordinal)

    def stop(self, ordinals: Collection[int]) -> Mapping[int, Activity] | None:
        self._awaits_others = False
        self._hooks.close()
        self._history.cancel_at_start(self._borrow)
        try:
            # PyTorch counts nothing while its caching is off.
            if self._was_caching_switched:
                return None
            # The history is a dict for each entry, and is freed again before the collector has to look at it.
            with collector_paused():
                return self._activities(ordinals) if self._has_counters() else {}
        finally:
            self._locate = None
            self._give_back()

    def _activities(self, ordinals: Collection[int]) -> dict[int, Activity]:
        activities = {}
        traces = None
        if self._tracer and self._tracer.is_complete:
            self._take_from(self._tracer)
        for ordinal in ordinals:
            tally = self._tallies[ordinal]
            events = None
            tally.add_stretch(self._counters(ordinal), is_native(self._torch))
            if not tally.has_moved:
                continue
            if self._tracer and self._history.is_ours:
                events = self._traced[ordinal] if self._tracer.is_complete else None
            elif self._borrowed and tally.earlier_events is not None:
                if not traces:
                    traces = self._torch.cuda.memory._snapshot()["device_traces"]
                events = self._events(traces[ordinal], tally)
            traced = 0 if tally.is_exact else max(levels_of(events or ()))
            is_exact = tally.is_exact or events is not None
            rise = max(tally.rise, traced)
            activities[ordinal] = Activity(rise, is_exact, tally.has_allocated, events, tally.most_rise)
        return activities

    def _events(self, trace: Sequence[Any], tally: _Tally) -> list[SiteEvent] | None:
        """Lists the tally's earlier events, then those that it counted. Gives None if some are not in the history."""
        events = events_in(trace, self._locate or (lambda _: None))
        count = tally.event_count
        if not (0 < count <= len(events) or (tally.earlier_events and not count)):
            return None
        del events[: len(events) - count]
        # The user's own history can be set to leave frees out.
        if not self._history.is_ours and sum(delta < 0 for _, _, delta, _ in events) != tally.free_count:
            return None
        events[:0] = tally.earlier_events or ()
        return events
