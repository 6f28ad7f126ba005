"""CuPy's device pools: the default one, those that the user made, and the driver's async pool."""

import gc
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any

from gpumagic._libraries.protocol import UNPOOLED, UNPOOLED_MANAGED, Pool

NAME = "CuPy"
_MANAGED, ASYNC = "CuPy managed", "CuPy async"
# A pool on a custom allocator may hold what another pool counts. It is left out until a block shows otherwise.
_BORROWED = "borrowed"
_FROM_THE_DRIVER = {"Memory": NAME, "ManagedMemory": _MANAGED}


def is_wrapper(allocator: object) -> bool:
    """Whether it is one of ours."""
    return type(allocator) is FunctionType and "gpumagic_wraps" in vars(allocator)


def _release(pools: Iterable[weakref.ref[Any]]) -> None:
    for reference in pools:
        if (pool := reference()) is not None:
            pool.free_all_blocks()


class Pools:
    """CuPy's pools.

    Remembers each pool that it meets, without keeping it alive.

    A `MemoryPool` answers only for the current device, so this works with its per-device parts.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy, self._cuda = cupy, cupy.cuda
        self.memory_type, self._part_type = cupy.cuda.memory.PooledMemory, cupy.cuda.memory.SingleDeviceMemoryPool
        self._known: dict[weakref.ref[Any], tuple[int, str]] = {}
        self.uses_async = False
        self.allocation_count = self.failure_count = 0

    def allocator_pool(self) -> Any:
        """Remembers the pool behind the current allocator. None unless that is a pool of CuPy's that is counted."""
        allocator = self._cuda.get_allocator()
        while is_wrapper(allocator):
            allocator = allocator.gpumagic_wraps
        self.uses_async |= allocator is self._cuda.malloc_async
        pool_types = (self._cuda.MemoryPool, self._cuda.MemoryAsyncPool)
        if (pool := next((owner for owner in gc.get_referents(allocator) if type(owner) in pool_types), None)) is None:
            return None
        return None if _BORROWED in self.add(pool) else pool

    def add(self, pool: Any) -> list[str]:
        """Returns the names of its parts."""
        if issubclass(type(pool), self._cuda.MemoryAsyncPool):
            self.uses_async = True
            return [ASYNC]
        # CuPy 14 keeps the parts in a tuple, and CuPy 13 in a dict.
        return [
            self._remember(weakref.ref(part), ordinal)
            for parts in gc.get_referents(pool)
            if isinstance(parts, tuple | dict)
            for ordinal, part in list(parts.items() if isinstance(parts, dict) else enumerate(parts))
            if type(part) is self._part_type
        ]

    def _remember(self, reference: weakref.ref[Any], ordinal: int, block: Any = None) -> str:
        if reference not in self._known:
            sources = [one for one in gc.get_referents(reference()) if callable(one) and type(one) is not weakref.ref]
            managed = any(source is self._cuda.malloc_managed for source in sources)
            is_cupys = all(type(one) is type(self._cuda.alloc) and one.__module__.startswith("cupy") for one in sources)
            self._known[reference] = (ordinal, _MANAGED if managed else NAME if is_cupys else _BORROWED)
        if self._known[reference][1] == _BORROWED and block is not None:
            self._known[reference] = (ordinal, _FROM_THE_DRIVER.get(block.identity, _BORROWED))
        return self._known[reference][1]

    def release_of_borrowed(self, ordinal: int) -> Callable[[], None] | None:
        parts = [reference for reference, known in list(self._known.items()) if known == (ordinal, _BORROWED)]
        return partial(_release, parts) if parts else None

    def name_for(self, memory: Any) -> str | None:
        """The pool that a piece of memory is an allocation of."""
        cls = type(memory)
        if cls is self.memory_type:
            if (reference := memory.pool)() is None:
                return UNPOOLED_MANAGED if memory.identity == "ManagedMemory" else UNPOOLED
            return None if (name := self._remember(reference, memory.device_id, memory)) == _BORROWED else name
        if cls is self._cuda.MemoryAsync:
            self.uses_async = True
            return ASYNC
        if cls is self._cuda.ManagedMemory:
            return UNPOOLED_MANAGED
        return UNPOOLED if cls is self._cuda.Memory else None

    def read(self, ordinal: int) -> list[Pool]:
        if self.allocator_pool() is not (default := self._cupy.get_default_memory_pool()):
            self.add(default)
        groups: dict[str, dict[weakref.ref[Any], Any]] = {}
        for reference, (device, name) in list(self._known.items()):
            if (part := reference()) is None:
                self._known.pop(reference, None)
            elif device == ordinal and name != _BORROWED:
                groups.setdefault(name, {})[reference] = part
        pools = []
        for name, parts in groups.items():
            reserved = sum(part.total_bytes() for part in parts.values())
            live = reserved - sum(part.free_bytes() for part in parts.values())
            release, managed = partial(_release, list(parts)), name == _MANAGED
            pools.append(
                Pool(
                    name,
                    NAME,
                    ordinal,
                    reserved,
                    live,
                    release,
                    allocation_count=self.allocation_count,
                    failure_count=self.failure_count,
                    splits=True,
                    packing_bytes=None if managed else 0,
                    managed=managed,
                    has_exact_peak=len(parts) == 1 and is_wrapper(self._cuda.get_allocator()),
                )
            )
        if self.uses_async:
            pools.append(self._read_async(ordinal))
        return pools

    def _read_async(self, ordinal: int) -> Pool:
        runtime = self._cuda.runtime
        handle = runtime.deviceGetMemPool(ordinal)
        reserved = runtime.memPoolGetAttribute(handle, runtime.cudaMemPoolAttrReservedMemCurrent)
        live = runtime.memPoolGetAttribute(handle, runtime.cudaMemPoolAttrUsedMemCurrent)

        def trim() -> None:
            # The driver keeps a freed block until it has seen its stream pass that point.
            runtime.deviceSynchronize()
            runtime.memPoolTrimTo(handle, 0)

        return Pool(ASYNC, NAME, ordinal, reserved, live, trim, allocation_count=self.allocation_count)

    def live_bytes(self, ordinal: int) -> int:
        return sum(pool.live_bytes for pool in self.read(ordinal))
