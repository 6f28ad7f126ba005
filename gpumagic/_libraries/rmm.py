"""RMM, and so cuDF, whose columns are RMM's buffers. Its pools are never reinitialised, which would lose data."""

import gc
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from gpumagic._device import memory_pools
from gpumagic._device.driver import device_of_address
from gpumagic._libraries.protocol import Allocator, Finder, Library
from gpumagic._libraries.readings import (
    UNPOOLED,
    UNPOOLED_MANAGED,
    FailedAllocation,
    Findings,
    Pool,
    Remainder,
    Span,
    failed_allocation_in,
    message_of,
)
from gpumagic._libraries.watching import CounterPeakWatch, Counters, Detail, Locator, Watch
from gpumagic._records.kinds import Kind
from gpumagic._wording import report_notes, row_advice, row_details

_NAME = "RMM"
_UNIT = 256
_ADVICE = row_advice.RMM_NEVER_SHRINKS
_UNCOUNTED = Remainder("cache", Kind.CACHE, "RMM pool", row_details.FREE_OR_UNNAMED, _ADVICE)
_SIZE_UNKNOWN = report_notes.RMM_POOL_UNKNOWN
_POOL = "PoolMemoryResource"
_ARENA = "ArenaMemoryResource"
_ASYNC = "CudaAsyncMemoryResource"
_ASYNC_VIEW = "CudaAsyncViewMemoryResource"
_POOLS = (_POOL, _ARENA, _ASYNC, _ASYNC_VIEW)
_MOST_ADDRESSES = 8


def _with_upstream(resource: Any) -> Iterator[Any]:
    while resource is not None:
        yield resource
        resource = resource.get_upstream() if hasattr(resource, "get_upstream") else None


def _upstream_of_buffer(buffer: Any) -> list[Any]:
    """Lists the resources that a buffer came through. Cython hides its own from Python, but not from the collector."""
    return [resource for field in gc.get_referents(buffer) for resource in _with_upstream(field)]


class _Resources(Allocator):
    """RMM's memory resources, read as pools."""

    def __init__(self, rmm: Any) -> None:
        self._resources = rmm.mr
        self._buffer = rmm.DeviceBuffer
        # An arena and an async resource show nothing of themselves, but the driver answers for their buffers.
        # By device: the id of such a resource, and the addresses of some of its buffers.
        self._addresses: dict[int, tuple[int, list[int]]] = {}

    def stack(self, ordinal: int) -> dict[str, Any]:
        """Gives the device's resource and all upstream of it, by class name."""
        resources = _with_upstream(self._resources.get_per_device_resource(ordinal))
        return {type(resource).__name__: resource for resource in resources}

    def _opaque_resource(self, ordinal: int) -> Any:
        stack = self.stack(ordinal)
        if _POOL in stack:
            return None
        return stack.get(_ARENA) or stack.get(_ASYNC) or stack.get(_ASYNC_VIEW)

    def find_pools(self, ordinal: int, find: Finder) -> None:
        resource = self._opaque_resource(ordinal)
        if resource is None or self.pools(ordinal)[0].reserved_bytes:
            return
        buffers = (buffer for buffer in find([self._buffer]) if resource in _upstream_of_buffer(buffer))
        addresses = filter(None, map(self._buffer.ptr.__get__, buffers))
        self._addresses[ordinal] = id(resource), list(islice(addresses, _MOST_ADDRESSES))

    def pools(self, ordinal: int) -> Sequence[Pool]:
        stack = self.stack(ordinal)
        resource = self._opaque_resource(ordinal)
        if _POOL in stack:
            return [self._uncounted_pool(ordinal, stack[_POOL].pool_size())]
        if resource is None:
            return ()
        resource_id, addresses = self._addresses.get(ordinal, (0, []))
        if resource_id != id(resource):
            addresses = []
        if _ARENA in stack:
            size = max(map(memory_pools.size_of_allocation_around, addresses), default=0)
            if size:
                return [self._uncounted_pool(ordinal, size)]
        else:
            handle = max(map(memory_pools.pool_around, addresses), default=0)
            # The device's own pool may be counted by CuPy or PyTorch already.
            if handle and handle != memory_pools.current_pool(ordinal):
                reserved, used = memory_pools.reserved_and_used_bytes(handle)
                return [Pool(_NAME, _NAME, ordinal, reserved, used, partial(memory_pools.trim, handle))]
        return [Pool(_NAME, _NAME, ordinal, 0, 0, note=_SIZE_UNKNOWN)]

    def _uncounted_pool(self, ordinal: int, size: int) -> Pool:
        """Describes a pool that does not count what is in use. A statistics adaptor counts only since it was added."""
        managed = "ManagedMemoryResource" in self.stack(ordinal)
        return Pool(_NAME, _NAME, ordinal, size, size, managed=managed, advice=_ADVICE, remainder=_UNCOUNTED)


class Adapter(Library):
    """The `Library` for RMM."""

    name = _NAME
    packages = ("rmm", "librmm", "cudf")
    pool_packages = ("rmm",)

    def __init__(self, rmm: Any) -> None:
        self._buffer = rmm.DeviceBuffer
        self.array_types = (rmm.DeviceBuffer,)
        self._resources = _Resources(rmm)
        self.allocator = self._resources

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        spans = []
        pools = {}
        for buffer in arrays:
            address = self._buffer.ptr.__get__(buffer)
            if not address:
                continue
            ordinal = device_of_address(address)
            if ordinal is None:
                continue
            if ordinal not in pools:
                stack = self._resources.stack(ordinal)
                unpooled = UNPOOLED_MANAGED if "ManagedMemoryResource" in stack else UNPOOLED
                # A buffer may be older than the pool, so the pool's room decides whether it lies in it.
                pools[ordinal] = unpooled if stack.keys().isdisjoint(_POOLS) else None
            size = self._buffer.capacity(buffer)
            spans.append(Span(buffer, ordinal, address, size + -size % _UNIT, size, pools[ordinal]))
        return Findings(spans, [])

    def describe(self, array: Any) -> str:
        return "rmm buffer"

    def pools(self, ordinal: int) -> Sequence[Pool]:
        return self._resources.pools(ordinal)

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch:
        return CounterPeakWatch(lambda _: Counters(allocations=None), ordinals)

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        message = message_of(error)
        if type(error) is MemoryError and "out_of_memory" in message:
            return failed_allocation_in(self.name, message)
        return None
