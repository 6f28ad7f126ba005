"""What an adapter reads from its library: the memory behind arrays, its pools and caches, and its errors."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpumagic._core.units import parse_size
from gpumagic._records.kinds import Kind, Part, Role
from gpumagic._records.messages import NOTHING, Message

_ASKED = re.compile(r"allocat(?:e|ing) ([\d,]{1,26}(?:\.\d{1,6})? ?(?:bytes|[KMGTPE]iB|B))")
_DEVICE = re.compile(r"(?:GPU|on device) (\d{1,3})\b")
_arguments_of = vars(BaseException)["args"].__get__


class Span(NamedTuple):
    """The device memory behind one array."""

    array: Any
    ordinal: int
    address: int
    size: int
    visible: int  # how much of it the array shows; less for a view
    # Set where the span is a whole allocation of this pool. Other spans are placed by their address.
    pool: str | None = None
    role: Role = Role.NONE


# In place of a pool's name, for an allocation made straight from the driver.
UNPOOLED = "unpooled"
UNPOOLED_MANAGED = "unpooled managed"


class Link(NamedTuple):
    """A reference that the garbage collector cannot see, such as a tensor's to its gradient."""

    parent: Any
    step: str
    child: Any
    role: Role = Role.NONE


class Findings(NamedTuple):
    """What an adapter finds out about some arrays."""

    spans: list[Span]
    links: list[Link]


class Segment(NamedTuple):
    """Memory that goes back to the driver whole or not at all."""

    address: int
    size: int
    live_bytes: int


class Remainder(NamedTuple):
    """The row for bytes of a pool that no array accounts for, where more is known than "unnamed" or "cache"."""

    part: Part
    kind: Kind
    name: str
    detail: Message
    advice: Message = NOTHING


class Layout(NamedTuple):
    """The inside of a pool that can list it."""

    addresses: Collection[int]  # of the live allocations
    sizes: Collection[int]  # in the same order
    segments: Sequence[Segment]  # only those with something live in them
    # Blocks that have the size of a workspace, in groups of which each thread can have one.
    workspaces: Sequence[Collection[int]] = ()
    set_aside: Sequence[tuple[Remainder, int]] = ()  # free bytes that only a CUDA graph or a private pool can use
    rounding_bytes: int = 0  # live, but only because blocks are larger than their arrays
    unlisted_bytes: int = 0  # live, in no block and not rounding
    own_threads: int = 0  # how many of the library's native threads may have workspaces


@dataclass
class Pool:
    """One pool on one device. Two readings are equal when their counters are."""

    name: str
    library: str
    ordinal: int
    reserved_bytes: int
    live_bytes: int
    release: Callable[[], None] | None = field(default=None, compare=False)
    layout: Callable[[], Layout | None] | None = field(default=None, compare=False)
    # Moves if anything is allocated while it is watched. None where the library does not count allocations.
    allocation_count: int | None = field(default=None, compare=False)
    failure_count: int = field(default=0, compare=False)  # its out-of-memory errors, at least while it is watched
    spilled_bytes: int = 0  # live in host RAM, and in neither of the figures above
    headroom_bytes: int = 0  # held outside the pool, so that it leaves room on a full GPU
    splits: bool = False  # it cuts the driver's allocations up, so a live piece pins its neighbours
    packing_bytes: int | None = None  # the most that compacting leaves unused; None if it cannot be compacted
    managed: bool = False
    has_exact_peak: bool = field(default=False, compare=False)  # its library's watch needs no samples
    advice: Message = NOTHING  # for a pool that cannot be released
    remainder: Remainder | None = None
    note: Message = NOTHING

    @property
    def needed_bytes(self) -> int:
        return self.live_bytes + self.spilled_bytes


class Cache(NamedTuple):
    """Live memory that a library keeps for itself, and makes again when it needs to."""

    kind: Kind
    name: str
    clear: Callable[[], None]
    contents: tuple[object, ...] = ()  # empty for workspaces, which no Python object holds


class FailedAllocation(NamedTuple):
    """What an out-of-memory error says."""

    library: str
    size: int | None = None
    ordinal: int | None = None
    limit_bytes: int | None = None  # the library's own cap, and the setting that made it
    limit_name: str = ""
    # Its pool at that moment. By the time of the note, the failed call's temporaries have been freed.
    live_bytes: int | None = None
    cached_bytes: int | None = None
    can_expand: bool = False  # expandable segments would apply, and are off


def message_of(error: BaseException) -> str:
    return " ".join(argument[:2000] for argument in _arguments_of(error) if type(argument) is str)


def failed_allocation_in(library: str, message: str) -> FailedAllocation:
    asked = _ASKED.search(message)
    device = _DEVICE.search(message)
    size = parse_size(asked[1].replace(",", "")) if asked else None
    ordinal = int(device[1]) if device else None
    return FailedAllocation(library, size, ordinal)
