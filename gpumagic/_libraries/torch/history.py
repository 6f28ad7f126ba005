"""The history of allocations that PyTorch's allocator can keep."""

from collections import deque
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from functools import cached_property, partial
from inspect import signature
from operator import itemgetter
from typing import Any

from gpumagic._core.errors import warn_on_fault
from gpumagic._libraries.torch.allocator import is_native
from gpumagic._libraries.tracing import MAX_EVENTS, Event, Meaning, Stack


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
        size = (entry["size"] + _BLOCK - 1) & -_BLOCK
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
