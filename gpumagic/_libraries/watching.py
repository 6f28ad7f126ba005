"""How a library's peak is followed, with a watch for those that have only counters."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from gpumagic._libraries.tracing import Event, Frame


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


class Counters(NamedTuple):
    """A library's own statistics for one device."""

    live_bytes: int = 0
    peak_bytes: int | None = 0
    allocations: int | None = 0  # so far


class CounterPeakWatch(Watch):
    """Finds a peak from the counters before and after, for a library whose peak counter is the user's.

    The peak is exact if it set a new record, or if nothing was allocated. Otherwise the old record bounds it.
    """

    def __init__(self, read: Callable[[int], Counters], ordinals: Collection[int], *, can_reset: bool = False) -> None:
        """Reads the counters at the start.

        Where the user `can_reset` the peak counter, a record may hide a higher one before the reset.
        """
        self._read = read
        self._can_reset = can_reset
        self._before = {ordinal: read(ordinal) for ordinal in ordinals}

    def stop(self, ordinals: Collection[int]) -> Mapping[int, Activity]:
        activities = {}
        for ordinal in ordinals:
            before = self._before.get(ordinal, Counters())
            after = self._read(ordinal)
            allocated = after.allocations is None or after.allocations != before.allocations
            if after.peak_bytes is not None and after.peak_bytes > (before.peak_bytes or 0):
                activities[ordinal] = Activity(after.peak_bytes - before.live_bytes, exact=not self._can_reset)
            elif allocated or after.live_bytes != before.live_bytes:
                activities[ordinal] = Activity(
                    0, exact=not allocated, allocated=allocated, most_rise=_most_rise(before, after)
                )
        return activities


def _most_rise(before: Counters, after: Counters) -> int | None:
    if before.allocations is None or after.allocations is None or after.peak_bytes is None:
        return None
    has_restarted = after.allocations < before.allocations or after.peak_bytes != before.peak_bytes
    return None if has_restarted else after.peak_bytes - before.live_bytes
