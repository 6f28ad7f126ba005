"""The objects that would not survive a restart, and who holds them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from gpumagic._introspection import can_be_tracked
from gpumagic._libraries.cupy.state import State
from gpumagic._libraries.cupy.storage import Storage
from gpumagic._measure.chains import Ancestry
from gpumagic._measure.finder import Finder
from gpumagic._measure.heap import program_roots
from gpumagic._measure.machine import Machine
from gpumagic._measure.paths import spell
from gpumagic._measure.roots import Root, Roots
from gpumagic._measure.walk import Reach, Walker
from gpumagic._reclaim.moving.scan import Scan
from gpumagic._reclaim.plan import Request
from gpumagic._records.ledger import Kind

NAMELESS = "something that has no name"
_LIMIT_FACTOR = 20  # as for any search from the modules


class Suspect(NamedTuple):
    kind: str
    witnesses: Sequence[Any]  # it lives while any of these does
    is_certain: bool = False  # something holds it that no walk can see
    last_holder: str = NAMELESS  # what holds a certain one that no root reaches


def bound_suspects(scan: Scan, state: State, caches: Sequence[Any], *, only_addresses: bool = False) -> list[Suspect]:
    """The objects that have a handle or an address, apart from those that go with the caches."""
    freed = scan.freed_with(caches)
    return [
        Suspect(binding.description, [one], id(one) in scan.unseen)
        for one, binding in state.bound_objects(scan.find)
        if id(one) not in freed and (binding.has_address or not only_addresses)
    ]


def find_suspects(
    scan: Scan, storage: Storage, state: State, caches: Sequence[Any], ordinals: Collection[int]
) -> list[Suspect]:
    """Some may be garbage, or go with the reset."""
    return [*bound_suspects(scan, state, caches), *_memory_suspects(scan, storage, ordinals)]


def _memory_suspects(scan: Scan, storage: Storage, ordinals: Collection[int]) -> Iterator[Suspect]:
    arrays, pointers = scan.find([storage.array]), scan.find([storage.pointer])
    pointed_at = Counter(id(pointer.mem) for pointer in pointers)
    fixed = {}
    for memory in storage.memories(scan.find):
        if memory.ptr and memory.device_id in ordinals:
            if kind := storage.why_fixed(memory):
                fixed[id(memory)] = Suspect(kind, [memory])
            elif scan.references[id(memory)] > pointed_at[id(memory)] or id(memory) in scan.unseen:
                yield Suspect("a bare `Memory` object", [memory], is_certain=True)
    users = defaultdict(list)
    for array in arrays if fixed else ():
        users[id(storage.pointer_of(array))].append(array)
    for pointer in pointers if fixed else ():
        if suspect := fixed.get(id(pointer.mem)):
            fixed[id(pointer.mem)] = suspect._replace(witnesses=[*users[id(pointer)], pointer, *suspect.witnesses])
    yield from fixed.values()
    for array in scan.held_by_compiled_code(arrays):
        if (pointer := storage.pointer_of(array)) is not None and pointer.ptr and pointer.device_id in ordinals:
            yield Suspect("an array that was exported, as through DLPack", [array], is_certain=True)


class Holders(NamedTuple):
    obstacles: list[str]
    leftovers: list[Root]  # old outputs and the last traceback, which are all that holds some suspects


def find_holders(
    machine: Machine, roots: Roots, request: Request, suspects: Sequence[Suspect], caches: Sequence[Any]
) -> Holders:
    goes = {Kind.OUTPUT: not request.keep_outputs, Kind.TRACEBACK: not request.keep_traceback}
    leftovers = [root for root in roots.entries if goes.get(root.kind)]
    staying = [
        r for r in roots.entries if not (goes.get(r.kind) or (r.kind == Kind.VARIABLE and r.name in request.names))
    ]
    # The last error is a global of the sys module, and must not count as a reason to keep itself.
    errors = [value for root in leftovers if root.kind == Kind.TRACEBACK for value in root.values]
    limit, barriers = machine.settings.walk_limit * _LIMIT_FACTOR, [*roots.bookkeeping, *caches]
    staying += program_roots(roots.bookkeeping)
    # A walk passes over what the collector does not track, unless that is what it looks for.
    finders = [Finder(tuple({type(w) for one in suspects for w in one.witnesses if not can_be_tracked(type(w))}))]
    walker = Walker(finders, Reach.EVERYTHING, limit, [*barriers, *errors])
    territory = walker.walk([value for root in staying for value in root.values])
    names = {id(value): root.name for root in reversed(staying) for value in root.values}
    found = [
        (one, next((w for w in one.witnesses if id(w) in territory.seen or id(w) in names), None)) for one in suspects
    ]
    ancestry = Ancestry(territory, [witness for _, witness in found if witness is not None])
    obstacles, unheld = [], set[int]()
    for suspect, witness in found:
        if witness is not None:
            chain = ancestry.chain(witness)
            obstacles.append(f"`{spell(names.get(id(chain[0]), '…'), chain, territory.links)}` is {suspect.kind}")
        elif suspect.is_certain or walker.ran_out:
            obstacles.append(f"{suspect.last_holder} holds {suspect.kind}")
        else:
            unheld.update(map(id, suspect.witnesses))

    def holds_some(root: Root) -> bool:
        walker = Walker(finders, Reach.EVERYTHING, limit, [*barriers, *roots.hosts])
        walker.close(territory.seen)
        return not unheld.isdisjoint({*walker.walk(root.values).seen, *map(id, root.values)})

    return Holders(obstacles, list(filter(holds_some, leftovers)) if unheld and not obstacles else [])
