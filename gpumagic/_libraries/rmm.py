"""RMM, and so cuDF, whose columns are RMM's buffers. Its pool is only read: reinitialising it would lose data."""

from collections.abc import Collection, Sequence
from typing import Any

from gpumagic._device.driver import device_of_address
from gpumagic._libraries.counters import CounterPeakWatch, Counters
from gpumagic._libraries.oom import failed_allocation_in, message_of
from gpumagic._libraries.protocol import (
    UNPOOLED,
    UNPOOLED_MANAGED,
    Detail,
    FailedAllocation,
    Findings,
    Library,
    Locator,
    Pool,
    Remainder,
    Span,
    Watch,
)
from gpumagic._records.kinds import Kind
from gpumagic._records.messages import Code, Message

_UNIT = 256
_ADVICE = Message(Code.RMM_NEVER_SHRINKS)
_UNCOUNTED = Remainder("cache", Kind.CACHE, "RMM pool", Message(Code.FREE_OR_UNNAMED), _ADVICE)


class Adapter(Library):
    """The `Library` for RMM."""

    name = "RMM"
    packages = ("rmm", "librmm", "cudf")

    def __init__(self, rmm: Any) -> None:
        self._resources, self._buffer = rmm.mr, rmm.DeviceBuffer
        self.array_types = (rmm.DeviceBuffer,)

    def _stack(self, ordinal: int) -> dict[str, Any]:
        """The device's resource and all upstream of it, by class name."""
        stack, resource = {}, self._resources.get_per_device_resource(ordinal)
        while resource is not None:
            stack[type(resource).__name__] = resource
            resource = resource.get_upstream() if hasattr(resource, "get_upstream") else None
        return stack

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        spans, pools = [], {}
        for buffer in arrays:
            address = self._buffer.ptr.__get__(buffer)
            if address and (ordinal := device_of_address(address)) is not None:
                if ordinal not in pools:
                    stack = self._stack(ordinal)
                    unpooled = UNPOOLED_MANAGED if "ManagedMemoryResource" in stack else UNPOOLED
                    # A buffer may be older than the pool, so the pool's room decides whether it lies in it.
                    pools[ordinal] = None if "PoolMemoryResource" in stack else unpooled
                size = self._buffer.capacity(buffer)
                spans.append(Span(buffer, ordinal, address, size + -size % _UNIT, size, pools[ordinal]))
        return Findings(spans, [])

    def describe(self, array: Any) -> str:
        return "rmm buffer"

    def pools(self, ordinal: int) -> Sequence[Pool]:
        stack = self._stack(ordinal)
        if (pool := stack.get("PoolMemoryResource")) is None:
            return ()
        size, managed = pool.pool_size(), "ManagedMemoryResource" in stack
        # The pool does not count what is in use. A statistics adaptor does, but only since it was added.
        return [Pool(self.name, self.name, ordinal, size, size, managed=managed, advice=_ADVICE, remainder=_UNCOUNTED)]

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch:
        return CounterPeakWatch(lambda _: Counters(allocations=None), ordinals)

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        message = message_of(error)
        return (
            failed_allocation_in(self.name, message)
            if type(error) is MemoryError and "out_of_memory" in message
            else None
        )
