"""CuPy: its arrays, FFT plans and pinned pool."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from gpumagic._core.introspection import dict_of, mro_of
from gpumagic._libraries.cuda_classes import PACKAGES
from gpumagic._libraries.cupy.mover import CupyMover
from gpumagic._libraries.cupy.parts import (
    CupyAllocator,
    CupyCaches,
    CupyFitting,
    CupyNaming,
    CupyObjects,
    CupyReferences,
)
from gpumagic._libraries.cupy.pools import NAME, Pools
from gpumagic._libraries.cupy.rescue import CupyRescuer
from gpumagic._libraries.cupy.spiller import CupySpiller
from gpumagic._libraries.cupy.watch import AllocatorWatch, array_info
from gpumagic._libraries.moving import HostBlock, Mover, Rescuer
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import FailedAllocation, Findings, Link, Pool, Span, failed_allocation_in, message_of
from gpumagic._libraries.watching import Detail, Locator, Watch
from gpumagic._records.facts import ArrayInfo
from gpumagic._records.kinds import Role

_NO_MEMORY = ("out of memory", "ALLOC_FAILED")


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
        self.naming = CupyNaming(cupy)
        self.allocator = CupyAllocator(cupy, self._pools)
        self.caches = CupyCaches(cupy, self._pools)
        self.references = CupyReferences(cupy)
        self.cuda_objects = CupyObjects(cupy)
        self.fitting = CupyFitting(cupy)
        self.spiller = CupySpiller(cupy, self._pools)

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

    def array_info(self, array: Any) -> ArrayInfo | None:
        return array_info(self._cupy, array)

    def pools(self, ordinal: int) -> Sequence[Pool]:
        return self._pools.read(ordinal)

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        message = message_of(error)
        if issubclass(type(error), self._cupy.cuda.memory.OutOfMemoryError):
            limit = vars(error).get("_limit") or None
            return failed_allocation_in(NAME, message)._replace(limit_bytes=limit, limit_name="set_limit")
        is_out_of_memory = any(words in message for words in _NO_MEMORY)
        return FailedAllocation(NAME) if is_out_of_memory and str(type(error).__module__).startswith("cupy") else None

    def mover(self, offloaded: Mapping[int, HostBlock]) -> Mover:
        return CupyMover(self._cupy, self._pools, offloaded)

    def rescuer(self) -> Rescuer:
        return CupyRescuer(self._cupy)

    def why_uncounted(self, cells: Sequence[str]) -> str:
        has_pool = self._pools.allocator_pool() is not None or self._pools.uses_async
        return "" if has_pool else "CuPy's allocator is none of its own pools"

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch | None:
        return AllocatorWatch.start(self._cupy, self._pools, ordinals, detail, locate)
