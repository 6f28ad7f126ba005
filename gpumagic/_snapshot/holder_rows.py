"""The ledger's rows for variables and hidden holders."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cached_property, partial
from itertools import compress, groupby, islice, repeat
from operator import attrgetter, eq, ge, sub

from gpumagic._heap.roots import Root, least_worth_dropping
from gpumagic._libraries.readings import Link, Span
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.ledger import MOST_ITEMS, MOST_MENTIONS, Item, RoleBytes, Row
from gpumagic._records.messages import NOTHING, Message
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.holders import GARBAGE, NATIVE, local_in
from gpumagic._snapshot.ownership import Holding, Ownership
from gpumagic._snapshot.paths import Ancestry, format_path, tidy, type_name
from gpumagic._wording import row_advice, row_details

_WASTE_WORTH_TELLING = 2**20
_BLOCK = 512  # pools round up to this, which is not a view's doing

_UP_TO_AN_ITEM = re.compile(r"\w+(?:\[\d+\])*(?:\.\w+(?:\[\d+\](?=\.))?)+")  # `net[1].seen` of `net[1].seen[4]`

RowKey = tuple[Kind, str]  # kind and name
# Whether a row, with this size and these allocations, is to have its access paths. They are half of a snapshot's time.
WantsPaths = Callable[[RowKey, int, frozenset[AllocationId]], bool]


def all_paths(*row: object) -> bool:
    return True


def no_paths(*row: object) -> bool:
    return False


def _referrers(ownership: Ownership) -> dict[int, list[Holding]]:
    """Lists the holdings whose walk stopped at each variable's value, by that value's id."""
    referrers = defaultdict(list)
    for holding in ownership.holdings:
        for border in holding.walked.stopped_at:
            referrers[border].append(holding)
    return referrers


def _owned_by(holdings: Sequence[Holding]) -> frozenset[AllocationId]:
    if len(holdings) == 1:
        return holdings[0].owned
    return frozenset().union(*(holding.owned for holding in holdings))


def holder_rows(
    ownership: Ownership, ordinal: int, wants_paths: WantsPaths
) -> Iterator[tuple[Row, frozenset[AllocationId]]]:
    """Gives each holder's row, with the ids of the allocations that it counts."""
    groups: dict[RowKey, list[Holding]] = defaultdict(list)
    for holding in ownership.holdings:
        if holding.owned:
            groups[holding.root.kind, holding.root.name].append(holding)
    referrers = _referrers(ownership)
    for key, holdings in groups.items():
        ids = ownership.allocations.those_on(ordinal, _owned_by(holdings))
        if ids:
            writer = _RowWriter(ownership, holdings, ids)
            yield writer.row(referrers, wants_paths(key, writer.size, ids)), ids


class _RowWriter:
    def __init__(self, ownership: Ownership, holdings: Sequence[Holding], ids: frozenset[AllocationId]) -> None:
        self._ownership = ownership
        self._first = holdings[0]
        self._root = holdings[0].root
        self._spans: dict[AllocationId, Span] = {}
        if len(holdings) == 1 and len(ids) == len(self._first.first_spans):
            self._spans = self._first.first_spans
        else:
            for holding in holdings:
                mine = holding.owned & ids
                self._spans.update(compress(holding.first_spans.items(), map(mine.__contains__, holding.first_spans)))
        self._sizes = ownership.allocations.sizes
        self._sizes_in_order = list(map(self._sizes.__getitem__, self._spans))
        self.size = sum(self._sizes_in_order)

    def row(self, referrers: dict[int, list[Holding]], with_paths: bool) -> Row:
        root = self._root
        items = self._items() if with_paths or root.kind == Kind.TRACEBACK else []
        roles = self._roles()
        detail, advice = self._describe(roles, with_paths)
        if root.kind == Kind.TRACEBACK:
            paths = tuple(dict.fromkeys(item.path for item in items[:MOST_ITEMS]))
            detail = row_details.local_variables(paths=paths[:3])
        elif root.kind == Kind.GARBAGE:
            detail = root.detail
        return Row(
            "variable" if root.kind == Kind.VARIABLE else "hidden",
            root.kind,
            root.name,
            self.size,
            detail,
            advice_for(self._ownership, root, self.size) or advice,
            also_held_by=self._other_holders(referrers),
            items=tuple(items),
            roles=roles,
        )

    def _describe_array(self, array: object) -> str:
        library = self._ownership.library_of(array)
        return library.describe(array) if library else type_name(array)

    def _roles(self) -> tuple[RoleBytes, ...]:
        ownership = self._ownership
        value = self._root.values[0]
        roles = list(map(attrgetter("role"), self._spans.values()))
        if not all(roles) and self._buffers:
            buffers = self._buffers
            roles = [Role.BUFFERS if id(span.array) in buffers else span.role for span in self._spans.values()]
        sizes = dict.fromkeys(roles, self.size)
        if len(sizes) > 1:
            sizes = {role: sum(compress(self._sizes_in_order, map(eq, roles, repeat(role)))) for role in sizes}
        rest = Role.ITSELF if ownership.library_of(value) else ownership.role_of(value)[1]
        if not any(sizes) and (self._root.kind != Kind.VARIABLE or rest in (Role.ITSELF, Role.OTHER)):
            return ()
        return tuple(RoleBytes(role or rest, size) for role, size in sizes.items())

    @cached_property
    def _buffers(self) -> set[int]:
        value = self._root.values[0]
        for training in filter(None, (library.training for library in self._ownership.libraries)):
            if issubclass(type(value), training.module_type):
                return set(map(id, training.contents_of(value)[Role.BUFFERS]))
        return set()

    def _largest_attribute(self, roles: Sequence[RoleBytes]) -> str:
        """Says where the largest of the arrays with no role is, if those are much of the row."""
        other = sum(share.size_bytes for share in roles if share.role == Role.OTHER) if roles else self.size
        if self._root.kind != Kind.VARIABLE or other < max(_WASTE_WORTH_TELLING, self.size // 10):
            return ""
        without_role = (
            allocation
            for allocation, span in self._spans.items()
            if not span.role and id(span.array) not in self._buffers
        )
        largest = max(without_role, key=self._sizes.__getitem__)
        array = self._spans[largest].array
        if array is self._root.values[0]:
            return ""
        path = path_in(self._ownership, self._ownership.owners[largest], array)
        match = _UP_TO_AN_ITEM.match(path)
        return match[0] if match else ""

    def _describe(self, roles: Sequence[RoleBytes], with_paths: bool) -> tuple[Message, Message]:
        """Gives the detail, and the advice that follows from what the arrays are."""
        ownership = self._ownership
        root = self._root
        value = root.values[0]
        example = next(iter(self._spans.values())).array
        library = ownership.library_of(example)
        count = len(self._first.first_spans)
        contents = row_details.arrays(count=count, library=library.name if library else "")
        if root.kind not in (Kind.VARIABLE, Kind.OUTPUT):
            what = self._describe_array(example) if count == 1 else contents
        elif ownership.library_of(value):
            what = self._describe_array(value)
        elif roles:
            what = type_name(value)
        else:
            what = row_details.container(cls=type_name(value), contents=contents)
        detail = partial(
            row_details.holder,
            what=what,
            where=root.detail,
            roles=() if len(self._spans) == 1 and example is value else roles,
            elsewhere=self._counted_elsewhere(),
            largest=self._largest_attribute(roles) if with_paths else "",
        )
        if any(share.role == Role.AUTOGRAD_GRAPH and share.size_bytes * 2 > self.size for share in roles):
            # A loss is one number. What keeps a graph through a large tensor is a model's output.
            is_loss = all(span.visible <= _BLOCK for span in self._first.spans if not span.role)
            return detail(), row_advice.DETACH if is_loss else row_advice.NO_GRAD
        waste, visible = self._waste_of_views()
        if library and waste > max(_WASTE_WORTH_TELLING, self.size // 2):
            return detail(view_bytes=visible), row_advice.copy_view(method=library.naming.copy_method)
        return detail(), NOTHING

    def _waste_of_views(self) -> tuple[int, int]:
        waste = visible = 0
        ownership = self._ownership
        shown_by = partial(map, attrgetter("visible"), self._spans.values())
        if self.size > len(self._spans) * _BLOCK and sum(shown_by()) * 2 < self.size:
            unseen = map(sub, self._sizes_in_order, shown_by())
            for allocation in compress(self._spans, map(ge, unseen, repeat(_BLOCK))):
                shown = sum(holding.visible[allocation] for holding in ownership.holders_of([allocation]))
                if shown * 2 < self._sizes[allocation]:
                    waste += self._sizes[allocation] - shown
                    visible += ownership.owners[allocation].visible[allocation]
        return waste, visible

    def _counted_elsewhere(self) -> tuple[int, Sequence[str]] | None:
        """Says how much more the root holds, and which rows count that."""
        ownership = self._ownership
        owned_elsewhere = self._first.owned_elsewhere
        size = ownership.allocations.size_of(owned_elsewhere)
        if size * 100 < self.size or not owned_elsewhere:
            return None
        return size, tuple(dict.fromkeys(ownership.owners[allocation].root.name for allocation in owned_elsewhere))

    def _shared(self) -> Set[AllocationId]:
        return self._spans.keys() & self._ownership.shared.keys()

    def _largest(self) -> list[AllocationId]:
        sizes = self._sizes_in_order
        indices = []
        for size, equals in groupby(heapq.nlargest(MOST_ITEMS, sizes)):
            index = -1
            for _ in equals:
                index = sizes.index(size, index + 1)
                indices.append(index)
        ids = list(islice(self._spans, max(indices) + 1))
        return [ids[index] for index in indices]

    def _other_holders(self, referrers: dict[int, list[Holding]]) -> tuple[str, ...]:
        found = {id(holding): holding for holding in self._ownership.holders_of(sorted(self._shared()))}
        pending = [self._first, *found.values()]
        while pending and len(found) <= MOST_MENTIONS:
            root = pending.pop().root
            if root.kind != Kind.VARIABLE:
                continue
            for holding in referrers.get(id(root.values[0]), ()):
                if id(holding) not in found:
                    found[id(holding)] = holding
                    pending.append(holding)
        names = dict.fromkeys(holding.root.name for holding in found.values())
        return tuple(name for name in names if name != self._root.name)[:MOST_MENTIONS]

    def _items(self) -> list[Item]:
        owners = self._ownership.owners
        largest = self._largest()
        paths: dict[AllocationId, str] = {}
        holdings = {id(owners[allocation]): owners[allocation] for allocation in largest}
        for holding in holdings.values():
            ids = [allocation for allocation in largest if owners[allocation] is holding]
            arrays = [self._spans[allocation].array for allocation in ids]
            ancestry = Ancestry(holding.walked, arrays)
            for allocation, array in zip(ids, arrays, strict=True):
                paths[allocation] = path_along(self._ownership, holding.root, ancestry.chain(array), ancestry.links)
        items = [
            Item(paths[allocation], self._sizes[allocation], self._describe_array(self._spans[allocation].array))
            for allocation in largest
        ]
        rest = len(self._spans) - len(largest)
        if rest:
            items.append(Item(f"{rest:,} more", self.size - sum(item.size_bytes for item in items)))
        return items


def advice_for(ownership: Ownership, root: Root, size: int) -> Message:
    is_kept = size < least_worth_dropping(root.kind)
    return row_advice.RESET_KEEPS_SMALL_OUTPUTS if is_kept else root.advice


def path_in(ownership: Ownership, holding: Holding, target: object) -> str:
    chain = Ancestry(holding.walked, [target]).chain(target)
    return path_along(ownership, holding.root, chain, holding.walked.links)


def path_along(ownership: Ownership, root: Root, chain: Sequence[object], links: Mapping[int, Link]) -> str:
    if root.kind == Kind.TRACEBACK:
        local = local_in(chain)
        if local:
            return local
    starts = set(map(id, root.values))
    start = next((index for index, step in enumerate(chain) if id(step) in starts), None)
    if start is None:
        return f"{root.name} …"
    is_named = root.kind not in (GARBAGE.kind, NATIVE.kind)
    name = root.name if is_named else f"<{type_name(chain[start])}>"
    path = format_path(name, chain[start:], links)
    return tidy(path, ownership.libraries)
