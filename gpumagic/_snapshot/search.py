"""The search for holders that the quick walk missed. It runs only while bytes are left unexplained."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import compress
from operator import not_
from types import CellType
from typing import Any

from gpumagic._heap.objects import all_objects, ids_in_object_arrays, listed_instances, program_roots, tracked_instances
from gpumagic._heap.roots import Root, Roots
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import Span
from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.holders import GARBAGE, NATIVE, name_holder
from gpumagic._snapshot.ownership import Holding, Ownership, Stage, named_by_largest
from gpumagic._snapshot.paths import Ancestry
from gpumagic._snapshot.references import garbage_of_errors, held_by_others, in_native_cycles
from gpumagic._snapshot.walk import Reach, Walker, WalkResult, inspect

_NEGLIGIBLE = 2**16
_NEVER_NEGLIGIBLE = 2**23
_USUAL_WORKSPACES = 2  # the cell's thread's and autograd's
QUICK_SHARE = 10


def _is_unexplained(ownership: Ownership) -> bool:
    live = sum(pool.live_bytes for pool in ownership.pools.values())
    unnamed = sum(max(0, ownership.unnamed_bytes(pool)) for pool in ownership.pools.values())
    return unnamed >= max(_NEGLIGIBLE, min(live // 200, _NEVER_NEGLIGIBLE))


def _has_doubtful_workspaces(ownership: Ownership, workspaces: set[AllocationId]) -> bool:
    """Says whether to look for hidden tensors of a workspace's size: once, and if the blocks are many or matter."""
    if workspaces <= ownership.runtime.known_workspaces:
        return False
    sizes = [ownership.allocations.sizes[allocation] for allocation in workspaces]
    live = sum(pool.live_bytes for pool in ownership.pools.values())
    return sum(size >= _NEVER_NEGLIGIBLE for size in sizes) > _USUAL_WORKSPACES or sum(sizes) * 10 > live


def _workspaces(ownership: Ownership) -> set[AllocationId]:
    return {allocation for pool in ownership.pools.values() for allocation in ownership.workspaces(pool)}


def may_have_hidden_holders(ownership: Ownership) -> bool:
    """Says whether some memory may belong to a holder that the search has not found, such as garbage."""
    doubtful = bool(ownership.uncounted) or _has_doubtful_workspaces(ownership, _workspaces(ownership))
    return doubtful or _is_unexplained(ownership)


class Depth(Enum):
    """How far a search for owners may go."""

    QUICK = auto()  # through little of the large host data, since every cell may have to wait for it
    VARIABLES = auto()  # through all that the variables lead to
    WHOLE_HEAP = auto()


def search_for_owners(runtime: Runtime, roots: Roots, depth: Depth) -> Ownership:
    """Finds the owner of each allocation, going only as far as unexplained memory makes necessary."""
    ownership = Ownership(runtime, roots, may_list_heap=depth is not Depth.QUICK)
    whole_heap = depth is Depth.WHOLE_HEAP
    workspaces = _workspaces(ownership)
    # Without counters, nothing shows whether any bytes are left to find.
    doubtful = whole_heap and (bool(ownership.uncounted) or _has_doubtful_workspaces(ownership, workspaces))
    if doubtful or _is_unexplained(ownership):
        walker = ownership.walker(Reach.USER_CODE, skips_host_data=True)
        _search_user_code(ownership, walker)
        if walker.passed_over and (doubtful or _is_unexplained(ownership)):
            share = QUICK_SHARE if depth is Depth.QUICK else 1
            _search_user_code(ownership, ownership.walker(Reach.USER_CODE, share=share))
    if whole_heap and (doubtful or _is_unexplained(ownership)):
        _search_heap(ownership)
        if not ownership.threads:
            ownership.runtime.known_workspaces = set(workspaces - ownership.owners.keys())
    return ownership


def _unowned(ownership: Ownership, spans: Sequence[Span]) -> list[Span]:
    placed = zip(spans, ownership.allocations.ids_of_spans(spans), strict=True)
    return [span for span, allocation in placed if allocation not in ownership.owners]


def _search_user_code(ownership: Ownership, walker: Walker) -> None:
    count = len(ownership.holdings)
    for holding in ownership.walk_roots(walker, Stage.USER_CODE):
        spans = _unowned(ownership, holding.spans)
        if spans:
            if holding.root.kind == Kind.VARIABLE:
                holding.root = named_by_largest(holding.root, holding.walked, spans, ownership.libraries)
            ownership.holdings.append(replace(holding, spans=spans))
    if len(ownership.holdings) > count:
        ownership.assign_owners()


def spans_of_arrays(ownership: Ownership, objects: list[Any]) -> list[Span]:
    """Finds the memory of all arrays among these objects. A bare pointer counts only where no array has its memory."""
    arrays = tracked_instances([cls for library in ownership.libraries for cls in library.array_types], objects)
    spans = []
    for library in ownership.libraries:
        found = inspect(library, tracked_instances(library.array_types, arrays), thorough=False).spans
        whole = [span for span in found if not issubclass(type(span.array), library.naming.handle_types)]
        taken = {span.address for span in whole}
        spans += [*whole, *(span for span in found if span.address not in taken)]
    return spans


def listed_arrays(ownership: Ownership) -> list[Any]:
    return listed_instances([cls for library in ownership.libraries for cls in library.array_types])


def _unowned_arrays(ownership: Ownership, objects: list[Any]) -> list[Any]:
    """Lists the arrays whose memory has no owner yet."""
    return [span.array for span in _unowned(ownership, spans_of_arrays(ownership, objects))]


def _old_errors_explain_all(ownership: Ownership) -> bool:
    """Says whether earlier errors' frames hold all that is unexplained, and if so records them as garbage.

    They are the usual garbage, and can be shown to be so without a walk of the heap.
    """
    dead = garbage_of_errors(ownership.libraries, partial(ownership.walker, Reach.USER_CODE))
    arrays = _unowned_arrays(ownership, dead)
    if not arrays:
        return False
    walked = ownership.walker(Reach.USER_CODE).walk(arrays)
    spans = _unowned(ownership, walked.spans)
    ownership.holdings.append(Holding(replace(GARBAGE, values=arrays), walked, spans, Stage.GARBAGE))
    ownership.assign_owners()
    if not may_have_hidden_holders(ownership):
        return True
    ownership.holdings.pop()
    ownership.assign_owners()
    return False


def _search_heap(ownership: Ownership) -> None:
    wanted: set[int] = set()
    # Beside a working thread, an array that no root reaches may be one that is being made or freed.
    if not ownership.threads:
        # Only ids are kept, because a reference of ours would make garbage look alive.
        wanted = set(map(id, _unowned_arrays(ownership, listed_arrays(ownership))))
        if not wanted or _old_errors_explain_all(ownership):
            return
    roots = [*ownership.roots.entries, *program_roots(ownership.roots.bookkeeping)]
    for reach in (Reach.MODULES, Reach.EVERYTHING):
        walker = ownership.walker(reach)
        walked = walker.walk([value for root in roots for value in root.values], until=wanted)
        if wanted <= walked.seen:
            break
    ownership.holdings += holdings_by_root(roots, walked, _unowned(ownership, walked.spans), ownership.libraries)
    ownership.ran_out |= walker.ran_out
    ownership.assign_owners()
    if not walker.ran_out and not wanted <= walked.seen:
        _search_unreached(ownership, walked.seen | set(map(id, ownership.roots.bookkeeping)))
        ownership.assign_owners()


def holdings_by_root(
    roots: Sequence[Root], walked: WalkResult, spans: Sequence[Span], libraries: Sequence[Library]
) -> Iterator[Holding]:
    """Splits one walk from many roots by where each chain starts. Each global of a module is a root."""
    by_value = {id(value): root for root in reversed(roots) for value in root.values}
    ancestry = Ancestry(walked, (span.array for span in spans))
    groups: dict[tuple[int, ...], list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: -span.size):
        chain = ancestry.chain(span.array)
        root = by_value.get(id(chain[0]))
        if root:
            length = 2 if root.kind == Kind.MODULE else 1
            groups[tuple(map(id, chain[:length]))].append(span)
    for group in groups.values():
        chain = ancestry.chain(group[0].array)
        named = name_holder(by_value[id(chain[0])], chain, walked.links, libraries)
        yield Holding(named, walked, group, Stage.MODULES)


def unreached_objects(reached: set[int]) -> list[Any]:
    """Lists the objects in the heap whose ids are not in `reached`.

    It adds to `reached` what this search itself has in hand, which Python does not show to be held either.
    """
    objects = all_objects()
    # The iterators get no names, which would keep the list of all objects alive.
    objects = list(compress(objects, map(not_, map(reached.__contains__, map(id, objects)))))
    reached.update(map(id, tracked_instances([Ownership, Walker, WalkResult], objects)))
    return objects


def held_natively(ownership: Ownership, unreached: list[Any], holders: Sequence[object] = ()) -> list[Any]:
    found = held_by_others(ownership.libraries, unreached, holders, ids_in_object_arrays([*unreached, *holders]))
    # A cell with no visible holder is a variable of a running function.
    return [value for value in found if type(value) is not CellType]


def walk_unreached(ownership: Ownership, values: Sequence[object], reached: set[int]) -> WalkResult | None:
    """Walks from these values through all that is not in `reached`. Gives None if it could not finish."""
    walker = ownership.walker(Reach.EVERYTHING)
    walker.close(reached)
    walked = walker.walk(values)
    return None if walker.ran_out else walked


def _search_unreached(ownership: Ownership, reached: set[int]) -> None:
    """Records what no root reaches as garbage, unless native code has a reference that Python cannot see."""
    unreached = unreached_objects(reached)
    anchors = held_natively(ownership, unreached) + in_native_cycles(ownership.libraries, unreached)
    alive = walk_unreached(ownership, anchors, reached)
    if alive is None:
        ownership.ran_out = True
        return
    dead = [array for array in _unowned_arrays(ownership, unreached) if id(array) not in alive.seen]
    garbage = walk_unreached(ownership, dead, reached | alive.seen)
    for root, walked, stage in ((GARBAGE, garbage, Stage.GARBAGE), (NATIVE, alive, Stage.NATIVE)):
        if not walked:
            continue
        spans = _unowned(ownership, walked.spans)
        if spans:
            ownership.holdings.append(Holding(replace(root, values=walked.levels[0]), walked, spans, stage))
