"""Saves the GPU memory of the arrays that no adapter saves itself."""

import ctypes
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping

from gpumagic._device.protocols import Extent
from gpumagic._heap.objects import all_instances
from gpumagic._libraries.fitting import Saved
from gpumagic._libraries.protocol import Library
from gpumagic._moving.ranges import Ranges, merged
from gpumagic._moving.transfer import copy
from gpumagic._process.runtime import Runtime
from gpumagic._snapshot.counters import read_pools
from gpumagic._snapshot.walk import inspect


class Copies:
    """Copies in host RAM, by the addresses that their values have on the GPU."""

    def __init__(self, contents: Mapping[int, memoryview]) -> None:
        self._contents = contents
        self._starts = sorted(contents)

    def read(self, extent: Extent) -> memoryview | None:
        """Gives the values of an extent, or None unless one copy has them all."""
        index = bisect_right(self._starts, extent.address) - 1
        if index < 0:
            return None
        contents = self._contents[self._starts[index]]
        offset = extent.address - self._starts[index]
        if offset + extent.size > len(contents):
            return None
        return contents[offset : offset + extent.size]


def _address_of(contents: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(contents))


class SavedGpuMemory(Saved):
    """The memory of one library's arrays on one device, copied through the driver."""

    def __init__(self, runtime: Runtime, library: Library, ordinal: int) -> None:
        self._runtime = runtime
        self._library = library
        self._ordinal = ordinal
        self._rescuer = library.rescuer()
        self._arrays = self._rescuer.arrays() if self._rescuer else all_instances(library.array_types)
        self._extents, self.unsaved_count = self._find_extents()
        self._wholes = merged(self._extents.values())
        self._contents: dict[int, memoryview] = {}
        self.size_bytes = sum(extent.size for extent in self._wholes)

    def _find_extents(self) -> tuple[dict[int, Extent], int]:
        """Gives each array's memory, by the array's id. Also counts the arrays whose memory nothing vouches for.

        An array that borrows its memory can outlive it, and writing there would then spoil something else.
        """
        owned: dict[int, Extent] = {}
        borrowed: dict[int, Extent] = {}
        for span in inspect(self._library, self._arrays, thorough=False, strict=True).spans:
            extent = self._rescuer.extent_of(span) if self._rescuer else Extent(span.address, span.size)
            if span.ordinal == self._ordinal and extent.size:
                (owned if span.pool else borrowed)[id(span.array)] = extent
        if not borrowed:
            return owned, 0
        lent = self._in_other_pools()
        borrowed = {key: extent for key, extent in borrowed.items() if not lent.around(extent.address)}
        offloaded = (Extent(*block) for block in self._runtime.offloaded_from(self._ordinal).items())
        allocated = self._runtime.driver.extents(self._ordinal, [extent.address for extent in borrowed.values()])
        valid = Ranges([*offloaded, *allocated])
        vouched = {key: extent for key, extent in borrowed.items() if valid.contain(extent)}
        return owned | vouched, len(borrowed) - len(vouched)

    def _in_other_pools(self) -> Ranges:
        """Gives the segments of the other libraries' pools. What is live in them is saved with its owner."""
        pools = [pool for pool in read_pools(self._runtime, self._ordinal) if pool.library != self._library.name]
        layouts = filter(None, (pool.layout() for pool in pools if pool.layout))
        return Ranges(Extent(segment.address, segment.size) for layout in layouts for segment in layout.segments)

    def take(self, count: Callable[[int], None]) -> None:
        self._contents = {extent.address: memoryview(bytearray(extent.size)) for extent in self._wholes}
        pairs = [(_address_of(contents), address, len(contents)) for address, contents in self._contents.items()]
        copy(self._runtime.driver, self._ordinal, pairs, count)

    def put_back(self, *, has_gpu: bool = True) -> None:
        if not (has_gpu and self._extents):
            return
        copies = Copies(self._contents)
        # The cell may have moved some, as by offloading.
        extents_now, _ = self._find_extents()
        pairs = set()
        for key, now in extents_now.items():
            contents = copies.read(self._extents[key]) if key in self._extents else None
            if contents:
                pairs.add((now.address, _address_of(contents), min(now.size, len(contents))))
        copy(self._runtime.driver, self._ordinal, pairs, lambda _: None)

    def copies(self) -> Iterator[tuple[int, memoryview]]:
        yield from self._contents.items()
