"""The live allocations that are known, by id: the address in units of CUDA's alignment, unique across devices.

Python's sets and dicts choose a slot by the low bits of a number, and those are zero in every allocation's address.
Tables of addresses collide so often that they are about twice as slow.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, filterfalse, repeat
from operator import attrgetter, eq, lshift, rshift
from typing import Any, NewType, TypeVar

from gpumagic._libraries.readings import UNPOOLED, Layout, Pool, Span

AllocationId = NewType("AllocationId", int)
_ALIGNED_BITS = 8
PoolKey = tuple[int, str]  # CUDA's number for the device, and the pool's name
Value = TypeVar("Value")
_start_of = attrgetter("address")
_ordinal_of = attrgetter("ordinal")
_size_of = attrgetter("size")
_pool_of = attrgetter("pool")


def id_of(address: int) -> AllocationId:
    return AllocationId(address >> _ALIGNED_BITS)


def ids_of(addresses: Iterable[int]) -> Iterator[AllocationId]:
    return map(rshift, addresses, repeat(_ALIGNED_BITS))


def address_of(allocation: AllocationId) -> int:
    return allocation << _ALIGNED_BITS


def addresses_of(ids: Iterable[AllocationId]) -> Iterator[int]:
    return map(lshift, ids, repeat(_ALIGNED_BITS))


class Allocations:
    """The known live allocations, with their sizes."""

    def __init__(
        self,
        pools: Mapping[PoolKey, Pool],
        layouts: Mapping[PoolKey, Layout],
        spans: Sequence[Span],
        library_name: Callable[[Span], str],
    ) -> None:
        self.sizes: dict[AllocationId, int] = {}
        self.by_pool: dict[PoolKey, dict[AllocationId, int]] = defaultdict(dict)
        self._ordered: list[AllocationId] = []
        self._totals: dict[PoolKey, int] = {}
        ids = list(ids_of(map(_start_of, spans)))
        names = list(map(_pool_of, spans))
        for name in filter(None, dict.fromkeys(names)):
            self._add_pooled(name, _those_with(spans, names, name), _those_with(ids, names, name))
        for key, layout in layouts.items():
            self._add_blocks(key, dict(zip(ids_of(layout.addresses), layout.sizes, strict=True)))
        if not all(names) and not all(map(self.sizes.__contains__, ids)):
            room = {key: pool.live_bytes - self.bytes_in(key) for key, pool in pools.items() if key not in layouts}
            # Memory whose own array is out of sight belongs to a pool that cannot list its blocks, or to none.
            unplaced = (span for span in spans if self.containing(id_of(span.address)) is None)
            for span in _merged(unplaced):
                fitting = [pools[key] for key, size in room.items() if key[0] == span.ordinal and size >= span.size]
                own = [pool for pool in fitting if pool.library == library_name(span)]
                name = (own or fitting)[0].name if fitting else UNPOOLED
                self._add_blocks((span.ordinal, name), {id_of(span.address): span.size})
                if fitting:
                    room[span.ordinal, name] -= span.size
            ids = self.ids_of_spans(spans)
        self.of_spans = ids  # the allocation that each of `spans` lies in

    def _add_pooled(self, name: str, spans: Sequence[Span], ids: Sequence[AllocationId]) -> None:
        ordinals = list(map(_ordinal_of, spans))
        for ordinal in dict.fromkeys(ordinals):
            sizes = map(_size_of, _those_with(spans, ordinals, ordinal))
            blocks = dict(zip(_those_with(ids, ordinals, ordinal), sizes, strict=True))
            self._add_blocks((ordinal, name), blocks)

    def _add_blocks(self, key: PoolKey, blocks: dict[AllocationId, int]) -> None:
        """Adds the blocks that are not known yet to a pool. It may keep and change `blocks`."""
        # Arrays share blocks, and JAX also lists the arrays that it has borrowed from another library.
        if not self.sizes.keys().isdisjoint(blocks.keys()):
            blocks = {allocation: size for allocation, size in blocks.items() if allocation not in self.sizes}
        self.sizes.update(blocks)
        self._totals[key] = self.bytes_in(key) + sum(blocks.values())
        known = self.by_pool.setdefault(key, blocks)
        if known is not blocks:
            known.update(blocks)
        self._ordered = []

    def bytes_in(self, key: PoolKey) -> int:
        return self._totals.get(key, 0)

    def containing(self, allocation: AllocationId) -> AllocationId | None:
        if allocation in self.sizes:
            return allocation
        if not self._ordered:
            self._ordered = sorted(self.sizes)
        index = bisect_right(self._ordered, allocation) - 1
        if index < 0:
            return None
        start = self._ordered[index]
        return start if address_of(allocation) < address_of(start) + self.sizes[start] else None

    def ids_of_spans(self, spans: Iterable[Span]) -> list[AllocationId]:
        """Gives the allocation that each span lies in, or the span's own id if it lies in none."""
        ids = list(ids_of(map(_start_of, spans)))
        if all(map(self.sizes.__contains__, ids)):
            return ids
        return [
            allocation if allocation in self.sizes else self.containing(allocation) or allocation for allocation in ids
        ]

    def size_of(self, ids: Iterable[AllocationId]) -> int:
        return sum(map(self.sizes.__getitem__, ids))

    def those_on(self, ordinal: int, ids: frozenset[AllocationId]) -> frozenset[AllocationId]:
        for (device, _), blocks in self.by_pool.items():
            if device != ordinal and blocks:
                ids = frozenset(filterfalse(blocks.__contains__, ids))
        return ids

    def on_device(self, ordinal: int | None) -> set[AllocationId]:
        return set().union(*(blocks for (device, _), blocks in self.by_pool.items() if device == ordinal))


def _those_with(items: Sequence[Value], values: list[Any], value: object) -> Sequence[Value]:
    """Picks the items whose entry in `values` equals `value`."""
    if values.count(value) == len(items):
        return items
    matches = map(eq, values, repeat(value))
    return list(compress(items, matches))


def _merged(spans: Iterable[Span]) -> list[Span]:
    """Joins the spans that overlap. Each reaches back to where its id begins, since no allocation begins later."""
    merged: list[Span] = []
    for span in sorted(spans, key=_start_of):
        start = address_of(id_of(span.address))
        end = span.address + span.size
        last = merged[-1] if merged else None
        if last is not None and start < last.address + last.size:
            merged[-1] = last._replace(size=max(last.size, end - last.address))
        else:
            merged.append(span._replace(address=start, size=end - start))
    return merged
