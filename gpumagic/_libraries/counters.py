"""A watch for a library that has only counters, and whose peak counter is the user's."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from gpumagic._libraries.protocol import Activity, Watch


class Counters(NamedTuple):
    """A library's own statistics for one device."""

    live_bytes: int = 0
    peak_bytes: int | None = 0
    allocations: int | None = 0  # so far


class CounterPeakWatch(Watch):
    """Finds a peak from the counters before and after.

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
