"""What gpumagic asks of an array library whose memory it moves through host RAM, or keeps a safety copy of.

Each method of `Mover` has the default for a library with nothing to move, so `Mover()` stands in where none is in use.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

from gpumagic._core.errors import GpuMagicError
from gpumagic._device.protocols import Driver, Extent, HostPages
from gpumagic._libraries.readings import Span
from gpumagic._records.messages import Message

# Smaller blocks share pages in host RAM, since each registration takes time and is rounded up to a whole page.
LEAST_ALONE = 2**20
MOST_SHARED = 2**22
ALIGNMENT = 512  # as in the pools, so that the libraries choose the same CUDA kernels
Reader = Callable[[Extent], memoryview | None]  # gives what was there on the GPU, or None if it has no copy


@dataclass(eq=False)
class HostBlock:
    """The copy of an allocation in host RAM. It lasts for as long as the arrays that use it."""

    ordinal: int
    pages: HostPages
    offset: int
    size: int
    home: Any = None
    owner_id: int = 0  # of the library's object that has it; another may borrow the same address
    is_for_parking: bool = False
    is_spilled: bool = False  # it was allocated there, and comes back when there is room

    @property
    def address(self) -> int:
        return self.pages.address + self.offset


@dataclass(eq=False)
class Block:
    """One allocation that can be moved."""

    ordinal: int
    address: int
    size: int
    home: Any  # what the library needs to allocate it in the same pool and for the same stream again
    host: HostBlock | None  # while it is offloaded

    def note_offloaded(self, host: HostBlock, owner_id: int) -> None:
        """Records that its arrays now use this copy."""
        host.home = self.home
        host.owner_id = owner_id
        self.address, self.host = host.address, host


class SegmentInUse(NamedTuple):
    """One allocation of the driver's, which a pool has cut up."""

    size: int
    blocks: Sequence[Block]
    live: Mapping[int, int]  # the size of each allocation in it by its address, whether it is a block or not
    is_expandable: bool = False  # it gives its free pages back one by one

    @property
    def free_bytes(self) -> int:
        return self.size - sum(self.live.values())


class Blocker(NamedTuple):
    """Something that would not survive a move. It may turn out to be garbage, or to go with the reset."""

    description: str
    objects: Sequence[Any]  # it lives while any of these does
    is_certain: bool = False  # something holds it that no walk can see
    # Where it is known what that is: its name, and how to make it let go.
    last_holder: str = ""
    remedy: str = ""


class StatefulModule(NamedTuple):
    """A loaded CUDA module whose device globals a restart would reset."""

    handle: int
    blocker: Blocker  # its objects are the user's CUDA kernels and modules that use it


class Inventory:
    """All of the library's objects at one moment. It keeps them alive, so it must go before anything is freed."""

    def blocks(self, ordinal: int, *, only_pooled: bool = False) -> list[Block]:
        """Lists a device's blocks in the order of their addresses. Those that are offloaded are in no pool."""
        return []

    def segments(self, driver: Driver, ordinal: int, blocks: Sequence[Block]) -> Iterator[SegmentInUse]:
        """Gives the segments in use, or at least those that contain these blocks."""
        addresses = [block.address for block in blocks]
        for start, size in driver.extents(ordinal, addresses):
            first = bisect_left(addresses, start)
            end = bisect_left(addresses, start + size)
            inside = blocks[first:end]
            yield SegmentInUse(size, inside, {block.address: block.size for block in inside})

    def fixed_addresses(self) -> Iterable[tuple[int, Message]]:
        """Lists the addresses in its memory that something other than its arrays knows, and what that is."""
        return ()

    def address_blockers(self) -> list[Blocker]:
        """Lists the objects that may hold the address of any array."""
        return []

    def caches(self) -> Sequence[Any]:
        """Lists the objects whose contents `Mover.forget` and `Mover.drop_random_state` let go of."""
        return ()

    def context_blockers(self, ordinals: Collection[int], *, has_forgotten: bool = False) -> list[Blocker]:
        """Lists the objects that would not survive these contexts, apart from those that go with the caches."""
        return []

    def context_obstacles(self, ordinals: Collection[int]) -> Iterable[str]:
        """Gives any other reason against a restart, each with its remedy if it has one."""
        return ()

    def is_used_by_other_threads(self) -> bool:
        return False

    def stateful_modules(self, ordinal: int) -> Sequence[StatefulModule]:
        """Lists the loaded modules whose device globals a restart would reset. The device must be current and idle."""
        return ()

    def pinned_addresses(self) -> Collection[int]:
        return ()

    def unowned_bytes(self, ordinal: int) -> int:
        """Says how much of its pools is in use by no block. The device must be current."""
        return 0


class Mover:
    """Moves a library's allocations, and carries it over a restart of the context.

    A method that takes a block, or no device, is called with the device current.
    """

    name = ""
    survives_restart = False

    def inventory(self) -> AbstractContextManager[Inventory]:
        """Gives an inventory for the length of a block, which must be entered with the collector paused.

        Entering it, or any use of the inventory within it, can raise `UnknownVersion`.
        """
        return nullcontext(Inventory())

    def block_of_new(self, array: Any) -> Block | None:
        """Gives the block of an array that has just been made, or None unless nothing else uses its memory."""
        return None

    def is_frozen(self) -> bool:
        """Says whether `gc.freeze()` hides some of its objects from an inventory."""
        return False

    def detach(self, block: Block) -> None:
        """Frees its memory. Its arrays must not be used until it has been attached again."""

    def unused_when_packed(self, blocks: Sequence[Block]) -> int:
        return 0

    def attach_hosts(self, blocks: Sequence[Block], hosts: Sequence[HostBlock]) -> None:
        """Points each block's arrays at its copy, which they keep alive, and frees its memory."""

    def in_order_of_allocation(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Gives the blocks in the order that packs them best. Allocate each before taking the next."""
        return iter(sorted(blocks, key=lambda block: -block.size))

    def allocate(self, block: Block, past_limit: bool) -> tuple[int, Any] | None:
        """Allocates memory of the block's kind. Gives its address and what `attach` takes, or None without room.

        `past_limit` is for a block that was in the pool a moment ago, whatever limit the user has set since.
        """
        return None

    def attach(self, block: Block, memory: Any) -> None:
        """Points the block's arrays at the new memory."""

    def note_settings(self, ordinal: int) -> None:
        """Remembers what the user has set on CUDA kernels, for `restore_settings`."""

    def restore_settings(self, ordinal: int) -> bool:
        """Sets again what `note_settings` remembered, and says whether there was anything."""
        return False

    def forget(self) -> None:
        """Lets go, on every device, of all that the library can make again."""

    def has_random_state(self, ordinal: int) -> bool:
        return False

    def drop_random_state(self, ordinal: int) -> None:
        """Drops the state of the random generators, which lives in the context and cannot be carried over."""

    def forget_context(self, ordinal: int) -> None:
        """Has the library make a new context when it next needs one."""

    def make_context(self) -> None:
        """Makes a context in the library's own way, so that the library keeps the context alive."""

    def passes_self_test(self) -> bool:
        return True


def refuse_the_gpu(*_: object, **__: object) -> NoReturn:
    """Takes the place of an operation that would block for good after a rescue, with the values still unsaved."""
    raise GpuMagicError("This process cannot use the GPU again. Save the arrays' values, then restart it.")


def strided_extent(address: int, shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> Extent:
    """Gives the bytes from an array's lowest element to its highest."""
    if 0 in shape:
        return Extent(address, 0)
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return Extent(address + below, sum(map(abs, reaches)) + item_bytes)


def values_of(numpy: Any, read: Reader, address: int, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
    """Makes a NumPy array over the copy of a strided array."""
    extent = strided_extent(address, shape, strides, dtype.itemsize)
    if not extent.size:
        return numpy.empty(shape, dtype)
    contents = read(extent)
    if contents is None:
        raise GpuMagicError("This array is not in the safety copy, so its values are lost.")
    return numpy.ndarray(shape, dtype, contents, address - extent.address, strides)


class Rescuer(Protocol):
    """Lets a library's arrays be read from a copy in host RAM, in a process that will not use the GPU again."""

    # The classes whose instances can be freed after `rescue` without a call of CUDA, and can lead to any object.
    freeable_types: tuple[type, ...] = ()

    def arrays(self) -> list[Any]:
        """Lists all arrays whose values the user could save."""

    def can_rescue(self, array: Any) -> bool:
        return True

    def extent_of(self, span: Span) -> Extent:
        """Gives the bytes that `rescue` will ask for. A borrowed array's span can be larger than its memory."""
        return Extent(span.address, span.size)

    def rescue(self, read: Reader) -> None:
        """Points the arrays at their copies, and makes work on the GPU raise. It makes no CUDA call."""
