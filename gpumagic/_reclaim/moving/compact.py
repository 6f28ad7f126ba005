"""Moves the small arrays that pin large blocks of CuPy's pool."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpumagic._device.protocols import Extent
from gpumagic._errors import GpuMagicError, Refused
from gpumagic._libraries.cupy.classes import ADDRESS
from gpumagic._libraries.cupy.pools import NAME
from gpumagic._libraries.cupy.state import State
from gpumagic._libraries.cupy.storage import Block, Storage
from gpumagic._measure.caches import is_worth_compacting
from gpumagic._measure.heap import all_instances, collector_paused
from gpumagic._measure.hidden import explained_survey
from gpumagic._measure.machine import Machine, Progress
from gpumagic._measure.places import Place, place_of
from gpumagic._measure.roots import Namespace
from gpumagic._measure.walk import inspect
from gpumagic._reclaim.moving.scan import Scan
from gpumagic._reclaim.moving.suspects import bound_suspects, find_holders
from gpumagic._reclaim.moving.trip import Trip
from gpumagic._reclaim.moving.verdict import as_list, expected_internals, introduce_pools, is_cupy_frozen, scan_cupy
from gpumagic._reclaim.plan import Request
from gpumagic._reclaim.safety import lack_of_host_ram, release_pools
from gpumagic._records.ledger import Item, Kind
from gpumagic._records.messages import Code, Message
from gpumagic._records.reset import Skipped


@dataclass
class Compaction:
    """For one device."""

    groups: list[list[Block]] = field(default_factory=list)  # the blocks of each segment that is to go
    streams: list[Any] = field(default_factory=list)
    freed_bytes: int = 0
    moved: tuple[Item, ...] = ()
    skipped: list[Skipped] = field(default_factory=list)


def judge_compaction(machine: Machine, namespace: Namespace, request: Request, cupy: Any) -> list[tuple[Kind, str]]:
    """Raises `Refused` if something holds an address that cannot be read. Gives the outputs that have to go first."""
    if is_cupy_frozen(cupy):
        raise Refused("Cannot compact: `gc.freeze()` hides CuPy's objects. Call `gc.unfreeze()`, then try again.")
    with collector_paused(), expected_internals(machine, namespace, cupy, "compacting"):
        scan = scan_cupy(Storage(cupy), state := State(cupy))
        if not (suspects := bound_suspects(scan, state, (), only_addresses=True)):
            return []
        obstacles, leftovers = find_holders(machine, namespace.roots(), request, suspects, ())
    if obstacles:
        raise Refused(
            f"Cannot compact, since some objects may hold the raw address of an array:{as_list(obstacles)}\n"
            "Delete these, as with `%gpureset --compact NAME`, and make them again afterwards."
        )
    return [(root.kind, root.name) for root in leftovers]


def plan_compaction(
    machine: Machine,
    namespace: Namespace,
    cupy: Any,
    ordinal: int,
    going: frozenset[Place] = frozenset(),
    *,
    is_final: bool = False,
) -> Compaction:
    """Raises `Refused`. `going` has the allocations that the steps before it will have freed, unless it `is_final`."""
    with collector_paused():
        with expected_internals(machine, namespace, cupy, "compacting"):
            storage, state = Storage(cupy), State(cupy)
            scan = scan_cupy(storage, state)
            introduce_pools(machine, scan, storage)
            blocks = storage.blocks(scan.find([storage.pointer]))
            blocks = [one for one in blocks if one.ordinal == ordinal and one.pool]
            blocks = [one for one in blocks if place_of(one.address) not in going]
            left = {one.kind for one in bound_suspects(scan, state, (), only_addresses=True)} if is_final else ()
            fixed = dict(_fixed_addresses(scan, storage, state))
            streams = [one for one in state.streams(scan.find) if one.device_id in (ordinal, -1)]
            plan = Compaction(streams=[state.default_stream(), *streams] if streams else [])
        if left:
            raise GpuMagicError(f"Nothing was moved, since compiled code holds {' and '.join(sorted(left))}.")
        segments = [one for one in _segments(machine, ordinal, blocks) if _is_worthwhile(*one)]
        if segments:
            _choose(plan, machine, namespace, segments, fixed)
    if lack := lack_of_host_ram(sum(block.size for group in plan.groups for block in group)):
        raise Refused(f"Cannot compact: {lack}.")
    return plan


def _segments(machine: Machine, ordinal: int, blocks: Sequence[Block]) -> Iterator[tuple[Extent, list[Block]]]:
    addresses = [block.address for block in blocks]
    for extent in machine.driver.extents(ordinal, addresses):
        yield extent, list(blocks[bisect_left(addresses, extent.address) : bisect_left(addresses, sum(extent))])


def _is_worthwhile(extent: Extent, blocks: Sequence[Block]) -> bool:
    return is_worth_compacting(extent.size, sum(block.size for block in blocks))


def _fixed_addresses(scan: Scan, storage: Storage, state: State) -> Iterator[tuple[int, Message]]:
    """The addresses in CuPy's memory that something other than its arrays knows, and what that is."""
    arrays, pointers = scan.find([storage.array]), scan.find([storage.pointer])
    users, pointed_at = Counter(id(storage.pointer_of(one)) for one in arrays), Counter(id(p.mem) for p in pointers)
    for pointer in pointers:
        if scan.references[id(pointer)] > users[id(pointer)] or id(pointer) in scan.unseen:
            yield pointer.ptr, Message(Code.POINTER_IS_HELD)
    for holder, binding in state.bound_objects(scan.find):
        if binding == ADDRESS:
            yield int(holder), Message(Code.ADDRESS_IS_HELD)
    for memory in storage.memories(scan.find):
        if storage.why_fixed(memory):
            yield memory.ptr, Message(Code.ADDRESS_IS_WRAPPED)
        elif scan.references[id(memory)] > pointed_at[id(memory)] or id(memory) in scan.unseen:
            yield memory.ptr, Message(Code.MEMORY_IS_HELD)
    for holders, reason in (
        (scan.held_by_compiled_code(arrays), Message(Code.EXPORTED)),
        (filter(lambda array: array is not None, state.address_holders(scan.find)), Message(Code.READ_BY_TEXTURE)),
    ):
        yield from ((pointer.ptr, reason) for pointer in map(storage.pointer_of, holders) if pointer is not None)


def _choose(
    plan: Compaction,
    machine: Machine,
    namespace: Namespace,
    segments: Sequence[tuple[Extent, list[Block]]],
    fixed: dict[int, Message],
) -> None:
    fixed = {**dict(_borrowed_addresses(machine)), **fixed}
    survey = explained_survey(machine, namespace.roots(), whole_heap=True)
    known, moved = sorted(fixed), Counter[str]()

    def name_of(address: int) -> str:
        place = place_of(address)
        owner = survey.owners.get(survey.allocations.containing(place) or place)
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


def _borrowed_addresses(machine: Machine) -> Iterator[tuple[int, Message]]:
    for library in machine.libraries():
        if library.name != NAME and library.array_types:
            spans = inspect(library, all_instances(library.array_types), thorough=False).spans
            yield from ((span.address, Message(Code.SHARED_WITH_LIBRARY, library=library.name)) for span in spans)


def compact(machine: Machine, cupy: Any, ordinal: int, plan: Compaction, progress: Progress) -> None:
    if not plan.groups:
        return
    storage, real = Storage(cupy), replace(machine)
    blocks = [block for group in plan.groups for block in group]
    with Trip(machine, storage, ordinal, blocks, lambda: None).away(progress), real.driver.entered(ordinal):
        for group in plan.groups:
            for block in group:
                storage.detach(block)
            storage.find_streams(group, plan.streams)
        release_pools(real, ordinal)
