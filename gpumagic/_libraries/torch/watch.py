"""Follows PyTorch's live bytes through its own peak counter, which costs nothing for each operation.

If the cell resets the counters, they are read just before and just after. Events come from the allocator's history.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import accumulate, repeat
from typing import Any

from gpumagic._errors import warn_on_fault
from gpumagic._heap.objects import collector_paused
from gpumagic._libraries.protocol import Activity, Detail, Event, Locator, Site
from gpumagic._libraries.torch.allocator import count_of_events, has_counters, is_native
from gpumagic._libraries.torch.history import AllocatorHistory, Stacks, columns_of, events_in
from gpumagic._libraries.torch.peak_counters import PEAK_RESETS, PeakCounters
from gpumagic._patching import around_calls

_RESETS = (*PEAK_RESETS, "_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats")
_CACHING_SWITCH = "_cuda_cudaCachingAllocator_enable"
_UNUSED = dict.fromkeys(("current", "peak", "allocated", "freed", "events"), 0)


class _Tally:
    """What one device's counters have shown, over the stretches between the user's resets of them."""

    def __init__(self, counters: Mapping[str, int]) -> None:
        self.start = counters  # of the present stretch
        self._first_level = counters["current"]
        self.rise = self.events = 0
        self.is_exact, self.has_moved, self.has_allocated = True, False, False

    def add_stretch(self, end: Mapping[str, int], counts_allocations: bool) -> None:
        start = self.start
        # A peak from before the watch hides any lower one.
        is_own_peak = end["peak"] > start["peak"] or end["peak"] == start["peak"] <= self._first_level + self.rise
        # A peak that fell was reset by compiled code, and covers only the rest of the stretch.
        seen = end["peak"] if is_own_peak or end["peak"] < start["peak"] else end["current"]
        self.rise = max(self.rise, seen - self._first_level)
        self.is_exact &= is_own_peak
        self.has_moved |= end != start or not counts_allocations
        self.has_allocated |= end["allocated"] != start["allocated"] or not counts_allocations
        self.events += end["events"] - start["events"]


class CounterWatch:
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
        self._torch, self._peaks, self._history, self._locate = torch, peaks, history, locate
        self._borrowed = False
        self._tallies: dict[int, _Tally] = defaultdict(lambda: _Tally(_UNUSED))
        if self._has_counters():
            self._tallies.update({ordinal: _Tally(self._restarted(ordinal)) for ordinal in ordinals})
            if detail in (Detail.SUM, Detail.EVENTS):
                self._borrow()
        elif detail is Detail.EVENTS and not torch.cuda.is_initialized():
            history.call_at_start(self._borrow)
        self._hooks = ExitStack()
        for name in filter(partial(hasattr, torch._C), _RESETS):
            self._hooks.enter_context(around_calls(torch._C, name, self._across_reset))
        self._was_caching_switched = False
        if hasattr(torch._C, _CACHING_SWITCH):
            self._hooks.enter_context(around_calls(torch._C, _CACHING_SWITCH, self._note_switch))

    def _counters(self, ordinal: int) -> Mapping[str, int]:
        counters = self._peaks.read(ordinal)
        return {**counters["allocated_bytes"]["all"], "events": count_of_events(counters)}

    def _restarted(self, ordinal: int) -> Mapping[str, int]:
        # The async backend's counters are the driver's, which other libraries read directly.
        if (counters := self._counters(ordinal))["peak"] == counters["current"] or not is_native(self._torch):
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

    def stop(self, ordinals: Collection[int], with_events: bool = True) -> Mapping[int, Activity] | None:
        self._hooks.close()
        self._history.cancel_at_start(self._borrow)
        try:
            # PyTorch counts nothing while its caching is off.
            if self._was_caching_switched:
                return None
            return self._activities(ordinals, with_events) if self._has_counters() else {}
        finally:
            self._locate = None
            if self._borrowed:
                self._history.give_back()

    def _activities(self, ordinals: Collection[int], with_events: bool) -> dict[int, Activity]:
        activities, traces = {}, None
        for ordinal in ordinals:
            tally, events = self._tallies[ordinal], None
            tally.add_stretch(self._counters(ordinal), is_native(self._torch))
            if not tally.has_moved:
                continue
            if self._borrowed and with_events:
                with collector_paused():
                    traces = traces or self._torch.cuda.memory._snapshot()["device_traces"]
                    events = self._events(traces[ordinal], tally.events)
            traced = 0 if tally.is_exact else max(accumulate((event.delta for event in events or ()), initial=0))
            is_exact = tally.is_exact or events is not None
            activities[ordinal] = Activity(max(tally.rise, traced), is_exact, tally.has_allocated, events)
        return activities

    def _events(self, trace: Sequence[Any], count: int) -> list[Event] | None:
        entries = events_in(trace)
        if not 0 < count <= len(entries):
            return None
        times, addresses, deltas, stacks = columns_of(entries[-count:])
        sites: Iterable[Site | None] = repeat(None)
        if locate := self._locate:
            known = {key: locate(stack) for key, stack in dict(zip(map(id, stacks), stacks, strict=True)).items()}
            sites = map(known.__getitem__, map(id, stacks))
        return list(map(tuple.__new__, repeat(Event), zip(times, addresses, deltas, sites, strict=False)))
