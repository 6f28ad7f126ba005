"""The ledger's rows for all that no holder has: caches, workspaces, and what lies outside the pools."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence, Set
from itertools import compress, count, islice
from operator import add, ne
from typing import NamedTuple

from gpumagic._device.protocols import CudaError
from gpumagic._libraries.readings import UNPOOLED_MANAGED, Pool, Segment
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import OUTSIDE_THE_POOLS, Row
from gpumagic._records.messages import NOTHING
from gpumagic._snapshot.allocations import AllocationId, address_of, addresses_of, id_of
from gpumagic._snapshot.counters import GpuCounters
from gpumagic._snapshot.ownership import Ownership
from gpumagic._wording import row_advice, row_details

_LEAST_WASTE = 2**20
_PINS_TO_NAME = 1000


def is_worth_compacting(segment_bytes: int, live_bytes: int) -> bool:
    return segment_bytes - live_bytes >= max(_LEAST_WASTE, live_bytes // 8)


class FreeBytes(NamedTuple):
    """A pool's free memory, split by whether it can go back to the driver."""

    releasable_bytes: int
    stuck_bytes: int  # shares a segment with a live allocation
    graph_bytes: int
    pinned_by: list[AllocationId]  # the allocations in the segment with the most stuck bytes
    movable_bytes: int = 0  # of the stuck bytes, what compacting would be worth


def _segments_with_gaps(ownership: Ownership, pool: Pool, live: list[AllocationId]) -> list[Segment]:
    """Asks the driver for the segments of a pool that cannot list them, but only for allocations beside a gap."""
    if not (live and pool.splits):
        return []
    starts = list(addresses_of(live))
    sizes = list(map(ownership.allocations.sizes.__getitem__, live))
    ends = map(add, starts, sizes)
    next_starts = islice(starts, 1, None)
    gaps = list(compress(count(), map(ne, ends, next_starts)))
    beside = {starts[0], starts[-1], *(starts[index + step] for index in gaps for step in (0, 1))}
    try:
        extents = ownership.runtime.driver.extents(pool.ordinal, beside)
    except CudaError:
        return []
    return [Segment(*extent, sum(sizes[_within(live, *extent)])) for extent in extents]


def _within(ids: list[AllocationId], start: int, size: int) -> slice:
    return slice(bisect_left(ids, id_of(start)), bisect_right(ids, id_of(start + size - 1)))


def _less(ownership: Ownership, segment: Segment, gone: list[AllocationId]) -> Segment:
    """Gives the segment as it would be once these allocations had gone."""
    start = segment.address
    end = segment.address + segment.size
    inside = _within(gone, start, segment.size)
    # The allocation before may reach into it, where the segment is one page of many.
    near = gone[max(0, inside.start - 1) : inside.stop]
    blocks = ((address_of(allocation), ownership.allocations.sizes[allocation]) for allocation in near)
    overlaps = (min(end, address + size) - max(start, address) for address, size in blocks)
    return segment._replace(live_bytes=segment.live_bytes - sum(size for size in overlaps if size > 0))


def split_cache(ownership: Ownership, pool: Pool, without: Set[AllocationId] = frozenset()) -> FreeBytes:
    """Divides a pool's free bytes, as they are or as they would be once some allocations had gone."""
    known = ownership.allocations.by_pool[pool.ordinal, pool.name]
    gone = sorted(filter(known.__contains__, without))
    free = pool.reserved_bytes - pool.live_bytes + ownership.allocations.size_of(gone)
    layout = ownership.layouts.get((pool.ordinal, pool.name))
    graph = sum(size for _, size in layout.set_aside) if layout else 0
    if free <= graph:
        return FreeBytes(0, 0, free, [])
    live = sorted(known.keys() - without if gone else known)
    segments: Sequence[Segment]
    if layout and gone:
        segments = [_less(ownership, segment, gone) for segment in layout.segments]
    elif layout:
        segments = layout.segments
    else:
        segments = _segments_with_gaps(ownership, pool, live)
    waste = {(start, size): size - used for start, size, used in segments if 0 < used < size}
    stuck = min(sum(waste.values()), free - graph)
    start, size = max(waste, key=waste.__getitem__, default=(0, 0))
    movable = sum(left for (_, size), left in waste.items() if is_worth_compacting(size, size - left))
    movable = 0 if pool.packing_bytes is None else max(0, movable - pool.packing_bytes)
    return FreeBytes(free - graph - stuck, stuck, graph, live[_within(live, start, size)], movable)


def pool_rows(ownership: Ownership, pool: Pool, unnamed: int, quick: bool) -> Iterator[Row]:
    name = pool.name
    layout = ownership.layouts.get((pool.ordinal, pool.name))
    if layout and layout.rounding_bytes:
        detail = row_details.block_rounding(pool=name)
        yield Row("hidden", Kind.ROUNDING, f"{name} block rounding", layout.rounding_bytes, detail, estimated=True)
    size = ownership.allocations.size_of(ownership.workspaces(pool))
    if size:
        detail = row_details.REMADE_WHEN_NEEDED
        advice = row_advice.RESET_FREES
        yield Row("hidden", Kind.WORKSPACES, "cuBLAS workspaces", size, detail, advice, estimated=True)
    if unnamed and pool.remainder:
        told = pool.remainder
        yield Row(told.part, told.kind, told.name, unnamed, told.detail, told.advice, estimated=told.part == "cache")
    elif unnamed:
        if ownership.threads:
            advice = row_advice.WAIT_FOR_THREADS
        elif quick:
            advice = row_advice.SEARCH_FURTHER
        else:
            advice = row_advice.TRACE_LINES
        yield Row("unnamed", Kind.UNNAMED, f"unnamed in {name}", unnamed, row_details.HOLDER_NOT_FOUND, advice)
    cache = split_cache(ownership, pool)
    left = cache.graph_bytes
    set_aside = layout.set_aside if layout else ()
    for told, listed_size in set_aside:
        # Another thread may have changed the pool between the two readings.
        size = min(listed_size, left)
        if size:
            left -= size
            yield Row(told.part, told.kind, told.name, size, told.detail, told.advice)
    # Unnamed allocations may pin blocks that we cannot see.
    estimated = unnamed > 0 and pool.splits
    if cache.releasable_bytes:
        detail = row_details.pool_in_use(size=pool.live_bytes) if pool.advice else NOTHING
        advice = pool.advice or row_advice.RESET_FREES
        yield Row("cache", Kind.CACHE, f"{name} cache", cache.releasable_bytes, detail, advice, estimated)
    if cache.stuck_bytes:
        owners = filter(None, map(ownership.owners.get, cache.pinned_by[:_PINS_TO_NAME]))
        names = tuple(dict.fromkeys(owner.root.name for owner in owners))
        detail = row_details.pinned_by(names=names[:3])
        advice = row_advice.COMPACT if cache.movable_bytes else row_advice.ONLY_REUSABLE
        yield Row("cache", Kind.STUCK, f"{name} cache, stuck", cache.stuck_bytes, detail, advice, estimated)


def outside_rows(ownership: Ownership, gpu_counters: GpuCounters, counted: int) -> Iterator[Row]:
    managed = sum(pool.reserved_bytes for pool in gpu_counters.pools if pool.managed)
    ordinal = gpu_counters.gpu.cuda_index
    if ordinal is not None:
        managed += ownership.allocations.bytes_in((ordinal, UNPOOLED_MANAGED))
    if managed:
        yield Row("outside", Kind.MANAGED, "managed memory", -managed, row_details.NOT_IN_THE_DRIVERS_FIGURE)
    rest = None if gpu_counters.process_bytes is None else gpu_counters.process_bytes - counted + managed
    headroom = sum(pool.headroom_bytes for pool in gpu_counters.pools)
    if headroom:
        rest = None if rest is None else rest - headroom
        yield Row("outside", Kind.HEADROOM, "headroom for spilling", headroom, row_details.HEADROOM)
    stack = gpu_counters.stack
    stack_bytes = stack.reserved_above() if stack else 0
    if stack and stack_bytes:
        if rest is not None:
            stack_bytes = max(0, min(stack_bytes, rest))
            rest -= stack_bytes
        detail = row_details.stack_per_thread(limit=stack.limit, threads=stack.threads)
        advice = row_advice.RESET_FREES_STACK
        yield Row("outside", Kind.STACK, "per-thread stack", stack_bytes, detail, advice, estimated=True)
    yield Row("outside", Kind.OUTSIDE, OUTSIDE_THE_POOLS, rest, row_details.OUTSIDE_THE_POOLS)
