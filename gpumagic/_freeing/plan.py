"""Decides what a reset may drop, without touching anything."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gpumagic._core.units import format_list
from gpumagic._device.protocols import DEFAULT_STACK_LIMIT
from gpumagic._freeing.checks import safe_stack_limit
from gpumagic._heap.objects import program_roots
from gpumagic._heap.roots import Root, least_worth_dropping
from gpumagic._libraries.readings import Pool
from gpumagic._process.threads import working_threads
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.messages import NOTHING, Message
from gpumagic._records.reset import Skipped
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.counters import GpuCounters
from gpumagic._snapshot.holder_rows import RowKey, holder_rows, no_paths
from gpumagic._snapshot.ownership import Ownership, host_side
from gpumagic._snapshot.references import Unshared
from gpumagic._snapshot.walk import Reach
from gpumagic._wording import row_details, skip_reasons


@dataclass(frozen=True)
class Request:
    """What the user asked a reset to do."""

    names: tuple[str, ...] = ()
    dry_run: bool = False
    keep_traceback: bool = False
    keep_outputs: bool = False
    stack: bool = False
    uuids: Collection[str] | None = None  # None for every GPU
    compact: bool = False
    context: bool = False
    force: bool = False

    def deletes(self, root: Root) -> bool:
        return root.kind == Kind.VARIABLE and root.name in self.names

    def sparing_graphs(self, graphs: Collection[str]) -> "Request":
        """Gives a request that keeps the outputs if there is a CUDA graph, which may replay into their memory."""
        return replace(self, keep_outputs=True) if graphs else self

    def may_drop(self, root: Root) -> bool:
        spared = {Kind.OUTPUT: self.keep_outputs, Kind.TRACEBACK: self.keep_traceback}
        return self.deletes(root) or not spared.get(root.kind, True)

    def covers(self, gpu_counters: GpuCounters) -> bool:
        return self.uuids is None or gpu_counters.gpu.uuid in self.uuids


@dataclass(frozen=True)
class Drop:
    """References of one kind to let go of."""

    kind: Kind
    names: tuple[str, ...]
    frees: frozenset[AllocationId]  # the allocations that go once it and the drops before it are done
    detail: Message = NOTHING
    size_bytes: int = 0  # of those allocations
    cycles: Sequence[Callable[[], None]] = ()  # each breaks one that would keep some of those allocations

    @property
    def title(self) -> str:
        return format_list(self.names)


@dataclass
class Plan:
    """What a reset will drop, and what it must leave."""

    graphs: set[str]  # the libraries that have a live CUDA graph
    threads: Sequence[str] = ()  # the others that may be using the GPU
    drops: list[Drop] = field(default_factory=list)
    stack_limits: dict[int, int] = field(default_factory=dict)
    skipped: dict[int, list[Skipped]] = field(default_factory=dict)

    def may_release(self, pool: Pool) -> bool:
        # PyTorch keeps its own graphs' memory apart, and empties its cache around a capture itself.
        protected = not self.graphs or (pool.layout is not None and self.graphs == {pool.library})
        return pool.release is not None and protected

    def names_of(self, kind: Kind) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for drop in self.drops if drop.kind == kind for name in drop.names))


def make_plan(ownership: Ownership, request: Request, graphs: set[str], unshared: Unshared) -> Plan:
    """Plans a reset from a result of `search_for_owners`. The plan refers to none of the user's objects."""
    named = {id(root.values[0]) for root in ownership.roots.entries if request.deletes(root)}
    plan = Plan(graphs)
    plan.threads = [thread.name for thread in working_threads(ownership.runtime)]
    counters = {
        gpu_counters.gpu.cuda_index: gpu_counters
        for gpu_counters in ownership.counters.gpus
        if request.covers(gpu_counters) and gpu_counters.gpu.cuda_index is not None
    }
    plan.drops = _choose_drops(ownership, request, counters.keys(), named, unshared, graphs)
    for ordinal, gpu_counters in counters.items():
        if plan.graphs:
            plan.skipped[ordinal] = _spared_for_graphs(ownership, plan, gpu_counters, request)
            continue
        skipped = _held_elsewhere(ownership, plan, request, ordinal)
        if plan.threads:
            reason = skip_reasons.threads_may_use(threads=plan.threads)
            skipped += [Skipped(kind, name, reason) for kind, name in _shared_by_threads(ownership, gpu_counters)]
        elif gpu_counters.stack and gpu_counters.stack.reserved_above():
            if request.stack:
                limit = DEFAULT_STACK_LIMIT
            else:
                limit = safe_stack_limit(ownership.runtime, ordinal, gpu_counters.stack, ownership.roots.code)
            plan.stack_limits[ordinal] = limit
            left = gpu_counters.stack._replace(limit=limit).reserved_above()
            if left:
                reason = skip_reasons.stack_may_be_chosen(limit=limit, size=left)
                skipped.append(Skipped(Kind.STACK, "per-thread stack", reason))
        plan.skipped[ordinal] = skipped
    return plan


def _held_elsewhere(ownership: Ownership, plan: Plan, request: Request, ordinal: int) -> list[Skipped]:
    """Lists the roots that may be dropped but stay. The user expects them to go, as the ledger shows them."""
    here = ownership.allocations.on_device(ordinal)
    roots = [
        holding.root
        for holding in ownership.holdings
        if ownership.allocations.size_of(here & holding.owned) >= least_worth_dropping(holding.root.kind)
    ]
    roots_by_name = {root.name: root for root in roots}
    return [
        Skipped(root.kind, root.name, skip_reasons.held_elsewhere(name=root.name))
        for root in roots_by_name.values()
        if request.may_drop(root) and root.name not in plan.names_of(root.kind)
    ]


def _choose_drops(
    ownership: Ownership,
    request: Request,
    ordinals: Collection[int],
    named: set[int],
    unshared: Unshared,
    graphs: set[str],
) -> list[Drop]:
    may_drop = request.sparing_graphs(graphs).may_drop
    going = {(root.kind, root.name) for root in ownership.roots.entries if may_drop(root)}
    reach = _reach_of(ownership, going)
    freed = _freed_without(ownership, going, set().union(*reach.values()), unshared)
    places = [*ordinals, *map(host_side, ordinals)]
    wanted = freed & set().union(*map(ownership.allocations.on_device, places))
    chosen: dict[Kind, list[str]] = {Kind.VARIABLE: list(request.names), Kind.OUTPUT: [], Kind.TRACEBACK: []}
    for root in ownership.roots.entries:
        is_own_reference = root.kind == Kind.OUTPUT and not request.keep_outputs and id(root.values[0]) in named
        size = ownership.allocations.size_of(wanted.intersection(reach.get((root.kind, root.name), ())))
        is_worth_it = size >= least_worth_dropping(root.kind)
        if root.kind == Kind.TRACEBACK and not is_worth_it:
            is_worth_it = _has_gradients(ownership, reach.get((root.kind, root.name), ()))
        if root.kind != Kind.VARIABLE and (is_own_reference or is_worth_it):
            chosen[root.kind].append(root.name)
    # What an output that stays shares with something that goes is not freed after all.
    kept = {(kind, name) for kind, name in going if name not in chosen[kind]}
    freed = freed.difference(*(reach[key] for key in kept))
    going = going - kept
    drops: list[Drop] = []
    later: set[AllocationId] = set()
    # Backwards, since what two drops share goes with the later one.
    for kind in (Kind.VARIABLE, Kind.TRACEBACK, Kind.OUTPUT):
        if chosen[kind]:
            held: set[AllocationId] = set().union(*(reach.get((kind, name), ()) for name in chosen[kind]))
            frees = frozenset((held & freed) - later)
            cycles = [cut for allocation, cut in unshared.cycles if allocation in frees]
            detail = _detail(ownership, kind, held - freed, going)
            if not detail:
                detail = row_details.GRADIENT_CYCLE if cycles else NOTHING
            size = ownership.allocations.size_of(frees)
            drops.insert(0, Drop(kind, tuple(chosen[kind]), frees, detail, size, cycles))
            later |= held
    return drops


def _has_gradients(ownership: Ownership, allocations: Collection[AllocationId]) -> bool:
    """Says whether any of these is a gradient. A second holder frees nothing now, but would outlive `zero_grad()`."""
    owners = ((ownership.owners.get(allocation), allocation) for allocation in allocations)
    return any(owner and owner.first_spans[allocation].role == Role.GRADIENTS for owner, allocation in owners)


def _reach_of(ownership: Ownership, going: set[RowKey]) -> dict[RowKey, set[AllocationId]]:
    """Gives the allocations that each root keeps, directly or through a variable that goes too."""
    key_by_value = {id(root.values[0]): (root.kind, root.name) for root in reversed(ownership.roots.entries)}
    key_by_root = {id(root.values): (root.kind, root.name) for root in ownership.roots.entries}
    reach: dict[RowKey, set[AllocationId]] = {key: set() for key in going}
    stopped_at: dict[RowKey, set[RowKey]] = {key: set() for key in going}
    for holding in ownership.holdings:
        key = key_by_root.get(id(holding.root.values))
        if key is None or key not in going:
            continue
        reach[key].update(holding.first_spans)
        borders = {key_by_value[value_id] for value_id in holding.walked.stopped_at}
        stopped_at[key].update(borders & going)
    variable_count = sum(kind == Kind.VARIABLE for kind, _ in going)
    for _ in range(variable_count):
        for key, others in stopped_at.items():
            reach[key].update(*(reach[other] for other in others if other != key))
    return reach


def _freed_without(
    ownership: Ownership, going: set[RowKey], ids: set[AllocationId], unshared: Unshared
) -> set[AllocationId]:
    staying = [root for root in ownership.roots.entries if (root.kind, root.name) not in going]
    staying_ids = {id(root.values) for root in staying}
    ids = {
        allocation
        for allocation in ids
        if not any(id(holding.root.values) in staying_ids for holding in ownership.holders_of([allocation]))
    }
    # The last error is a global of the sys module, and must not count as a reason to keep itself.
    errors = [
        root for root in ownership.roots.entries if root.kind == Kind.TRACEBACK and id(root.values) not in staying_ids
    ]
    # Each walk takes longer than the one before, and is needed only for memory that is still in doubt.
    for reach in (Reach.USER_CODE, Reach.MODULES, Reach.EVERYTHING):
        if ids <= unshared.ids:
            break
        walker = ownership.walker(reach, stop_at_variables=False)
        walker.close(id(value) for root in errors for value in root.values)
        roots = staying if reach is Reach.USER_CODE else [*staying, *program_roots(ownership.roots.bookkeeping)]
        reached = walker.walk([value for root in roots for value in root.values]).spans
        ids.difference_update(ownership.allocations.ids_of_spans(reached))
    return ids


def _detail(ownership: Ownership, kind: Kind, kept: set[AllocationId], going: set[RowKey]) -> Message:
    if kind == Kind.TRACEBACK:
        ordinals = {ordinal for ordinal, _ in ownership.pools}
        rows = [row for ordinal in ordinals for row, _ in holder_rows(ownership, ordinal, no_paths)]
        return next((row.detail for row in rows if row.kind == Kind.TRACEBACK), NOTHING)
    if kind == Kind.OUTPUT or not kept:
        return NOTHING
    direct = list(ownership.holders_of(kept))
    value_ids = {id(holding.root.values[0]) for holding in direct}
    indirect = [holding for holding in ownership.holdings if value_ids & holding.walked.stopped_at]
    holders = [holding.root for holding in (*direct, *indirect)]
    kinds = {root.name: root.kind for root in holders if (root.kind, root.name) not in going}
    variables = [name for name, kind in kinds.items() if kind == Kind.VARIABLE]
    return row_details.still_held_by(names=list(kinds), size=ownership.allocations.size_of(kept), variables=variables)


def _spared_for_graphs(ownership: Ownership, plan: Plan, gpu_counters: GpuCounters, request: Request) -> list[Skipped]:
    pools = [pool for pool in gpu_counters.pools if pool.release and pool.reserved_bytes > pool.live_bytes]
    spared = [(Kind.CACHE, f"{pool.name} cache") for pool in pools if not plan.may_release(pool)]
    owners = [holding.root for holding in ownership.holdings if holding.owned]
    spared += dict.fromkeys((root.kind, root.name) for root in owners if root.kind == Kind.FFT_PLANS)
    if not request.keep_outputs:
        outputs = [root.name for root in owners if root.kind == Kind.OUTPUT]
        if outputs:
            spared.append((Kind.OUTPUT, format_list(outputs)))
    spared += _shared_by_threads(ownership, gpu_counters)
    return [Skipped(kind, name, skip_reasons.GRAPH_MAY_USE) for kind, name in spared]


def _shared_by_threads(ownership: Ownership, gpu_counters: GpuCounters) -> Iterator[RowKey]:
    if any(ownership.workspaces(pool) for pool in gpu_counters.pools):
        yield Kind.WORKSPACES, "cuBLAS workspaces"
    if gpu_counters.stack and gpu_counters.stack.reserved_above():
        yield Kind.STACK, "per-thread stack"
