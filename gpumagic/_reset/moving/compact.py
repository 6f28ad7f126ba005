"""Moves the small arrays that pin large blocks of a pool."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpumagic._device.protocols import Extent
from gpumagic._errors import GpuMagicError, Refused
from gpumagic._heap.objects import all_instances
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.moving import Block, Mover
from gpumagic._records.ledger import Item, Kind
from gpumagic._records.messages import Code, Message
from gpumagic._records.reset import Skipped
from gpumagic._reset.checks import lack_of_host_ram, release_pools
from gpumagic._reset.moving.blockers import as_list, find_holders, inventory_for
from gpumagic._reset.moving.offload import Offload
from gpumagic._reset.plan import Request
from gpumagic._snapshot.allocations import AllocationId, id_of
from gpumagic._snapshot.caches import is_worth_compacting
from gpumagic._snapshot.holder_rows import RowKey
from gpumagic._snapshot.runtime import Progress, Runtime
from gpumagic._snapshot.search import Depth, search_for_owners
from gpumagic._snapshot.walk import inspect


@dataclass
class Compaction:
    """What to move on one device."""

    groups: list[list[Block]] = field(default_factory=list)  # the blocks of each segment that is to go
    streams: Sequence[Any] = ()
    blockers: Sequence[str] = ()  # what may hold an address, and has to have gone before anything moves
    freed_bytes: int = 0
    moved: tuple[Item, ...] = ()
    skipped: list[Skipped] = field(default_factory=list)


def check_compaction(runtime: Runtime, namespace: Namespace, request: Request, mover: Mover) -> list[RowKey]:
    """Raises `Refused` if something holds an address that cannot be read. Gives the outputs that have to go first."""
    with inventory_for("compact", runtime, namespace, mover) as inventory:
        obstacles, leftovers = find_holders(runtime, namespace.roots(), request, inventory.address_blockers(), ())
    if obstacles:
        raise Refused(
            f"Cannot compact, since some objects may hold the raw address of an array:{as_list(obstacles)}\n"
            "Delete these, as with `%gpureset --compact NAME`, and make them again afterwards."
        )
    return leftovers


def plan_compaction(
    runtime: Runtime, namespace: Namespace, mover: Mover, ordinal: int, going: frozenset[AllocationId] = frozenset()
) -> Compaction:
    """Raises `Refused`. `going` has the allocations that the steps before it will have freed."""
    with inventory_for("compact", runtime, namespace, mover) as inventory:
        blocks = [one for one in inventory.blocks(ordinal, only_pooled=True) if id_of(one.address) not in going]
        left = sorted({one.description for one in inventory.address_blockers()})
        plan = Compaction(streams=inventory.streams(ordinal), blockers=left)
        if segments := [one for one in _segments(runtime, ordinal, blocks) if _is_worthwhile(*one)]:
            fixed = dict((*_borrowed_addresses(runtime, mover), *inventory.fixed_addresses()))
            _choose(plan, runtime, namespace, segments, fixed)
    if lack := lack_of_host_ram(sum(block.size for group in plan.groups for block in group)):
        raise Refused(f"Cannot compact: {lack}.")
    return plan


def _segments(runtime: Runtime, ordinal: int, blocks: Sequence[Block]) -> Iterator[tuple[Extent, list[Block]]]:
    addresses = [block.address for block in blocks]
    for extent in runtime.driver.extents(ordinal, addresses):
        yield extent, list(blocks[bisect_left(addresses, extent.address) : bisect_left(addresses, sum(extent))])


def _is_worthwhile(extent: Extent, blocks: Sequence[Block]) -> bool:
    return is_worth_compacting(extent.size, sum(block.size for block in blocks))


def _choose(
    plan: Compaction,
    runtime: Runtime,
    namespace: Namespace,
    segments: Sequence[tuple[Extent, list[Block]]],
    fixed: dict[int, Message],
) -> None:
    ownership = search_for_owners(runtime, namespace.roots(), Depth.WHOLE_HEAP)
    known, moved = sorted(fixed), Counter[str]()

    def name_of(address: int) -> str:
        allocation = id_of(address)
        owner = ownership.owners.get(ownership.allocations.containing(allocation) or allocation)
        return owner.root.name if owner else "an array with no name"

    for extent, blocks in segments:
        waste = extent.size - sum(block.size for block in blocks)
        pinned = (
            known[at]
            for one in blocks
            for at in range(bisect_left(known, one.address), bisect_right(known, one.address + one.size - 1))
        )
        if (address := next(pinned, None)) is not None:
            reason = Message(Code.CANNOT_MOVE, reason=fixed[address], size=waste)
            plan.skipped.append(Skipped(Kind.COMPACT, f"moving {name_of(address)}", reason))
            continue
        plan.groups.append(blocks)
        plan.freed_bytes += waste
        for block in blocks:
            moved[name_of(block.address)] += block.size
    plan.moved = tuple(Item(name, size) for name, size in moved.most_common())


def _borrowed_addresses(runtime: Runtime, mover: Mover) -> Iterator[tuple[int, Message]]:
    for library in runtime.libraries():
        if library.name != mover.name and library.array_types:
            spans = inspect(library, all_instances(library.array_types), thorough=False).spans
            yield from ((span.address, Message(Code.SHARED_WITH_LIBRARY, library=library.name)) for span in spans)


def compact(runtime: Runtime, mover: Mover, ordinal: int, plan: Compaction, progress: Progress) -> None:
    if not plan.groups:
        return
    if plan.blockers:
        raise GpuMagicError(f"Nothing was moved, since compiled code holds {' and '.join(plan.blockers)}.")
    real, blocks = replace(runtime), [block for group in plan.groups for block in group]
    with Offload(runtime, mover, ordinal, blocks, lambda: None).away(progress), real.driver.use_device(ordinal):
        for group in plan.groups:
            mover.detach_segment(group, plan.streams)
        release_pools(real, ordinal)
