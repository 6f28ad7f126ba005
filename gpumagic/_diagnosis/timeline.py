"""The peak of some allocations, and what is alive at it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from operator import attrgetter

from gpumagic._records.facts import Allocation, Use

Change = Callable[[Sequence[Allocation]], list[Allocation]]  # what a remedy does to the allocations
Test = Callable[[Allocation], bool]
_extent = attrgetter("start", "end", "size")


def used_for(use: Use) -> Test:
    return lambda allocation: allocation.use is use


def _highest(allocations: Iterable[Allocation]) -> tuple[int, int]:
    """Gives the peak, and the time at which it is first reached."""
    steps: dict[int, int] = defaultdict(int)
    for start, end, size in map(_extent, allocations):
        if start <= end:
            steps[start] += size
            steps[end + 1] -= size
    times = sorted(steps)
    levels = list(accumulate(map(steps.__getitem__, times)))
    peak = max(levels, default=0)
    return peak, times[levels.index(peak)] if times else 0


def peak_of(allocations: Iterable[Allocation]) -> int:
    return _highest(allocations)[0]


def without_guesses(allocations: Iterable[Allocation]) -> list[Allocation]:
    return [allocation for allocation in allocations if not allocation.is_guess]


def at_peak(allocations: Sequence[Allocation]) -> list[Allocation]:
    _, time = _highest(allocations)
    return [allocation for allocation in allocations if allocation.start <= time <= allocation.end]


def most_of(allocations: Iterable[Allocation], test: Test) -> int:
    """Gives the most that the allocations which pass a test take at once, without any guess."""
    return peak_of(filter(test, without_guesses(allocations)))


def scaling(test: Test, factor: float) -> Change:
    def change(allocations: Sequence[Allocation]) -> list[Allocation]:
        return [
            allocation._replace(size=int(allocation.size * factor)) if test(allocation) else allocation
            for allocation in allocations
        ]

    return change


def removing(test: Test) -> Change:
    return lambda allocations: [allocation for allocation in allocations if not test(allocation)]


def largest_holder(allocations: Iterable[Allocation], test: Test) -> str:
    sizes = Counter[str]()
    for allocation in filter(test, allocations):
        sizes[allocation.holder] += allocation.size
    return sizes.most_common(1)[0][0] if sizes else ""


def largest_array(allocations: Iterable[Allocation], test: Test) -> str:
    """Gives the type and shape of the largest of these whose array is known, after "such as", or nothing."""
    arrays = [allocation.array for allocation in allocations if allocation.array and test(allocation)]
    return f", such as {max(arrays, key=lambda array: array.size_bytes)}" if arrays else ""
