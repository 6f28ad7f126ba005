"""Reads PyTorch's allocator history piece by piece. The history is a ring, whose oldest entries are overwritten."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any

from gpumagic._libraries.torch.allocator import count_of_events, statistics
from gpumagic._libraries.torch.history import AllocatorHistory, Stacks, events_in
from gpumagic._libraries.tracing import Event, Meaning, Stack, Tracer

_OVERLAP = 32
_identity = itemgetter(1, 2)  # an event's address and change


@dataclass
class _Position:
    """How far one device's history has been read."""

    offset: int = 0  # in entries, which holds until the ring is full
    count: int = 0  # PyTorch's count of allocations and frees, just before the reading
    tail: list[Any] = field(default_factory=list)  # the last few of them


def _end_of_tail(events: Sequence[Event[Any]], tail: list[Any], least: int) -> int | None:
    """The counters say how many events are new, but for the few that came between reading them and the ring."""
    if tail and least >= 0:
        for start in range(min(len(events), len(events) - least + _OVERLAP), len(tail) - 1, -1):
            if list(map(_identity, events[start - len(tail) : start])) == tail:
                return start
    return None


class HistoryTracer(Tracer):
    """The `Tracer` for PyTorch's caching allocator."""

    def __init__(self, torch: Any, history: AllocatorHistory) -> None:
        self._torch, self._history = torch, history
        self._positions: dict[int, _Position] = defaultdict(_Position)
        self._has_borrowed, self.is_complete = False, True
        if torch.cuda.is_initialized():
            self._start()
        else:
            history.call_at_start(self._start)

    def _start(self) -> None:
        self.is_complete = False
        if not self._history.can_be_borrowed:
            return
        had_entries = self._history.is_ours
        self._history.borrow(Stacks.ALL)
        self._has_borrowed, self.is_complete = True, self._history.is_ours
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
        most = self._history.most_events * 2 // 3
        return any(count - self._positions[ordinal].count > most for ordinal, count in enumerate(self._counts()))

    def take(self, meaning_of: Callable[[Stack], Meaning]) -> Mapping[int, Sequence[Event[Meaning]]]:
        if self._has_borrowed and not self._history.is_ours:
            self.is_complete = False
        counts, fresh = self._counts(), {}
        traces = self._torch.cuda.memory._snapshot()["device_traces"] if counts else ()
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
            self._positions[ordinal], fresh[ordinal] = _Position(len(trace), count, tail), events
        return fresh

    def stop(self) -> None:
        self._history.cancel_at_start(self._start)
        if self._has_borrowed:
            self._has_borrowed = False
            self._history.give_back()
