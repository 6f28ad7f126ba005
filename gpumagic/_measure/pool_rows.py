"""The ledger's rows for all that no holder has: caches, workspaces, and what lies outside the pools."""

from collections.abc import Iterator

from gpumagic._libraries.protocol import UNPOOLED_MANAGED, Pool
from gpumagic._measure.caches import split_cache
from gpumagic._measure.gauges import Gauge
from gpumagic._measure.survey import Survey
from gpumagic._records.ledger import OUTSIDE_THE_POOLS, Kind, Row
from gpumagic._records.messages import NOTHING, Code, Message

_PINS_TO_NAME = 1000


def pool_rows(survey: Survey, pool: Pool, unnamed: int, quick: bool) -> Iterator[Row]:
    name, layout = pool.name, survey.layouts.get((pool.ordinal, pool.name))
    if layout and layout.rounding_bytes:
        detail = Message(Code.BLOCK_ROUNDING, pool=name)
        yield Row("hidden", Kind.ROUNDING, f"{name} block rounding", layout.rounding_bytes, detail, estimated=True)
    if size := survey.allocations.size_of(survey.workspaces(pool)):
        detail, advice = Message(Code.REMADE_WHEN_NEEDED), Message(Code.RESET_FREES)
        yield Row("hidden", Kind.WORKSPACES, "cuBLAS workspaces", size, detail, advice, estimated=True)
    if unnamed and (told := pool.remainder):
        yield Row(told.part, told.kind, told.name, unnamed, told.detail, told.advice, estimated=told.part == "cache")
    elif unnamed:
        code = Code.WAIT_FOR_THREADS if survey.threads else Code.SEARCH_FURTHER if quick else Code.TRACE_LINES
        yield Row("unnamed", Kind.UNNAMED, f"unnamed in {name}", unnamed, Message(Code.HOLDER_NOT_FOUND), Message(code))
    cache = split_cache(survey, pool)
    if cache.graph_bytes:
        detail, advice = Message(Code.SET_ASIDE_FOR_GRAPHS, pool=name), Message(Code.DELETE_GRAPHS)
        yield Row("cache", Kind.GRAPH_POOL, "CUDA graph pools", cache.graph_bytes, detail, advice)
    # Unnamed allocations may pin blocks that we cannot see.
    estimated = unnamed > 0 and pool.splits
    if cache.releasable_bytes:
        detail = Message(Code.POOL_IN_USE, size=pool.live_bytes) if pool.advice else NOTHING
        advice = pool.advice or Message(Code.RESET_FREES)
        yield Row("cache", Kind.CACHE, f"{name} cache", cache.releasable_bytes, detail, advice, estimated)
    if cache.stuck_bytes:
        owners = filter(None, map(survey.owners.get, cache.pinned_by[:_PINS_TO_NAME]))
        detail = Message(Code.PINNED_BY, names=tuple(dict.fromkeys(owner.root.name for owner in owners))[:3])
        advice = Message(Code.COMPACT if cache.movable_bytes and not pool.managed else Code.ONLY_REUSABLE)
        yield Row("cache", Kind.STUCK, f"{name} cache, stuck", cache.stuck_bytes, detail, advice, estimated)


def outside_rows(survey: Survey, gauge: Gauge, counted: int) -> Iterator[Row]:
    managed = sum(pool.reserved_bytes for pool in gauge.pools if pool.managed)
    if (ordinal := gauge.gpu.cuda_index) is not None:
        managed += survey.allocations.bytes_in((ordinal, UNPOOLED_MANAGED))
    if managed:
        yield Row("outside", Kind.MANAGED, "managed memory", -managed, Message(Code.NOT_IN_THE_DRIVERS_FIGURE))
    rest = None if gauge.process_bytes is None else gauge.process_bytes - counted + managed
    if gauge.stack and (stack := gauge.stack.reserved_above()):
        stack = stack if rest is None else max(0, min(stack, rest))
        rest = None if rest is None else rest - stack
        detail = Message(Code.STACK_PER_THREAD, limit=gauge.stack.limit, threads=gauge.stack.threads)
        advice = Message(Code.RESET_FREES_STACK)
        yield Row("outside", Kind.STACK, "per-thread stack", stack, detail, advice, estimated=True)
    yield Row("outside", Kind.OUTSIDE, OUTSIDE_THE_POOLS, rest, Message(Code.OUTSIDE_THE_POOLS))
