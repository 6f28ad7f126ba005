"""Reads PyTorch's allocator history piece by piece. The history is a ring, whose oldest entries are overwritten."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any

from gpumagic._device.host import return_freed_memory
from gpumagic._heap.objects import frames_from
from gpumagic._libraries.torch.allocator import count_of_events, statistics
from gpumagic._libraries.torch.history import AllocatorHistory, Stacks, events_in
from gpumagic._libraries.tracing import Event, Meaning, Stack, Tracer

_OVERLAP = 32
# PyTorch keeps the whole call stack of each entry, which takes about 60 bytes of host RAM a frame by the time it is
# read. A ring that has this many frames stops growing, and one that comes to have three times as many loses its stacks.
MOST_FRAMES = 12_000_000
_ENTRIES_PER_EVENT = 3  # at most, with those for segments
_SPARE_ENTRIES = 2_000
_identity = itemgetter(1, 2)  # an event's address and change


@dataclass
class _Position:
    """How far one device's history has been read."""

    offset: int = 0  # in entries, which holds until the ring is full
    count: int = 0  # PyTorch's count of allocations and frees, just before the reading
    tail: list[Any] = field(default_factory=list)  # the last few of them


def _end_of_tail(events: Sequence[Event[Any]], tail: list[Any], least: int) -> int | None:
    """Finds the index at which the new events start, just after the last ones read before, or gives None.

    The counters say how many events are new, but for the few that came between reading them and the ring.
    """
    if not tail or least < 0:
        return None
    latest_start = min(len(events), len(events) - least + _OVERLAP)
    for start in range(latest_start, len(tail) - 1, -1):
        if list(map(_identity, events[start - len(tail) : start])) == tail:
            return start
    return None


def _deepest_stack() -> int:
    """Counts the frames of the deepest of the other threads."""
    tops = (frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident())
    return max((sum(1 for _ in frames_from(frame)) for frame in tops), default=0)


class HistoryTracer(Tracer):
    """The `Tracer` for PyTorch's caching allocator."""

    def __init__(self, torch: Any, history: AllocatorHistory, stacks: Stacks = Stacks.ALL) -> None:
        self._torch = torch
        self._history = history
        self._stacks = stacks
        self._first_count = self._last_count = 0  # of all devices' events, at the start and at the last check
        self._mean_depth = 0.0  # of the ring's entries, as far as the checks have seen
        self._wants_smaller_ring = self._has_shrunk = False
        self._positions: dict[int, _Position] = defaultdict(_Position)
        self._has_borrowed = False
        self.is_complete = True
        if torch.cuda.is_initialized():
            self._start()
        else:
            history.call_at_start(self._start)

    def _start(self) -> None:
        self.is_complete = False
        if not self._history.can_be_borrowed:
            return
        had_entries = self._history.is_ours
        self._history.borrow(self._stacks)
        self._has_borrowed, self.is_complete = True, self._history.is_ours
        self._first_count = self._last_count = sum(self._counts())
        if had_entries:
            self.take(lambda _: None)
            self.is_complete = True
        else:
            self._positions.update({ordinal: _Position(count=count) for ordinal, count in enumerate(self._counts())})

    def _is_running(self) -> bool:
        return self._has_borrowed and self._history.is_ours and bool(self._torch.cuda.is_initialized())

    def _counts(self) -> list[int]:
        ordinals = range(self._torch.cuda.device_count()) if self._is_running() else ()
        return [count_of_events(statistics(self._torch, ordinal)) for ordinal in ordinals]

    def is_filling(self) -> bool:
        counts = self._counts()
        most_events = self._history.most_events
        if not (counts and self._history.has_stacks(self._stacks)):
            return False
        frames = self._frames_in_ring(sum(counts))
        if frames > 3 * MOST_FRAMES:
            self._history.drop_stacks()
            return False
        is_growing = sum(counts) - self._first_count < most_events - _SPARE_ENTRIES
        self._wants_smaller_ring = frames > MOST_FRAMES and is_growing and not self._has_shrunk
        unread = max(count - self._positions[ordinal].count for ordinal, count in enumerate(counts))
        is_filling = self._wants_smaller_ring or unread > most_events * 2 // 3
        self._has_shrunk |= self._wants_smaller_ring
        return is_filling

    def _frames_in_ring(self, count: int) -> float:
        """Estimates the frames in the ring, taking the present stack for that of each event since the last check."""
        fresh = count - self._last_count
        self._last_count = count
        held = min(count - self._first_count, self._history.most_events)
        if fresh > 0 and held > 0:
            self._mean_depth += (_deepest_stack() - self._mean_depth) * min(1, fresh / held)
        return self._mean_depth * held

    def _shrink_ring(self, entries: int, count: int) -> None:
        """Ends the ring a little beyond its last entry. It had this many at this count of events."""
        self._wants_smaller_ring = False
        most_entries = entries + (sum(self._counts()) - count) * _ENTRIES_PER_EVENT
        if most_entries + _SPARE_ENTRIES < self._history.capacity * 0.9:
            self._history.shrink(most_entries + _SPARE_ENTRIES)

    def take(self, meaning_of: Callable[[Stack], Meaning]) -> Mapping[int, Sequence[Event[Meaning]]]:
        if self._has_borrowed and not self._history.has_stacks(self._stacks):
            self.is_complete = False
        counts = self._counts()
        fresh = {}
        traces = self._torch.cuda.memory._snapshot()["device_traces"] if counts else ()
        # Now, since the ring goes on growing while its entries are read.
        if self._wants_smaller_ring and traces:
            self._shrink_ring(max(map(len, traces)), sum(counts))
        for ordinal, (count, trace) in enumerate(zip(counts, traces, strict=False)):
            position = self._positions[ordinal]
            if position.offset <= len(trace) < self._history.capacity:
                events = events_in(islice(trace, position.offset, None), meaning_of)
            else:
                events = events_in(trace, meaning_of)
                start = _end_of_tail(events, position.tail, count - position.count)
                self.is_complete &= start is not None
                del events[: start or 0]
            tail = [*position.tail, *map(_identity, events[-_OVERLAP:])][-_OVERLAP:]
            self._positions[ordinal] = _Position(len(trace), count, tail)
            fresh[ordinal] = events
        return fresh

    def stop(self) -> None:
        self._history.cancel_at_start(self._start)
        if self._has_borrowed:
            self._has_borrowed = False
            self._history.give_back()
            if self._has_shrunk:
                return_freed_memory()
