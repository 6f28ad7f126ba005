"""CuPy: its arrays, FFT plans and pinned pool."""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from gpumagic._core.introspection import dict_of, mro_of
from gpumagic._libraries.cuda_classes import PACKAGES, core_classes, graph_classes
from gpumagic._libraries.cupy.pools import NAME, Pools
from gpumagic._libraries.cupy.rescue import CupyRescuer
from gpumagic._libraries.cupy.trace import HookTracer
from gpumagic._libraries.cupy.watch import AllocatorWatch
from gpumagic._libraries.moving import HostBlock, Mover
from gpumagic._libraries.oom import failed_allocation_in, message_of
from gpumagic._libraries.protocol import (
    Cache,
    Detail,
    FailedAllocation,
    Findings,
    Library,
    Link,
    Locator,
    Pool,
    PoolRules,
    Span,
    Watch,
)
from gpumagic._libraries.rescuing import Rescuer
from gpumagic._libraries.tracing import Tracer
from gpumagic._records.kinds import Kind, Role

_NO_MEMORY = ("out of memory", "ALLOC_FAILED")
_PER_THREAD_STREAM = 2


def _have_no_other_references(parts: list[Any]) -> bool:
    """Says whether only their known holders refer to the parts.

    Each entry stands for one known holder, so a part has two references for each, and the call's own.
    """
    entries = Counter(map(id, parts))
    counts = list(map(sys.getrefcount, parts))
    return all(count == 2 * entries[key] + 1 for key, count in zip(map(id, parts), counts, strict=True))


def _attributes_of(array: Any, ndarray: type) -> Iterator[Link]:
    """Gives the attributes of a subclass's instance, without reading any property of the subclass."""
    cupy_class_ids = set(map(id, ndarray.__mro__))
    for cls in mro_of(type(array)):
        if id(cls) in cupy_class_ids:
            continue
        for name, descriptor in list(dict_of(cls).items()):
            is_slot = type(descriptor) is MemberDescriptorType
            if is_slot or (name == "__dict__" and type(descriptor) is GetSetDescriptorType):
                with suppress(AttributeError):
                    yield Link(array, f".{name}", descriptor.__get__(array))


class Adapter(Library):
    """The `Library` for CuPy."""

    name = NAME
    packages = PACKAGES

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        cuda = cupy.cuda
        self._pools = Pools(cupy)
        self._pool_types = (cuda.MemoryPool, cuda.MemoryAsyncPool)
        self.array_types = (cupy.ndarray, cuda.MemoryPointer, cuda.BaseMemory, *self._pool_types)
        self.handle_types = (cuda.MemoryPointer,)
        self.module_types = (cuda.Module,)

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        ndarray = self._cupy.ndarray
        cuda = self._cupy.cuda
        # Through the base class, so that a subclass's properties stay unread.
        data = ndarray.data.__get__
        nbytes = ndarray.nbytes.__get__
        base = ndarray.base.__get__
        pool_of = self._pools.name_for
        try:
            spans = self._spans_of_one_pool(arrays)
        except AttributeError:
            # One of them is still being made, and has no pointer.
            spans = None
        if spans is not None:
            bases = zip(arrays, map(base, arrays), strict=True) if thorough else ()
            links = [Link(array, ".base", whole, Role.BASE) for array, whole in bases if whole is not None]
            return Findings(spans, links)
        spans = []
        links = []
        for array in arrays:
            cls = type(array)
            if cls is ndarray or issubclass(cls, ndarray):
                pointer = data(array)
                if pointer is None:
                    continue
                memory = pointer.mem
                visible = nbytes(array)
                whole = base(array) if thorough else None
                if whole is not None:
                    links.append(Link(array, ".base", whole, Role.BASE))
                if cls is not ndarray:
                    links += _attributes_of(array, ndarray)
            elif issubclass(cls, self._pool_types):
                self._pools.add(array)
                continue
            else:
                memory = array.mem if issubclass(cls, cuda.MemoryPointer) else array
                if memory is None:
                    continue
                visible = memory.size
            address = memory.ptr
            if address:
                spans.append(Span(array, memory.device_id, address, memory.size, visible, pool_of(memory)))
        return Findings(spans, links)

    def _spans_of_one_pool(self, arrays: Sequence[Any]) -> list[Span] | None:
        """Lists the spans of plain arrays that all come from one pool, or gives None for any others.

        That is the usual case, and needs less done for each array.
        """
        ndarray = self._cupy.ndarray
        pooled = self._pools.memory_type
        if not arrays or type(arrays[0]) is not ndarray:
            return None
        first = arrays[0].data.mem
        if type(first) is not pooled:
            return None
        new = tuple.__new__
        no_role = Role.NONE
        pool = first.pool
        ordinal = first.device_id
        name = self._pools.name_for(first)
        spans = []
        for array in arrays:
            if type(array) is not ndarray:
                continue
            memory = array.data.mem
            if type(memory) is pooled and memory.pool is pool:
                spans.append(new(Span, (array, ordinal, memory.ptr, memory.size, array.nbytes, name, no_role)))
        return spans if len(spans) == len(arrays) else None

    def describe(self, array: Any) -> str:
        ndarray = self._cupy.ndarray
        if not issubclass(type(array), ndarray):
            return "cupy memory"
        return f"cupy {ndarray.dtype.__get__(array)} {ndarray.shape.__get__(array)}"

    def pools(self, ordinal: int) -> Sequence[Pool]:
        return self._pools.read(ordinal)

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

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        message = message_of(error)
        if issubclass(type(error), self._cupy.cuda.memory.OutOfMemoryError):
            limit = vars(error).get("_limit") or None
            return failed_allocation_in(NAME, message)._replace(limit_bytes=limit, limit_name="set_limit")
        is_out_of_memory = any(words in message for words in _NO_MEMORY)
        return FailedAllocation(NAME) if is_out_of_memory and str(type(error).__module__).startswith("cupy") else None

    def caches(self, ordinal: int) -> Sequence[Cache]:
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

    def mover(self, offloaded: Mapping[int, HostBlock]) -> Mover:
        from gpumagic._libraries.cupy.mover import CupyMover

        return CupyMover(self._cupy, self._pools, offloaded)

    def rescuer(self) -> Rescuer:
        return CupyRescuer(self._cupy)

    def graph_types(self) -> Sequence[type]:
        return graph_classes("cupy")

    def stream_types(self) -> Sequence[type]:
        return self._cupy.cuda.Stream, self._cupy.cuda.ExternalStream, *core_classes("GraphBuilder")

    def streams(self, find: Callable[[Sequence[type]], list[Any]]) -> Iterable[int]:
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

    def why_uncounted(self, cells: Sequence[str]) -> str:
        has_pool = self._pools.allocator_pool() is not None or self._pools.uses_async
        return "" if has_pool else "CuPy's allocator is none of its own pools"

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch | None:
        return AllocatorWatch.start(self._cupy, self._pools, ordinals, detail, locate)

    def release_stray_frames(self) -> None:
        # Showing a traceback loads cupy.testing. Without pytest, that keeps its ImportError, and so the error shown.
        module = sys.modules.get("cupy.testing._pytest_impl")
        error = getattr(module, "_error", None)
        if isinstance(error, ImportError):
            error.__traceback__ = error.__context__ = None

    def trace(self) -> Tracer:
        return HookTracer(self._cupy)

    def limit_bytes(self, ordinal: int, total_bytes: int) -> int | None:
        pool = self._pools.allocator_pool()
        if not pool:
            return None
        return pool.get_limit() or None

    def pool_rules(self) -> PoolRules | None:
        return PoolRules() if type(self._pools.allocator_pool()) is self._cupy.cuda.MemoryPool else None
