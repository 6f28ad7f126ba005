"""The ledger's rows for variables and hidden holders."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import compress, groupby, islice, repeat
from operator import attrgetter, eq, ge, sub

from gpumagic._libraries.protocol import AUTOGRAD_GRAPH, WEIGHTS, Link, Span
from gpumagic._measure.chains import Ancestry
from gpumagic._measure.holders import GARBAGE, NATIVE, local_in
from gpumagic._measure.paths import spell, type_name
from gpumagic._measure.places import Place
from gpumagic._measure.roots import KEEPS_SMALL_OUTPUTS, OUTPUT, TRACEBACK, VARIABLE, Root, least_worth_dropping
from gpumagic._measure.survey import Holding, Survey
from gpumagic._records.ledger import MOST_ITEMS, MOST_MENTIONS, Item, Row
from gpumagic._render.sizes import format_size

_WASTE_WORTH_TELLING = 2**20
_BLOCK = 512  # pools round up to this, which is not a view's doing

RowKey = tuple[str, str]  # kind and name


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
        items = self._items() if with_paths or root.kind == TRACEBACK else []
        detail, advice = self._describe()
        if root.kind == TRACEBACK:
            detail = ", ".join(list(dict.fromkeys(item.path for item in items[:MOST_ITEMS]))[:3])
        elif root.detail:
            detail = f"{self._survey.tidy(root.detail)}: {detail}" if root.kind != GARBAGE.kind else root.detail
        advice = self._survey.tidy(root.advice) or advice
        if self._size < least_worth_dropping(root.kind):
            advice = KEEPS_SMALL_OUTPUTS
        return Row(
            "variable" if root.kind == VARIABLE else "hidden",
            root.kind,
            root.name,
            self._size,
            detail,
            advice,
            also_held_by=self._other_holders(referrers),
            items=tuple(items),
        )

    def _describe_array(self, array: object) -> str:
        library = self._survey.library_of(array)
        return library.describe(array) if library else type_name(array)

    def _describe(self) -> tuple[str, str]:
        survey, root, value = self._survey, self._root, self._root.values[0]
        kinds = list(map(attrgetter("role"), self._spans.values()))
        roles = dict.fromkeys(kinds, self._size)
        if len(roles) > 1:
            roles = {role: sum(compress(self._sizes_in_order, map(eq, kinds, repeat(role)))) for role in roles}
        example = next(iter(self._spans.values())).array
        library = survey.library_of(example)
        count = len(self._first.nearest)
        contents = f"{count:,} {library.name if library else ''} array{'s' * (count != 1)}"
        other = "itself" if survey.library_of(value) else survey.role_of(value)[1]
        has_roles = any(roles) or (root.kind == VARIABLE and other not in ("itself", "other"))
        if root.kind in (VARIABLE, OUTPUT) and survey.library_of(value):
            detail = self._describe_array(value)
        elif root.kind in (VARIABLE, OUTPUT):
            detail = type_name(value) + ("" if has_roles else f" of {contents}")
        else:
            detail = self._describe_array(example) if count == 1 else contents
        if has_roles and not (len(self._spans) == 1 and example is value):
            parts = sorted(roles.items(), key=lambda part: (not part[0], part[0] != WEIGHTS, part[0]))
            told = [f"{role or other} {format_size(size)}" for role, size in parts if size * 1000 >= self._size]
            detail += f": {', '.join(told)}"
        detail += self._counted_elsewhere()
        if roles.get(AUTOGRAD_GRAPH, 0) * 2 > self._size:
            return detail, "keep `.item()` or `.detach()` to let the graph go"
        waste, visible = self._waste_of_views()
        if library and waste > max(_WASTE_WORTH_TELLING, self._size // 2):
            return (
                f"{detail}: a view of {format_size(visible)} keeps its whole base",
                f"use `{library.copy_method}`",
            )
        return detail, ""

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

    def _counted_elsewhere(self) -> str:
        survey, lent = self._survey, self._first.lent
        if not lent:
            return ""
        size = survey.allocations.size_of(lent)
        names = list(dict.fromkeys(survey.owners[place].root.name for place in lent))
        others = names[0] if len(names) == 1 else f"{len(names)} other names"
        return f"; {format_size(size)} more is counted under {others}" if size * 100 >= self._size else ""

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
            for holding in referrers.get(id(root.values[0]), ()) if root.kind == VARIABLE else ():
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


def path_along(survey: Survey, root: Root, chain: Sequence[object], links: Mapping[int, Link]) -> str:
    if root.kind == TRACEBACK and (local := local_in(chain)):
        return local
    starts = set(map(id, root.values))
    if (start := next((index for index, link in enumerate(chain) if id(link) in starts), None)) is None:
        return f"{root.name} …"
    is_named = root.kind not in (GARBAGE.kind, NATIVE.kind)
    return survey.tidy(spell(root.name if is_named else f"<{type_name(chain[start])}>", chain[start:], links))
