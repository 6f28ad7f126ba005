"""Finds every root that keeps some memory, and a chain of references from each."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain as concatenate
from types import ModuleType
from typing import Any, NamedTuple

from gpumagic._heap.objects import program_roots, tracked_instances
from gpumagic._heap.roots import Namespace, Root
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import Link, Span
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import readable_libraries
from gpumagic._records.explanations import Chain, Condition, Explanation
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.ledger import HOLDER_PARTS, size_of_rows
from gpumagic._records.messages import Message
from gpumagic._snapshot.allocations import AllocationId, id_of, ids_of
from gpumagic._snapshot.holder_rows import advice_for, path_along
from gpumagic._snapshot.holders import GARBAGE, NATIVE, name_holder
from gpumagic._snapshot.ownership import Ownership, Stage
from gpumagic._snapshot.parts import Position, holder_parts, positions_in
from gpumagic._snapshot.paths import Ancestry, all_chains
from gpumagic._snapshot.references import bookkeeping_of, held_by_others, ids_of_last_error
from gpumagic._snapshot.search import (
    held_natively,
    holdings_by_root,
    listed_arrays,
    spans_of_arrays,
    unreached_objects,
    walk_unreached,
)
from gpumagic._snapshot.take import raw_snapshot_of
from gpumagic._snapshot.walk import Reach, Walker, WalkResult, inspect
from gpumagic._wording import report_notes, row_advice, row_details

_CHAINS_PER_ROOT = 4
_CHAINS_FROM_MODULES = 20
_THOROUGH = 8  # times the usual limit, since a question is about one thing and the user waits for it


@dataclass
class _FoundChains:
    """What the search has found so far.

    It refers to no array or holder, so that their reference counts can be read once the `Ownership` lets go.
    """

    sizes: dict[AllocationId, int]
    chains: list[Chain] = field(default_factory=list)
    roots: dict[AllocationId, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    arrays: set[int] = field(default_factory=set)  # the ids of the arrays on that memory that were reached
    linked: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))  # children's ids by parent's
    modules: dict[int, Any] = field(default_factory=dict)  # the globals at which chains start, by id
    reached: set[int] = field(default_factory=set)  # the ids of all that the last walk from the modules saw
    in_doubt: set[AllocationId] = field(default_factory=set)  # those to which native code may refer as well
    has_strays: bool = False
    ran_out: bool = False

    def add(
        self, ownership: Ownership, root: Root, chain: list[Any], walked: WalkResult, ids: Set[AllocationId]
    ) -> None:
        named = name_holder(root, chain, walked.links, ownership.libraries)
        for allocation in ids:
            self.roots[allocation][named.name] = None
        size = sum(map(self.sizes.__getitem__, ids))
        detail = named.detail
        advice = advice_for(ownership, named, size)
        if _passes_through_graph(chain, walked.links):
            detail = row_details.SAVED_FOR_BACKWARD
            advice = row_advice.DETACH
        if len(ids) > 1:
            detail = row_details.and_more(count=len(ids) - 1, detail=detail)
        path = path_along(ownership, named, chain, walked.links)
        found = Chain(named.name, named.kind, path, size, detail, advice)
        if all((known.root, known.path) != (found.root, found.path) for known in self.chains):
            self.chains.append(found)


def _passes_through_graph(chain: list[Any], links: Mapping[int, Link]) -> bool:
    for step in chain:
        link = links.get(id(step))
        if link and link.role == Role.AUTOGRAD_GRAPH:
            return True
    return False


class Subject(NamedTuple):
    """The memory that `why` is asked about."""

    own: Set[AllocationId]
    # Kept through an autograd graph or a closure. A graph also reaches the weights, which are not meant.
    indirect: Set[AllocationId] = frozenset()
    positions: Mapping[AllocationId, Position] = {}
    ran_out: bool = False
    notes: Sequence[Message] = ()

    def __bool__(self) -> bool:
        return bool(self.own or self.indirect)


def memory_of(runtime: Runtime, namespace: Namespace, name: str, value: object) -> Subject:
    with runtime.looking():
        roots = namespace.roots()
        limit = runtime.settings.walk_limit * _THOROUGH
        libraries = readable_libraries(runtime).libraries
        start = vars(value) if type(value) is ModuleType else value
        barriers = [*roots.bookkeeping, *roots.hosts]
        data = Walker(libraries, Reach.DATA, limit, barriers, skips_host_data=True).walk([start])
        walker = Walker(libraries, Reach.USER_CODE, limit, barriers)
        everything = walker.walk([start])
        own = {id_of(span.address) for span in data.spans}
        indirect = {id_of(span.address) for span in everything.spans}
        if start is not value:
            name = f"{name}.__dict__"
        positions = {} if walker.library_of(value) else positions_in(name, everything, libraries)
        return Subject(own, indirect, positions, walker.ran_out, list(_notes_on_model(libraries, name, value)))


def _notes_on_model(libraries: Sequence[Library], name: str, value: object) -> Iterator[Message]:
    for library in libraries:
        if library.describer and library.training and issubclass(type(value), library.training.module_type):
            for path in library.describer.buffers_in_graphs(value)[:1]:
                yield report_notes.buffer_in_a_graph(path=name + path)


def explain_row(ownership: Ownership, name: str) -> Explanation | frozenset[AllocationId] | None:
    """Gives the allocations in a row of the ledger, or all that there is to say of a row that has none."""
    raw_snapshot = raw_snapshot_of(ownership, quick=True)
    wanted = name.casefold()
    held = []
    for ids_by_row in raw_snapshot.ids_by_row.values():
        held += [ids for (_, row_name), ids in ids_by_row.items() if row_name.casefold() == wanted]
    if held:
        return frozenset().union(*held)
    found = []
    for ledger in raw_snapshot.ledgers:
        found += [row for row in ledger.rows if row.name.casefold() == wanted]
    if found:
        notes = (report_notes.row_summary(detail=row.detail, advice=row.advice) for row in found)
        return Explanation(found[0].name, size_of_rows(found), notes=tuple(dict.fromkeys(notes)))
    return None


def likely_holders(ownership: Ownership, name: str) -> Explanation:
    """Lists what may still hold the memory of a variable that was deleted before any report saw it."""
    rows = [row for ledger in raw_snapshot_of(ownership).ledgers for row in ledger.rows]
    holders = [row for row in rows if row.part in HOLDER_PARTS]
    # A holder that the user does not know of is the likelier.
    holders.sort(key=lambda row: (row.part == "variable", -(row.size_bytes or 0)))
    chains = (Chain(row.name, row.kind, row.name, row.size_bytes or 0, row.detail, row.advice) for row in holders)
    cached = size_of_rows(row for row in rows if row.kind == Kind.CACHE)
    return Explanation(name, 0, tuple(chains), notes=(report_notes.deleted_unseen(cached=cached),))


def explain_memory(ownership: Ownership, namespace: Namespace, name: str, subject: Subject) -> Explanation:
    """Finds every root that keeps the subject's memory, and the chains from each.

    It takes a result of `search_for_owners`, with the collector still paused, and leaves it empty.
    """
    findings, objects = _search_users_roots(ownership, subject)
    in_host_ram = findings.sizes.keys() & ids_of(ownership.runtime.hosts())
    for reach in (Reach.MODULES, Reach.EVERYTHING):
        ownership.release_objects()
        if not findings.sizes or _nothing_else_refers(ownership, namespace, findings, objects):
            break
        ownership.rebind(namespace.roots())
        objects = _search_program(ownership, reach, findings, objects)
    else:
        ownership.release_objects()
        if not (findings.ran_out or ownership.threads or _nothing_else_refers(ownership, namespace, findings, objects)):
            objects.clear()
            _search_native(ownership, namespace, findings)
    sizes: Counter[tuple[str, ...]] = Counter()
    for allocation, size in findings.sizes.items():
        names = () if allocation in findings.in_doubt else tuple(findings.roots[allocation])
        sizes[names] += size
    conditions = tuple(Condition(size, roots) for roots, size in sizes.most_common() if roots)
    notes = list(subject.notes)
    if findings.ran_out or subject.ran_out:
        notes.append(report_notes.MORE_HOLDERS_POSSIBLE)
    if ownership.threads:
        notes.append(report_notes.not_read_beside_threads(threads=ownership.threads))
    if in_host_ram:
        notes.append(report_notes.is_offloaded(size=ownership.allocations.size_of(in_host_ram)))
    if findings.in_doubt:
        notes.append(report_notes.unseen_reference(size=ownership.allocations.size_of(findings.in_doubt)))
    parts = holder_parts(subject.positions, findings.sizes) if subject.positions and len(findings.sizes) > 1 else ()
    return Explanation(name, sizes.total(), tuple(findings.chains), conditions, tuple(notes), tuple(parts))


def _on_target(
    ownership: Ownership, spans: Sequence[Span], target: Set[AllocationId]
) -> dict[AllocationId, list[Span]]:
    found = defaultdict(list)
    for span, allocation in zip(spans, ownership.allocations.ids_of_spans(spans), strict=True):
        if allocation in target:
            found[allocation].append(span)
    return found


def _search_users_roots(ownership: Ownership, subject: Subject) -> tuple[_FoundChains, list[Any]]:
    known = ownership.allocations
    target = known.sizes.keys() & map(known.containing, subject.own)
    indirect = known.sizes.keys() & map(known.containing, subject.indirect)
    target |= {
        allocation
        for allocation in indirect
        if allocation not in ownership.owners or ownership.owners[allocation].stage > Stage.DATA
    }
    findings = _FoundChains({allocation: known.sizes[allocation] for allocation in target})
    walker = ownership.walker(Reach.USER_CODE, stop_at_variables=False, share=1 / _THOROUGH)
    objects: dict[int, Any] = {}
    entries = ownership.roots.entries if target else ()
    for root in entries:
        if root.kind == Kind.VARIABLE and walker.is_opaque(root.values[0]):
            continue
        walked = walker.walk(root.values)
        held = _on_target(ownership, walked.spans, target)
        if held:
            largest = held[max(held, key=known.sizes.__getitem__)]
            for chain in all_chains(walked, [span.array for span in largest], _CHAINS_PER_ROOT):
                findings.add(ownership, root, chain, walked, held.keys())
            objects.update((id(value), value) for value in concatenate.from_iterable(walked.levels))
            for key, link in walked.links.items():
                findings.linked[id(link.parent)].add(key)
    for holding in ownership.holdings:
        held_here = holding.owned & target
        if holding.root.kind not in (GARBAGE.kind, NATIVE.kind):
            # The search for owners goes further than these walks where it has to.
            held_here = held_here.difference(findings.roots) if walker.ran_out else frozenset()
        if held_here:
            array = holding.first_spans[next(iter(held_here))].array
            (chain,) = all_chains(holding.walked, [array], 1)
            findings.add(ownership, holding.root, chain, holding.walked, held_here)
    if target:
        # With the bases of views, which have no span in a walk, but which something else may hold.
        reached = _on_target(ownership, spans_of_arrays(ownership, list(objects.values())), target)
        findings.arrays.update(id(span.array) for spans in reached.values() for span in spans)
        findings.has_strays = _has_strays(ownership, target, objects)
        # Spelling the paths has made Python move some attributes into dicts that the walk did not see.
        objects.update((id(child), child) for child in gc.get_referents(*objects.values()) if type(child) is dict)
        for container in ownership.roots.bookkeeping:
            objects.pop(id(container), None)
    findings.ran_out = walker.ran_out
    return findings, list(objects.values())


def _has_strays(ownership: Ownership, target: Set[AllocationId], objects: Mapping[int, Any]) -> bool:
    """Says whether some array that the walks did not reach is on that memory."""
    if ownership.threads:
        return True
    for library in ownership.libraries:
        pools = [
            ownership.allocations.by_pool[key] for key, pool in ownership.pools.items() if pool.library == library.name
        ]
        if target <= set().union(*pools):
            arrays = tracked_instances(library.array_types, list(objects.values()))
            held = _on_target(ownership, inspect(library, arrays, thorough=False).spans, target)
            if len(held) != len(target):
                continue
            if library.references.are_all_users([span.array for spans in held.values() for span in spans]):
                return False
    others = [span for span in spans_of_arrays(ownership, listed_arrays(ownership)) if id(span.array) not in objects]
    return bool(_on_target(ownership, others, target))


def _nothing_else_refers(
    ownership: Ownership, namespace: Namespace, findings: _FoundChains, objects: list[Any]
) -> bool:
    """Says whether reference counts prove that the chains found are all, which spares the search of the heap."""
    if findings.has_strays or not objects:
        return False
    # The roots get no name, since they would add to the counts.
    errors = ids_of_last_error(namespace.roots().entries)
    holders = bookkeeping_of(namespace.roots())
    holders += findings.modules.values()
    level = [value for value in held_by_others(ownership.libraries, objects, holders) if id(value) not in errors]
    inside = {id(value): value for value in objects}
    reached = set(map(id, level))
    while level and reached.isdisjoint(findings.arrays):
        linked = concatenate.from_iterable(findings.linked.get(id(parent), ()) for parent in level)
        fresh = ({*map(id, gc.get_referents(*level)), *linked} & inside.keys()) - reached
        reached |= fresh
        level = [inside[key] for key in fresh]
    return reached.isdisjoint(findings.arrays)


def _search_program(ownership: Ownership, reach: Reach, findings: _FoundChains, objects: list[Any]) -> list[Any]:
    """Looks for chains from the modules and threads. Returns `objects`, with those on the chains that it found."""
    roots = program_roots(ownership.roots.bookkeeping)
    walker = ownership.walker(reach)
    # The sys module holds the last error, and the libraries their caches. Those have chains already.
    known = (root for root in ownership.roots.entries if root.kind in (Kind.TRACEBACK, Kind.FFT_PLANS))
    walker.close(id(value) for root in known for value in root.values)
    walked = walker.walk([value for root in roots for value in root.values])
    spans = list(concatenate.from_iterable(_on_target(ownership, walked.spans, findings.sizes.keys()).values()))
    by_value = {id(value): root for root in reversed(roots) for value in root.values}
    for holding in holdings_by_root(roots, walked, spans, ownership.libraries):
        ids = set(ownership.allocations.ids_of_spans(holding.spans))
        for chain in _from_roots(all_chains(walked, [holding.spans[0].array], _CHAINS_FROM_MODULES), by_value):
            findings.add(ownership, by_value[id(chain[0])], chain, walked, ids)
    findings.ran_out |= walker.ran_out
    findings.reached = walked.seen
    ancestry = Ancestry(walked, (span.array for span in spans))
    by_id = {id(value): value for value in objects}
    for chain in (ancestry.chain(span.array) for span in spans):
        if id(chain[0]) in by_value and by_value[id(chain[0])].kind == Kind.MODULE:
            findings.modules[id(chain[0])] = chain[0]
        by_id.update((id(step), step) for step in chain[1:])
    findings.arrays.update(id(span.array) for span in spans)
    findings.has_strays = _has_strays(ownership, findings.sizes.keys(), by_id)
    return list(by_id.values())


def _search_native(ownership: Ownership, namespace: Namespace, findings: _FoundChains) -> None:
    """Among all that no module or thread reaches, looks for references that no Python object accounts for."""
    roots = namespace.roots()
    bookkeeping = roots.bookkeeping
    errors = ids_of_last_error(roots.entries)
    # They would be references of that kind.
    del roots
    reached = findings.reached.union(map(id, bookkeeping))
    anchors = held_natively(ownership, unreached_objects(reached), bookkeeping)
    walked = walk_unreached(ownership, anchors, reached | errors)
    if walked:
        held = _on_target(ownership, walked.spans, findings.sizes.keys())
        findings.in_doubt = {allocation for allocation in held if NATIVE.name not in findings.roots[allocation]}


def _from_roots(chains: Sequence[list[Any]], roots: dict[int, Root]) -> Iterator[list[Any]]:
    return (
        chain
        for chain in chains
        if id(chain[0]) in roots and (len(chain) > 1 or roots[id(chain[0])].kind != Kind.MODULE)
    )
