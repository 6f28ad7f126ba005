"""Works out the peak of a second run with the same value, which starts with what the first one has kept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from gpumagic._libraries.protocol import SiteEvent
from gpumagic._libraries.tracing import levels_of
from gpumagic._profile.peaks import is_within_rounding
from gpumagic._records.fit import Trial


def _kept_and_older(events: Sequence[SiteEvent]) -> tuple[dict[int, int], dict[int, int]]:
    """By address: the sizes of what a run keeps, oldest first, and the indices of its frees of older allocations."""
    kept: dict[int, int] = {}
    older: dict[int, int] = {}
    for index, (_, address, delta, _) in enumerate(events):
        if delta > 0:
            kept[address] = delta
        elif not kept.pop(address, None):
            older[address] = index
    return kept, older


def _successors(before: Mapping[int, int], now: Mapping[int, int], freed: Mapping[int, int]) -> dict[int, int]:
    """For each allocation that the previous run kept, the size of what this run keeps in its place.

    Runs allocate in the same order. Where they keep different numbers, those that were freed share the new ones.
    """
    addresses = list(before if len(before) == len(now) else filter(freed.__contains__, before))
    totals = list(accumulate(now.values(), initial=0))
    return {
        address: totals[(rank + 1) * len(now) // len(addresses)] - totals[rank * len(now) // len(addresses)]
        for rank, address in enumerate(addresses)
    }


class Trials:
    """The runs on one GPU, each with what a repeat would add to its peak."""

    def __init__(self) -> None:
        self.all: list[Trial] = []
        self._kept: dict[int, int] = {}

    def add(self, trial: Trial, events: Sequence[SiteEvent]) -> None:
        before, (self._kept, freed) = self._kept, _kept_and_older(events)
        levels, rise = list(levels_of(events)), trial.peak_bytes - trial.start_bytes
        if is_within_rounding(max(rise - max(levels), abs(trial.kept_bytes - levels[-1])), rise):
            deltas = [delta for _, _, delta, _ in events]
            for address, size in _successors(before, self._kept, freed).items():
                if address in freed:
                    deltas[freed[address]] = -size
            more = levels[-1] + max(accumulate(deltas, initial=0)) - max(levels)
        else:
            # Events are missing. `kept_bytes` is a bound too, but it varies with the step, and so bends the curve.
            more = max(0, trial.end_bytes - min((one.end_bytes for one in self.all), default=trial.start_bytes))
        self.all.append(replace(trial, repeat_adds_bytes=more))
