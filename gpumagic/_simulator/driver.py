"""The simulated GPU as this process sees it: one context, allocations that are only addresses, and a pool.

The pool behaves as CuPy's does: it keeps what is freed, and splits large blocks.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from threading import Event

from gpumagic._core.errors import GpuMagicError
from gpumagic._device.protocols import DEFAULT_STACK_LIMIT, Checkpoint, Extent, HostPages, Stack, Unavailable
from gpumagic._libraries.moving import HostBlock
from gpumagic._libraries.spilling import HostPool, PoolSpiller, Spilling
from gpumagic._records.devices import Gpu
from gpumagic._simulator import folder
from gpumagic._simulator.gpu_monitor import GPU, SimulatedMonitor

_CONTEXT_BYTES = 200 * 2**20
_THREADS = 2**15
_UNIT = 512


class _Pages(HostPages):
    def __init__(self, address: int) -> None:
        self.address = self.host_address = address

    def contents(self) -> memoryview:
        return memoryview(b"")


class SimulatedDriver:
    def __init__(self, shared: Path) -> None:
        self._shared = shared
        self._gpu_monitor = SimulatedMonitor(shared)
        self._sizes: dict[int, int] = {}
        self._next_address = 2**40
        self._stack: Stack | None = None  # None until there is a context
        self._is_parked = False

    def malloc(self, size: int) -> int | None:
        if self._stack is None:
            self._stack = Stack(DEFAULT_STACK_LIMIT, _THREADS)
            self._publish()
        if size > self.free_bytes(0):
            return None
        address, self._next_address = self._next_address, self._next_address + size
        self._sizes[address] = size
        self._publish()
        return address

    def free(self, address: int) -> None:
        del self._sizes[address]
        self._publish()

    def _publish(self) -> None:
        stack = self._stack.reserved_above() if self._stack else 0
        self._shared.mkdir(parents=True, exist_ok=True)
        draft = self._shared / f"{threading.get_native_id()}.draft"
        used_bytes = 0 if self._is_parked else _CONTEXT_BYTES + stack + sum(self._sizes.values())
        draft.write_text(str(used_bytes))
        draft.replace(self._shared / f"{os.getpid()}.bytes")

    def contexts(self) -> Mapping[int, Gpu]:
        return {0: replace(GPU, index=None, cuda_index=0)} if self._stack else {}

    def use_device(self, ordinal: int) -> AbstractContextManager[None]:
        return nullcontext()

    def sparing_captures(self) -> AbstractContextManager[None]:
        return nullcontext()

    def free_bytes(self, ordinal: int) -> int:
        return self._gpu_monitor.memory(GPU).free_bytes

    def stack(self, ordinal: int) -> Stack:
        assert self._stack is not None
        return self._stack

    def set_stack_limit(self, ordinal: int, limit: int) -> None:
        self._stack = Stack(limit, _THREADS)
        self._publish()

    def stack_needs(self, ordinal: int, modules: Iterable[int]) -> set[int]:
        return set()

    def synchronize(self, ordinal: int) -> None:
        """Does nothing, since simulated work is done by the time that its call returns."""

    def is_capturing(self, ordinal: int, streams: Iterable[int]) -> bool:
        return False

    def extents(self, ordinal: int, addresses: Iterable[int]) -> list[Extent]:
        wanted = list(addresses)
        extents = []
        for start, size in self._sizes.items():
            if any(start <= address < start + size for address in wanted):
                extents.append(Extent(start, size))
        return extents

    def map_host(self, ordinal: int, sizes: Sequence[int], meanwhile: Callable[[], None]) -> list[HostPages]:
        *starts, self._next_address = accumulate(sizes, initial=self._next_address)
        return list(map(_Pages, starts))

    def copy(self, target: int, source: int, size: int) -> None:
        """Does nothing, since the values are NumPy's, wherever they are counted."""

    def tracing(
        self, allocated: Callable[[int, int], None], freed: Callable[[int], None]
    ) -> AbstractContextManager[None]:
        raise Unavailable("the simulated GPU runs no native code")

    def checkpoint(self) -> Checkpoint:
        return self

    def sync_calls_blocked(self, may_end: Event) -> AbstractContextManager[None]:
        return nullcontext()

    def obstacle(self) -> str:
        return "" if os.name == "posix" else "the driver can only do this on Linux"

    def take(self) -> None:
        self._is_parked = True
        self._publish()

    def is_taken(self) -> bool:
        return self._is_parked

    def is_only_locked(self) -> bool:
        return False

    def restore(self) -> None:
        self._is_parked = False
        self._publish()


@cache
def this_driver() -> SimulatedDriver:
    shared = folder()
    if shared is None:
        raise GpuMagicError("The simulated GPU is off. Start it with `gpumagic demo --simulate`.")
    return SimulatedDriver(shared)


class OutOfMemoryError(MemoryError):
    def __init__(self, size: int) -> None:
        super().__init__(f"Out of memory allocating {size:,} bytes on the simulated GPU.")
        self.size = size


class PoolBlock:
    """A live allocation, or its place in host RAM. It goes back to its pool with the last array that uses it."""

    def __init__(
        self, pool: "MemoryPool", segment: int, address: int, size: int, host: HostBlock | None = None
    ) -> None:
        self._pool = pool
        self._segment = segment
        self.address = address
        self.size = size
        self.host = host

    def __del__(self) -> None:
        if not self.host:
            self._pool.take_back(self._segment, self.address)


class SimulatedSpiller(PoolSpiller):
    def __init__(self, gpu_pool: "MemoryPool") -> None:
        super().__init__(HostPool())
        self.pool.listeners.append(lambda _, address, delta: gpu_pool.announce(address, delta))
        self.spilling: Spilling | None = None

    def start(self, spilling: Spilling) -> None:
        self.spilling = spilling

    def stop(self) -> None:
        self.spilling = None


class MemoryPool:
    def __init__(self, driver: SimulatedDriver) -> None:
        self._driver = driver
        self._lock = threading.RLock()
        self._segments: dict[int, int] = {}
        self._live: dict[int, dict[int, int]] = {}  # for each segment, sizes by address
        self.live_bytes = self.allocation_count = self.failure_count = 0
        self.listeners: list[Callable[[int, int], None]] = []  # each is told an address and a change
        self.spiller = SimulatedSpiller(self)
        self.limit_bytes: int | None = None

    def set_limit(self, size: int) -> None:
        self.limit_bytes = size or None

    @property
    def reserved_bytes(self) -> int:
        return sum(self._segments.values())

    def _gaps(self) -> Iterator[tuple[int, int, int]]:
        for segment, length in self._segments.items():
            start = segment
            for address, size in [*sorted(self._live[segment].items()), (segment + length, 0)]:
                yield address - start, start, segment
                start = address + size

    def allocate(self, size: int) -> PoolBlock:
        size = max(_UNIT, size + -size % _UNIT)
        with self._lock:
            self.spiller.pool.note_frees()
            fit = min((gap for gap in self._gaps() if gap[0] >= size), default=None)
            if fit:
                _, address, segment = fit
            else:
                address = segment = self._grow(size) or 0
            block = PoolBlock(self, segment, address, size) if address else self._spill(size)
            if address:
                self._live[segment][address] = size
                self._tell(address, size)
            if self.spiller.pool.entries:
                self.spiller.note_allocation(0, self.live_bytes, self._room_bytes(), is_new=not address)
            return block

    def _room_bytes(self) -> int:
        most = self.reserved_bytes + self._driver.free_bytes(0)
        return min(most, self.limit_bytes or most)

    def _malloc(self, size: int) -> int | None:
        is_allowed = self.limit_bytes is None or self.reserved_bytes + size <= self.limit_bytes
        return self._driver.malloc(size) if is_allowed else None

    def _grow(self, size: int) -> int | None:
        segment = self._malloc(size)
        if segment is None:
            self.release()
            segment = self._malloc(size)
        if segment is not None:
            self._segments[segment] = size
            self._live[segment] = {}
        return segment

    def _spill(self, size: int) -> PoolBlock:
        spilling = self.spiller.spilling
        host = self.spiller.pool.allocate(spilling, 0, None, size) if spilling else None
        if host is None:
            self.failure_count += 1
            raise OutOfMemoryError(size)
        return PoolBlock(self, 0, host.address, size, host)

    def take_back(self, segment: int, address: int) -> None:
        with self._lock:
            size = self._live[segment].pop(address)
            self._tell(address, -size)

    def _tell(self, address: int, delta: int) -> None:
        self.live_bytes += delta
        self.announce(address, delta)

    def announce(self, address: int, delta: int) -> None:
        self.allocation_count += 1
        for listener in self.listeners:
            listener(address, delta)

    def release(self) -> None:
        with self._lock:
            free_segments = [segment for segment, live in self._live.items() if not live]
            for segment in free_segments:
                del self._segments[segment], self._live[segment]
                self._driver.free(segment)


@cache
def this_pool() -> MemoryPool:
    return MemoryPool(this_driver())
