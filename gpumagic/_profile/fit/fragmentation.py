"""Replays allocations and frees in a model of a pool, to find how much more than their peak the pool needs.

A pool can give back only segments that are wholly free. So a step that fits from an empty cache can fail when it is
repeated: its small arrays then land in the segments that its large ones left.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, islice

from gpumagic._libraries.readings import Layout, PoolRules

_MOST_CHANGES = 100_000  # a longer cell repeats itself
_PRECISION = 1.01

# An allocation or a free: what names the allocation, and the change in bytes.
Change = tuple[Hashable, int]
Gap = tuple[int, int]  # the start and end of a free block in a segment that stays partly used


def lasting_gaps(layout: Layout, kept: Container[int]) -> Iterator[Gap]:
    """Lists the gaps that a repeat of a run starts with.

    It leaves out the segments that hold an address which the run has `kept`, since the repeat would replace that.
    """
    blocks = sorted(zip(layout.addresses, layout.sizes, strict=True))
    for start, size, _ in layout.segments:
        inside = blocks[bisect_left(blocks, (start,)) : bisect_left(blocks, (start + size,))]
        if not any(address in kept for address, _ in inside):
            starts = [start, *map(sum, inside)]
            ends = [*(address for address, _ in inside), start + size]
            yield from zip(starts, ends, strict=True)


class _Pool:
    """A best-fit allocator that splits and joins blocks, and gives back its free segments when it reaches its limit."""

    def __init__(self, rules: PoolRules, limit: float, gaps: Iterable[Gap]) -> None:
        self._rules = rules
        self._limit = limit
        self.reserved = self._next_address = 0
        self._segments: dict[int, int] = {}  # sizes by address
        self._free: list[tuple[int, int]] = []  # sizes and addresses, in order
        self._end_of: dict[int, int] = {}  # of the free blocks, by their starts
        self._start_of: dict[int, int] = {}  # and the other way round
        for gap in gaps:
            self._put(*gap)

    def _put(self, start: int, end: int) -> None:
        insort(self._free, (end - start, start))
        self._end_of[start] = end
        self._start_of[end] = start

    def _take(self, start: int) -> tuple[int, int]:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._free[bisect_left(self._free, (end - start, start))]
        return start, end

    def _grow(self, size: int) -> tuple[int, int]:
        if self.reserved + size > self._limit:
            free_segments = [start for length, start in self._free if self._segments.get(start) == length]
            for start in free_segments:
                self._take(start)
                self.reserved -= self._segments.pop(start)
        self.reserved += size
        # Drivers hand out falling addresses. The spare byte keeps two segments from being joined.
        self._next_address -= size + 1
        self._segments[self._next_address] = size
        return self._next_address, self._next_address + size

    def _allocate(self, size: int) -> tuple[int, int]:
        index = bisect_left(self._free, (size,))
        if index < len(self._free):
            start, end = self._take(self._free[index][1])
        else:
            start, end = self._grow(self._rules.segment_bytes(size))
        if end - start - size <= self._rules.small_bytes:
            return start, end
        self._put(start + size, end)
        return start, start + size

    def _release(self, start: int, end: int) -> None:
        if end in self._end_of:
            _, end = self._take(end)
        if start in self._start_of:
            start, _ = self._take(self._start_of[start])
        self._put(start, end)

    def survives(self, changes: Sequence[Change]) -> bool:
        """Replays the changes, and says whether they all fit. It stops at the first allocation that does not."""
        blocks = {}
        for name, delta in changes:
            if delta > 0:
                blocks[name] = self._allocate(delta)
                if self.reserved > self._limit:
                    return False
            elif name in blocks:
                self._release(*blocks.pop(name))
        return True


def fragmentation(changes: Iterable[Change], rules: PoolRules, gaps: Iterable[Gap] = ()) -> int:
    """Gives the bytes that the pool needs beyond their peak. Each free must follow its allocation."""
    large = list(islice((change for change in changes if abs(change[1]) > rules.small_bytes), _MOST_CHANGES))
    # Without their last byte, so that those of two segments are not joined.
    gaps = [(start, end - 1) for start, end in gaps if end - start > rules.small_bytes]
    unlimited = _Pool(rules, math.inf, gaps)
    unlimited.survives(large)
    peak = max(accumulate((delta for _, delta in large), initial=0))
    too_little = peak
    enough = unlimited.reserved
    while enough > too_little * _PRECISION + 1:
        middle = (too_little + enough) // 2
        if _Pool(rules, middle, gaps).survives(large):
            enough = middle
        else:
            too_little = middle
    # One segment that is mostly empty does not grow with the cell.
    return max(0, enough - peak - rules.segment_bytes(1))
