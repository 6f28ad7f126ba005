"""Moves the arrays that pin partly used segments of a pool to host RAM, and back into packed ones."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, filterfalse

from gpumagic._core.errors import GpuMagicError, Refused
from gpumagic._core.interrupts import uninterrupted
from gpumagic._core.units import format_size
from gpumagic._freeing.checks import lack_of_host_ram, release_pools
from gpumagic._freeing.plan import Request
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.moving import Block, Inventory, Mover, SegmentInUse
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import Pool
from gpumagic._moving.blockers import FixedAddresses, as_list, find_holders, inventory_for, owner_name
from gpumagic._moving.transfer import failing_as, move_to_gpu, move_to_host
from gpumagic._process.runtime import Progress, Runtime
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Item
from gpumagic._records.messages import Message
from gpumagic._records.reset import Skipped
from gpumagic._snapshot.allocations import AllocationId, id_of, ids_of
from gpumagic._snapshot.counters import read_pools
from gpumagic._snapshot.holder_rows import RowKey
from gpumagic._snapshot.pool_rows import is_worth_compacting
from gpumagic._snapshot.search import Depth, search_for_owners
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker, inspect
from gpumagic._wording import skip_reasons

_LEAST_GAIN = 2**20


@dataclass
class Compaction:
    """What to move of one library on one device."""

    blocks: list[Block] = field(default_factory=list)
    blockers: Sequence[str] = ()  # what may hold an address, and has to have gone before anything moves
    freed_bytes: int = 0
    moved: tuple[Item, ...] = ()
    skipped: list[Skipped] = field(default_factory=list)


def check_compaction(
    runtime: Runtime, namespace: Namespace, request: Request, mover: Mover, ordinals: Sequence[int]
) -> list[RowKey]:
    """Gives the outputs that have to go first. Raises `Refused` if something holds an address that cannot be read."""
    with inventory_for("compact", runtime, namespace, mover) as inventory:
        obstacles, leftovers = find_holders(runtime, namespace.roots(), request, inventory.address_blockers(), ())
        segments: list[SegmentInUse] = []
        for ordinal in ordinals:
            segments += _wasteful(runtime, mover, inventory, ordinal, frozenset())
        _require_host_ram(block for segment in segments for block in segment.blocks)
    if obstacles:
        raise Refused(
            f"Cannot compact, since some objects may hold the raw address of an array:{as_list(obstacles)}\n"
            "Delete these, or add their names to `%gpureset --compact`, and make them again afterwards."
        )
    return leftovers


def plan_compaction(
    runtime: Runtime, namespace: Namespace, mover: Mover, ordinal: int, going: Set[AllocationId] = frozenset()
) -> Compaction:
    """Chooses what to move, or raises `Refused`. `going` has the allocations that earlier steps will have freed."""
    if not going and all(pool.reserved_bytes == pool.live_bytes for pool in _pools(runtime, mover, ordinal)):
        return Compaction()
    with inventory_for("compact", runtime, namespace, mover) as inventory:
        plan = Compaction(blockers=sorted({blocker.description for blocker in inventory.address_blockers()}))
        segments = _wasteful(runtime, mover, inventory, ordinal, going)
        if segments:
            _choose(plan, runtime, namespace, segments, FixedAddresses(runtime, mover, inventory))
    _require_host_ram(plan.blocks)
    plan.freed_bytes = max(0, plan.freed_bytes - mover.unused_when_packed(plan.blocks))
    return plan


def _pools(runtime: Runtime, mover: Mover, ordinal: int) -> list[Pool]:
    return [pool for pool in read_pools(runtime, ordinal) if pool.library == mover.name]


def _require_host_ram(blocks: Iterable[Block]) -> None:
    lack = lack_of_host_ram(sum(block.size for block in blocks))
    if lack:
        raise Refused(f"Cannot compact: {lack}.")


def _wasteful(
    runtime: Runtime, mover: Mover, inventory: Inventory, ordinal: int, going: Set[AllocationId]
) -> list[SegmentInUse]:
    blocks = [block for block in inventory.blocks(ordinal, only_pooled=True) if id_of(block.address) not in going]
    # The plain reset clears the workspaces, which no array owns.
    layouts = filter(None, (pool.layout() for pool in _pools(runtime, mover, ordinal) if pool.layout))
    workspaces = {address for layout in layouts for address in chain(*layout.workspaces)}
    going = {*going, *ids_of(workspaces.difference(block.address for block in blocks))}
    segments = [
        segment._replace(live={address: size for address, size in segment.live.items() if id_of(address) not in going})
        for segment in inventory.segments(runtime.driver, ordinal, blocks)
    ]
    segments = [
        segment
        for segment in segments
        if segment.live and is_worth_compacting(segment.size, segment.size - segment.free_bytes)
    ]
    unused = mover.unused_when_packed([block for segment in segments for block in segment.blocks])
    gain = sum(segment.free_bytes for segment in segments) - unused
    return segments if gain >= _LEAST_GAIN else []


def _choose(
    plan: Compaction, runtime: Runtime, namespace: Namespace, segments: Sequence[SegmentInUse], fixed: FixedAddresses
) -> None:
    ownership = search_for_owners(runtime, namespace.roots(), Depth.WHOLE_HEAP)
    moved = Counter[str]()
    pinned = Counter[tuple[str, Message]]()
    for segment in segments:
        reasons = dict.fromkeys(segment.live, skip_reasons.NOT_MOVABLE)
        reasons |= {block.address: fixed.reason_for(block) for block in segment.blocks}
        fixed_address = next(filter(reasons.get, reasons), None)
        if fixed_address is not None and not segment.is_expandable:
            owner = owner_name(ownership, id_of(fixed_address))
            pinned[owner, reasons[fixed_address]] += segment.free_bytes
            continue
        plan.freed_bytes += segment.free_bytes
        for block in segment.blocks:
            if reasons[block.address]:
                continue
            plan.blocks.append(block)
            moved[owner_name(ownership, id_of(block.address))] += block.size
    plan.moved = tuple(Item(name, size) for name, size in moved.most_common())
    plan.skipped = [
        Skipped(Kind.COMPACT, f"moving {name}", skip_reasons.cannot_move(reason=reason, size=size))
        for (name, reason), size in pinned.most_common()
    ]


def whole_pool_keepers(
    runtime: Runtime, namespace: Namespace, request: Request, library: Library, going: Set[AllocationId] | None
) -> list[str] | None:
    """Names the roots that keep a pool that can only go as a whole, or gives None if there is no such pool.

    `going` is for a dry run.
    """
    keepers = library.caches.pool_keepers()
    if keepers is None:
        return None
    roots = namespace.roots()
    names = []
    barriers = [*roots.bookkeeping, *roots.hosts]
    walker = Walker([TypeMatcher(*keepers)], Reach.USER_CODE, runtime.settings.walk_limit, barriers)
    for root in filterfalse(request.deletes, roots.entries):
        found = [span.array for span in walker.walk(root.values).spans]
        if not found:
            continue
        held = ids_of(span.address for span in inspect(library, found, thorough=False).spans)
        will_be_dropped = going and root.kind != Kind.VARIABLE and not going.isdisjoint(held)
        if not will_be_dropped:
            names.append(root.name)
    return names


def compact(runtime: Runtime, mover: Mover, ordinal: int, plan: Compaction, progress: Progress) -> None:
    blocks, plan.blocks = plan.blocks, []
    if not blocks:
        return
    if plan.blockers:
        raise GpuMagicError(f"Nothing was moved, since compiled code holds {' and '.join(plan.blockers)}.")
    outcome = "It stopped halfway ({}). Every array still works; `%gpuoffload --undo` brings back any in host RAM."
    with runtime.exclusive, failing_as(outcome):
        try:
            move_to_host(runtime, mover, ordinal, blocks, progress)
        finally:
            with uninterrupted():
                in_host_ram = [block for block in blocks if block.host]
                move_to_gpu(runtime, mover, ordinal, in_host_ram, progress, past_limit=True)
                release_pools(runtime, ordinal)
    size = sum(block.size for block in blocks if block.host)
    if size:
        raise GpuMagicError(
            f"Another process took the room meanwhile. {format_size(size)} stays in host RAM, and works from there, "
            "more slowly. `%gpuoffload --undo` brings it back."
        )
