"""Follows PyTorch's live bytes without resetting its peak counter, which is the user's.

The counters give the peak when the cell set a new record. Otherwise it takes the allocator's history.
If the cell resets the counters, they are read just before and just after.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

from gpumagic._errors import warn_on_fault
from gpumagic._libraries.protocol import Activity, Detail, Event, Locator
from gpumagic._libraries.torch.allocator import count_of_events, has_counters, is_native, statistics
from gpumagic._libraries.torch.history import AllocatorHistory, Stacks, events_in, frame_of_entry, size_of_entry
from gpumagic._patching import around_calls

_RESETS = (
    *("_cuda_resetPeakMemoryStats", "_cuda_resetAccumulatedMemoryStats"),
    *("_accelerator_resetPeakStats", "_accelerator_resetAccumulatedStats"),
)
_CACHING_SWITCH = "_cuda_cudaCachingAllocator_enable"


def _counters(torch: Any, ordinal: int) -> Mapping[str, int]:
    counters = statistics(torch, ordinal)
    return {**counters["allocated_bytes"]["all"], "events": count_of_events(counters)}


_UNUSED = dict.fromkeys(("current", "peak", "allocated", "freed", "events"), 0)


def _rise_from_counters(before: Mapping[str, int], after: Mapping[str, int], counts_allocations: bool) -> int | None:
    if after["peak"] > before["peak"] or after["peak"] == before["peak"] == before["current"]:
        return after["peak"] - before["current"]
    allocated = after["allocated"] - before["allocated"]
    if counts_allocations and after["peak"] == before["peak"] and (not allocated or after["freed"] == before["freed"]):
        return allocated
    return None


class _Tally:
    """What one device's counters have shown, over the stretches between the user's resets of them."""

    def __init__(self, counters: Mapping[str, int]) -> None:
        self.start = counters  # of the present stretch
        self._first_level = counters["current"]
        self.rise = self.events = 0
        self.is_exact, self.has_moved, self.has_allocated = True, False, False

    def add_stretch(self, end: Mapping[str, int], counts_allocations: bool) -> None:
        start = self.start
        rise = _rise_from_counters(start, end, counts_allocations)
        # A peak that fell was reset by compiled code, and covers only the rest of the stretch.
        seen = end["peak"] if end["peak"] < start["peak"] else end["current"]
        self.rise = max(self.rise, (seen if rise is None else start["current"] + rise) - self._first_level)
        self.is_exact &= rise is not None
        self.has_moved |= end != start or not counts_allocations
        self.has_allocated |= end["allocated"] != start["allocated"] or not counts_allocations
        self.events += end["events"] - start["events"]


class CounterWatch:
    """The `Watch` for PyTorch's caching allocator."""

    def __init__(
        self, torch: Any, history: AllocatorHistory, ordinals: Collection[int], detail: Detail, locate: Locator | None
    ) -> None:
        self._torch, self._history, self._detail, self._locate = torch, history, detail, locate
        self._borrowed = False
        self._tallies: dict[int, _Tally] = defaultdict(lambda: _Tally(_UNUSED))
        if self._has_counters():
            self._tallies.update({ordinal: _Tally(_counters(torch, ordinal)) for ordinal in ordinals})
            below_record = any(one.start["peak"] > one.start["current"] for one in self._tallies.values())
            if detail is Detail.EVENTS or (detail is Detail.EXACT and below_record):
                self._borrow()
        elif detail is Detail.EVENTS and not torch.cuda.is_initialized():
            history.call_at_start(self._borrow)
        self._hooks = ExitStack()
        for name in filter(partial(hasattr, torch._C), _RESETS):
            self._hooks.enter_context(around_calls(torch._C, name, self._across_reset))
        self._was_caching_switched = False
        if hasattr(torch._C, _CACHING_SWITCH):
            self._hooks.enter_context(around_calls(torch._C, _CACHING_SWITCH, self._note_switch))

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
            tally.add_stretch(_counters(self._torch, ordinal), is_native(self._torch))
        try:
            yield
        finally:
            with warn_on_fault("watch PyTorch"):
                tally.start = _counters(self._torch, ordinal)

    def stop(self, ordinals: Collection[int]) -> Mapping[int, Activity] | None:
        self._hooks.close()
        self._history.cancel_at_start(self._borrow)
        try:
            # PyTorch counts nothing while its caching is off.
            if self._was_caching_switched:
                return None
            return self._activities(ordinals) if self._has_counters() else {}
        finally:
            self._locate = None
            if self._borrowed:
                self._history.give_back()

    def _activities(self, ordinals: Collection[int]) -> dict[int, Activity]:
        activities, traces = {}, None
        for ordinal in ordinals:
            tally, events = self._tallies[ordinal], None
            tally.add_stretch(_counters(self._torch, ordinal), is_native(self._torch))
            if not tally.has_moved:
                continue
            # The user's own history may hold C++ stacks, which take seconds to read.
            if self._borrowed and (self._detail is Detail.EVENTS or (not tally.is_exact and self._history.is_ours)):
                traces = traces or self._torch.cuda.memory._snapshot()["device_traces"]
                events = self._events(traces[ordinal], tally.events)
            traced = max(accumulate((event.delta for event in events or ()), initial=0))
            is_exact = tally.is_exact or events is not None
            activities[ordinal] = Activity(max(tally.rise, traced), is_exact, tally.has_allocated, events)
        return activities

    def _events(self, trace: Sequence[Any], count: int) -> list[Event] | None:
        entries = events_in(trace)
        if not 0 < count <= len(entries):
            return None
        events = []
        for entry in entries[-count:]:
            delta, site = size_of_entry(entry), None
            if delta > 0 and self._locate:
                site = self._locate(map(frame_of_entry, entry.get("frames", ())))
            events.append(Event(entry.get("time_us", 0) * 1000, entry["addr"], delta, site))
        return events
