"""CuPy's device pools: the default one, those that the user made, and the driver's async pool."""

import gc
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from gpumagic._libraries.readings import UNPOOLED, UNPOOLED_MANAGED, Pool
from gpumagic._libraries.spilling import HostPool

NAME = "CuPy"
_MANAGED, ASYNC = "CuPy managed", "CuPy async"
# A pool on a custom allocator may hold what another pool counts. It is left out until a block shows otherwise.
_BORROWED = "borrowed"
_FROM_THE_DRIVER = {"Memory": NAME, "ManagedMemory": _MANAGED}


def is_wrapper(allocator: object) -> bool:
    """Says whether an allocator is one of our wrappers."""
    return type(allocator) is FunctionType and "gpumagic_wraps" in vars(allocator)


def innermost_wrapper(allocator: Any) -> Any:
    """Gives the one of our wrappers that calls the allocator itself, or None if there is no wrapper."""
    wrapper = None
    while is_wrapper(allocator):
        wrapper, allocator = allocator, allocator.gpumagic_wraps
    return wrapper


def unlink(cuda: Any, wrapper: Any) -> None:
    """Takes one of our wrappers out, wherever it stands among the others."""
    wrapper.gpumagic_has_stopped = True
    outer = cuda.get_allocator()
    if outer is wrapper:
        with suppress(ValueError):  # inside `using_allocator`
            cuda.memory.set_allocator(wrapper.gpumagic_wraps)
    while is_wrapper(outer):
        if outer.gpumagic_wraps is wrapper:
            outer.gpumagic_wraps = wrapper.gpumagic_wraps
        outer = outer.gpumagic_wraps


def _release(pools: Iterable[weakref.ref[Any]]) -> None:
    for reference in pools:
        pool = reference()
        if pool is not None:
            pool.free_all_blocks()


class Pools:
    """CuPy's pools.

    Remembers each pool that it meets, without keeping it alive.

    A `MemoryPool` answers only for the current device, so this works with its per-device parts.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._cuda = cupy.cuda
        self.memory_type = cupy.cuda.memory.PooledMemory
        self._part_type = cupy.cuda.memory.SingleDeviceMemoryPool
        self._known: dict[weakref.ref[Any], tuple[int, str]] = {}
        self.host = HostPool()  # what has spilled
        self.uses_async = False
        self.allocation_count = self.failure_count = 0

    def base_allocator(self) -> Any:
        """Gives the current allocator, without our wrappers."""
        allocator = self._cuda.get_allocator()
        wrapper = innermost_wrapper(allocator)
        return wrapper.gpumagic_wraps if wrapper else allocator

    def is_managed(self, pool: Any) -> bool:
        return _MANAGED in self.add(pool)

    def allocator_pool(self) -> Any:
        """Remembers the pool behind the current allocator, and gives it if it is a pool of CuPy's that is counted."""
        allocator = self.base_allocator()
        self.uses_async |= allocator is self._cuda.malloc_async
        pool_types = (self._cuda.MemoryPool, self._cuda.MemoryAsyncPool)
        pool = next((owner for owner in gc.get_referents(allocator) if type(owner) in pool_types), None)
        if pool is None:
            return None
        names = self.add(pool)
        return None if _BORROWED in names else pool

    def add(self, pool: Any) -> list[str]:
        """Remembers a pool, and returns the names of its parts."""
        if issubclass(type(pool), self._cuda.MemoryAsyncPool):
            self.uses_async = True
            return [ASYNC]
        return [self._remember(weakref.ref(part), ordinal) for ordinal, part in self.parts_of(pool).items()]

    def parts_of(self, pool: Any) -> dict[int, Any]:
        """Gives a pool's parts by their devices."""
        found = {}
        for parts in gc.get_referents(pool):
            # CuPy 14 keeps the parts in a tuple, and CuPy 13 in a dict.
            if isinstance(parts, tuple | dict):
                numbered = list(parts.items() if isinstance(parts, dict) else enumerate(parts))
                found.update({ordinal: part for ordinal, part in numbered if type(part) is self._part_type})
        return found

    def _name_by_allocator(self, part: Any) -> str:
        sources = [field for field in gc.get_referents(part) if callable(field) and type(field) is not weakref.ref]
        is_managed = any(source is self._cuda.malloc_managed for source in sources)
        is_cupys = all(
            type(source) is type(self._cuda.alloc) and source.__module__.startswith("cupy") for source in sources
        )
        if is_managed:
            return _MANAGED
        return NAME if is_cupys else _BORROWED

    def _remember(self, reference: weakref.ref[Any], ordinal: int, block: Any = None) -> str:
        if reference not in self._known:
            self._known[reference] = (ordinal, self._name_by_allocator(reference()))
        if self._known[reference][1] == _BORROWED and block is not None:
            self._known[reference] = (ordinal, _FROM_THE_DRIVER.get(block.identity, _BORROWED))
        return self._known[reference][1]

    def release_of_borrowed(self, ordinal: int) -> Callable[[], None] | None:
        parts = [reference for reference, known in list(self._known.items()) if known == (ordinal, _BORROWED)]
        return partial(_release, parts) if parts else None

    def name_for(self, memory: Any) -> str | None:
        """Names the pool that a piece of memory is an allocation of."""
        cls = type(memory)
        if cls is self.memory_type:
            reference = memory.pool
            if reference() is None:
                return UNPOOLED_MANAGED if memory.identity == "ManagedMemory" else UNPOOLED
            name = self._remember(reference, memory.device_id, memory)
            return None if name == _BORROWED else name
        if cls is self._cuda.MemoryAsync:
            self.uses_async = True
            return ASYNC
        if cls is self._cuda.ManagedMemory:
            return UNPOOLED_MANAGED
        return UNPOOLED if cls is self._cuda.Memory else None

    def read(self, ordinal: int) -> list[Pool]:
        current = self.allocator_pool()
        default = self._cupy.get_default_memory_pool()
        if current is not default:
            self.add(default)
        groups: dict[str, dict[weakref.ref[Any], Any]] = {}
        for reference, (device, name) in list(self._known.items()):
            part = reference()
            if part is None:
                self._known.pop(reference, None)
            elif device == ordinal and name != _BORROWED:
                groups.setdefault(name, {})[reference] = part
        pools = []
        for name, parts in groups.items():
            reserved = sum(part.total_bytes() for part in parts.values())
            live = reserved - sum(part.free_bytes() for part in parts.values())
            release = partial(_release, list(parts))
            managed = name == _MANAGED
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
                    spilled_bytes=self.host.live_bytes(ordinal) if name == NAME else 0,
                    splits=True,
                    packing_bytes=None if managed else 0,
                    managed=managed,
                    has_exact_peak=len(parts) == 1 and hasattr(self._cuda.get_allocator(), "gpumagic_watches"),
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

    def needed_bytes(self, ordinal: int) -> int:
        return sum(pool.needed_bytes for pool in self.read(ordinal))
