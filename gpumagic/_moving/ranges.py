"""Ranges of device memory."""

from bisect import bisect_right
from collections.abc import Iterable

from gpumagic._device.protocols import Extent


def merged(extents: Iterable[Extent]) -> list[Extent]:
    """Joins the extents that overlap. Those that only touch may be two allocations, which one copy cannot span."""
    joined: list[Extent] = []
    for address, size in sorted(extents):
        if joined and address < joined[-1].address + joined[-1].size:
            start, length = joined.pop()
            size = max(length, address + size - start)
            address = start
        joined.append(Extent(address, size))
    return joined


class Ranges:
    """Some ranges of memory, which can be asked for the one around an address."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self._extents = merged(extents)

    def around(self, address: int) -> Extent | None:
        index = bisect_right(self._extents, address, key=lambda extent: extent.address) - 1
        if index < 0:
            return None
        nearest = self._extents[index]
        return nearest if address < nearest.address + nearest.size else None

    def contain(self, extent: Extent) -> bool:
        found = self.around(extent.address)
        return found is not None and extent.address + extent.size <= found.address + found.size
