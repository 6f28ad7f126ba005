"""What --context and --compact add to a reset: the checks before it, and the step after it."""

from collections.abc import Sequence
from dataclasses import replace

from gpumagic._device import context
from gpumagic._errors import Refused
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.moving import Mover
from gpumagic._records.ledger import Kind, size_of_rows
from gpumagic._records.messages import Code, Message
from gpumagic._records.reset import GpuReset, Restart, Step
from gpumagic._reset.checks import libraries_with_graphs
from gpumagic._reset.meter import Meter
from gpumagic._reset.moving.compact import Compaction, check_compaction, compact, plan_compaction
from gpumagic._reset.moving.context_checks import check_restart
from gpumagic._reset.moving.restart import restart_context
from gpumagic._reset.plan import Drop, Plan, Request
from gpumagic._snapshot.counters import read_counters
from gpumagic._snapshot.runtime import Progress, Runtime


def _mover(runtime: Runtime) -> Mover:
    return next(filter(None, (library.mover() for library in runtime.libraries())), Mover())


def _ordinals(runtime: Runtime, request: Request) -> list[int]:
    counters = filter(request.covers, read_counters(runtime).gpus)
    return [gpu_counters.gpu.cuda_index for gpu_counters in counters if gpu_counters.gpu.cuda_index is not None]


def _drops(leftovers: Sequence[tuple[Kind, str]]) -> list[Drop]:
    return [
        Drop(kind, tuple(name for other, name in leftovers if other == kind), frozenset()) for kind in dict(leftovers)
    ]


def _with_step(gpu: GpuReset, step: Step) -> GpuReset:
    after = None if gpu.after_bytes is None else gpu.after_bytes - step.freed_bytes
    steps = (*gpu.steps, step) if step.freed_bytes else gpu.steps
    return replace(gpu, steps=steps, freed_bytes=gpu.freed_bytes + step.freed_bytes, after_bytes=after)


def _less_cache(gpu: GpuReset, library: str, size: int) -> GpuReset:
    """A forecast has one row for all the cache that stays."""
    rows = [
        replace(row, size_bytes=(row.size_bytes or 0) - size) if row.part == "cache" else row
        for row in gpu.still_held.rows
    ]
    gpu = _with_step(gpu, Step(Kind.CACHE, f"stuck {library} cache", size))
    ledger = replace(
        gpu.still_held, process_bytes=gpu.after_bytes, rows=tuple(row for row in rows if row.size_bytes != 0)
    )
    return replace(gpu, still_held=ledger)


class ContextResetStep:
    """The step that `--context` adds to a reset. Making it runs the checks, which may raise `Refused`."""

    def __init__(self, runtime: Runtime, namespace: Namespace, request: Request) -> None:
        self._runtime, self._mover, self._ordinals = runtime, _mover(runtime), _ordinals(runtime, request)
        self._results: dict[int | None, Restart] = {}
        leftovers, self._forced = (
            check_restart(runtime, namespace, request, self._mover, self._ordinals) if self._ordinals else ([], [])
        )
        self.drops = _drops(leftovers)

    def perform(self, meter: Meter, progress: Progress) -> None:
        for ordinal in self._ordinals:
            with meter.step(Kind.CONTEXT, "CUDA context and loaded CUDA kernels"):
                self._results[ordinal] = restart_context(self._runtime, self._mover, ordinal, progress)

    def add_to_report(self, gpu: GpuReset) -> GpuReset:
        if (restart := self._results.get(gpu.gpu.cuda_index)) is None:
            return gpu
        steps = [step for step in gpu.steps if step.kind not in (Kind.CONTEXT, Kind.OUTSIDE)]
        freed = gpu.freed_bytes - sum(step.freed_bytes for step in steps)
        native = restart.native_bytes if gpu.before_bytes is not None else 0
        what = "loaded CUDA kernels and library state" if gpu.after_bytes else "CUDA context and loaded CUDA kernels"
        steps += [_native_step(restart, native), Step(Kind.CONTEXT, what, freed - native)]
        restart = replace(restart, forced_libraries=tuple(self._forced))
        return replace(
            gpu, steps=tuple(step for step in steps if step.freed_bytes or step in gpu.steps), restart=restart
        )

    def add_to_dry_run(self, gpu: GpuReset, plan: Plan) -> GpuReset:
        """It leaves out the loaded CUDA kernels and the context itself, which cannot be told apart beforehand."""
        if (ordinal := gpu.gpu.cuda_index) not in self._ordinals or ordinal is None:
            return gpu
        with self._runtime.driver.use_device(ordinal):
            everything = context.plain_allocations(ordinal)
        pools = (
            pool
            for gpu_counters in read_counters(self._runtime).gpus
            for pool in gpu_counters.pools
            if pool.ordinal == ordinal
        )
        native = max(0, sum(size for _, size in everything) - sum(pool.reserved_bytes for pool in pools if pool.splits))
        has_random_state = self._mover.has_random_state(ordinal)
        restart = Restart(gpu.still_held.live_bytes, native, 0, has_random_state, 0.0, tuple(self._forced))
        gpu = _less_cache(
            gpu, self._mover.name, size_of_rows(row for row in gpu.still_held.rows if row.part == "cache")
        )
        gpu = _with_step(gpu, Step(Kind.NATIVE, "native allocations and library workspaces", native))
        rows = [
            replace(r, size_bytes=r.size_bytes and r.size_bytes - native) if r.kind == Kind.OUTSIDE else r
            for r in gpu.still_held.rows
        ]
        return replace(
            gpu, restart=restart, still_held=replace(gpu.still_held, process_bytes=gpu.after_bytes, rows=tuple(rows))
        )


def _native_step(restart: Restart, size: int) -> Step:
    return Step(Kind.NATIVE, "native allocations", size, Message(Code.NATIVE_ALLOCATIONS, count=restart.native_count))


class CompactStep:
    """The step that `--compact` adds to a reset. Making it runs the checks, which may raise `Refused`."""

    def __init__(self, runtime: Runtime, namespace: Namespace, request: Request) -> None:
        self._runtime, self._namespace, self._mover = runtime, namespace, _mover(runtime)
        self._ordinals = _ordinals(runtime, request) if self._mover.name else []
        self._results: dict[int | None, Compaction] = {}
        named = {id(r.values[0]) for r in namespace.roots().entries if request.deletes(r)}
        if self._ordinals and libraries_with_graphs(runtime, going=named):
            raise Refused("A live CUDA graph replays raw addresses, so no array can move. Delete the graph first.")
        self.drops = _drops(check_compaction(runtime, namespace, request, self._mover) if self._ordinals else [])
        for ordinal in () if request.dry_run else self._ordinals:
            plan_compaction(runtime, namespace, self._mover, ordinal)

    def perform(self, meter: Meter, progress: Progress) -> None:
        for ordinal in self._ordinals:
            plan = plan_compaction(self._runtime, self._namespace, self._mover, ordinal)
            with meter.step(Kind.OUTSIDE, "the pools' own overhead"):
                compact(self._runtime, self._mover, ordinal, plan, progress)
            self._results[ordinal] = plan

    def add_to_report(self, gpu: GpuReset) -> GpuReset:
        plan = self._results.get(gpu.gpu.cuda_index)
        return replace(gpu, moved=plan.moved, skipped=(*gpu.skipped, *plan.skipped)) if plan else gpu

    def add_to_dry_run(self, gpu: GpuReset, plan: Plan) -> GpuReset:
        if (ordinal := gpu.gpu.cuda_index) not in self._ordinals or ordinal is None:
            return gpu
        going = frozenset().union(*(drop.frees for drop in plan.drops))
        self._results[ordinal] = compaction = plan_compaction(
            self._runtime, self._namespace, self._mover, ordinal, going
        )
        stuck = size_of_rows(row for row in gpu.still_held.rows if row.part == "cache")
        return self.add_to_report(_less_cache(gpu, self._mover.name, min(stuck, compaction.freed_bytes)))
