"""The ledger's rows for variables and hidden holders."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import compress, groupby, islice, repeat
from operator import attrgetter, eq, ge, sub

from gpumagic._heap.roots import Root, least_worth_dropping
from gpumagic._libraries.protocol import Link, Span
from gpumagic._measure.chains import Ancestry
from gpumagic._measure.holders import GARBAGE, NATIVE, local_in
from gpumagic._measure.paths import spell, type_name
from gpumagic._measure.places import Place
from gpumagic._measure.survey import Holding, Survey
from gpumagic._records.ledger import MOST_ITEMS, MOST_MENTIONS, Item, Kind, Role, RoleBytes, Row
from gpumagic._records.messages import NOTHING, Code, Message

_WASTE_WORTH_TELLING = 2**20
_BLOCK = 512  # pools round up to this, which is not a view's doing

RowKey = tuple[Kind, str]  # kind and name


def _referrers(survey: Survey) -> dict[int, list[Holding]]:
    """For each variable's value, the holdings whose walk stopped at it."""
    referrers = defaultdict(list)
    for holding in survey.holdings:
        for border in holding.territory.borders:
            referrers[border].append(holding)
    return referrers


def _owned_by(holdings: Sequence[Holding]) -> frozenset[Place]:
    return holdings[0].owned if len(holdings) == 1 else frozenset().union(*(one.owned for one in holdings))


def holder_rows(survey: Survey, ordinal: int, with_paths: bool) -> Iterator[tuple[Row, frozenset[Place]]]:
    """Each row, with the places of the allocations that it counts."""
    groups: dict[RowKey, list[Holding]] = defaultdict(list)
    for holding in survey.holdings:
        if holding.owned:
            groups[holding.root.kind, holding.root.name].append(holding)
    referrers = _referrers(survey)
    for holdings in groups.values():
        if places := survey.allocations.those_on(ordinal, _owned_by(holdings)):
            yield _RowWriter(survey, holdings, places).row(referrers, with_paths), places
    yield from (carried.rows[ordinal] for carried in survey.carried.values() if ordinal in carried.rows)


class _RowWriter:
    def __init__(self, survey: Survey, holdings: Sequence[Holding], places: frozenset[Place]) -> None:
        self._survey, self._first, self._root = survey, holdings[0], holdings[0].root
        self._spans: dict[Place, Span] = {}
        if len(holdings) == 1 and len(places) == len(self._first.nearest):
            self._spans = self._first.nearest
        else:
            for holding in holdings:
                mine = holding.owned & places
                self._spans.update(compress(holding.nearest.items(), map(mine.__contains__, holding.nearest)))
        self._sizes = survey.allocations.sizes
        self._sizes_in_order = list(map(self._sizes.__getitem__, self._spans))
        self._size = sum(self._sizes_in_order)

    def row(self, referrers: dict[int, list[Holding]], with_paths: bool) -> Row:
        root = self._root
        items = self._items() if with_paths or root.kind == Kind.TRACEBACK else []
        roles = self._roles()
        detail, advice = self._describe(roles)
        if root.kind == Kind.TRACEBACK:
            detail = Message(Code.LOCALS, paths=tuple(dict.fromkeys(item.path for item in items[:MOST_ITEMS]))[:3])
        elif root.kind == Kind.GARBAGE:
            detail = root.detail
        return Row(
            "variable" if root.kind == Kind.VARIABLE else "hidden",
            root.kind,
            root.name,
            self._size,
            detail,
            advice_for(self._survey, root, self._size) or advice,
            also_held_by=self._other_holders(referrers),
            items=tuple(items),
            roles=roles,
        )

    def _describe_array(self, array: object) -> str:
        library = self._survey.library_of(array)
        return library.describe(array) if library else type_name(array)

    def _roles(self) -> tuple[RoleBytes, ...]:
        survey, value = self._survey, self._root.values[0]
        roles = list(map(attrgetter("role"), self._spans.values()))
        sizes = dict.fromkeys(roles, self._size)
        if len(sizes) > 1:
            sizes = {role: sum(compress(self._sizes_in_order, map(eq, roles, repeat(role)))) for role in sizes}
        rest = Role.ITSELF if survey.library_of(value) else survey.role_of(value)[1]
        if not any(sizes) and (self._root.kind != Kind.VARIABLE or rest in (Role.ITSELF, Role.OTHER)):
            return ()
        return tuple(RoleBytes(role or rest, size) for role, size in sizes.items())

    def _describe(self, roles: Sequence[RoleBytes]) -> tuple[Message, Message]:
        """The detail, and the advice that follows from what the arrays are."""
        survey, root, value = self._survey, self._root, self._root.values[0]
        example = next(iter(self._spans.values())).array
        library, count = survey.library_of(example), len(self._first.nearest)
        contents = Message(Code.ARRAYS, count=count, library=library.name if library else "")
        if root.kind not in (Kind.VARIABLE, Kind.OUTPUT):
            what = self._describe_array(example) if count == 1 else contents
        elif survey.library_of(value):
            what = self._describe_array(value)
        else:
            what = type_name(value) if roles else Message(Code.CONTAINER, cls=type_name(value), contents=contents)
        detail = partial(
            Message,
            Code.HOLDER,
            what=what,
            where=survey.with_tidy_path(root.detail),
            roles=() if len(self._spans) == 1 and example is value else roles,
            elsewhere=self._counted_elsewhere(),
        )
        if any(one.role == Role.AUTOGRAD_GRAPH and one.size_bytes * 2 > self._size for one in roles):
            return detail(), Message(Code.DETACH)
        waste, visible = self._waste_of_views()
        if library and waste > max(_WASTE_WORTH_TELLING, self._size // 2):
            return detail(view_bytes=visible), Message(Code.COPY_VIEW, method=library.copy_method)
        return detail(), NOTHING

    def _waste_of_views(self) -> tuple[int, int]:
        waste = visible = 0
        survey = self._survey
        shown_by = partial(map, attrgetter("visible"), self._spans.values())
        if self._size > len(self._spans) * _BLOCK and sum(shown_by()) * 2 < self._size:
            unseen = map(sub, self._sizes_in_order, shown_by())
            for place in compress(self._spans, map(ge, unseen, repeat(_BLOCK))):
                shown = sum(holding.visible[place] for holding in survey.holders_of([place]))
                if shown * 2 < self._sizes[place]:
                    waste += self._sizes[place] - shown
                    visible += survey.owners[place].visible[place]
        return waste, visible

    def _counted_elsewhere(self) -> tuple[int, Sequence[str]] | None:
        """How much more it holds, and the rows that count that."""
        survey, lent = self._survey, self._first.lent
        if (size := survey.allocations.size_of(lent)) * 100 < self._size or not lent:
            return None
        return size, tuple(dict.fromkeys(survey.owners[place].root.name for place in lent))

    def _shared(self) -> Set[Place]:
        return self._spans.keys() & self._survey.shared.keys()

    def _largest(self) -> list[Place]:
        sizes, indices = self._sizes_in_order, []
        for size, equals in groupby(heapq.nlargest(MOST_ITEMS, sizes)):
            index = -1
            for _ in equals:
                indices.append(index := sizes.index(size, index + 1))
        places = list(islice(self._spans, max(indices) + 1))
        return [places[index] for index in indices]

    def _other_holders(self, referrers: dict[int, list[Holding]]) -> tuple[str, ...]:
        found = {id(one): one for one in self._survey.holders_of(sorted(self._shared()))}
        pending = [self._first, *found.values()]
        while pending and len(found) <= MOST_MENTIONS:
            root = pending.pop().root
            for holding in referrers.get(id(root.values[0]), ()) if root.kind == Kind.VARIABLE else ():
                if id(holding) not in found:
                    found[id(holding)] = holding
                    pending.append(holding)
        names = dict.fromkeys(holding.root.name for holding in found.values())
        return tuple(name for name in names if name != self._root.name)[:MOST_MENTIONS]

    def _items(self) -> list[Item]:
        owners, largest = self._survey.owners, self._largest()
        paths: dict[Place, str] = {}
        for holding in {id(owners[place]): owners[place] for place in largest}.values():
            places = [place for place in largest if owners[place] is holding]
            arrays = [self._spans[place].array for place in places]
            ancestry = Ancestry(holding.territory, arrays)
            for place, array in zip(places, arrays, strict=True):
                paths[place] = path_along(self._survey, holding.root, ancestry.chain(array), ancestry.links)
        items = [Item(paths[one], self._sizes[one], self._describe_array(self._spans[one].array)) for one in largest]
        if rest := len(self._spans) - len(largest):
            items.append(Item(f"{rest:,} more", self._size - sum(item.size_bytes for item in items)))
        return items


def advice_for(survey: Survey, root: Root, size: int) -> Message:
    is_kept = size < least_worth_dropping(root.kind)
    return Message(Code.RESET_KEEPS_SMALL_OUTPUTS) if is_kept else survey.with_tidy_path(root.advice)


def path_along(survey: Survey, root: Root, chain: Sequence[object], links: Mapping[int, Link]) -> str:
    if root.kind == Kind.TRACEBACK and (local := local_in(chain)):
        return local
    starts = set(map(id, root.values))
    if (start := next((index for index, link in enumerate(chain) if id(link) in starts), None)) is None:
        return f"{root.name} …"
    is_named = root.kind not in (GARBAGE.kind, NATIVE.kind)
    return survey.tidy(spell(root.name if is_named else f"<{type_name(chain[start])}>", chain[start:], links))
