"""Segments of PyTorch's allocator that lie in host RAM.

They are in private pools that PyTorch tries when the GPU has no room. It only cuts up the segments that such a pool
already has, so all of them are made beforehand: for each stream a large one, and small ones for requests up to 1 MiB.
"""

import ctypes
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from gpumagic._device.protocols import Extent, HostPages
from gpumagic._libraries.moving import HostBlock
from gpumagic._libraries.torch.allocator import LIVE
from gpumagic._libraries.torch.history import LEFT_OUT

SEGMENT = 2 * 2**20  # a small segment, and the unit of a large one
LEAST_SHARE = 32 * 2**20  # of one stream
_SMALL_SHARE = 8  # one part in so many is for small requests
_MOST_SMALL_SEGMENTS = 512
_WORTH_REMAPPING = 32 * 2**20


class ReservedBlock(NamedTuple):
    """A block of a reserve, in use or free."""

    address: int
    size: int
    stream: int
    state: str
    requested_bytes: int  # of a free block, what the last allocation that was freed into it asked for

    @property
    def is_live(self) -> bool:
        return self.state == LIVE

    @property
    def is_free(self) -> bool:
        """Says whether it can be used again. A freed block cannot while another stream may be reading it."""
        return self.state == "inactive"


class _Source(NamedTuple):
    """An allocator for PyTorch that hands out the addresses in a list, and frees nothing."""

    allocator: Any
    addresses: list[int]
    callback: object


@cache
def _source(torch: Any) -> _Source:
    addresses: list[int] = []
    # PyTorch calls these with its allocator locked. Python code would let another thread run, and wait for that lock.
    take = ctypes.CFUNCTYPE(ctypes.c_void_p)(addresses.pop)
    do_nothing = ctypes.CDLL(None).getpid
    pointers = (ctypes.cast(function, ctypes.c_void_p).value for function in (take, do_nothing))
    return _Source(torch._C._cuda_customAllocator(*pointers), addresses, take)


@contextmanager
def _marked_in_history(torch: Any) -> Iterator[None]:
    memory = torch.cuda.memory
    users_mark = memory._get_memory_metadata()
    memory._set_memory_metadata(LEFT_OUT)
    try:
        yield
    finally:
        memory._set_memory_metadata(users_mark)


def _merged(blocks: Sequence[ReservedBlock], start: int) -> list[Extent]:
    """Gives the ranges of whole segments, counted from `start`, that cover the blocks."""
    extents: list[Extent] = []
    for block in blocks:
        first = block.address - (block.address - start) % SEGMENT
        end = block.address + block.size
        end += (start - end) % SEGMENT
        if extents and first <= sum(extents[-1]):
            first = extents.pop().address
        extents.append(Extent(first, end - first))
    return extents


class Reserve:
    """One device's reserve. After `close`, nothing more is allocated in it, and it lasts as long as its blocks."""

    def __init__(self, torch: Any, ordinal: int, pages: HostPages, shares: Mapping[Any, int]) -> None:
        """Cuts the pages into segments. `shares` has each stream's bytes. PyTorch's limit must be lifted meanwhile."""
        self._torch = torch
        self.ordinal = ordinal
        self.size = sum(shares.values())  # as PyTorch counts it, whatever has been returned
        self.streams = frozenset(stream.cuda_stream for stream in shares)
        self._start = pages.address
        self._pieces = {Extent(pages.address, self.size): pages}
        with torch.cuda.device(ordinal):
            self._pools = [torch.cuda.MemPool(_source(torch).allocator, use_on_oom=True) for _ in range(2)]
        self.pool_ids = [pool.id for pool in self._pools]
        for pool_id in self.pool_ids:
            # This counts as a use. PyTorch would otherwise free a closed pool unseen, and so shift its limit.
            torch._C._cuda_beginAllocateCurrentThreadToPool(ordinal, pool_id)
            torch._C._cuda_endAllocateToPool(ordinal, pool_id)
        with _marked_in_history(torch):
            self._make_segments(shares)

    def _make_segments(self, shares: Mapping[Any, int]) -> None:
        large_pool, small_pool = self._pools
        address = self._start
        for stream, share in shares.items():
            small_bytes = min(share // _SMALL_SHARE // SEGMENT, _MOST_SMALL_SEGMENTS) * SEGMENT
            small_addresses = range(address, address + small_bytes, SEGMENT)
            with self._torch.cuda.stream(stream):
                self._fill(small_pool, small_addresses, [SEGMENT // 2] * 2 * len(small_addresses))
                self._fill(large_pool, [address + small_bytes], [share - small_bytes])
            address += share

    def _fill(self, pool: Any, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        """Makes a segment at each address, by allocating storages of these sizes and dropping them."""
        torch = self._torch
        _source(torch).addresses[:] = addresses
        with torch.cuda.use_mem_pool(pool, self.ordinal):
            storages = [torch.UntypedStorage(size, device=f"cuda:{self.ordinal}") for size in sizes]
        storages.clear()

    @property
    def is_open(self) -> bool:
        return bool(self._pools)

    @property
    def held_bytes(self) -> int:
        return sum(extent.size for extent in self._pieces)

    def has(self, address: int) -> bool:
        return any(start <= address < start + size for start, size in self._pieces)

    def blocks(self, *, only_large: bool = False) -> list[ReservedBlock]:
        """Lists the blocks. The small segments are many, and take a millisecond to list."""
        blocks = []
        for pool_id in self.pool_ids[:1] if only_large else self.pool_ids:
            for segment in self._torch.cuda.memory_snapshot(pool_id, include_traces=False):
                stream = segment["stream"]
                blocks += [
                    ReservedBlock(block["address"], block["size"], stream, block["state"], block["requested_size"])
                    for block in segment["blocks"]
                ]
        return blocks

    def hosts(self) -> Iterator[HostBlock]:
        pieces = self._pieces
        extents = sorted(pieces)
        starts = [extent.address for extent in extents]
        for block in self.blocks():
            if block.is_live:
                extent = extents[bisect_right(starts, block.address) - 1]
                offset = block.address - extent.address
                yield HostBlock(self.ordinal, pieces[extent], offset, block.size, block.stream, is_spilled=True)

    def close(self) -> None:
        self._pools = []

    def _needed(self) -> list[Extent]:
        return _merged(sorted(block for block in self.blocks() if not block.is_free), self._start)

    def can_shrink(self) -> bool:
        if self.is_open:
            return False
        return self.held_bytes - sum(extent.size for extent in self._needed()) >= _WORTH_REMAPPING

    def give_back(self, *, may_remap: bool) -> None:
        """Returns the unused pages of a closed reserve. Only with `may_remap` also those beside a block."""
        needed = self._needed()
        pieces: dict[Extent, HostPages] = {}
        for piece, pages in self._pieces.items():
            inside = [extent for extent in needed if piece.address <= extent.address < sum(piece)]
            unused_bytes = piece.size - sum(extent.size for extent in inside)
            if inside and may_remap and unused_bytes >= _WORTH_REMAPPING:
                pieces.update(zip(inside, pages.keep_only(inside), strict=True))
            elif inside:
                pieces[piece] = pages
        self._pieces = pieces

    def release(self) -> None:
        """Lets PyTorch free the segments, once none is in use, when it next empties its cache."""
        for pool_id in self.pool_ids:
            self._torch._C._cuda_releasePool(self.ordinal, pool_id)
