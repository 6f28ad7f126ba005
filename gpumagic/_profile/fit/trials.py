"""Reads what a repeat would need, and what grows, from the allocations and frees of each run.

A repeat with the same value starts with what the run has kept and cached, and may need more. And what grows with the
value can be seen even while the peak is at another moment, such as the optimiser's step.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from gpumagic._libraries.readings import Layout, PoolRules
from gpumagic._libraries.tracing import levels_of
from gpumagic._libraries.watching import SiteEvent
from gpumagic._profile.fit.fragmentation import Change, fragmentation, lasting_gaps
from gpumagic._profile.fit.search import Moments
from gpumagic._profile.peaks import is_within_rounding
from gpumagic._records.fit import Trial

_REPEATS = 3


def _kept_and_older(events: Sequence[SiteEvent]) -> tuple[dict[int, int], dict[int, int]]:
    """Gives the sizes of what a run keeps, oldest first, and the indices of its frees of older allocations.

    Both are by address.
    """
    kept: dict[int, int] = {}
    older: dict[int, int] = {}
    for index, (_, address, delta, _) in enumerate(events):
        if delta > 0:
            kept[address] = delta
            continue
        size = kept.pop(address, None)
        if not size:
            older[address] = index
    return kept, older


def _successors(before: Mapping[int, int], now: Mapping[int, int], freed: Mapping[int, int]) -> dict[int, list[int]]:
    """Maps each allocation that the previous run kept and this run freed to those that this run keeps in its place.

    Runs allocate in the same order. Where they keep different numbers, those that were freed share the new ones.
    """
    old = list(before if len(before) == len(now) else filter(freed.__contains__, before))
    new = list(now)
    return {
        address: new[rank * len(new) // len(old) : (rank + 1) * len(new) // len(old)]
        for rank, address in enumerate(old)
        if address in freed
    }


def _repeats(
    events: Sequence[SiteEvent], kept: Mapping[int, int], replaced: Mapping[int, Sequence[int]]
) -> Iterator[Change]:
    """Lists the changes of a few runs in a row.

    `replaced` says what the run before has kept, by the index of the event that frees it.
    """
    for run in range(_REPEATS):
        for index, (_, address, delta, _) in enumerate(events):
            if index not in replaced:
                yield (run, address), delta
            elif run:
                for kept_address in replaced[index]:
                    yield (run - 1, kept_address), -kept[kept_address]


def _most_alive(deltas: Sequence[int]) -> Counter[int]:
    """Counts, for each size, the most allocations that had it at once."""
    alive = Counter[int]()
    most = Counter[int]()
    for delta in deltas:
        alive[abs(delta)] += 1 if delta > 0 else -1
        if alive[delta] > most[delta]:
            most[delta] += 1
    return most


def _moments(deltas: Sequence[int], in_every_run: Counter[int]) -> Moments:
    room = in_every_run.copy()
    growing = 0
    depth = max(accumulate(deltas, initial=0))
    moments: dict[int, int] = {}
    for delta in deltas:
        depth -= delta
        if delta < 0:
            if room[-delta] < 0:
                growing += delta
            room[-delta] += 1
            continue
        room[delta] -= 1
        if room[delta] < 0:
            growing += delta
        if growing:
            moments[growing] = min(depth, moments.get(growing, depth))
    return moments


def _agrees_with_levels(trial: Trial, levels: Sequence[int]) -> bool:
    """Says whether the levels that the events give explain a trial's rise and what it has kept."""
    unexplained_rise = trial.rise_bytes - max(levels)
    unexplained_kept = abs(trial.kept_bytes - levels[-1])
    return is_within_rounding(max(unexplained_rise, unexplained_kept), trial.rise_bytes)


class Trials:
    """The runs on one GPU."""

    def __init__(self) -> None:
        self.all: list[Trial] = []
        self.piles_up = False  # the latest run has added to what the one before kept, instead of replacing it
        self._kept: dict[int, int] = {}
        self._deltas: dict[int, list[int]] = {}  # by value: what a repeat starts with, then its allocations and frees
        self._in_every_run: Counter[int] = Counter()
        self._share_at_peak = 1.0  # of what the previous run has kept

    def add(
        self, trial: Trial, events: Sequence[SiteEvent], rules: PoolRules | None = None, layout: Layout | None = None
    ) -> None:
        """Adds a trial, with what a repeat would need beyond its peak. `layout` is the pool's after the run."""
        before = self._kept
        self._kept, freed = _kept_and_older(events)
        levels = list(levels_of(events))
        if not (events and _agrees_with_levels(trial, levels)):
            self._add_without_events(trial)
            return
        deltas = [delta for _, _, delta, _ in events]
        successors = _successors(before, self._kept, freed)
        for address, new in successors.items():
            deltas[freed[address]] = -sum(map(self._kept.__getitem__, new))
        if rules:
            replaced = {index: successors.get(address, ()) for address, index in freed.items()}
            gaps = lasting_gaps(layout, self._kept) if layout else ()
            size = fragmentation(_repeats(events, self._kept, replaced), rules, gaps)
            trial = replace(trial, fragmentation_bytes=size)
        # What the first run keeps is taken for set-up.
        if len(self.all) > 1:
            stays = sum(size for address, size in before.items() if address not in freed)
            self.piles_up = trial.kept_bytes >= stays > self.all[-1].rise_bytes / 20
        self._note_repeat(trial, [*self._kept.values(), *deltas])
        more = levels[-1] + max(accumulate(deltas, initial=0)) - max(levels)
        self.all.append(replace(trial, repeat_adds_bytes=more))

    def _add_without_events(self, trial: Trial) -> None:
        """Adds a trial whose events are missing, and estimates what a repeat would need.

        Only a second run with one value shows how much of what a run keeps is still alive at the next one's peak.
        """
        last = self.all[-1] if len(self.all) > 1 and self.all[-1].kept_bytes > 0 else None
        if last and trial.value <= last.value:
            self.piles_up = trial.kept_bytes * 2 > last.kept_bytes * (trial.value / last.value) ** 2
        more = round(trial.kept_bytes * self._share_at_peak)
        is_estimated = abs(trial.kept_bytes) * 20 > trial.rise_bytes
        if last and trial.value == last.value and last.is_exact:
            self._share_at_peak = min(1, max(0, trial.peak_bytes - last.peak_bytes) / last.kept_bytes)
            # A peak that sets no new record may have been sampled.
            more = max(0, last.peak_bytes - trial.peak_bytes)
            is_estimated = False
        elif not trial.is_exact:
            # Samples can miss the moment at which an array and its replacement are both alive.
            base = min((earlier.end_bytes for earlier in self.all), default=trial.start_bytes)
            more = max(more, 2 * trial.end_bytes - base - trial.peak_bytes)
            is_estimated &= trial.kept_bytes < 0
        self.all.append(replace(trial, repeat_adds_bytes=more, is_repeat_estimated=is_estimated))

    def _note_repeat(self, trial: Trial, deltas: list[int]) -> None:
        if not trial.ran_out:
            most = _most_alive(deltas)
            self._in_every_run = self._in_every_run & most if self._deltas else most
            self._deltas[trial.value] = deltas

    def moments(self) -> dict[int, Moments]:
        """Gives the moments of the three largest values.

        Whatever each run has had as well, by size and number, is taken not to grow.
        """
        # Between powers of two, one array often takes the size that another had.
        if len(self._deltas) < 2 or all(value.bit_count() == 1 for value in self._deltas):
            return {}
        values = sorted(self._deltas)[-3:]
        *_, middle, last = values
        found = {value: _moments(self._deltas[value], self._in_every_run) for value in values}
        lower = max(found[middle], default=0)
        upper = max(found[last], default=0)
        if upper <= lower or len(self._deltas[last]) >= len(self._deltas[middle]) * 0.9:
            return found
        # Fewer and larger batches of the same data. The results that they collect change in size, but not in sum.
        collected = max(0, upper - (upper - lower) * last // (last - middle))
        return {
            value: {growing - collected: depth for growing, depth in moments.items() if growing > collected}
            for value, moments in found.items()
        }
