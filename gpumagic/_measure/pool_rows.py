"""The ledger's rows for all that no holder has: caches, workspaces, and what lies outside the pools."""

from collections.abc import Iterator

from gpumagic._libraries.protocol import UNPOOLED_MANAGED, Pool
from gpumagic._measure.caches import split_cache
from gpumagic._measure.gauges import Gauge
from gpumagic._measure.holders import GIVES_BACK
from gpumagic._measure.survey import Survey
from gpumagic._records.ledger import COMPACT_ADVICE, Row
from gpumagic._render.sizes import format_size

_PINS_TO_NAME = 1000


def pool_rows(survey: Survey, pool: Pool, unnamed: int, quick: bool) -> Iterator[Row]:
    name, layout = pool.name, survey.layouts.get((pool.ordinal, pool.name))
    if layout and layout.rounding_bytes:
        detail = f"{name} does not split a block that is under twice the size asked for"
        yield Row("hidden", "rounding", f"{name} block rounding", layout.rounding_bytes, detail, estimated=True)
    if size := survey.allocations.size_of(survey.workspaces(pool)):
        detail = "PyTorch makes them again when needed"
        yield Row("hidden", "workspaces", "cuBLAS workspaces", size, detail, GIVES_BACK, estimated=True)
    if unnamed and (told := pool.remainder):
        yield Row(told.part, told.kind, told.name, unnamed, told.detail, told.advice, estimated=told.part == "cache")
    elif unnamed:
        advice = "`%gpumem` searches further" if quick else "`%%gpumem --lines` shows where it is made"
        advice = "look again when the other threads are idle" if survey.threads else advice
        yield Row("unnamed", "unnamed", f"unnamed in {name}", unnamed, "live, holder not found", advice)
    cache = split_cache(survey, pool)
    if cache.graph_bytes:
        detail, advice = f"set aside by {name} for CUDA graphs", "delete the graphs, then `%gpureset`"
        yield Row("cache", "graph_pool", "CUDA graph pools", cache.graph_bytes, detail, advice)
    # Unnamed allocations may pin blocks that we cannot see.
    estimated = unnamed > 0 and pool.splits
    if cache.releasable_bytes:
        detail = f"{format_size(pool.live_bytes)} of the pool is in use" if pool.advice else ""
        advice = pool.advice or GIVES_BACK
        yield Row("cache", "cache", f"{name} cache", cache.releasable_bytes, detail, advice, estimated)
    if cache.stuck_bytes:
        owners = filter(None, map(survey.owners.get, cache.pinned_by[:_PINS_TO_NAME]))
        pins = dict.fromkeys(owner.root.name for owner in owners)
        detail = f"pinned by {', '.join(list(pins)[:3]) or 'live neighbours'}"
        advice = "the pool can reuse it, but not give it back"
        if cache.movable_bytes and not pool.managed:
            advice = COMPACT_ADVICE
        yield Row("cache", "stuck", f"{name} cache, stuck", cache.stuck_bytes, detail, advice, estimated)


def outside_rows(survey: Survey, gauge: Gauge, counted: int) -> Iterator[Row]:
    managed = sum(pool.reserved_bytes for pool in gauge.pools if pool.managed)
    if (ordinal := gauge.gpu.cuda_index) is not None:
        managed += survey.allocations.bytes_in((ordinal, UNPOOLED_MANAGED))
    if managed:
        detail = "counted above, but left out of the driver's figure"
        yield Row("outside", "managed", "managed memory", -managed, detail)
    rest = None if gauge.process_bytes is None else gauge.process_bytes - counted + managed
    if gauge.stack and (stack := gauge.stack.reserved_above()):
        stack = stack if rest is None else max(0, min(stack, rest))
        rest = None if rest is None else rest - stack
        detail = f"{format_size(gauge.stack.limit)} for each of {gauge.stack.threads:,} threads"
        advice = f"{GIVES_BACK} if a kernel raised it"
        yield Row("outside", "stack", "per-thread stack", stack, detail, advice, estimated=True)
    yield Row("outside", "outside", "outside the pools", rest, "CUDA context, loaded kernels, native allocations")
