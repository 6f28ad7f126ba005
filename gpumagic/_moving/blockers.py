"""Finds who holds the objects that would not survive a move, and so whether the move must be refused."""

import gc
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpumagic._core.errors import Refused, UnknownVersion
from gpumagic._core.introspection import all_subclasses, can_be_tracked, dict_of, is_within, mro_of, package_of
from gpumagic._freeing.checks import may_park
from gpumagic._freeing.plan import Request
from gpumagic._heap.objects import all_instances, collector_paused, program_roots, tracked_instances
from gpumagic._heap.roots import Namespace, Root, Roots
from gpumagic._libraries.moving import Block, Blocker, Inventory, Mover
from gpumagic._libraries.protocol import Library
from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind
from gpumagic._records.messages import NOTHING, Message
from gpumagic._snapshot.allocations import AllocationId, id_of
from gpumagic._snapshot.holder_rows import RowKey
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.paths import Ancestry, format_path
from gpumagic._snapshot.take import take_raw_snapshot
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker, inspect
from gpumagic._wording import skip_reasons

_LIMIT_FACTOR = 20  # as for any search from the modules
_MOST_LISTED = 6


class Obstacle(NamedTuple):
    """A blocker that stays after the plain reset."""

    description: str
    path: str = ""  # from the root that holds it, if any does
    last_holder: str = ""
    remedy: str = ""

    def __str__(self) -> str:
        if self.path:
            return f"`{self.path}` is {self.description}"
        return f"{self.last_holder or 'something that has no name'} holds {self.description}"


class Holders(NamedTuple):
    """Who keeps some blockers alive."""

    obstacles: list[Obstacle]
    leftovers: list[RowKey]  # the old outputs and the last traceback that are all that holds the other blockers


def _with_attributes(objects: list[Any]) -> list[Any]:
    referents = gc.get_referents(*objects)
    dicts = (referent for referent in referents if type(referent) is dict)
    return [*objects, *referents, *gc.get_referents(*dicts)]


def _wrapped_arrays(libraries: Sequence[Library]) -> list[Any]:
    """Lists what the GPU arrays of unknown libraries refer to. One that borrows memory keeps its owner that way."""
    known = tuple(package for library in libraries for package in library.packages)
    classes = [cls for cls in all_subclasses([object]) if "__cuda_array_interface__" in dict_of(cls)]
    unknown = [cls for cls in classes if not any(is_within(package_of(base), known) for base in mro_of(cls))]
    return _with_attributes(all_instances(unknown))


class FixedAddresses:
    """The addresses in one library's memory that something other than its own arrays knows."""

    def __init__(self, runtime: Runtime, mover: Mover, inventory: Inventory) -> None:
        self._reasons = dict(inventory.fixed_addresses())
        self.by_allocation = {id_of(address): reason for address, reason in self._reasons.items()}
        libraries = runtime.libraries()
        own = next(library for library in libraries if library.name == mover.name)

        def fix(library: Library, objects: list[Any], reason: Message) -> None:
            arrays = tracked_instances(library.array_types, objects)
            spans = inspect(library, arrays, thorough=False, strict=True).spans
            self._reasons |= dict.fromkeys((span.address for span in spans), reason)

        fix(own, _wrapped_arrays(libraries), skip_reasons.ADDRESS_IS_WRAPPED)
        for library in libraries:
            if library is not own and library.has_used_gpu() is not False:
                shared = skip_reasons.shared_with_library(library=library.name)
                fix(library, all_instances(library.array_types), shared)
            # What was captured may be a wrapper of the array.
            captured = _with_attributes(library.cuda_objects.captured_arrays(all_instances))
            fix(own, captured, skip_reasons.compiled_into_a_kernel(library=library.name))
        self._addresses = sorted(self._reasons)

    def reason_for(self, block: Block) -> Message:
        """Says why the block cannot move, or gives nothing if it can."""
        index = bisect_left(self._addresses, block.address)
        is_inside = index < len(self._addresses) and self._addresses[index] < block.address + block.size
        return self._reasons[self._addresses[index]] if is_inside else NOTHING


def owner_name(ownership: Ownership, allocation: AllocationId) -> str:
    owner = ownership.owners.get(ownership.allocations.containing(allocation) or allocation)
    return owner.root.name if owner else "an array with no name"


def as_list(obstacles: Sequence[object]) -> str:
    unique = list(dict.fromkeys(map(str, obstacles)))
    lines = unique[:_MOST_LISTED]
    if len(unique) > _MOST_LISTED:
        lines.append(f"and {len(unique) - _MOST_LISTED:,} more")
    return "".join(f"\n  - {line}" for line in lines)


def way_to_free_all(runtime: Runtime, namespace: Namespace) -> str:
    if may_park(runtime, take_raw_snapshot(runtime, namespace, quick=True).ledgers):
        return "`%gpupark` frees all of the GPU and keeps everything."
    return "Parking is not possible here, but restarting the Jupyter kernel frees all of the GPU."


@contextmanager
def inventory_for(task: str, runtime: Runtime, namespace: Namespace, mover: Mover) -> Iterator[Inventory]:
    """Gives the mover's inventory, with the collector paused. Raises `Refused` where none can be trusted."""
    if mover.is_frozen():
        raise Refused(f"Cannot {task}: `gc.freeze()` hides {mover.name}'s objects. Call `gc.unfreeze()` first.")
    try:
        with collector_paused(), mover.inventory() as inventory:
            yield inventory
    except UnknownVersion as error:
        raise Refused(f"{error}, so it is not safe to {task}. {way_to_free_all(runtime, namespace)}") from None


def find_holders(
    runtime: Runtime, roots: Roots, request: Request, blockers: Sequence[Blocker], caches: Sequence[Any]
) -> Holders:
    if not blockers:
        return Holders([], [])
    goes = {Kind.OUTPUT: not request.keep_outputs, Kind.TRACEBACK: not request.keep_traceback}
    leftovers = [root for root in roots.entries if goes.get(root.kind)]
    staying = [root for root in roots.entries if not (goes.get(root.kind) or request.deletes(root))]
    # The last error is a global of the sys module, and must not count as a reason to keep itself.
    errors = [value for root in leftovers if root.kind == Kind.TRACEBACK for value in root.values]
    limit = runtime.settings.walk_limit * _LIMIT_FACTOR
    barriers = [*roots.bookkeeping, *caches]
    staying += program_roots(roots.bookkeeping)
    # A walk passes over what the collector does not track, unless that is what it looks for.
    classes = {type(value) for blocker in blockers for value in blocker.objects}
    finders = [TypeMatcher(tuple(cls for cls in classes if not can_be_tracked(cls)))]
    walker = Walker(finders, Reach.EVERYTHING, limit, [*barriers, *errors])
    walked = walker.walk([value for root in staying for value in root.values])
    names = {id(value): root.name for root in reversed(staying) for value in root.values}

    def first_held(blocker: Blocker) -> list[Any]:
        """Lists the first of the blocker's objects that stays, if any does."""
        return [value for value in blocker.objects if id(value) in walked.seen or id(value) in names][:1]

    held = [first_held(blocker) for blocker in blockers]
    ancestry = Ancestry(walked, [value for values in held for value in values])
    obstacles = []
    unheld_ids = set[int]()
    for blocker, values in zip(blockers, held, strict=True):
        if values:
            chain = ancestry.chain(values[0])
            root_name = names.get(id(chain[0]), "…")
            obstacles.append(Obstacle(blocker.description, format_path(root_name, chain, walked.links)))
        elif blocker.is_certain or walker.ran_out:
            obstacles.append(Obstacle(blocker.description, "", blocker.last_holder, blocker.remedy))
        else:
            unheld_ids.update(map(id, blocker.objects))

    def holds_a_blocker(root: Root) -> bool:
        walker = Walker(finders, Reach.EVERYTHING, limit, [*barriers, *roots.hosts])
        walker.close(walked.seen)
        return not unheld_ids.isdisjoint({*walker.walk(root.values).seen, *map(id, root.values)})

    last_holders = filter(holds_a_blocker, leftovers) if unheld_ids and not obstacles else ()
    return Holders(obstacles, [(root.kind, root.name) for root in last_holders])
