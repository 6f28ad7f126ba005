"""What --context and --compact add to a reset: the checks before it, and the step after it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from itertools import product

from gpumagic._core.errors import Refused
from gpumagic._device import context
from gpumagic._freeing.checks import libraries_with_graphs, movers_of
from gpumagic._freeing.plan import Drop, Plan, Request
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.moving import Mover
from gpumagic._libraries.protocol import Library
from gpumagic._moving.compact import Compaction, check_compaction, compact, plan_compaction, whole_pool_keepers
from gpumagic._moving.context.checks import check_restart
from gpumagic._moving.context.restart import restart_context
from gpumagic._moving.spilling.switch import paused
from gpumagic._process.runtime import Progress, Runtime
from gpumagic._records.kinds import Kind
from gpumagic._records.messages import NOTHING
from gpumagic._records.reset import GpuReset, Restart, Skipped, Step
from gpumagic._reset.dry_run import reduced
from gpumagic._reset.meter import Meter
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.counters import read_counters
from gpumagic._wording import row_details, skip_reasons


def _ordinals(runtime: Runtime, request: Request) -> list[int]:
    counters = filter(request.covers, read_counters(runtime).gpus)
    return [gpu_counters.gpu.cuda_index for gpu_counters in counters if gpu_counters.gpu.cuda_index is not None]


def _drops(leftovers: Sequence[tuple[Kind, str]]) -> list[Drop]:
    names_by_kind: dict[Kind, list[str]] = defaultdict(list)
    for kind, name in leftovers:
        names_by_kind[kind].append(name)
    return [Drop(kind, tuple(names), frozenset()) for kind, names in names_by_kind.items()]


def _with_step(gpu: GpuReset, step: Step) -> GpuReset:
    after = None if gpu.after_bytes is None else gpu.after_bytes - step.freed_bytes
    steps = (*gpu.steps, step) if step.freed_bytes else gpu.steps
    return replace(gpu, steps=steps, freed_bytes=gpu.freed_bytes + step.freed_bytes, after_bytes=after)


def _less_cache(gpu: GpuReset, library: str, most: int | None) -> GpuReset:
    """Adds a step to a forecast that frees a library's stuck cache, or at most `most` bytes of it.

    A forecast has the ledger's rows for the caches that stay, or else one row for them all.
    """
    rows = []
    size = 0
    for row in gpu.still_held.rows:
        if row.part == "cache" and row.size_bytes and (row.name.startswith(library) or row.name == "cache"):
            less = row.size_bytes if most is None else min(row.size_bytes, most - size)
            row = replace(row, size_bytes=row.size_bytes - less, advice=NOTHING)
            size += less
        rows.append(row)
    gpu = _with_step(gpu, Step(Kind.CACHE, f"stuck {library} cache", size))
    rows_left = tuple(row for row in rows if row.size_bytes != 0)
    ledger = replace(gpu.still_held, process_bytes=gpu.after_bytes, rows=rows_left)
    return replace(gpu, still_held=ledger)


class ContextResetStep:
    """The step that `--context` adds to a reset. Making it runs the checks, which may raise `Refused`."""

    def __init__(self, runtime: Runtime, namespace: Namespace, request: Request) -> None:
        self._runtime = runtime
        self._ordinals = _ordinals(runtime, request)
        self._mover = next((mover for mover in movers_of(runtime) if mover.survives_restart), Mover())
        self._results: dict[int | None, Restart] = {}
        self._forced: list[str] = []
        self.drops: list[Drop] = []
        if self._ordinals:
            leftovers, self._forced = check_restart(runtime, namespace, request, self._mover, self._ordinals)
            self.drops = _drops(leftovers)

    def perform(self, meter: Meter, progress: Progress) -> None:
        for ordinal in self._ordinals:
            with paused(self._runtime), meter.step(Kind.CONTEXT, "CUDA context and loaded CUDA kernels"):
                self._results[ordinal] = restart_context(self._runtime, self._mover, ordinal, progress)

    def add_to_report(self, gpu: GpuReset) -> GpuReset:
        restart = self._results.get(gpu.gpu.cuda_index)
        if restart is None:
            return gpu
        steps = [step for step in gpu.steps if step.kind not in (Kind.CONTEXT, Kind.OUTSIDE)]
        freed = gpu.freed_bytes - sum(step.freed_bytes for step in steps)
        native = restart.native_bytes if gpu.before_bytes is not None else 0
        what = "loaded CUDA kernels and library state" if gpu.after_bytes else "CUDA context and loaded CUDA kernels"
        steps += [_native_step(restart, native), Step(Kind.CONTEXT, what, freed - native)]
        restart = replace(restart, forced_libraries=tuple(self._forced))
        shown = tuple(step for step in steps if step.freed_bytes or step in gpu.steps)
        return replace(gpu, steps=shown, restart=restart)

    def add_to_dry_run(self, gpu: GpuReset, plan: Plan) -> GpuReset:
        """Adds what a restart would free to a forecast.

        It leaves out the loaded CUDA kernels and the context itself, which cannot be told apart beforehand.
        """
        ordinal = gpu.gpu.cuda_index
        if ordinal is None or ordinal not in self._ordinals:
            return gpu
        with self._runtime.driver.use_device(ordinal):
            allocations = context.plain_allocations(ordinal)
        pools = [pool for gpu_counters in read_counters(self._runtime).gpus for pool in gpu_counters.pools]
        allocated = sum(size for _, size in allocations)
        pooled = sum(pool.reserved_bytes for pool in pools if pool.ordinal == ordinal and pool.splits)
        native = max(0, allocated - pooled)
        has_random_state = self._mover.has_random_state(ordinal)
        restart = Restart(gpu.still_held.live_bytes, native, 0, has_random_state, 0.0, tuple(self._forced))
        gpu = _less_cache(gpu, self._mover.name, None)
        gpu = _with_step(gpu, Step(Kind.NATIVE, "native allocations and library workspaces", native))
        rows = tuple(
            replace(row, size_bytes=reduced(row.size_bytes, native)) if row.kind == Kind.OUTSIDE else row
            for row in gpu.still_held.rows
        )
        ledger = replace(gpu.still_held, process_bytes=gpu.after_bytes, rows=rows)
        return replace(gpu, restart=restart, still_held=ledger)


def _native_step(restart: Restart, size: int) -> Step:
    return Step(Kind.NATIVE, "native allocations", size, row_details.native_allocations(count=restart.native_count))


class CompactStep:
    """The step that `--compact` adds to a reset. Making it runs the checks, which may raise `Refused`."""

    def __init__(self, runtime: Runtime, namespace: Namespace, request: Request) -> None:
        self._runtime = runtime
        self._namespace = namespace
        self._request = request
        self._ordinals = _ordinals(runtime, request)
        self._movers = movers_of(runtime) if self._ordinals else []
        self._results: dict[int | None, list[Compaction]] = defaultdict(list)
        self._kept_pools: list[Skipped] = []
        named = {id(root.values[0]) for root in namespace.roots().entries if request.deletes(root)}
        if self._movers and libraries_with_graphs(runtime, going=named):
            raise Refused("A live CUDA graph replays raw addresses, so no array can move. Delete the graph first.")
        leftovers = []
        for mover in self._movers:
            leftovers += check_compaction(runtime, namespace, request, mover, self._ordinals)
        self.drops = _drops(leftovers)

    def perform(self, meter: Meter, progress: Progress) -> None:
        for library in self._whole_pools_to_drop():
            with meter.step(Kind.OUTSIDE, "the pools' own overhead"):
                if not library.caches.drop_pool():
                    self._note_kept_pool(library, ["arrays that `%gpumem` lists"])
        for mover, ordinal in product(self._movers, self._ordinals):
            plan = plan_compaction(self._runtime, self._namespace, mover, ordinal)
            with meter.step(Kind.OUTSIDE, "the pools' own overhead"):
                compact(self._runtime, mover, ordinal, plan, progress)
            self._results[ordinal].append(plan)

    def _whole_pools_to_drop(self, going: Set[AllocationId] | None = None) -> Iterator[Library]:
        self._kept_pools = []
        if not self._ordinals:
            return
        for library in self._runtime.libraries():
            names = whole_pool_keepers(self._runtime, self._namespace, self._request, library, going)
            if names == []:
                yield library
            elif names:
                self._note_kept_pool(library, names)

    def _note_kept_pool(self, library: Library, names: Sequence[str]) -> None:
        self._kept_pools.append(Skipped(Kind.COMPACT, f"{library.name}'s pool", skip_reasons.pool_is_kept(names=names)))

    def add_to_report(self, gpu: GpuReset) -> GpuReset:
        plans = self._results.get(gpu.gpu.cuda_index, [])
        not_moved = [skipped for plan in plans for skipped in plan.skipped]
        moved = tuple(item for plan in plans for item in plan.moved)
        return replace(gpu, moved=moved, skipped=(*gpu.skipped, *self._kept_pools, *not_moved))

    def add_to_dry_run(self, gpu: GpuReset, plan: Plan) -> GpuReset:
        ordinal = gpu.gpu.cuda_index
        if ordinal is None or ordinal not in self._ordinals:
            return gpu
        going = frozenset[AllocationId]().union(*(drop.frees for drop in plan.drops))
        for library in self._whole_pools_to_drop(going):
            gpu = _less_cache(gpu, library.name, None)
        for mover in self._movers:
            compaction = plan_compaction(self._runtime, self._namespace, mover, ordinal, going)
            self._results[ordinal].append(compaction)
            gpu = _less_cache(gpu, mover.name, compaction.freed_bytes)
        return self.add_to_report(gpu)
