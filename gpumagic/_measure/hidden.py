"""The search for holders that the quick walk missed. It runs only while bytes are left unexplained."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from operator import not_
from typing import Any

from gpumagic._heap.objects import all_objects, held_from_outside, listed_objects, program_roots, tracked_instances
from gpumagic._heap.roots import Root, Roots
from gpumagic._libraries.protocol import Span
from gpumagic._measure.carried import Carried
from gpumagic._measure.chains import Ancestry
from gpumagic._measure.holders import GARBAGE, NATIVE, name_holder
from gpumagic._measure.machine import Machine
from gpumagic._measure.places import Place
from gpumagic._measure.survey import Holding, Survey, named_by_largest
from gpumagic._measure.walk import Reach, Territory, Walker, inspect
from gpumagic._records.ledger import Kind

_NEGLIGIBLE, _NEVER_NEGLIGIBLE = 2**16, 2**23
_USUAL_WORKSPACES = 2  # the cell's thread's and autograd's
HASTY_SHARE = 10


def _is_unexplained(survey: Survey) -> bool:
    live = sum(pool.live_bytes for pool in survey.pools.values())
    unnamed = sum(max(0, survey.unnamed_bytes(pool)) for pool in survey.pools.values())
    return unnamed >= max(_NEGLIGIBLE, min(live // 200, _NEVER_NEGLIGIBLE))


def _has_doubtful_workspaces(survey: Survey, workspaces: set[Place]) -> bool:
    """A hidden tensor can have a workspace's size. It is looked for once, if the blocks are many or matter."""
    if workspaces <= survey.machine.known_workspaces:
        return False
    sizes = [survey.allocations.sizes[place] for place in workspaces]
    live = sum(pool.live_bytes for pool in survey.pools.values())
    return sum(size >= _NEVER_NEGLIGIBLE for size in sizes) > _USUAL_WORKSPACES or sum(sizes) * 10 > live


def explained_survey(
    machine: Machine, roots: Roots, *, whole_heap: bool, carried: Mapping[str, Carried] = {}, hasty: bool = False
) -> Survey:
    """A `hasty` one, which every cell may have to wait for, looks through little of the large host data."""
    survey = Survey(machine, roots, carried)
    if survey.is_stale:
        return survey
    workspaces = {place for pool in survey.pools.values() for place in survey.workspaces(pool)}
    # Without counters, nothing shows whether any bytes are left to find.
    doubtful = whole_heap and (bool(survey.uncounted) or _has_doubtful_workspaces(survey, workspaces))
    if doubtful or _is_unexplained(survey):
        _search_user_code(survey, skimmer := survey.walker(Reach.USER_CODE, skims=True))
        if skimmer.passed_over and (doubtful or _is_unexplained(survey)):
            _search_user_code(survey, survey.walker(Reach.USER_CODE, share=HASTY_SHARE if hasty else 1))
    if whole_heap and (doubtful or _is_unexplained(survey)):
        _search_heap(survey)
        if not survey.threads:
            machine.known_workspaces = workspaces - survey.owners.keys()
    return survey


def _unowned(survey: Survey, spans: Sequence[Span]) -> list[Span]:
    placed = zip(spans, survey.allocations.place(spans), strict=True)
    return [span for span, place in placed if place not in survey.owners]


def _search_user_code(survey: Survey, walker: Walker) -> None:
    count = len(survey.holdings)
    for holding in survey.walk_roots(walker, stage=1):
        if spans := _unowned(survey, holding.spans):
            if holding.root.kind == Kind.VARIABLE:
                holding.root = named_by_largest(holding.root, holding.territory, spans)
            survey.holdings.append(replace(holding, spans=spans))
    if len(survey.holdings) > count:
        survey.settle()


def spans_of_arrays(survey: Survey, objects: list[Any]) -> list[Span]:
    """The memory of all arrays among these objects. A bare pointer counts only where no array has its memory."""
    arrays = tracked_instances([cls for library in survey.libraries for cls in library.array_types], objects)
    spans = []
    for library in survey.libraries:
        found = inspect(library, tracked_instances(library.array_types, arrays), thorough=False).spans
        whole = [span for span in found if not issubclass(type(span.array), library.handle_types)]
        taken = {span.address for span in whole}
        spans += [*whole, *(span for span in found if span.address not in taken)]
    return spans


def _strays(survey: Survey, objects: list[Any]) -> list[Any]:
    """The arrays whose memory has no owner yet."""
    return [span.array for span in _unowned(survey, spans_of_arrays(survey, objects))]


def _search_heap(survey: Survey) -> None:
    # Only ids are kept, because a reference of ours would make garbage look alive.
    # Beside a working thread, an array that no root reaches may be one that is being made or freed.
    wanted = set() if survey.threads else set(map(id, _strays(survey, listed_objects())))
    if not (wanted or survey.threads):
        return
    roots = [*survey.roots.entries, *program_roots(survey.roots.bookkeeping)]
    for reach in (Reach.MODULES, Reach.EVERYTHING):
        walker = survey.walker(reach)
        territory = walker.walk([value for root in roots for value in root.values], until=wanted)
        if wanted <= territory.seen:
            break
    survey.holdings += holdings_by_root(roots, territory, _unowned(survey, territory.spans))
    survey.ran_out |= walker.ran_out
    survey.settle()
    if not walker.ran_out and not wanted <= territory.seen:
        _search_unreached(survey, territory.seen | set(map(id, survey.roots.bookkeeping)))
        survey.settle()


def holdings_by_root(roots: Sequence[Root], territory: Territory, spans: Sequence[Span]) -> Iterator[Holding]:
    """Split one walk from many roots by where each chain starts. Each global of a module is a root."""
    by_value = {id(value): root for root in reversed(roots) for value in root.values}
    ancestry = Ancestry(territory, (span.array for span in spans))
    groups: dict[tuple[int, ...], list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: -span.size):
        chain = ancestry.chain(span.array)
        if root := by_value.get(id(chain[0])):
            groups[tuple(map(id, chain[: 2 if root.kind == Kind.MODULE else 1]))].append(span)
    for group in groups.values():
        chain = ancestry.chain(group[0].array)
        yield Holding(name_holder(by_value[id(chain[0])], chain, territory.links), territory, group, stage=2)


def _search_unreached(survey: Survey, reached: set[int]) -> None:
    """What no root reaches is garbage, unless native code has a reference that Python cannot see."""
    unreached = all_objects()
    unreached = list(compress(unreached, map(not_, map(reached.__contains__, map(id, unreached)))))
    anchors = held_from_outside(unreached)

    def walk(values: Sequence[object]) -> Territory:
        walker = Walker(survey.libraries, Reach.EVERYTHING, survey.machine.settings.walk_limit)
        walker.close(reached)
        return walker.walk(values)

    alive = walk(anchors)
    dead = [array for array in _strays(survey, unreached) if id(array) not in alive.seen]
    for root, values, territory in ((GARBAGE, dead, walk(dead)), (NATIVE, anchors, alive)):
        if spans := _unowned(survey, territory.spans):
            stage = 3 if root is GARBAGE else 4
            survey.holdings.append(Holding(replace(root, values=values), territory, spans, stage))
