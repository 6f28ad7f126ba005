"""Follows PyTorch's live bytes without resetting its peak counter, which is the user's.

The counters give the peak when the cell set a new record. Otherwise it takes the allocator's history.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from gpumagic._errors import warn_on_fault
from gpumagic._libraries.protocol import MAX_EVENTS, Activity, Detail, Event, Locator
from gpumagic._libraries.torch.allocator import is_native, statistics

_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
_BLOCK = 512
_SIGNS = {"alloc": 1, "free_requested": -1}


class History:
    """Borrows the allocator's history while the user has it off, and gives way if they turn it on."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._borrowers = 0
        self._switches: dict[str, Any] = {}
        self._with_stacks = False
        self.at_start: list[Callable[[], None]] = []
        self._awaits_start = False

    def call_at_start(self, borrow: Callable[[], None]) -> None:
        """PyTorch keeps each call that it is given until CUDA starts, which may be never. So it gets only one."""
        if not self._awaits_start:
            self._torch.cuda._lazy_call(self._started)
            self._awaits_start = True
        self.at_start.append(borrow)

    def _started(self) -> None:
        while self.at_start:
            # An error here would keep PyTorch from starting.
            with warn_on_fault("watch PyTorch"):
                self.at_start.pop(0)()

    @property
    def can_be_borrowed(self) -> bool:
        memory = self._torch.cuda.memory
        has_names = all(hasattr(memory, name) for name in ("_record_memory_history", "_snapshot"))
        return has_names and hasattr(self._torch._C, _SWITCHES[0]) and is_native(self._torch)

    @property
    def is_ours(self) -> bool:
        return bool(self._switches)

    def borrow(self, with_stacks: bool) -> None:
        is_on = getattr(self._torch._C, "_cuda_isHistoryEnabled", lambda: True)
        if self.is_ours or not is_on():
            self._switch_on(with_stacks)
        self._borrowers += 1

    def _switch_on(self, with_stacks: bool) -> None:
        self._with_stacks = with_stacks or (self.is_ours and self._with_stacks)
        self._restore_switches()
        context = "alloc" if self._with_stacks else None
        # Each allocation and its free take three entries.
        self._torch.cuda.memory._record_memory_history("all", context, "python", MAX_EVENTS * 3 // 2)
        for name in filter(partial(hasattr, self._torch._C), _SWITCHES):
            self._switches[name] = getattr(self._torch._C, name)
            setattr(self._torch._C, name, self._giving_way(self._switches[name]))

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


def _counters(torch: Any, ordinal: int) -> Mapping[str, int]:
    counters = statistics(torch, ordinal)
    counts = counters["allocation"]["all"]
    return {**counters["allocated_bytes"]["all"], "events": counts["allocated"] + counts["freed"]}


_UNUSED = dict.fromkeys(("current", "peak", "allocated", "freed", "events"), 0)


def _rise_from_counters(before: Mapping[str, int], after: Mapping[str, int]) -> int | None:
    # A peak that fell was reset by the cell, and covers only a part of it.
    if after["peak"] > before["peak"] or after["peak"] == before["peak"] == before["current"]:
        return after["peak"] - before["current"]
    allocated = after["allocated"] - before["allocated"]
    if after["peak"] == before["peak"] and (not allocated or after["freed"] == before["freed"]):
        return allocated
    return None


class CounterWatch:
    def __init__(
        self, torch: Any, history: History, ordinals: Collection[int], detail: Detail, locate: Locator | None
    ) -> None:
        self._torch, self._history, self._detail, self._locate = torch, history, detail, locate
        self._borrowed = False
        self._before: dict[int, Mapping[str, int]] = {}
        if not torch.cuda.is_initialized():
            if detail is Detail.EVENTS:
                history.call_at_start(self._borrow)
            return
        self._before = {ordinal: _counters(torch, ordinal) for ordinal in ordinals}
        below_record = any(counters["peak"] > counters["current"] for counters in self._before.values())
        if detail is Detail.EVENTS or (detail is Detail.EXACT and below_record):
            self._borrow()

    def _borrow(self) -> None:
        if self._history.can_be_borrowed:
            self._history.borrow(with_stacks=self._locate is not None)
            self._borrowed = True

    def stop(self, ordinals: Collection[int]) -> Mapping[int, Activity]:
        if self._borrow in self._history.at_start:
            self._history.at_start.remove(self._borrow)
        try:
            return self._activities(ordinals) if self._torch.cuda.is_initialized() else {}
        finally:
            self._locate = None
            if self._borrowed:
                self._history.give_back()

    def _activities(self, ordinals: Collection[int]) -> dict[int, Activity]:
        activities, traces = {}, None
        for ordinal in ordinals:
            before, after = self._before.get(ordinal, _UNUSED), _counters(self._torch, ordinal)
            if before == after:
                continue
            rise, events = _rise_from_counters(before, after), None
            # The user's own history may hold C++ stacks, which take seconds to read.
            if self._borrowed and (self._detail is Detail.EVENTS or (rise is None and self._history.is_ours)):
                traces = traces or self._torch.cuda.memory._snapshot()["device_traces"]
                events = self._events(traces[ordinal], after["events"] - before["events"])
            if events is not None:
                traced = max(accumulate((event.delta for event in events), initial=0))
                rise = traced if rise is None else max(rise, traced)
            seen = max(0, after["peak"] - before["current"]) if after["peak"] < before["peak"] else 0
            allocated = after["allocated"] != before["allocated"]
            activities[ordinal] = Activity(seen if rise is None else rise, rise is not None, allocated, events)
        return activities

    def _events(self, trace: Sequence[Any], count: int) -> list[Event] | None:
        entries = [entry for entry in trace if entry["action"] in _SIGNS]
        if not 0 < count <= len(entries):
            return None
        events = []
        for entry in entries[-count:]:
            sign, site = _SIGNS[entry["action"]], None
            if sign > 0 and self._locate:
                site = self._locate((f["filename"], f["line"], f["name"]) for f in entry.get("frames", ()))
            size = entry["size"] + -entry["size"] % _BLOCK
            events.append(Event(entry.get("time_us", 0) * 1000, entry["addr"], sign * size, site))
        return events
