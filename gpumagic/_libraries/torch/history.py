"""Borrows the history that PyTorch's allocator can keep, and reads it piece by piece.

The history is a ring, whose oldest entries are overwritten.
"""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property, partial
from importlib import import_module
from inspect import signature
from itertools import islice
from operator import itemgetter
from typing import Any, cast

from packaging.version import Version

from gpumagic._core.errors import warn_on_fault
from gpumagic._device.host import return_freed_memory
from gpumagic._heap.objects import frames_from
from gpumagic._libraries.torch.allocator import count_of_events, is_native, statistics
from gpumagic._libraries.tracing import MAX_EVENTS, Event, Meaning, Stack, Tracer

LEFT_OUT = "gpumagic reserve"  # marks the allocations that only make a reserve, and count as empty
_OVERLAP = 32
# PyTorch keeps the whole call stack of each entry, which takes about 60 bytes of host RAM a frame by the time it is
# read. A ring that has this many frames stops growing, and one that comes to have three times as many loses its stacks.
MOST_FRAMES = 12_000_000
_ENTRIES_PER_EVENT = 3  # at most, with those for segments
_SPARE_ENTRIES = 2_000
_identity = itemgetter(1, 2)  # an event's address and change


class Stacks(IntEnum):
    """Which entries have a call stack."""

    NONE = auto()
    ALLOCATIONS = auto()
    ALL = auto()


_SIGNS = {"alloc": 1, "free_requested": -1}
_CONTEXTS = {Stacks.NONE: None, Stacks.ALLOCATIONS: "alloc", Stacks.ALL: "all"}
_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
_BLOCK = 512
_MOST_FOLLOWERS = 8
_frame_of = itemgetter("filename", "line", "name")
_Known = tuple[Any, Meaning, deque[Any]]  # a stack's frames, its meaning, and the stacks that have followed it


def events_in(trace: Iterable[Any], meaning_of: Callable[[Stack], Meaning]) -> list[Event[Meaning]]:
    """Lists the allocations and frees among the entries of one reading.

    Hashing a stack is slow. But a long history comes from a loop, so a stack is first compared with those that have
    followed the previous one before. That is quick, since PyTorch uses one dict for all frames at the same place.
    """
    events = []
    without_stack = meaning_of(())
    known: dict[tuple[int, ...], _Known[Meaning]] = {}
    followers: deque[_Known[Meaning]] = deque()
    for entry in trace:
        sign = _SIGNS.get(entry["action"])
        if not sign:
            continue
        meaning = without_stack
        frames = entry.get("frames")
        if frames:
            for stack in followers:
                if stack[0] == frames:
                    break
            else:
                key = tuple(map(id, frames))
                if key not in known:
                    meaning = meaning_of(tuple(map(_frame_of, frames)))
                    known[key] = frames, meaning, deque(maxlen=_MOST_FOLLOWERS)
                stack = known[key]
                followers.appendleft(stack)
            _, meaning, followers = stack
        size = 0 if entry.get("user_metadata") == LEFT_OUT else (entry["size"] + _BLOCK - 1) & -_BLOCK
        events.append((entry.get("time_us", 0) * 1000, entry["addr"], sign * size, meaning))
    # They refer to each other, and would keep the frames until a collection.
    for *_, followers in known.values():
        followers.clear()
    return events


class AllocatorHistory:
    """Borrows the allocator's history while the user has it off, and gives way if they turn it on."""

    usual_events = MAX_EVENTS

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._borrowers = 0
        self._switches: dict[str, Any] = {}
        self._stacks = Stacks.NONE
        self.most_events = self.usual_events
        self._at_start: list[Callable[[], None]] = []
        self._awaits_start = False

    def call_at_start(self, borrow: Callable[[], None]) -> None:
        """Has `borrow` called when PyTorch starts CUDA.

        PyTorch keeps each call that it is given until then, which may be never. So it gets only one.
        """
        if not self._awaits_start:
            self._torch.cuda._lazy_call(self._started)
            self._awaits_start = True
        self._at_start.append(borrow)

    def cancel_at_start(self, borrow: Callable[[], None]) -> None:
        if borrow in self._at_start:
            self._at_start.remove(borrow)

    def _started(self) -> None:
        while self._at_start:
            # An error here would keep PyTorch from starting.
            with warn_on_fault("watch PyTorch"):
                self._at_start.pop(0)()

    @property
    def can_be_borrowed(self) -> bool:
        memory = self._torch.cuda.memory
        has_names = all(hasattr(memory, name) for name in ("_record_memory_history", "_snapshot"))
        return has_names and hasattr(self._torch._C, _SWITCHES[0]) and is_native(self._torch)

    @cached_property
    def _omissions(self) -> dict[str, list[str]]:
        """Gives the keywords that leave a free's second entry out of the history, which only newer releases can do.

        That entry is as slow to read as the others.
        """
        can_skip = "skip_actions" in signature(self._torch.cuda.memory._record_memory_history).parameters
        return {"skip_actions": ["free_completed"]} if can_skip else {}

    @property
    def capacity(self) -> int:
        """Gives the number of entries that the history can hold."""
        return self.most_events if self._omissions else self.most_events * 3 // 2

    @property
    def is_ours(self) -> bool:
        return bool(self._switches)

    def borrow(self, stacks: Stacks) -> None:
        is_on = getattr(self._torch._C, "_cuda_isHistoryEnabled", lambda: True)
        if not self.is_ours:
            self.most_events = self.usual_events
        if self.is_ours or not is_on():
            self._switch_on(stacks)
        self._borrowers += 1

    def _switch_on(self, stacks: Stacks) -> None:
        self._stacks = max(stacks, self._stacks) if self.is_ours else stacks
        self._restore_switches()
        record = self._torch.cuda.memory._record_memory_history
        record("all", _CONTEXTS[self._stacks], "python", self.capacity, **self._omissions)
        for name in filter(partial(hasattr, self._torch._C), _SWITCHES):
            self._switches[name] = getattr(self._torch._C, name)
            setattr(self._torch._C, name, self._giving_way(self._switches[name]))

    def shrink(self, entries: int) -> None:
        """Makes the ring smaller. It must not be full yet, or PyTorch would write past its end."""
        event_count = entries if self._omissions else entries * 2 // 3
        self.most_events = min(self.most_events, event_count)
        self._switch_on(self._stacks)

    def drop_stacks(self) -> None:
        """Goes on without call stacks. Only the thread that has turned the history on can turn it off."""
        self._stacks = Stacks.NONE
        self._switch_on(Stacks.NONE)

    def has_stacks(self, stacks: Stacks) -> bool:
        return self.is_ours and self._stacks >= stacks

    def give_back(self) -> None:
        self._borrowers -= 1
        if not self._borrowers:
            self._switch_off()

    def _giving_way(self, switch: Callable[..., Any]) -> Callable[..., Any]:
        def users_switch(*arguments: object, **keywords: object) -> Any:
            self._switch_off()
            return switch(*arguments, **keywords)

        return users_switch

    def _switch_off(self) -> None:
        if self.is_ours:
            self._restore_switches()
            self._torch.cuda.memory._record_memory_history(None)

    def _restore_switches(self) -> None:
        while self._switches:
            setattr(self._torch._C, *self._switches.popitem())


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


def _without_early_stop(torch: Any) -> AbstractContextManager[object]:
    """Makes checkpointing recompute each block to its end, in PyTorch 2.11.

    It otherwise stops by raising an exception, which that release loses as it records the stack of a free.
    """
    if Version(torch.__version__).release[:2] != (2, 11):
        return nullcontext()
    checkpoint: Any = import_module("torch.utils.checkpoint")
    return cast(AbstractContextManager[object], checkpoint.set_checkpoint_early_stop(False))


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
        self._patches = ExitStack()
        if stacks is Stacks.ALL:
            self._patches.enter_context(_without_early_stop(torch))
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
        self._patches.close()
        self._history.cancel_at_start(self._start)
        if self._has_borrowed:
            self._has_borrowed = False
            self._history.give_back()
            if self._has_shrunk:
                return_freed_memory()
