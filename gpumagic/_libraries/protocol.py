"""What gpumagic asks of an array library."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gpumagic._libraries.tracing import Event, Frame, Tracer, Training
from gpumagic._records.kinds import Kind, Part, Role
from gpumagic._records.messages import NOTHING, Message

if TYPE_CHECKING:
    from gpumagic._libraries.moving import HostBlock, Mover
    from gpumagic._libraries.rescuing import Rescuer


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
    splits: bool = False  # it cuts the driver's allocations up, so a live piece pins its neighbours
    packing_bytes: int | None = None  # the most that compacting leaves unused; None if it cannot be compacted
    managed: bool = False
    has_exact_peak: bool = field(default=False, compare=False)  # its library's watch needs no samples
    advice: Message = NOTHING  # for a pool that cannot be released
    remainder: Remainder | None = None
    note: Message = NOTHING


class PoolRules(NamedTuple):
    """How a pool that splits its segments chooses their sizes."""

    segment_bytes: Callable[[int], int] = int  # what it takes from the driver for a request that no free block fits
    small_bytes: int = 0  # requests up to this size go to other segments, and no smaller rest is split off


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


class Detail(Enum):
    """How closely to watch allocations. Each level costs more than the one before."""

    CHEAP = auto()
    COUNTERS = auto()  # for `--peak`, whose own trace makes the peak exact
    EXACT = auto()
    SUM = auto()  # events while they are cheap and needed, for the peak of several libraries together
    EVENTS = auto()
    EVENTS_AT_END = auto()  # for `--native`, during which no other thread may read them

    @property
    def has_events(self) -> bool:
        return self in (Detail.SUM, Detail.EVENTS, Detail.EVENTS_AT_END)


class Site(NamedTuple):
    """The place in the user's code where an allocation was made."""

    line: int  # in the cell
    function: str  # the user's innermost function, with its place, or ""


Locator = Callable[[Iterable[Frame]], Site | None]
SiteEvent = Event[Site | None]


class Activity(NamedTuple):
    """What a library's live bytes did on one device while they were watched."""

    rise: int  # the highest level seen, above the level at the start
    exact: bool
    allocated: bool = True  # False only where it is certain that nothing was
    events: Sequence[SiteEvent] | None = None  # None unless they are complete
    most_rise: int | None = None  # where it is not exact, what the rise is proven not to exceed

    @property
    def bound(self) -> int | None:
        return self.rise if self.exact else self.most_rise


class Watch(Protocol):
    """A running record of one library's peak."""

    def stop(self, ordinals: Collection[int]) -> Mapping[int, Activity] | None:
        """Ends the watch, and gives the activity on each device, or None if that is unknown.

        `ordinals` have a context now. Those where nothing was allocated or freed are left out.
        """

    def keep_up(self) -> None:
        """Reads the events that would soon be overwritten. It is called now and then from another thread."""
        return

    def switch_events(self, are_needed: bool) -> None:
        """Turns the events on or off.

        Under `SUM`, a watch that sees no single allocation has events only while another library needs them.
        """
        return

    def control_events(self, switch: Callable[[bool], None]) -> None:
        """Takes the switch for the other watches' events.

        A watch that sees each allocation turns them on before its first, and off if it gives up.
        """
        return


class Library(Protocol):
    """An array library that the user has imported. Only the first five members are required."""

    name: str
    array_types: tuple[type, ...]

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        """Finds the memory behind these objects without running any code of a subclass."""

    def describe(self, array: Any) -> str: ...

    def pools(self, ordinal: int) -> Sequence[Pool]:
        """Reads the counters, cheaply and from any thread. The device has a context, which is current."""

    copy_method: str = ".copy()"
    arrays_have_attributes: bool = False  # whether the walk should look inside them too
    handle_types: tuple[type, ...] = ()  # those of `array_types` that are usually just a part of an array
    module_types: tuple[type, ...] = ()  # loaded CUDA modules, with the handle in `ptr`
    packages: tuple[str, ...] = ()  # its own, whose native code calls CUDA only for this library
    polls_the_gpu: bool = False  # from a thread of its own, so it does not survive parking
    host_threads: tuple[str, ...] = ()  # its modules whose own threads and signal handlers leave GPU memory alone
    is_thread_safe: bool = True  # whether `inspect` is safe while another thread uses the library
    training: Training | None = None

    def mover(self, offloaded: Mapping[int, "HostBlock"]) -> "Mover | None":
        """Makes a new mover for each command, or gives None if its memory cannot be moved."""
        return None

    def rescuer(self) -> "Rescuer | None":
        """Makes a rescuer, or gives None if its arrays cannot be read from a copy."""
        return None

    def find_pools(self, ordinal: int, find: Callable[[Sequence[type]], list[Any]]) -> None:
        """Looks for the pools that only its arrays lead to, before a snapshot. The device is current."""
        return

    def captured_arrays(self, find: Callable[[Sequence[type]], list[Any]]) -> list[Any]:
        """Lists the arrays, of any library, whose addresses it has compiled into its CUDA kernels."""
        return []

    def why_unsupported(self) -> str:
        """Says why this build is for no GPU that gpumagic can read, or nothing."""
        return ""

    def before_gpu_use(self, callback: Callable[[], None]) -> AbstractContextManager[None]:
        """Calls back before this thread uses the GPU, for the length of a block.

        It is for a library that holds the GIL while CUDA blocks it.
        """
        return nullcontext()

    def checking_indices(self) -> AbstractContextManager[None]:
        """Makes a sequence that is too long for a model raise an error within the block, and not make CUDA fail."""
        return nullcontext()

    def pool_keepers(self) -> tuple[tuple[type, ...], tuple[type, ...]] | None:
        """Gives the classes that keep a pool that can only go as a whole, and those whose contents go with it."""
        return None

    def drop_pool(self) -> bool:
        """Drops a pool that can only go as a whole. Gives False if some array keeps it after all."""
        return False

    def pinned_objects(
        self, find: Callable[[Sequence[type]], list[Any]], is_pinned: Callable[[int], bool]
    ) -> list[Any]:
        """Lists its objects in pinned host memory whose freeing would abort a process in which CUDA has failed."""
        return []

    def beside_threads(self) -> "Library":
        """Gives an adapter that reads only what is safe to read while another thread uses the library."""
        return self

    def unfinished_work(self, find: Callable[[Sequence[type]], list[Any]]) -> str:
        """Says what its `host_threads` have yet to do with CUDA, or nothing. `find` gives the instances of classes."""
        return ""

    def release_stray_frames(self) -> None:
        """Lets go of the user's frames, where the library keeps them by mistake and no reset could free them."""
        return

    def graph_types(self) -> Sequence[type]:
        return ()

    def holder_role(self, holder: type) -> tuple[bool, Role] | None:
        """Says whether this class is the natural owner of its arrays, and the role of those that have no other."""
        return None

    def tidy_path(self, path: str) -> str:
        return path

    def native_references(self, objects: Sequence[Any]) -> Iterable[tuple[int, int]]:
        """Says, by id, how many references to these objects its compiled code holds for the arrays among them.

        The number is too low to explain an object's count if compiled code also holds it for something else.
        """
        return ()

    def native_cycles(self, arrays: Sequence[Any]) -> Iterable[tuple[int, Callable[[], None]]]:
        """Lists, by id, the arrays that keep themselves alive unseen by the collector, each with what ends that."""
        return ()

    def are_all_users(self, arrays: Sequence[Any]) -> bool:
        """Says whether the library's own counts prove that no other array uses these arrays' memory."""
        return False

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        """Reads the library's out-of-memory error. Gives None for any other error."""
        return None

    def caches(self, ordinal: int) -> Sequence[Cache]:
        return ()

    def pinned_bytes(self) -> int | None:
        return 0

    def release_pinned(self) -> None:
        return None

    def has_used_gpu(self) -> bool | None:
        """Says whether it has handles into a context, which a restart would break, or None if it gives no sign."""
        return None

    def stream_types(self) -> Sequence[type]:
        """Lists the classes that `streams` asks for."""
        return ()

    def why_unnamed(self) -> Message:
        """Says what of its memory a walk cannot find with this version of the library."""
        return NOTHING

    def streams(self, find: Callable[[Sequence[type]], list[Any]]) -> Iterable[int]:
        """Lists the handles of its streams that are known to be valid. The device is current."""
        return ()

    def why_uncounted(self, cells: Sequence[str]) -> str:
        """Says why no pool counts its allocations, or nothing if one does. `cells` is the code that has run."""
        return ""

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch | None:
        """Follows live bytes until stopped, or gives None to be sampled. `ordinals` have a context now."""
        return None

    def trace(self) -> Tracer | None:
        """Records each allocation with its call stack, until stopped."""
        return None

    def limit_bytes(self, ordinal: int, total_bytes: int) -> int | None:
        """Gives the most that the user lets its pool take of a device, which is current."""
        return None

    def pool_rules(self) -> PoolRules | None:
        """Gives the rules of its pool, or None unless that pool can give back only whole segments."""
        return None


class Libraries(Protocol):
    """The source of the adapters."""

    def __call__(self) -> Sequence[Library]:
        """Lists the libraries that are in use now."""

    def on_import(self, callback: Callable[[Library], None]) -> AbstractContextManager[None]:
        """Calls `callback` with each library as soon as the user has imported it, for the length of a block."""
        return nullcontext()
