"""The ledger's rows for all that no holder has: caches, workspaces, and what lies outside the pools."""

from collections.abc import Iterator

from gpumagic._libraries.readings import UNPOOLED_MANAGED, Pool
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import OUTSIDE_THE_POOLS, Row
from gpumagic._records.messages import NOTHING
from gpumagic._snapshot.caches import split_cache
from gpumagic._snapshot.counters import GpuCounters
from gpumagic._snapshot.ownership import Ownership
from gpumagic._wording import row_advice, row_details

_PINS_TO_NAME = 1000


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
