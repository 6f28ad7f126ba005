"""A memory pool that behaves as CuPy's does: it keeps what is freed, and splits large blocks."""

import threading
from collections.abc import Callable, Iterator
from functools import cache

from gpumagic._libraries.moving import HostBlock
from gpumagic._simulator.driver import SimulatedDriver, this_driver

_UNIT = 512


class OutOfMemoryError(MemoryError):
    def __init__(self, size: int) -> None:
        super().__init__(f"Out of memory allocating {size:,} bytes on the simulated GPU.")
        self.size = size


class Block:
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


class MemoryPool:
    def __init__(self, driver: SimulatedDriver) -> None:
        self._driver = driver
        self._lock = threading.RLock()
        self._segments: dict[int, int] = {}
        self._live: dict[int, dict[int, int]] = {}  # for each segment, sizes by address
        self.live_bytes = self.allocation_count = self.failure_count = 0
        self.listeners: list[Callable[[int, int], None]] = []  # each is told an address and a change

    @property
    def reserved_bytes(self) -> int:
        return sum(self._segments.values())

    def _gaps(self) -> Iterator[tuple[int, int, int]]:
        for segment, length in self._segments.items():
            start = segment
            for address, size in [*sorted(self._live[segment].items()), (segment + length, 0)]:
                yield address - start, start, segment
                start = address + size

    def allocate(self, size: int) -> Block:
        size = max(_UNIT, size + -size % _UNIT)
        with self._lock:
            fit = min((gap for gap in self._gaps() if gap[0] >= size), default=None)
            if fit:
                _, address, segment = fit
            else:
                address = segment = self._grow(size)
            self._live[segment][address] = size
            self._tell(address, size)
            return Block(self, segment, address, size)

    def _grow(self, size: int) -> int:
        segment = self._driver.malloc(size)
        if segment is None:
            self.release()
            segment = self._driver.malloc(size)
        if segment is None:
            self.failure_count += 1
            raise OutOfMemoryError(size)
        self._segments[segment] = size
        self._live[segment] = {}
        return segment

    def take_back(self, segment: int, address: int) -> None:
        with self._lock:
            size = self._live[segment].pop(address)
            self._tell(address, -size)

    def _tell(self, address: int, delta: int) -> None:
        self.live_bytes += delta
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
