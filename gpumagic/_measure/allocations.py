"""The live allocations that are known, by address. Addresses are unique across devices."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import compress, filterfalse, repeat
from operator import add, attrgetter, eq, not_
from typing import Any

from gpumagic._libraries.protocol import UNPOOLED, Layout, Pool, Span

PoolKey = tuple[int, str]  # CUDA's number for the device, and the pool's name
address_of, _ordinal_of, _size_of, _pool_of = map(attrgetter, ("address", "ordinal", "size", "pool"))


class Allocations:
    def __init__(
        self,
        pools: Mapping[PoolKey, Pool],
        layouts: Mapping[PoolKey, Layout],
        spans: Sequence[Span],
        library_name: Callable[[Span], str],
        carried: Iterable[Mapping[PoolKey, Mapping[int, int]]] = (),
    ) -> None:
        self.sizes: dict[int, int] = {}
        self._blocks: dict[PoolKey, dict[int, int]] = {}
        self.by_pool: dict[PoolKey, Set[int]] = defaultdict(frozenset)
        self._starts: list[int] = []
        self._totals: dict[PoolKey, int] = {}
        names = list(map(_pool_of, spans))
        loose = [] if all(names) else list(compress(spans, map(not_, names)))
        for name in filter(None, dict.fromkeys(names)):
            pooled = _those_with(spans, names, name)
            for ordinal in dict.fromkeys(ordinals := list(map(_ordinal_of, pooled))):
                whole = _those_with(pooled, ordinals, ordinal)
                sizes = zip(map(address_of, whole), map(_size_of, whole), strict=True)
                self._add_blocks((ordinal, name), dict(sizes))
        listed = [(key, layout.blocks) for key, layout in layouts.items()]
        for key, blocks in [*listed, *(one for sizes in carried for one in sizes.items() if one[0] not in layouts)]:
            self._add_blocks(key, dict(blocks))
        borrowed = list(compress(loose, map(not_, map(self.sizes.__contains__, map(address_of, loose)))))
        self._has_borrowers = bool(borrowed)
        if borrowed:
            room = {key: pool.live_bytes - self.bytes_in(key) for key, pool in pools.items() if key not in layouts}
            # Memory whose own array is out of sight belongs to a pool that cannot list its blocks, or to none.
            for span in _merged(span for span in borrowed if self.start_of(span.address) is None):
                fitting = [pools[key] for key, size in room.items() if key[0] == span.ordinal and size >= span.size]
                own = [pool for pool in fitting if pool.library == library_name(span)]
                name = (own or fitting)[0].name if fitting else UNPOOLED
                self._add_blocks((span.ordinal, name), {span.address: span.size})
                if fitting:
                    room[span.ordinal, name] -= span.size

    def _add_blocks(self, key: PoolKey, blocks: dict[int, int]) -> None:
        """It may keep and change `blocks`."""
        # Arrays share blocks, and JAX also lists the arrays that it has borrowed from another library.
        if not self.sizes.keys().isdisjoint(blocks.keys()):
            blocks = {address: size for address, size in blocks.items() if address not in self.sizes}
        self.sizes.update(blocks)
        self._totals[key] = self.bytes_in(key) + sum(blocks.values())
        if (known := self._blocks.setdefault(key, blocks)) is not blocks:
            known.update(blocks)
        self.by_pool[key] = known.keys()
        self._starts = []

    def bytes_in(self, key: PoolKey) -> int:
        return self._totals.get(key, 0)

    def ends_in(self, key: PoolKey, without: Set[int]) -> list[int]:
        """Allocations do not overlap, so these pair up with the sorted addresses."""
        blocks = self._blocks.get(key, {})
        ends = map(add, blocks, blocks.values())
        return sorted(compress(ends, map(not_, map(without.__contains__, blocks))) if without else ends)

    def start_of(self, address: int) -> int | None:
        self._starts = self._starts or sorted(self.sizes)
        index = bisect_right(self._starts, address) - 1
        start = self._starts[index] if index >= 0 else None
        return start if start is not None and address < start + self.sizes[start] else None

    def place(self, spans: Iterable[Span]) -> list[int]:
        """For each span, the allocation that it lies in, or its own address if it lies in none."""
        addresses = list(map(address_of, spans))
        if all(map(self.sizes.__contains__, addresses)):
            return addresses
        return [address if address in self.sizes else self.start_of(address) or address for address in addresses]

    def place_known(self, spans: Iterable[Span]) -> list[int]:
        """The same, quicker, for some of the spans that these allocations were worked out from."""
        return self.place(spans) if self._has_borrowers else list(map(address_of, spans))

    def size_of(self, addresses: Iterable[int]) -> int:
        return sum(map(self.sizes.__getitem__, addresses))

    def those_on(self, ordinal: int, addresses: frozenset[int]) -> frozenset[int]:
        for (device, _), blocks in self._blocks.items():
            if device != ordinal and blocks:
                addresses = frozenset(filterfalse(blocks.__contains__, addresses))
        return addresses

    def on_device(self, ordinal: int | None) -> set[int]:
        return set().union(*(addresses for (device, _), addresses in self.by_pool.items() if device == ordinal))


def _those_with(spans: Sequence[Span], values: list[Any], value: object) -> Sequence[Span]:
    return spans if values.count(value) == len(spans) else list(compress(spans, map(eq, values, repeat(value))))


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans, key=address_of):
        if merged and span.address < (last := merged[-1]).address + last.size:
            merged[-1] = last._replace(size=max(last.size, span.address + span.size - last.address))
        else:
            merged.append(span)
    return merged
