"""The optional parts of CuPy's adapter."""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from gpumagic._heap.objects import all_instances
from gpumagic._libraries.cuda_classes import core_classes, graph_classes
from gpumagic._libraries.cupy.pools import Pools
from gpumagic._libraries.cupy.watch import HookTracer
from gpumagic._libraries.fitting import Fitting
from gpumagic._libraries.protocol import Allocator, Caches, CudaObjects, Finder, Naming, References
from gpumagic._libraries.readings import Cache
from gpumagic._libraries.tracing import Tracer
from gpumagic._records.kinds import Kind

_PER_THREAD_STREAM = 2


class CupyNaming(Naming):
    def __init__(self, cupy: Any) -> None:
        self.handle_types = (cupy.cuda.MemoryPointer,)


class CupyAllocator(Allocator):
    def __init__(self, cupy: Any, pools: Pools) -> None:
        self._cupy = cupy
        self._pools = pools

    def limit_bytes(self, ordinal: int, total_bytes: int) -> int | None:
        pool = self._pools.allocator_pool()
        if not pool:
            return None
        return pool.get_limit() or None

    @contextmanager
    def limited(self, ordinal: int, size: int, total_bytes: int) -> Iterator[None]:
        pool = self._pools.allocator_pool()
        with ExitStack() as stack:
            if type(pool) is self._cupy.cuda.MemoryPool:
                stack.callback(pool.set_limit, pool.get_limit())
                # A limit of 0 would mean none.
                pool.set_limit(max(1, size))
            yield

    def trace(self) -> Tracer:
        return HookTracer(self._cupy, self._pools.host)


class CupyCaches(Caches):
    def __init__(self, cupy: Any, pools: Pools) -> None:
        self._cupy = cupy
        self._pools = pools

    def on_device(self, ordinal: int) -> Sequence[Cache]:
        caches = []
        # Asking for the cache makes one. CuPy imports this module for its first plan.
        plans = self._cupy.fft.config.get_plan_cache() if "cupy.cuda.cufft" in sys.modules else None
        if plans is not None and plans.get_curr_size():
            caches.append(Cache(Kind.FFT_PLANS, "CuPy FFT plans", plans.clear, (plans,)))
        release = self._pools.release_of_borrowed(ordinal)
        if release:
            caches.append(Cache(Kind.NATIVE, "CuPy's cache on a custom allocator", release))
        return caches

    def pinned_bytes(self) -> int:
        # The pinned pool has no counters, so look into its containers.
        sizes = {}
        level = gc.get_referents(self._cupy.get_default_pinned_memory_pool())
        while level:
            sizes.update({item.ptr: item.size for item in level if type(item) is self._cupy.cuda.PinnedMemory})
            level = gc.get_referents(*(item for item in level if isinstance(item, dict | list | set)))
        return sum(sizes.values())

    def release_pinned(self) -> None:
        self._cupy.get_default_pinned_memory_pool().free_all_blocks()


def _have_no_other_references(parts: list[Any]) -> bool:
    """Says whether only their known holders refer to the parts.

    Each entry stands for one known holder, so a part has two references for each, and the call's own.
    """
    entries = Counter(map(id, parts))
    counts = list(map(sys.getrefcount, parts))
    return all(count == 2 * entries[key] + 1 for key, count in zip(map(id, parts), counts, strict=True))


class CupyReferences(References):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def are_all_users(self, arrays: Sequence[Any]) -> bool:
        ndarray = self._cupy.ndarray
        if not all(issubclass(type(array), ndarray) for array in arrays):
            return False
        # Arrays share pointers, and pointers share memory.
        pointers = list(map(ndarray.data.__get__, arrays))
        if not _have_no_other_references(pointers):
            return False
        distinct = {id(pointer): pointer for pointer in pointers}
        return _have_no_other_references([pointer.mem for pointer in distinct.values()])

    def release_stray_frames(self) -> None:
        # Showing a traceback loads cupy.testing. Without pytest, that keeps its ImportError, and so the error shown.
        module = sys.modules.get("cupy.testing._pytest_impl")
        error = getattr(module, "_error", None)
        if isinstance(error, ImportError):
            error.__traceback__ = error.__context__ = None


class CupyObjects(CudaObjects):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self.module_types = (cupy.cuda.Module,)

    def graph_types(self) -> Sequence[type]:
        return graph_classes("cupy")

    def stream_types(self) -> Sequence[type]:
        return self._cupy.cuda.Stream, self._cupy.cuda.ExternalStream, *core_classes("GraphBuilder")

    def streams(self, find: Finder) -> Iterable[int]:
        cuda = self._cupy.cuda
        owned = filter(self._is_valid, find([cuda.Stream, cuda.ExternalStream]))
        yield from (vars(stream).get("ptr", 0) for stream in (cuda.get_current_stream(), *owned))
        for builder in find(core_classes("GraphBuilder")):
            # One that has been closed has no stream.
            with suppress(Exception):
                if builder.is_building:
                    yield int(builder.stream.handle)

    def _is_valid(self, stream: Any) -> bool:
        """Says whether a stream is safe to ask about. Two kinds are so only once CuPy has begun a capture on them.

        Whatever made an external stream may have destroyed it. And asking about the per-thread default stream creates
        it, which takes GPU memory and crashes a process that exits while parked.
        """
        fields = vars(stream)
        is_cupys = issubclass(type(stream), self._cupy.cuda.Stream) and fields.get("_foreign_stream_ref") is None
        if is_cupys and fields.get("ptr") != _PER_THREAD_STREAM:
            return True
        return fields.get("_graph_host_funcargs") is not None


def _swap_generators(first: Any, second: Any) -> None:
    first._generator, second._generator = second._generator, first._generator
    first._rk_seed, second._rk_seed = second._rk_seed, first._rk_seed


class CupyFitting(Fitting):
    def __init__(self, cupy: Any) -> None:
        self._random = cupy.random
        self.random_types = (cupy.random.RandomState,)

    @contextmanager
    def guard(self, stepped: Callable[[Any], None]) -> Iterator[None]:
        """Gives each `RandomState` a spare generator meanwhile, since cuRAND's state cannot be read.

        A `Generator` has its state in an array, which is saved as any other.
        """
        defaults = self._random._generator._random_states
        with ExitStack() as stack:
            stack.callback(defaults.update, dict(defaults))
            stack.callback(defaults.clear)
            for state in all_instances([self._random.RandomState]):
                spare = self._random.RandomState(0, state.method)
                _swap_generators(state, spare)
                stack.callback(_swap_generators, state, spare)
            yield
