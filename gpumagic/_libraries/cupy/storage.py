"""Moves the memory from under CuPy's arrays. Arrays share `MemoryPointer`s, and re-pointing those moves every view."""

import gc
import math
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from gpumagic._libraries.cupy.state import Finder
from gpumagic._libraries.moving import Block, HostBlock

_KINDS = {
    "ManagedMemory": "managed memory",
    "SystemMemory": "system memory",
    "UnownedMemory": "memory that CuPy does not own",
    "DLPackMemory": "memory imported through DLPack",
}


def _arenas_of(pool: Any) -> dict[int, Any]:
    """Gives a pool's arenas, by the number that CuPy knows their streams by."""
    arenas = {}
    for table in gc.get_referents(pool):
        if type(table) is dict:
            # CuPy 13 has a second dict, of the chunks that are in use.
            arenas.update({key: value for key, value in table.items() if type(value).__name__ != "_Chunk"})
    return arenas


def _free_chunks(pool: Any, stream_id: int, arena: Any, chunk_type: type) -> list[Any]:
    if hasattr(pool, "_debug_arena_get_index"):
        return [chunk for _, chunk in pool._debug_arena_get_index(stream_id)]
    if not hasattr(chunk_type, "stream_ident"):
        raise LookupError("its pools do not show which stream a block belongs to")
    # In CuPy 13, an arena has a list of sets of chunks.
    sets = gc.get_referents(*gc.get_referents(arena))
    return [chunk for chunk in gc.get_referents(*sets) if type(chunk) is chunk_type]


class FreeChunks:
    """The free memory of one device's pool at one moment. Making it raises `LookupError` where that is hidden.

    A pool has an arena for each stream, and reuses freed memory at once within it. That is safe only on that stream, so
    a block has to come back to the same arena. CuPy does not show the arena of a live block, but does a free one's.
    """

    def __init__(self, pool: Any, chunk_type: type) -> None:
        arenas = _arenas_of(pool)
        self._only_stream_id: int | None = next(iter(arenas)) if len(arenas) == 1 else None
        self._starts: list[tuple[int, int]] = []  # each with its stream
        if self._only_stream_id is None:
            for stream_id, arena in arenas.items():
                chunks = _free_chunks(pool, stream_id, arena, chunk_type)
                self._starts += [(chunk.mem.ptr, stream_id) for chunk in chunks]
        self._starts.sort()

    def stream_id_at(self, address: int) -> int:
        """Gives the stream of the segment in which this address has just been freed."""
        if self._only_stream_id is not None:
            return self._only_stream_id
        index = bisect_right(self._starts, (address, math.inf)) - 1
        _, stream_id = self._starts[index]
        return stream_id


@dataclass
class Home:
    """Where a block was allocated."""

    pool: weakref.ref[Any] | None
    is_async: bool
    async_stream: weakref.ref[Any] | None = None  # on which the driver's pool frees it
    stream_id: int | None = None  # of its arena in the pool, which is known once it has been freed there


@dataclass(eq=False, kw_only=True)
class CupyBlock(Block):
    """One allocation. Only its pointers keep it alive."""

    pointers: list[Any]
    offsets: list[int]


class Storage:
    """The memory under CuPy's arrays."""

    def __init__(self, cupy: Any, offloaded: Mapping[int, HostBlock]) -> None:
        self._offloaded = offloaded
        cuda = cupy.cuda
        self._cuda = cuda
        self.array = cupy.ndarray
        self.pointer = cuda.MemoryPointer
        self._memory = cuda.BaseMemory
        self.pool = cuda.memory.SingleDeviceMemoryPool
        self._pooled = cuda.memory.PooledMemory
        self.whole_pool = cuda.MemoryPool
        self.chunk = cuda.memory._Chunk
        self.classes = [self.array, self.pointer, self._memory, self.pool, self.whole_pool, self.chunk]
        self.pointer_of = cupy.ndarray.data.__get__

    def can_repoint(self) -> bool:
        first = self._cuda.UnownedMemory(1024, 64, None, 0)
        second = self._cuda.UnownedMemory(2048, 64, None, 0)
        pointer = self.pointer(first, 0)
        self.pointer.__init__(pointer, second, 8)
        return pointer.mem is second and pointer.ptr == 2056

    def memories(self, find: Finder) -> list[Any]:
        """Lists the memory objects, without the pools' own segments, which CuPy 13 lets the collector see."""
        segment_ids = {id(chunk.mem) for chunk in find([self.chunk])}
        return [memory for memory in find([self._memory]) if id(memory) not in segment_ids]

    def _host_of(self, memory: Any) -> HostBlock | None:
        host = self._offloaded.get(memory.ptr) if self._offloaded else None
        return host if host and host.owner_id == id(memory) else None

    def why_fixed(self, memory: Any) -> str:
        """Says what kind of memory this is if it cannot be made again. Otherwise gives an empty string."""
        kind = memory.identity if type(memory) is self._pooled else type(memory).__name__
        if kind == "Memory" or type(memory) is self._cuda.MemoryAsync or self._host_of(memory):
            return ""
        return _KINDS.get(kind, "memory from a custom allocator")

    def pool_of(self, memory: Any) -> Any:
        return memory.pool() if type(memory) is self._pooled and memory.ptr else None

    def blocks(self, pointers: Iterable[Any]) -> list[CupyBlock]:
        """Groups the pointers into the blocks that can move, in the order of their addresses."""
        groups = defaultdict(list)
        for pointer in pointers:
            memory = pointer.mem
            if memory is not None and memory.ptr and not self.why_fixed(memory):
                groups[id(memory)].append(pointer)
        return sorted(map(self._block, groups.values()), key=lambda block: block.address)

    def _block(self, pointers: list[Any]) -> CupyBlock:
        memory = pointers[0].mem
        offsets = [pointer.ptr - memory.ptr for pointer in pointers]
        host = self._host_of(memory)
        pool = memory.pool if type(memory) is self._pooled else None
        is_async = type(memory) is self._cuda.MemoryAsync
        if host:
            home = host.home
        else:
            async_stream = memory.stream_ref if is_async else None
            home = Home(pool, is_async, async_stream)
        return CupyBlock(memory.device_id, memory.ptr, memory.size, home, host, pointers=pointers, offsets=offsets)

    def detach(self, block: CupyBlock) -> None:
        """Frees its memory. The device must be current."""
        nothing = self._cuda.Memory(0)
        for pointer in block.pointers:
            self.pointer.__init__(pointer, nothing, 0)

    def attach_hosts(self, blocks: Sequence[CupyBlock], hosts: Sequence[HostBlock]) -> None:
        """Points each block's arrays at its copy, and notes the stream that it has to come back on."""
        freed: dict[CupyBlock, int] = {}
        try:
            for block, host in zip(blocks, hosts, strict=True):
                memory = self._cuda.UnownedMemory(host.address, host.size, host, host.ordinal)
                self.attach(block, memory)
                freed[block] = block.address
                block.note_offloaded(host, id(memory))
        finally:
            self._note_streams(freed)

    def _note_streams(self, freed: Mapping[CupyBlock, int]) -> None:
        """Notes each block's stream, given the address at which the block has just been freed."""
        pools = {block.home.pool for block in freed if block.home.pool and block.home.pool()}
        chunks = {pool: FreeChunks(pool(), self.chunk) for pool in pools}
        for block, address in freed.items():
            if block.home.pool in chunks:
                block.home.stream_id = chunks[block.home.pool].stream_id_at(address)

    def _stream_of(self, block: CupyBlock) -> Any:
        """Gives the stream to allocate it on, or None for the current one."""
        home = block.home
        if home.stream_id is not None:
            # The pool only uses the number as a key, so the stream may have been destroyed.
            return self._cuda.stream._BaseStream(home.stream_id, block.ordinal)
        return home.async_stream() if home.async_stream else None

    def allocate(self, block: CupyBlock, past_limit: bool) -> Any:
        """Allocates new memory of the block's kind. The device must be current."""
        home = block.home
        with self._stream_of(block) or nullcontext():
            if home.is_async:
                return self._cuda.malloc_async(block.size).mem
            pool = home.pool() if home.pool else None
            if pool is None:
                return self._cuda.Memory(block.size)
            limit = pool.get_limit()
            pool.set_limit(size=0 if past_limit else limit)
            try:
                return pool.malloc(block.size).mem
            finally:
                pool.set_limit(size=limit)

    def attach(self, block: CupyBlock, memory: Any) -> None:
        for pointer, offset in zip(block.pointers, block.offsets, strict=True):
            self.pointer.__init__(pointer, memory, offset)
