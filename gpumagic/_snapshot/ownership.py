"""Ties what walks have found to allocations, and gives each allocation one owner."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import cached_property
from itertools import chain, filterfalse, islice
from operator import attrgetter

from gpumagic._device.protocols import CudaError
from gpumagic._heap.objects import all_instances
from gpumagic._heap.roots import Root, Roots
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import Layout, Pool, Span
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import count_of_other_threads, readable_libraries
from gpumagic._records.kinds import Kind, Role
from gpumagic._snapshot.allocations import AllocationId, Allocations, PoolKey, ids_of
from gpumagic._snapshot.counters import read_counters
from gpumagic._snapshot.holders import is_hidden_holder, name_holder
from gpumagic._snapshot.paths import Ancestry
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker, WalkResult
from gpumagic._wording import row_advice

HOST_RAM = "host RAM"


def host_side(ordinal: int) -> int:
    """Gives the number of the imaginary device on which what is offloaded from this one is counted as a pool."""
    return -2 - ordinal


class Stage(IntEnum):
    """The step of the search that found a holder. A later, costlier one only names what the earlier ones left."""

    DATA = auto()
    USER_CODE = auto()
    MODULES = auto()
    NATIVE = auto()
    GARBAGE = auto()


@dataclass
class Holding:
    """What one root keeps alive, by the id of each allocation."""

    root: Root
    walked: WalkResult
    spans: Sequence[Span]
    stage: Stage
    first_spans: dict[AllocationId, Span] = field(default_factory=dict)
    owned_elsewhere: set[AllocationId] = field(default_factory=set)  # those of them that are counted under another root
    owned: frozenset[AllocationId] = frozenset()  # the rest
    _ids: Sequence[AllocationId] = ()  # for each span, its allocation
    _visible: Mapping[AllocationId, int] | None = None

    def set_ids(self, ids: Sequence[AllocationId]) -> None:
        self._ids = ids
        self._visible = None
        self.owned_elsewhere = set()
        self.first_spans = dict(zip(ids, self.spans, strict=True))
        if len(self.first_spans) < len(ids):
            self.first_spans.update(zip(reversed(ids), reversed(self.spans), strict=True))

    @property
    def visible(self) -> Mapping[AllocationId, int]:
        """Says how many bytes of each allocation its arrays show."""
        if self._visible is not None:
            return self._visible
        if len(self.first_spans) == len(self._ids):
            shown = map(attrgetter("visible"), self.spans)
            self._visible = Counter(dict(zip(self._ids, shown, strict=True)))
        else:
            self._visible = visible = Counter[AllocationId]()
            for allocation, span in zip(self._ids, self.spans, strict=True):
                visible[allocation] += span.visible
        return self._visible


def named_by_largest(root: Root, walked: WalkResult, spans: Sequence[Span], libraries: Sequence[Library]) -> Root:
    largest = max(spans, key=attrgetter("size")).array
    way = Ancestry(walked, [largest]).chain(largest)
    return name_holder(root, way, walked.links, libraries)


class Ownership:
    """The allocations that walks have reached, each with one owner.

    Making it walks the roots and reads the pools. It refers to the user's objects, so it must not outlive the call
    that made it.
    """

    def __init__(self, runtime: Runtime, roots: Roots, *, may_list_heap: bool) -> None:
        self.runtime = runtime
        self._may_list_heap = may_list_heap
        self.libraries, self.threads = readable_libraries(runtime)
        for library in self.libraries:
            library.references.release_stray_frames()
        self.roots = replace(roots, entries=[*roots.entries, *self._cache_roots()])
        self.holdings: list[Holding] = []
        self.owners: dict[AllocationId, Holding] = {}
        self.shared: dict[AllocationId, list[Holding]] = {}  # the owner first
        self.ran_out = False
        self._walker = self.walker(Reach.DATA, skips_host_data=True)
        self.holdings += self.walk_roots(self._walker, Stage.DATA)
        # Read after the walk, which may have come upon pools that the user made.
        self.counters = read_counters(runtime)
        self.uncounted = list(filter(None, (library.why_uncounted(roots.code) for library in self.libraries)))
        self.pools = {
            (pool.ordinal, pool.name): pool for gpu_counters in self.counters.gpus for pool in gpu_counters.pools
        }
        self._read_layouts()
        self.assign_owners()

    def _read_layouts(self) -> None:
        runtime = self.runtime
        layouts = {key: pool.layout() for key, pool in self.pools.items() if pool.layout and pool.reserved_bytes}
        self.layouts: dict[PoolKey, Layout] = {key: layout for key, layout in layouts.items() if layout}
        if not (runtime.offloaded or any(pool.spilled_bytes for pool in self.pools.values())):
            return
        for ordinal in runtime.driver.contexts():
            sizes = runtime.offloaded_from(ordinal)
            key = host_side(ordinal), HOST_RAM
            total = sum(sizes.values())
            self.pools[key] = Pool(HOST_RAM, "", key[0], total, total)
            self.layouts[key] = Layout(sizes, sizes.values(), ())

    def _cache_roots(self) -> Iterator[Root]:
        if not self.libraries:
            return
        for ordinal in self.runtime.driver.contexts():
            caches = []
            # The counters say what is wrong with a GPU that does not answer.
            with suppress(CudaError), self.runtime.driver.use_device(ordinal):
                if self._may_list_heap:
                    for library in self.libraries:
                        library.allocator.find_pools(ordinal, all_instances)
                caches = [cache for library in self.libraries for cache in library.caches.on_device(ordinal)]
            for cache in caches:
                if cache.contents:
                    yield Root(cache.name, cache.contents, cache.kind, advice=row_advice.RESET_FREES)

    def walker(
        self,
        reach: Reach,
        *,
        stop_at_variables: bool = True,
        skips_host_data: bool = False,
        share: float = 1,
        walls: tuple[type, ...] = (),
    ) -> Walker:
        """Makes a walker for these roots. It gets one `share`-th of the limit, and enters no instance of `walls`."""
        libraries = [*self.libraries, TypeMatcher(walls=walls)] if walls else self.libraries
        roots = self.roots
        limit = max(1, int(self.runtime.settings.walk_limit / share))
        if reach in (Reach.MODULES, Reach.EVERYTHING):
            # PyTorch's own code alone is a million references.
            return Walker(libraries, reach, limit * 20, roots.bookkeeping, users_modules=roots.users_modules)
        variables = [root.values[0] for root in roots.entries if root.kind == Kind.VARIABLE and stop_at_variables]
        return Walker(
            libraries,
            reach,
            limit,
            [*roots.bookkeeping, *roots.hosts],
            variables,
            skips_host_data=skips_host_data,
            users_modules=roots.users_modules,
        )

    def release_objects(self) -> None:
        """Keeps only the allocations, so that the reference counts of the user's objects can be read."""
        self.roots = Roots(())
        self.holdings = []
        self.owners = {}
        self.shared = {}
        self._walker = self.walker(Reach.DATA)

    def rebind(self, roots: Roots) -> None:
        """Takes roots again after `release_objects`, for more walks."""
        self.roots = replace(roots, entries=[*roots.entries, *self._cache_roots()])

    def walk_roots(self, walker: Walker, stage: Stage) -> list[Holding]:
        """Walks each root as far as the next variable, which is the nearer name for all beyond it."""
        holdings: list[Holding] = []
        named: set[int] = set()
        entries = self.roots.entries if self.libraries else ()
        for root in entries:
            value = root.values[0]
            if root.kind == Kind.VARIABLE and walker.is_opaque(value):
                continue
            if id(value) in named and len(root.values) == 1 and not walker.library_of(value):
                walked = WalkResult(stopped_at={id(value)})
            else:
                walked = walker.walk(root.values)
            if root.kind == Kind.VARIABLE:
                named.add(id(value))
            if walked.spans and stage is Stage.DATA and root.kind == Kind.VARIABLE and is_hidden_holder(value):
                root = named_by_largest(root, walked, walked.spans, self.libraries)
            if walked.spans or walked.stopped_at:
                holdings.append(Holding(root, walked, walked.spans, stage))
        self.ran_out |= walker.ran_out
        return holdings

    def library_of(self, value: object) -> Library | None:
        return self._walker.library_of(value)

    def role_of(self, holder: object) -> tuple[bool, Role]:
        roles = (library.naming.holder_role(type(holder)) for library in self.libraries)
        return next(filter(None, roles), (False, Role.OTHER))

    def assign_owners(self) -> None:
        """Works out the allocations and their owners afresh from the holdings."""
        spans = list(chain.from_iterable(holding.spans for holding in self.holdings))
        self.allocations = Allocations(self.pools, self.layouts, spans, self._library_name)
        self.owners = {}
        self.shared = {}
        self._unheld: dict[PoolKey, int] = {}
        ids = iter(self.allocations.of_spans)
        shared: set[AllocationId] = set()
        for holding in self.holdings:
            holding.set_ids(list(islice(ids, len(holding.spans))))
            shared |= self.owners.keys() & holding.first_spans.keys()
            # Into the larger one, which may have a million entries. The ranks below settle those in both.
            smaller, self.owners = sorted((dict.fromkeys(holding.first_spans, holding), self.owners), key=len)
            self.owners.update(smaller)
        if shared:
            self._settle(shared)
        for holding in self.holdings:
            if holding.owned_elsewhere:
                holding.owned = frozenset(holding.first_spans.keys() - holding.owned_elsewhere)
            else:
                holding.owned = frozenset(holding.first_spans)

    def _library_name(self, span: Span) -> str:
        library = self.library_of(span.array)
        return library.name if library else ""

    def holders_of(self, ids: Iterable[AllocationId]) -> Iterator[Holding]:
        for allocation in ids:
            sharers = self.shared.get(allocation)
            if sharers:
                yield from sharers
            elif allocation in self.owners:
                yield self.owners[allocation]

    def _settle(self, shared: set[AllocationId]) -> None:
        """Gives each shared allocation to its holder of lowest rank, and between equals to the name defined first."""
        groups: list[tuple[tuple[int, ...], int, list[AllocationId]]] = []
        for index, holding in enumerate(self.holdings):
            ids = list(filter(shared.__contains__, holding.first_spans))
            if ids:
                holding.owned_elsewhere.update(ids)
                groups += ((rank, index, alike) for rank, alike in self._ranks(holding, ids))
        holders: dict[AllocationId, list[Holding]] = {allocation: [] for allocation in shared}
        for _, index, ids in sorted(groups):
            holding = self.holdings[index]
            for allocation in ids:
                holders[allocation].append(holding)
        for allocation, (owner, *_) in holders.items():
            self.owners[allocation] = owner
            owner.owned_elsewhere.remove(allocation)
        self.shared = holders

    def _ranks(self, holding: Holding, ids: list[AllocationId]) -> Iterator[tuple[tuple[int, ...], list[AllocationId]]]:
        """Gives each of a holder's ranks, with the allocations for which it has that one."""
        root = holding.root
        visible = holding.visible
        sizes = self.allocations.sizes
        kind = holding.stage, root.kind != Kind.VARIABLE, root.kind in (Kind.OUTPUT, Kind.TRACEBACK)
        value = root.values[0]
        is_natural, _ = self.role_of(value)
        alike: dict[tuple[bool, bool], list[AllocationId]] = defaultdict(list)
        for allocation, span in zip(ids, map(holding.first_spans.__getitem__, ids), strict=True):
            is_small_view = visible[allocation] * 2 < sizes[allocation]
            is_indirect = span.array is not value
            alike[is_small_view, is_indirect].append(allocation)
        return (((*kind, *traits, not is_natural), allocations) for traits, allocations in alike.items())

    def workspaces(self, pool: Pool) -> set[AllocationId]:
        """Finds the blocks that look like workspaces and have no holder, but no more than the threads can have."""
        found: set[AllocationId] = set()
        layout = self.layouts.get((pool.ordinal, pool.name))
        if not layout:
            return found
        for group in layout.workspaces:
            unheld = sorted(filterfalse(self.owners.__contains__, ids_of(group)))
            usual = 1 + layout.own_threads
            if len(unheld) > usual:
                unheld = unheld[: usual + self._other_threads]
            found.update(unheld)
        return found

    @cached_property
    def _other_threads(self) -> int:
        return count_of_other_threads()

    def unnamed_bytes(self, pool: Pool) -> int:
        """Counts the live bytes that have no holder and do not look like a workspace."""
        key = pool.ordinal, pool.name
        layout = self.layouts.get(key)
        if not layout:
            return pool.live_bytes - self.allocations.bytes_in(key)
        if key not in self._unheld:
            unheld = set(filterfalse(self.owners.__contains__, self.allocations.by_pool[key])) - self.workspaces(pool)
            self._unheld[key] = self.allocations.size_of(unheld)
        return self._unheld[key] + layout.unlisted_bytes
