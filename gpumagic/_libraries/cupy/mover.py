"""`Mover` and `Inventory` for CuPy."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, cast

from gpumagic._core.errors import UnknownVersion
from gpumagic._heap.objects import is_frozen, listed_objects, tracked_instances
from gpumagic._heap.scan import Scan
from gpumagic._libraries.cuda_classes import ADDRESS
from gpumagic._libraries.cupy.modules import Modules
from gpumagic._libraries.cupy.pools import ASYNC, NAME, Pools
from gpumagic._libraries.cupy.state import Finder, KernelSetting, State
from gpumagic._libraries.cupy.storage import CupyBlock, FreeChunks, Storage
from gpumagic._libraries.moving import Block, Blocker, HostBlock, Inventory, Mover, StatefulModule
from gpumagic._records.messages import Message
from gpumagic._wording import skip_reasons

_KNOWN_VERSIONS = ("13.", "14.")
_PLAN_CACHE_PARTS = ("_Node", "_LinkedList")


class CupyInventory(Inventory):
    """The `Inventory` of CuPy's objects."""

    def __init__(self, cupy: Any, pools: Pools, storage: Storage, state: State) -> None:
        self._cupy = cupy
        self._pools = pools
        self._storage = storage
        self._state = state
        self._scan = Scan([*storage.classes, *state.classes])
        self._find = self._scan.find
        self._arrays = self._find([storage.array])
        self._pointers = self._find([storage.pointer])
        # The adapter reads and releases only the pools that it has met.
        for pool in self._find([storage.whole_pool]):
            pools.add(pool)
        # A pool that cannot be read must refuse now, and not halfway through a move.
        for pool in self._find([storage.pool]):
            FreeChunks(pool, storage.chunk)

    @cached_property
    def _blocks(self) -> list[CupyBlock]:
        return self._storage.blocks(self._pointers)

    def blocks(self, ordinal: int, *, only_pooled: bool = False) -> list[Block]:
        blocks: list[Block] = [block for block in self._blocks if block.ordinal == ordinal]
        if only_pooled:
            return [block for block in blocks if block.home.pool and not block.host]
        return blocks

    def _is_held_elsewhere(self, part: object, holders: Counter[int]) -> bool:
        return self._scan.references[id(part)] > holders[id(part)] or id(part) in self._scan.unseen

    def _exported_pointers(self) -> Iterator[tuple[Any, Any]]:
        for array in self._arrays:
            if id(array) in self._scan.unseen:
                pointer = self._storage.pointer_of(array)
                if pointer is not None:
                    yield array, pointer

    def fixed_addresses(self) -> Iterator[tuple[int, Message]]:
        storage = self._storage
        users = Counter(id(storage.pointer_of(array)) for array in self._arrays)
        pointed_at = Counter(id(pointer.mem) for pointer in self._pointers)
        for pointer in self._pointers:
            if self._is_held_elsewhere(pointer, users):
                yield pointer.ptr, skip_reasons.POINTER_IS_HELD
        for holder, binding in self._state.bound_objects(self._find):
            if binding == ADDRESS:
                yield int(holder), skip_reasons.ADDRESS_IS_HELD
        for memory in storage.memories(self._find):
            if storage.why_fixed(memory):
                yield memory.ptr, skip_reasons.ADDRESS_IS_WRAPPED
            elif self._is_held_elsewhere(memory, pointed_at):
                yield memory.ptr, skip_reasons.MEMORY_IS_HELD
        yield from ((pointer.ptr, skip_reasons.EXPORTED) for _, pointer in self._exported_pointers())
        for array in self._state.address_holders(self._find):
            if array is None:
                continue
            pointer = storage.pointer_of(array)
            if pointer is not None:
                yield pointer.ptr, skip_reasons.READ_BY_TEXTURE

    def _bound_objects(self, caches: Sequence[Any], *, only_addresses: bool) -> list[Blocker]:
        freed = self._scan.freed_with(caches, _PLAN_CACHE_PARTS)
        return [
            Blocker(binding.description, [bound], id(bound) in self._scan.unseen)
            for bound, binding in self._state.bound_objects(self._find)
            if id(bound) not in freed and (binding.has_address or not only_addresses)
        ]

    def address_blockers(self) -> list[Blocker]:
        return self._bound_objects((), only_addresses=True)

    def caches(self) -> Sequence[Any]:
        return [*self._state.caches(self._find), self._state.random_states()]

    def context_blockers(self, ordinals: Collection[int], *, has_forgotten: bool = False) -> list[Blocker]:
        caches = [self._state.random_states()] if has_forgotten else self.caches()
        return [*self._bound_objects(caches, only_addresses=False), *self._memory_blockers(ordinals)]

    def _memory_blockers(self, ordinals: Collection[int]) -> Iterator[Blocker]:
        storage = self._storage
        fixed = {}
        pointed_at = Counter(id(pointer.mem) for pointer in self._pointers)
        for memory in storage.memories(self._find):
            if memory.ptr and memory.device_id in ordinals:
                description = storage.why_fixed(memory)
                if description:
                    fixed[id(memory)] = Blocker(description, [memory])
                elif self._is_held_elsewhere(memory, pointed_at):
                    yield Blocker("a bare `Memory` object", [memory], is_certain=True)
        if fixed:
            users = defaultdict(list)
            for array in self._arrays:
                users[id(storage.pointer_of(array))].append(array)
            for pointer in self._pointers:
                blocker = fixed.get(id(pointer.mem))
                if blocker:
                    fixed[id(pointer.mem)] = blocker._replace(objects=[*users[id(pointer)], pointer, *blocker.objects])
        yield from fixed.values()
        for array, pointer in self._exported_pointers():
            if pointer.ptr and pointer.device_id in ordinals:
                yield Blocker("an array that was exported, as through DLPack", [array], is_certain=True)

    def context_obstacles(self, ordinals: Collection[int]) -> Iterator[str]:
        for name in self._state.extensions_in_use(self._find):
            yield f"CuPy has used {name}, whose handles it keeps for good"
        if any(map(self._state.has_chosen_stream, ordinals)):
            yield "the current stream is not the default one; call `cupy.cuda.Stream.null.use()`"

    def is_used_by_other_threads(self) -> bool:
        return self._state.is_used_by_other_threads(self._find)

    def stateful_modules(self, ordinal: int) -> Sequence[StatefulModule]:
        return Modules(self._cupy, self._state, self._find, ordinal).with_state()

    def pinned_addresses(self) -> Collection[int]:
        return self._state.pinned_addresses(self._find)

    def unowned_bytes(self, ordinal: int) -> int:
        storage = self._storage
        found = Counter[int]()
        for memory in storage.memories(self._find):
            found[id(storage.pool_of(memory))] += memory.size
        missing = sum(pool.used_bytes() - found[id(pool)] for pool in self._find([storage.pool]))
        live = sum(pool.live_bytes for pool in self._pools.read(ordinal) if pool.name == ASYNC)
        async_blocks = (block for block in self._blocks if block.home.is_async and block.ordinal == ordinal)
        # The driver rounds each size up.
        known = sum(block.size + -block.size % 512 for block in async_blocks)
        return int(missing + max(0, live - known))


class CupyMover(Mover):
    """The `Mover` for CuPy."""

    name = NAME
    survives_restart = True

    def __init__(self, cupy: Any, pools: Pools, offloaded: Mapping[int, HostBlock]) -> None:
        self._cupy = cupy
        self._pools = pools
        self._offloaded = offloaded
        self._settings: list[KernelSetting] = []

    # Late, since making these is what fails on a CuPy that is built differently.
    @cached_property
    def _storage(self) -> Storage:
        return Storage(self._cupy, self._offloaded)

    @cached_property
    def _state(self) -> State:
        return State(self._cupy)

    @contextmanager
    def inventory(self) -> Iterator[Inventory]:
        version = self._cupy.__version__
        try:
            if not (version.startswith(_KNOWN_VERSIONS) and self._storage.can_repoint()):
                raise ValueError("only versions 13 and 14 are known")
            yield CupyInventory(self._cupy, self._pools, self._storage, self._state)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UnknownVersion(f"CuPy {version} is not built as expected ({error})") from None

    def is_frozen(self) -> bool:
        return is_frozen(self._cupy.add, listed_objects())

    def detach(self, block: Block) -> None:
        self._storage.detach(cast(CupyBlock, block))

    def attach_hosts(self, blocks: Sequence[Block], hosts: Sequence[HostBlock]) -> None:
        self._storage.attach_hosts(cast(Sequence[CupyBlock], blocks), hosts)

    def allocate(self, block: Block, past_limit: bool) -> tuple[int, Any] | None:
        try:
            memory = self._storage.allocate(cast(CupyBlock, block), past_limit)
        except Exception as error:
            if isinstance(error, MemoryError) or "out of memory" in str(error):
                return None
            raise
        return memory.ptr, memory

    def attach(self, block: Block, memory: Any) -> None:
        self._storage.attach(cast(CupyBlock, block), memory)

    def _finder(self) -> Finder:
        return partial(tracked_instances, objects=tracked_instances(self._state.classes, listed_objects()))

    def note_settings(self, ordinal: int) -> None:
        self._settings += self._state.kernel_settings(self._finder(), ordinal)

    def restore_settings(self, ordinal: int) -> bool:
        settings = [setting for setting in self._settings if setting.ordinal == ordinal]
        for kernel, _, name, value in settings:
            setattr(kernel, name, value)
        return bool(settings)

    def forget(self) -> None:
        self._state.forget(self._finder())

    def has_random_state(self, ordinal: int) -> bool:
        return ordinal in self._state.random_states()

    def drop_random_state(self, ordinal: int) -> None:
        self._state.random_states().pop(ordinal, None)

    def forget_context(self, ordinal: int) -> None:
        self._state.forget_context(self._finder(), ordinal)

    def make_context(self) -> None:
        self._state.make_context()

    def passes_self_test(self) -> bool:
        return self._state.passes_self_test()
