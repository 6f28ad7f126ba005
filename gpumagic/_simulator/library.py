"""The simulated arrays behind the same interface as CuPy and PyTorch."""

import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from gpumagic._heap.objects import all_instances
from gpumagic._libraries.fitting import Fitting, Saved
from gpumagic._libraries.moving import Block, HostBlock, Inventory, Mover, Reader, Rescuer
from gpumagic._libraries.protocol import Allocator, Libraries, Library
from gpumagic._libraries.readings import FailedAllocation, Findings, Pool, Span
from gpumagic._libraries.tracing import MAX_EVENTS, Event, Meaning, QueueTracer, Stack, Tracer, stack_from
from gpumagic._libraries.watching import Activity, Detail, Locator, SiteEvent, Watch
from gpumagic._records.facts import ArrayInfo
from gpumagic._simulator.arrays import ndarray
from gpumagic._simulator.driver import OutOfMemoryError, PoolBlock, this_pool

_NAME = "simulated"


@dataclass(eq=False, kw_only=True)
class _Block(Block):
    memory: PoolBlock


class _Inventory(Inventory):
    def __init__(self) -> None:
        self._memories = sorted(all_instances([PoolBlock]), key=lambda memory: memory.address)

    def blocks(self, ordinal: int, *, only_pooled: bool = False) -> list[Block]:
        memories = (memory for memory in self._memories if not (only_pooled and memory.host))
        return [_Block(0, memory.address, memory.size, None, memory.host, memory=memory) for memory in memories]


class SimulatedMover(Mover):
    """The values are NumPy's throughout, so only the addresses change."""

    def __init__(self, name: str) -> None:
        self.name = name

    @contextmanager
    def inventory(self) -> Iterator[Inventory]:
        yield _Inventory()

    def attach_hosts(self, blocks: Sequence[Block], hosts: Sequence[HostBlock]) -> None:
        for block, host in zip(blocks, hosts, strict=True):
            self.attach(block, PoolBlock(this_pool(), 0, host.address, host.size, host))
            block.note_offloaded(host, 0)

    def allocate(self, block: Block, past_limit: bool) -> tuple[int, Any] | None:
        with suppress(OutOfMemoryError):
            memory = this_pool().allocate(block.size)
            return None if memory.host else (memory.address, memory)
        return None

    def attach(self, block: Block, memory: Any) -> None:
        old = cast(_Block, block).memory
        old.__dict__, memory.__dict__ = memory.__dict__, old.__dict__


class SimulatedRescuer(Rescuer):
    """The values are NumPy's, so they need no copy to be read."""

    def arrays(self) -> list[Any]:
        return all_instances([ndarray])

    def rescue(self, read: Reader) -> None:
        return


class _Watch(Watch):
    def __init__(self, detail: Detail, locate: Locator | None) -> None:
        self._locate = locate
        self._level = 0
        self._rise = 0
        self._moved = self._allocated = False
        self._events: list[SiteEvent] | None = [] if detail.has_events else None
        this_pool().spiller.pool.note_frees()
        this_pool().listeners.append(self._note)

    def _note(self, address: int, delta: int) -> None:
        self._level += delta
        self._rise = max(self._rise, self._level)
        self._moved = True
        self._allocated |= delta > 0
        if self._events is not None:
            site = self._locate(stack_from(sys._getframe())) if self._locate and delta > 0 else None
            self._events.append((time.time_ns(), address, delta, site))
            if len(self._events) >= MAX_EVENTS:
                self._events = None

    def stop(self, ordinals: Collection[int]) -> Mapping[int, Activity]:
        this_pool().spiller.pool.note_frees()
        this_pool().listeners.remove(self._note)
        return {0: Activity(self._rise, True, self._allocated, self._events)} if self._moved else {}


def _array_info(array: Any) -> ArrayInfo:
    return ArrayInfo(str(array._values.dtype), array._values.shape, array._values.itemsize)


class _Tracer(QueueTracer):
    def __init__(self) -> None:
        super().__init__()
        self._listener = partial(self.note, 0)
        this_pool().listeners.append(self._listener)

    def array_of(self, value: object) -> tuple[int, ArrayInfo] | None:
        return (value._block.address, _array_info(value)) if type(value) is ndarray else None

    def take(self, meaning_of: Callable[[Stack], Meaning]) -> Mapping[int, Sequence[Event[Meaning]]]:
        this_pool().spiller.pool.note_frees()
        return super().take(meaning_of)

    def stop(self) -> None:
        this_pool().listeners.remove(self._listener)


class SimulatedAllocator(Allocator):
    def limit_bytes(self, ordinal: int, total_bytes: int) -> int | None:
        return this_pool().limit_bytes

    def trace(self) -> Tracer:
        return _Tracer()


class _SavedValues(Saved):
    def __init__(self) -> None:
        self._values = [array._values for array in all_instances([ndarray]) if array._values.flags.writeable]
        self._copies: list[Any] = []
        self.size_bytes = sum(values.nbytes for values in self._values)

    def take(self, count: Callable[[int], None]) -> None:
        for values in self._values:
            self._copies.append(values.copy())
            count(values.nbytes)

    def put_back(self, *, has_gpu: bool = True) -> None:
        for values, copy in zip(self._values, self._copies, strict=True):
            values[...] = copy


class SimulatedFitting(Fitting):
    copies_own_arrays = True

    def save(self, objects: Sequence[Any]) -> Saved:
        return _SavedValues()


class SimulatedLibrary(Library):
    name = _NAME
    array_types = (ndarray,)
    packages = ("gpumagic._simulator",)

    def __init__(self) -> None:
        self.allocator = SimulatedAllocator()
        self.fitting = SimulatedFitting()
        self.spiller = this_pool().spiller

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        spans = []
        for array in arrays:
            block = array._block
            pool_name = None if block.host else _NAME
            spans.append(Span(array, 0, block.address, block.size, array._values.nbytes, pool_name))
        return Findings(spans, [])

    def describe(self, array: Any) -> str:
        return f"{_NAME} {array._values.dtype} {array._values.shape}"

    def array_info(self, array: Any) -> ArrayInfo:
        return _array_info(array)

    def pools(self, ordinal: int) -> Sequence[Pool]:
        pool = this_pool()
        spilled_bytes = pool.spiller.pool.live_bytes(0)
        return [
            Pool(
                _NAME,
                _NAME,
                0,
                pool.reserved_bytes,
                pool.live_bytes,
                pool.release,
                allocation_count=pool.allocation_count,
                failure_count=pool.failure_count,
                spilled_bytes=spilled_bytes,
                splits=True,
                packing_bytes=0,
            )
        ]

    def mover(self, offloaded: Mapping[int, HostBlock]) -> Mover:
        return SimulatedMover(_NAME)

    def rescuer(self) -> SimulatedRescuer:
        return SimulatedRescuer()

    def has_used_gpu(self) -> bool:
        return True

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        if not isinstance(error, OutOfMemoryError):
            return None
        return FailedAllocation(_NAME, error.size, limit_bytes=this_pool().limit_bytes, limit_name="set_limit")

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> _Watch:
        return _Watch(detail, locate)


class SimulatedLibraries(Libraries):
    def __call__(self) -> Sequence[Library]:
        return [SimulatedLibrary()]
