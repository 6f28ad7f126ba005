"""What a reset would give back, worked out from the ledger."""

from collections.abc import Iterator
from dataclasses import replace

from gpumagic._freeing.plan import Plan, Request
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger, Row, size_of_rows
from gpumagic._records.messages import NOTHING, Message
from gpumagic._records.reset import GpuReset, Step
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.counters import GpuCounters
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.pool_rows import split_cache
from gpumagic._snapshot.take import RawSnapshot
from gpumagic._wording import row_details


def cache_step(name: str, freed: int) -> Step:
    return Step(Kind.CACHE, f"{name} cache", freed, NOTHING if freed > 0 else row_details.KEPT_FOR_REUSE)


def reduced(size: int | None, freed: int) -> int | None:
    """Takes `freed` off a size. One that is unknown or zero stays as it is."""
    return size - freed if size else size


def gpu_reset(plan: Plan, before: int | None, steps: list[Step], still_held: Ledger) -> GpuReset:
    gpu = still_held.gpu
    kept = [step for step in steps if step.freed_bytes or (step.kind == Kind.VARIABLE and step.detail)]
    ordinal = -1 if gpu.cuda_index is None else gpu.cuda_index
    return GpuReset(
        gpu=gpu,
        before_bytes=before,
        after_bytes=still_held.process_bytes,
        freed_bytes=sum(step.freed_bytes for step in kept),
        steps=tuple(kept),
        skipped=tuple(plan.skipped.get(ordinal, ())),
        still_held=still_held,
    )


def forecast(ownership: Ownership, raw_snapshot: RawSnapshot, plan: Plan, request: Request) -> Iterator[GpuReset]:
    for gpu_counters, ledger in zip(raw_snapshot.counters.gpus, raw_snapshot.ledgers, strict=True):
        if request.covers(gpu_counters):
            steps, gone = _steps(ownership, plan, gpu_counters, ledger, raw_snapshot)
            still_held = _remains(ownership, raw_snapshot, ledger, steps, gone)
            yield gpu_reset(plan, gpu_counters.process_bytes, steps, still_held)


def _steps(
    ownership: Ownership, plan: Plan, gpu_counters: GpuCounters, ledger: Ledger, raw_snapshot: RawSnapshot
) -> tuple[list[Step], set[AllocationId]]:
    ordinal = gpu_counters.gpu.cuda_index
    steps = []
    gone: set[AllocationId] = set()

    def add(kind: Kind, name: str, ids: frozenset[AllocationId], detail: Message = NOTHING) -> None:
        here = (ids - gone) & ownership.allocations.on_device(ordinal)
        steps.append(Step(kind, name, ownership.allocations.size_of(here), detail))
        gone.update(here)

    ids_by_row = raw_snapshot.ids_by_row[gpu_counters.gpu.uuid]
    add(Kind.GARBAGE, "garbage", ids_by_row.get((Kind.GARBAGE, "garbage"), frozenset()))
    for drop in plan.drops:
        add(drop.kind, drop.title, drop.frees, drop.detail)
    if not plan.graphs:
        for row in ledger.rows:
            if row.kind == Kind.FFT_PLANS:
                add(row.kind, row.name, ids_by_row[row.kind, row.name])
            elif row.kind == Kind.WORKSPACES and not plan.threads:
                add(row.kind, row.name, frozenset().union(*map(ownership.workspaces, gpu_counters.pools)))
    for pool in gpu_counters.pools:
        cache = split_cache(ownership, pool, without=gone)
        after = cache.stuck_bytes + cache.graph_bytes
        if not plan.may_release(pool):
            after += cache.releasable_bytes
        steps.append(cache_step(pool.name, pool.reserved_bytes - pool.live_bytes - after))
    if gpu_counters.stack and ordinal in plan.stack_limits:
        freed = gpu_counters.stack.reserved_above(plan.stack_limits[ordinal])
        steps.append(Step(Kind.STACK, "per-thread stack", freed))
    return steps, gone


def _remains(
    ownership: Ownership, raw_snapshot: RawSnapshot, ledger: Ledger, steps: list[Step], gone: set[AllocationId]
) -> Ledger:
    freed = {step.kind: 0 for step in steps}
    for step in steps:
        freed[step.kind] += step.freed_bytes
    rows = []
    for row in ledger.rows:
        ids = raw_snapshot.ids_by_row[ledger.gpu.uuid].get((row.kind, row.name), frozenset())
        less = ownership.allocations.size_of(ids & gone)
        if row.kind in (Kind.WORKSPACES, Kind.STACK):
            less += freed.get(row.kind, 0)
        if row.part != "cache" and (row.size_bytes is None or row.size_bytes != less):
            rows.append(replace(row, size_bytes=reduced(row.size_bytes, less)))
    cache = size_of_rows(row for row in ledger.rows if row.part == "cache") - freed.get(Kind.CACHE, 0)
    # The ledger's rows say why they stay, but hold only while the reset adds nothing to them.
    staying = [row for row in ledger.rows if row.part == "cache" and row.kind != Kind.CACHE]
    if size_of_rows(staying) == cache:
        rows += staying
    elif cache:
        rows.append(Row("cache", Kind.STUCK, "cache", cache, estimated=True))
    return replace(
        ledger,
        process_bytes=reduced(ledger.process_bytes, sum(freed.values())),
        live_bytes=ledger.live_bytes - ownership.allocations.size_of(gone),
        rows=tuple(rows),
    )
