"""The part of a reset that is safe beside a running task: collecting garbage, and emptying the pools' caches."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace

from gpumagic._core.errors import Refused
from gpumagic._freeing.plan import Request
from gpumagic._heap.objects import program_roots
from gpumagic._heap.roots import Namespace
from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger
from gpumagic._records.reset import GpuReset, ResetReport, Skipped, Step
from gpumagic._reset.dry_run import cache_step
from gpumagic._snapshot.counters import GpuCounters, read_counters, read_pools
from gpumagic._snapshot.take import take_raw_snapshot
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker
from gpumagic._wording import report_notes, skip_reasons

_IN_USE = Skipped(Kind.BUSY, "FFT plans, workspaces and the stack", skip_reasons.TASK_MAY_USE)
_GRAPHS = Skipped(Kind.CACHE, "the caches", skip_reasons.GRAPH_MAY_USE)


def reset_beside_tasks(runtime: Runtime, namespace: Namespace, request: Request) -> ResetReport:
    started = time.perf_counter()
    counters = read_counters(runtime)
    for gpu_counters in counters.gpus:
        if gpu_counters.fault:
            raise Refused(report_notes.fatal_error(error=gpu_counters.fault))
    covered = {gpu_counters.gpu.uuid: gpu_counters for gpu_counters in counters.gpus if request.covers(gpu_counters)}
    spared = bool(covered) and _may_have_graphs(runtime, namespace)
    steps: dict[str, list[Step]] = {}
    if not (request.dry_run or spared):
        gc.collect()
        steps = {uuid: list(_release(runtime, gpu_counters)) for uuid, gpu_counters in covered.items()}
    gpus = []
    for ledger in take_raw_snapshot(runtime, namespace, quick=True).ledgers:
        before = covered.get(ledger.gpu.uuid)
        if not before:
            continue
        done = steps.get(ledger.gpu.uuid, [])
        if request.dry_run and not spared:
            done = list(_forecast(before, ledger))
        freed = sum(step.freed_bytes for step in done)
        if request.dry_run:
            ledger = _without(ledger, done, freed)
        skipped = (_IN_USE, _GRAPHS) if spared else (_IN_USE,)
        gpus.append(
            GpuReset(ledger.gpu, before.process_bytes, ledger.process_bytes, freed, tuple(done), skipped, ledger)
        )
    seconds = time.perf_counter() - started
    return ResetReport(request.dry_run, tuple(gpus), (), (), False, None, seconds, counters.no_gpu_reason)


def _may_have_graphs(runtime: Runtime, namespace: Namespace) -> bool:
    """Says whether a CUDA graph may be alive. It follows references, as listing the heap can break a running task."""
    graph_types = tuple(cls for library in runtime.libraries() for cls in library.cuda_objects.graph_types())
    if not graph_types:
        return False
    walker = Walker([TypeMatcher(graph_types)], Reach.MODULES, runtime.settings.walk_limit * 20)
    with runtime.looking():
        roots = [*namespace.roots().entries, *program_roots(())]
        walked = walker.walk([value for root in roots for value in root.values])
        # The walk passes over what the collector does not track, and a graph may be such an object.
        reached = (child for level in walked.levels for child in gc.get_referents(*level))
        return walker.ran_out or bool(walked.spans) or any(map(walker.library_of, reached))


def _release(runtime: Runtime, gpu_counters: GpuCounters) -> Iterator[Step]:
    ordinal = gpu_counters.gpu.cuda_index
    if ordinal is None:
        return
    for pool in read_pools(runtime, ordinal):
        if pool.release:
            with runtime.driver.use_device(ordinal):
                pool.release()
            # The task goes on allocating, so only the pool's size just before and after tells what went.
            left = sum(after.reserved_bytes for after in read_pools(runtime, ordinal) if after.name == pool.name)
            if left < pool.reserved_bytes:
                yield cache_step(pool.name, pool.reserved_bytes - left)


def _forecast(gpu_counters: GpuCounters, ledger: Ledger) -> Iterator[Step]:
    cached = {row.name: row.size_bytes or 0 for row in ledger.rows if row.kind == Kind.CACHE}
    for pool in gpu_counters.pools:
        if not pool.release:
            continue
        size = cached.get(cache_step(pool.name, 0).name)
        if size:
            yield cache_step(pool.name, size)


def _without(ledger: Ledger, steps: list[Step], freed: int) -> Ledger:
    gone = {(step.kind, step.name) for step in steps}
    rows = tuple(row for row in ledger.rows if (row.kind, row.name) not in gone)
    process_bytes = ledger.process_bytes
    if process_bytes:
        process_bytes -= freed
    return replace(ledger, process_bytes=process_bytes, rows=rows)
