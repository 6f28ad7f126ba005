"""Follows CuPy's live bytes. CuPy keeps no peak, so a wrapper around its allocator does, or a hook in its pools."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from packaging.version import Version

from gpumagic._core.interrupts import repeat_dropped_interrupt
from gpumagic._core.patching import around_calls
from gpumagic._libraries.cupy.pools import Pools, is_wrapper, unlink
from gpumagic._libraries.spilling import HostPool
from gpumagic._libraries.tracing import MAX_EVENTS, Event, Meaning, QueueTracer, Stack, levels_of, stack_from
from gpumagic._libraries.watching import Activity, Detail, Locator, SiteEvent, Watch
from gpumagic._records.facts import ArrayInfo

# The wrapper costs about a microsecond, which shows only in a long loop of small operations.
_SMALL = 2**20
_MOST_SMALL_ALLOCATIONS = 1_000
_UNIT = 512


def install_hook(cupy: Any, host: HostPool, note: Callable[[int, int, int], None]) -> Callable[[], None]:
    """Installs a hook on CuPy's pools, and returns the function that removes it.

    `note` is told the device, the address and the change in bytes.
    """

    class Hook(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = f"gpumagic-{id(note)}"

        def malloc_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
            if mem_ptr:
                host.note_frees()
                note(device_id, mem_ptr, mem_size)

        def free_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
            note(device_id, mem_ptr, -mem_size)

    def remove() -> None:
        if hook.name in cupy.cuda.memory_hook.get_memory_hooks():
            hook.__exit__()

    hook = Hook()
    hook.__enter__()
    hooks = ExitStack()
    hooks.callback(remove)
    host.note_frees()
    host.listeners.append(note)
    hooks.callback(host.listeners.remove, note)
    hooks.callback(host.note_frees)
    # A free runs in a destructor, where Python drops every exception.
    hooks.enter_context(around_calls(sys, "unraisablehook", repeat_dropped_interrupt))
    return hooks.close


def array_info(cupy: Any, array: Any) -> ArrayInfo | None:
    ndarray = cupy.ndarray
    if not issubclass(type(array), ndarray) or ndarray.data.__get__(array) is None:
        return None
    dtype = ndarray.dtype.__get__(array)
    return ArrayInfo(str(dtype), ndarray.shape.__get__(array), dtype.itemsize)


class HookTracer(QueueTracer):
    """The `Tracer` for CuPy."""

    def __init__(self, cupy: Any, host: HostPool) -> None:
        super().__init__()
        self._cupy = cupy
        self._host = host
        self._remove_hook = install_hook(cupy, host, self.note)

    def array_of(self, value: object) -> tuple[int, ArrayInfo] | None:
        array = array_info(self._cupy, value)
        return (self._cupy.ndarray.data.__get__(value).mem.ptr, array) if array else None

    def take(self, meaning_of: Callable[[Stack], Meaning]) -> Mapping[int, Sequence[Event[Meaning]]]:
        self._host.note_frees()
        return super().take(meaning_of)

    def stop(self) -> None:
        self._remove_hook()


def _without_stopped(allocator: Any) -> Any:
    """Gives the allocator behind any wrappers whose watch has stopped.

    A wrapper outlives its watch if the user saves and restores it, or if watches stop out of order.
    """
    while is_wrapper(allocator) and allocator.gpumagic_has_stopped:
        allocator = allocator.gpumagic_wraps
    return allocator


def _record(
    events: dict[int, list[SiteEvent]],
    switches: list[Callable[[bool], None]],
    locate: Locator | None,
    ordinal: int,
    address: int,
    delta: int,
) -> None:
    if not events:
        for switch in switches:
            switch(True)
    if len(events[ordinal]) < MAX_EVENTS:
        site = locate(stack_from(sys._getframe(1))) if locate and delta > 0 else None
        events[ordinal].append((time.time_ns(), address, delta, site))


@dataclass(slots=True)
class _Requests:
    """What the wrapper has passed on to the allocator."""

    most_bytes: int = 0  # allowing for rounding
    block_count: int = 0


class AllocatorWatch(Watch):
    """The `Watch` that wraps CuPy's allocator."""

    @classmethod
    def start(
        cls, cupy: Any, pools: Pools, ordinals: Collection[int], detail: Detail, locate: Locator | None
    ) -> Self | None:
        # Inside `using_allocator` the global allocator is neither used nor allowed to change.
        if pools.allocator_pool() is None or cupy.cuda.memory._get_thread_local_allocator() is not None:
            return None
        return cls(cupy, pools, ordinals, detail, locate)

    def __init__(
        self, cupy: Any, pools: Pools, ordinals: Collection[int], detail: Detail, locate: Locator | None
    ) -> None:
        self._cuda = cupy.cuda
        self._pools = pools
        self._thread = threading.get_ident()
        self._before = {ordinal: pools.read(ordinal) for ordinal in ordinals}
        self._rises: dict[int, int] = defaultdict(int)
        self._requests = _Requests()
        self._events: dict[int, list[SiteEvent]] = defaultdict(list)
        self._event_switches: list[Callable[[bool], None]] = []
        self._has_hook = detail.has_events
        allocator = _without_stopped(self._cuda.get_allocator())
        in_a_long_loop: dict[Detail, Callable[[], None]] = {
            Detail.CHEAP: self._step_aside,
            Detail.SUM: self._drop_hook,
        }
        self._wrapper = self._wrap(allocator, pools.allocator_pool(), cupy.__version__, in_a_long_loop.get(detail))
        self._cuda.memory.set_allocator(self._wrapper)
        # A hook sees frees too, but costs ten times as much and works on one thread only.
        record = partial(_record, self._events, self._event_switches, locate)
        self._remove_hook = install_hook(cupy, pools.host, record) if self._has_hook else None
        self._was_bypassed = False
        self._switches = ExitStack()
        self._switches.enter_context(around_calls(self._cuda, "set_allocator", self._note_bypass))
        self._switches.enter_context(around_calls(self._cuda.memory, "_set_thread_local_allocator", self._note_bypass))

    def control_events(self, switch: Callable[[bool], None]) -> None:
        self._event_switches.append(switch)

    def _note_bypass(self, *_: object, **__: object) -> AbstractContextManager[None]:
        """Notes that the cell has chosen another allocator, if only for a while."""
        self._was_bypassed = True
        return nullcontext()

    def _step_aside(self) -> None:
        unlink(self._cuda, self._wrapper)

    def _drop_hook(self) -> None:
        # Only the thread that has installed it can remove it, and the same goes for a part of PyTorch's history.
        if threading.get_ident() != self._thread:
            return
        self._has_hook = False
        if self._remove_hook:
            self._remove_hook()
        while self._event_switches:
            switch = self._event_switches.pop()
            switch(False)

    def _wrap(self, allocate: Any, pool: Any, version: str, in_a_long_loop: Callable[[], None] | None) -> Any:
        # CuPy 13 adds up every live allocation for `used_bytes`, but has far fewer free blocks.
        used = (lambda: pool.total_bytes() - pool.free_bytes()) if Version(version).major < 14 else pool.used_bytes
        highs: dict[int, int] = defaultdict(lambda: -1)
        offsets: dict[int, int] = {}
        rises = self._rises
        pools = self._pools
        before = self._before

        def note_high(device: int, level: int) -> None:
            if device not in offsets:
                start = sum(reading.needed_bytes for reading in before.get(device, ()))
                offsets[device] = pools.needed_bytes(device) - level - start
            pools.allocation_count += 1
            highs[device] = level
            rises[device] = max(0, level + offsets[device])

        small_left = _MOST_SMALL_ALLOCATIONS
        requests = self._requests
        spilled = pools.host.entries

        def malloc(size: int) -> Any:
            nonlocal small_left
            requests.most_bytes += size + _UNIT
            if in_a_long_loop and size < _SMALL:
                small_left -= 1
                if small_left <= 0:
                    small_left = _MOST_SMALL_ALLOCATIONS
                    in_a_long_loop()
            try:
                pointer = malloc.gpumagic_wraps(size)  # type: ignore[attr-defined]
            except BaseException as error:
                pools.failure_count += isinstance(error, MemoryError)
                # Leave this frame out of the user's traceback.
                if error.__traceback__:
                    error.__traceback__ = error.__traceback__.tb_next
                raise
            requests.block_count += size > 0
            level = used()
            if spilled:
                level += pools.host.live_bytes(pointer.device_id)
            if level > highs[pointer.device_id]:
                note_high(pointer.device_id, level)
            return pointer

        # Other libraries find the current pool through `__self__`.
        vars(malloc).update(gpumagic_wraps=allocate, gpumagic_has_stopped=False, gpumagic_watches=True, __self__=pool)
        return malloc

    def stop(self, ordinals: Collection[int]) -> Mapping[int, Activity]:
        self._switches.close()
        if self._remove_hook:
            self._remove_hook()
        self._event_switches.clear()
        current = self._cuda.get_allocator()
        # If the cell chose another allocator, that one stays, and we have missed its allocations.
        intact = _without_stopped(current) is self._wrapper and not self._was_bypassed
        self._wrapper.gpumagic_has_stopped = True
        allocator = _without_stopped(current)
        if allocator is not current:
            with suppress(ValueError):  # inside `using_allocator`
                self._cuda.memory.set_allocator(allocator)
        # The hook does not see other threads, as the wrapper does.
        seen = sum(delta > 0 for events in self._events.values() for _, _, delta, _ in events)
        has_seen_all = self._has_hook and seen >= self._requests.block_count
        activities = {}
        for ordinal in ordinals:
            before = self._before.get(ordinal, [])
            after = self._pools.read(ordinal)
            if ordinal not in self._rises and not self._events[ordinal] and before == after and intact:
                continue
            growth = sum(pool.needed_bytes for pool in after) - sum(pool.needed_bytes for pool in before)
            rise = self._rises.get(ordinal, 0)
            events = self._events[ordinal]
            levels = list(levels_of(events))
            complete = has_seen_all and len(events) < MAX_EVENTS and levels[-1] == growth and max(levels) >= rise
            # The hook also sees what is taken straight from a pool.
            if complete:
                rise = max(levels)
            # Growth beyond the rise came from a pool that the wrapper does not stand before.
            exact = intact and growth <= rise
            # So did what a pool took from the driver beyond all that the wrapper asked of it.
            reserved_before = sum(pool.reserved_bytes for pool in before if pool.splits)
            reserved_after = sum(pool.reserved_bytes for pool in after if pool.splits)
            exact = exact and (complete or reserved_after - reserved_before <= self._requests.most_bytes)
            allocated = ordinal in self._rises or rise > 0 or not intact
            activities[ordinal] = Activity(rise, exact, allocated, events if complete else None)
        return activities
