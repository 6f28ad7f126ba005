"""Carries out an offload or its undoing, with the checks that come first."""

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from gpumagic._core.errors import BadArgument, GpuMagicError, Refused, without_frames
from gpumagic._freeing.checks import (
    lack_of_host_ram,
    libraries_with_graphs,
    movers_of,
    refuse_beside,
    require_working_cuda,
)
from gpumagic._freeing.plan import Request
from gpumagic._heap.objects import all_instances, tracked_instances
from gpumagic._heap.roots import Namespace, Root
from gpumagic._libraries.moving import Block, Inventory, Mover
from gpumagic._libraries.protocol import Library
from gpumagic._moving.blockers import FixedAddresses, find_holders, inventory_for, owner_name
from gpumagic._moving.new_state import call_off, offload_when_made
from gpumagic._moving.transfer import failing_as, move_to_gpu, move_to_host
from gpumagic._process.runtime import Progress, Runtime, no_progress
from gpumagic._process.threads import working_threads
from gpumagic._records.kinds import Role
from gpumagic._records.ledger import Item
from gpumagic._records.messages import Message
from gpumagic._records.moving import GpuOffload, OffloadReport, Stayed
from gpumagic._snapshot.allocations import AllocationId, id_of
from gpumagic._snapshot.counters import GpuCounters, read_counters
from gpumagic._snapshot.ownership import Ownership, Stage, host_side
from gpumagic._snapshot.search import Depth, search_for_owners
from gpumagic._snapshot.training import trainers
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker, inspect
from gpumagic._wording import skip_reasons

_THOROUGH = 8  # times the usual limit, as for `why`
_ROOM_TO_WORK = 256 * 2**20  # left free where not all can come back


def allocations_of(ownership: Ownership, value: object) -> set[AllocationId]:
    """Gives the allocations that the user means by an object.

    An optimiser stands for its state, and a graph for what no variable has too, though both also lead to the weights.
    """
    trainings = {library: library.training for library in ownership.libraries if library.training}
    finder = TypeMatcher(tuple(training.optimiser_type for training in trainings.values()))
    own, optimisers = _reached(ownership, [value], Reach.DATA, finder)
    indirect, _ = _reached(ownership, [value], Reach.USER_CODE, finder)
    owners = ownership.owners
    chosen = own | {
        allocation for allocation in indirect if allocation not in owners or owners[allocation].stage > Stage.DATA
    }
    if optimisers:
        state, optimisers = _reached(ownership, optimisers, Reach.DATA, None)
        for library, training in trainings.items():
            state -= _with_gradients(ownership, library, training.weights_in(optimisers))
        chosen |= state
    return chosen & ownership.allocations.sizes.keys()


def _optimisers_in(ownership: Ownership, value: object) -> list[tuple[Library, Any]]:
    """Lists the optimisers that an object is or holds, with those inside a wrapper."""
    found = []
    for library, training in trainers(ownership):
        _, outer = _reached(ownership, [value], Reach.DATA, TypeMatcher((training.optimiser_type,)))
        _, objects = _reached(ownership, outer, Reach.DATA, None)
        found += [(library, optimiser) for optimiser in tracked_instances([training.optimiser_type], objects)]
    return found


def _reached(
    ownership: Ownership, values: Sequence[object], reach: Reach, finder: TypeMatcher | None
) -> tuple[set[AllocationId], list[Any]]:
    """Gives the allocations that a walk from `values` reaches, and a list of objects.

    With a `finder`, the walk stops at what that matches and lists it. Without one, it lists all that it passed.
    """
    roots = ownership.roots
    limit = ownership.runtime.settings.walk_limit * _THOROUGH
    libraries = [*ownership.libraries, finder] if finder else ownership.libraries
    walked = Walker(libraries, reach, limit, [*roots.bookkeeping, *roots.hosts]).walk(values)
    spans = [span for span in walked.spans if span.size]
    if finder:
        objects = [span.array for span in walked.spans if issubclass(type(span.array), finder.array_types)]
    else:
        objects = [passed for level in walked.levels for passed in level]
    return set(ownership.allocations.ids_of_spans(spans)), objects


def _with_gradients(ownership: Ownership, library: Library, weights: Iterable[Any]) -> set[AllocationId]:
    spans, links = inspect(library, list(weights), thorough=False)
    gradients = [link.child for link in links if link.role == Role.GRADIENTS]
    spans += inspect(library, gradients, thorough=False).spans
    return set(ownership.allocations.ids_of_spans(spans))


@dataclass(frozen=True)
class OffloadRequest:
    """What the user asked for."""

    targets: Mapping[str, object] | None = None  # by what they are called; None for every array
    undo: bool = False
    dry_run: bool = False
    for_parking: bool = False  # resuming brings these back, and no others
    only_spilled: bool = False  # for an undo


class _Chosen(NamedTuple):
    ordinal: int
    name: str
    size: int
    library: str  # empty if unknown


@dataclass
class _Plan:
    """What is to move on one device. It keeps that memory alive."""

    blocks: dict[Mover, list[Block]] = field(default_factory=lambda: defaultdict(list))
    names: dict[Block, str] = field(default_factory=dict)
    stayed: Counter[tuple[str, Message]] = field(default_factory=Counter)  # bytes by name and reason


def checked_request(targets: Mapping[str, object], everything: bool, undo: bool, dry_run: bool) -> OffloadRequest:
    if everything and targets:
        raise BadArgument("name what to move or ask for all, but not both")
    if not (targets or everything or undo):
        raise BadArgument("name what to offload, such as a model or an optimiser, or ask for all")
    return OffloadRequest(targets or None, undo, dry_run)


def run_offload(
    runtime: Runtime, namespace: Namespace, request: OffloadRequest, progress: Progress = no_progress
) -> OffloadReport:
    try:
        with runtime.sparing_captures():
            return _run(runtime, namespace, request, progress)
    except (GpuMagicError, KeyboardInterrupt) as error:
        raise without_frames(error) from None


def _run(runtime: Runtime, namespace: Namespace, request: OffloadRequest, progress: Progress) -> OffloadReport:
    started = time.perf_counter()
    task = "bring arrays back" if request.undo else "offload"
    refuse_beside(working_threads(runtime), task)
    require_working_cuda(runtime, wait=True)
    if request.targets is None and not (request.undo or request.dry_run):
        gc.collect()
    before = read_counters(runtime)
    plans = _plan(runtime, namespace, request, task)
    # What seems to share an array may be garbage.
    if not request.dry_run and any(plan.stayed for plan in plans.values()):
        del plans
        gc.collect()
        plans = _plan(runtime, namespace, request, task)
    if not request.undo:
        size = sum(block.size for plan in plans.values() for block in plan.names)
        lack = lack_of_host_ram(size)
        if lack:
            raise Refused(f"Cannot offload: {lack}. Name fewer variables.")
    gpus = []
    for counters in before.gpus:
        ordinal = counters.gpu.cuda_index
        if ordinal is None:
            continue
        plan = plans.pop(ordinal, None)
        if plan:
            gpus.append(_perform(runtime, request, counters, ordinal, plan, progress))
    awaited = _await_states(runtime, namespace, request)
    seconds = time.perf_counter() - started
    return OffloadReport(request.undo, request.dry_run, tuple(gpus), seconds, before.no_gpu_reason, awaited)


def _await_states(runtime: Runtime, namespace: Namespace, request: OffloadRequest) -> tuple[str, ...]:
    """Has the state that optimisers have yet to make offloaded, or calls that off. Gives the names concerned."""
    if request.targets is None:
        if request.undo and not (request.dry_run or request.for_parking or request.only_spilled):
            for optimiser in list(runtime.awaited_states):
                call_off(runtime, optimiser)
        return ()
    if not any(library.training for library in runtime.libraries()):
        return ()
    with runtime.looking():
        ownership = Ownership(runtime, replace(namespace.roots(), entries=[]), may_list_heap=False)
        found = [(name, *pair) for name, value in request.targets.items() for pair in _optimisers_in(ownership, value)]
    names = []
    for name, library, optimiser in found:
        if request.undo and not request.dry_run:
            call_off(runtime, optimiser)
        elif not request.undo and offload_when_made(runtime, library, optimiser, dry_run=request.dry_run):
            names.append(name)
    return tuple(dict.fromkeys(names))


def _plan(runtime: Runtime, namespace: Namespace, request: OffloadRequest, task: str) -> dict[int, _Plan]:
    unplanned = _chosen(runtime, namespace, request)
    plans: dict[int, _Plan] = defaultdict(_Plan)
    for mover in movers_of(runtime):
        if not any(chosen.library in ("", mover.name) for chosen in unplanned.values()):
            continue
        with inventory_for(task, runtime, namespace, mover) as inventory:
            keeping = Request(keep_traceback=True, keep_outputs=True)
            obstacles, _ = find_holders(runtime, namespace.roots(), keeping, inventory.address_blockers(), ())
            reasons_for_all = [skip_reasons.GRAPH_MAY_USE] if _has_graphs(runtime, inventory) else []
            reasons_for_all += [skip_reasons.may_hold_any_address(obstacle=str(obstacle)) for obstacle in obstacles]
            fixed = FixedAddresses(runtime, mover, inventory)
            for ordinal in runtime.driver.contexts():
                for block in inventory.blocks(ordinal):
                    chosen = unplanned.pop(id_of(block.address), None)
                    if not chosen:
                        continue
                    reason = reasons_for_all[0] if reasons_for_all else fixed.reason_for(block)
                    if reason:
                        plans[ordinal].stayed[chosen.name, reason] += block.size
                    else:
                        plans[ordinal].blocks[mover].append(block)
                        plans[ordinal].names[block] = chosen.name
            fixed_allocations = [allocation for allocation in unplanned if allocation in fixed.by_allocation]
            for allocation in fixed_allocations:
                ordinal, name, size, _ = unplanned.pop(allocation)
                plans[ordinal].stayed[name, fixed.by_allocation[allocation]] += size
        del inventory
    for ordinal, name, size, _ in unplanned.values():
        plans[ordinal].stayed[name, skip_reasons.NOT_MOVABLE] += size
    return plans


def _has_graphs(runtime: Runtime, inventory: Inventory) -> bool:
    """Says whether any CUDA graph is alive. The inventory has found those of CUDA's bindings, which is slow."""
    found = [value for blocker in inventory.address_blockers() for value in blocker.objects]
    found += all_instances([cls for library in runtime.libraries() for cls in library.cuda_objects.graph_types()])
    return bool(libraries_with_graphs(runtime, find=partial(tracked_instances, objects=found)))


def _chosen(runtime: Runtime, namespace: Namespace, request: OffloadRequest) -> dict[AllocationId, _Chosen]:
    """Gives the allocations that are asked for, and are not yet where they are wanted."""
    with runtime.looking():
        depth = Depth.WHOLE_HEAP if request.targets is None and not request.undo else Depth.VARIABLES
        roots = namespace.roots()
        # No variable need lead to the targets.
        target_roots = [Root(name, (value,)) for name, value in (request.targets or {}).items()]
        ownership = search_for_owners(runtime, replace(roots, entries=[*roots.entries, *target_roots]), depth)
        names = None if request.targets is None else _names_in(ownership, request.targets)
        chosen = {}
        for ordinal in runtime.driver.contexts():
            here = ownership.allocations.on_device(host_side(ordinal) if request.undo else ordinal)
            for pool in ownership.pools.values():
                if pool.ordinal == ordinal:
                    here -= ownership.workspaces(pool)
            if request.undo and request.for_parking:
                here &= {id_of(host.address) for host in runtime.offloaded.values() if host.is_for_parking}
            if request.only_spilled:
                here &= {id_of(host.address) for host in runtime.hosts().values() if host.is_spilled}
            wanted = here if names is None else here & names.keys()
            for allocation in wanted:
                name = owner_name(ownership, allocation) if names is None else names[allocation]
                arrays = (holding.first_spans[allocation].array for holding in ownership.holders_of([allocation]))
                library_names = {library.name for library in map(ownership.library_of, arrays) if library}
                library_name = library_names.pop() if len(library_names) == 1 else ""
                chosen[allocation] = _Chosen(ordinal, name, ownership.allocations.sizes[allocation], library_name)
        return chosen


def _names_in(ownership: Ownership, targets: Mapping[str, object]) -> dict[AllocationId, str]:
    names: dict[AllocationId, str] = {}
    for name, value in targets.items():
        allocations = allocations_of(ownership, value)
        if not (allocations or ownership.counters.no_gpu_reason or _optimisers_in(ownership, value)):
            raise BadArgument(f"{name} holds no GPU memory, so nothing was moved")
        names = dict.fromkeys(allocations, name) | names
    return names


def _perform(
    runtime: Runtime, request: OffloadRequest, before: GpuCounters, ordinal: int, plan: _Plan, progress: Progress
) -> GpuOffload:
    if request.undo:
        _keep_what_fits(runtime, plan, before)
    moved = {block for blocks in plan.blocks.values() for block in blocks}
    if not request.dry_run:
        outcome = "It stopped halfway ({}). Every array is whole and usable; `%gpumem` shows where each is."
        move = move_to_gpu if request.undo else move_to_host
        with runtime.exclusive, failing_as(outcome):
            for mover, blocks in plan.blocks.items():
                try:
                    move(runtime, mover, ordinal, blocks, progress)
                finally:
                    if not request.undo:
                        for host in filter(None, (block.host for block in blocks)):
                            host.is_for_parking = request.for_parking
        moved = {block for block in moved if (block.host is None) == request.undo}
    sizes = Counter[str]()
    for block, name in plan.names.items():
        if block in moved:
            sizes[name] += block.size
        else:
            plan.stayed[name, skip_reasons.NO_ROOM] += block.size
    after = read_counters(runtime).of(before.gpu) or before
    return GpuOffload(
        before.gpu,
        before.process_bytes,
        None if request.dry_run else after.process_bytes,
        tuple(Item(name, size) for name, size in sizes.most_common()),
        tuple(Stayed(name, size, reason) for (name, reason), size in plan.stayed.most_common()),
        0 if request.undo or request.dry_run else max(0, _cached(after) - _cached(before)),
    )


def _cached(counters: GpuCounters) -> int:
    return sum(pool.reserved_bytes - pool.live_bytes for pool in counters.pools if pool.release)


def _room_by_library(runtime: Runtime, counters: GpuCounters) -> tuple[int, dict[str, int]]:
    """Gives the room on a GPU, and what each library that has a limit is allowed of it."""
    ordinal = counters.gpu.cuda_index or 0
    memory = runtime.gpu_monitor.memory(counters.gpu)
    allowed = {}
    for library in runtime.libraries():
        with runtime.driver.use_device(ordinal):
            limit = library.allocator.limit_bytes(ordinal, memory.total_bytes) if memory else None
        if limit:
            allowed[library.name] = limit - sum(
                pool.live_bytes for pool in counters.pools if pool.library == library.name
            )
    return runtime.driver.free_bytes(ordinal) + _cached(counters), allowed


def room_to_return(runtime: Runtime) -> int:
    """Gives the most that could come back of what any one library has spilled."""
    sizes = [0]
    for counters in read_counters(runtime).gpus:
        for pool in counters.pools:
            if pool.spilled_bytes:
                room, allowed = _room_by_library(runtime, counters)
                sizes.append(min(room - _ROOM_TO_WORK, allowed.get(pool.library, room)))
    return max(sizes)


def _keep_what_fits(runtime: Runtime, plan: _Plan, counters: GpuCounters) -> None:
    room, allowed_by_library = _room_by_library(runtime, counters)
    if runtime.spilling or sum(block.size for block in plan.names) > room:
        room -= _ROOM_TO_WORK
    for mover, blocks in plan.blocks.items():
        allowed = allowed_by_library.get(mover.name, room)
        fitting = []
        for block in sorted(blocks, key=lambda block: -block.size):
            if block.size <= min(room, allowed):
                room -= block.size
                allowed -= block.size
                fitting.append(block)
        blocks[:] = fitting
