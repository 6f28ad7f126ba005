"""How much of a pool's free memory can go back to the driver."""

from bisect import bisect_left
from collections.abc import Sequence, Set
from typing import NamedTuple

from gpumagic._libraries.protocol import Pool, Segment
from gpumagic._measure.survey import Survey

_LEAST_WASTE = 2 * 2**20  # the driver's page


def is_worth_compacting(segment_bytes: int, live_bytes: int) -> bool:
    return segment_bytes - live_bytes >= max(_LEAST_WASTE, live_bytes // 4)


class Cache(NamedTuple):
    releasable_bytes: int
    stuck_bytes: int  # shares a segment with a live allocation
    graph_bytes: int
    pinned_by: list[int]  # the allocations in the segment with the most stuck bytes
    movable_bytes: int = 0  # of the stuck bytes, what compacting would be worth


def _within(addresses: list[int], start: int, size: int) -> list[int]:
    return addresses[bisect_left(addresses, start) : bisect_left(addresses, start + size)]


def _segments(survey: Survey, pool: Pool, known: Set[int]) -> Sequence[Segment]:
    if layout := survey.layouts.get((pool.ordinal, pool.name)):
        return layout.segments
    live = sorted(known)
    extents = survey.machine.driver.extents(pool.ordinal, live) if pool.splits else []
    return [Segment(*extent, survey.allocations.size_of(_within(live, *extent))) for extent in extents]


def _less(survey: Survey, segment: Segment, gone: list[int]) -> Segment:
    start, end = segment.address, segment.address + segment.size
    # The allocation before may reach into it, where the segment is one page of many.
    near = gone[max(0, bisect_left(gone, start) - 1) : bisect_left(gone, end)]
    overlaps = (min(end, address + survey.allocations.sizes[address]) - max(start, address) for address in near)
    return segment._replace(live_bytes=segment.live_bytes - sum(size for size in overlaps if size > 0))


def split_cache(survey: Survey, pool: Pool, without: Set[int] = frozenset()) -> Cache:
    """Divide a pool's free bytes, as they are or as they would be once some allocations had gone."""
    known = survey.allocations.by_pool[pool.ordinal, pool.name]
    gone = sorted(known & without)
    free = pool.reserved_bytes - pool.live_bytes + survey.allocations.size_of(gone)
    layout = survey.layouts.get((pool.ordinal, pool.name))
    graph = layout.graph_bytes if layout else 0
    if free <= graph:
        return Cache(0, 0, free, [])
    segments = _segments(survey, pool, known)
    if gone:
        segments = [_less(survey, segment, gone) for segment in segments]
    waste = {(start, size): size - used for start, size, used in segments if 0 < used < size}
    stuck = min(sum(waste.values()), free - graph)
    start, size = max(waste, key=waste.__getitem__, default=(0, 0))
    pinned_by = sorted(filter(range(start, start + size).__contains__, known))
    movable = sum(left for (_, size), left in waste.items() if pool.splits and is_worth_compacting(size, size - left))
    return Cache(free - graph - stuck, stuck, graph, pinned_by, movable)
