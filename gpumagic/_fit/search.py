"""Chooses the next value to try. The peaks so far show where to look, but only a trial decides what fits."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from gpumagic._records.fit import Trial, Verdict

MOST_TRIALS = 12
_CLOSE_ENOUGH = 1.04
_LARGEST_FACTOR = 16
_FACTOR_WHILE_FLAT = 8
_AFTER_A_NEAR_MISS = 0.88  # a pool can seldom use its last bytes, so the answer tends to lie just below
_NOISE = 2**22  # as from rounding many tiny arrays up
_FAR = 8192
_FAR_FACTOR = 128
_FAR_IF_SLOWER = 256
_QUICK_SECONDS = 0.1


class Point(NamedTuple):
    """The peak that a value reached."""

    value: int
    size: int
    rise: int  # above what was in use before the trial

    def is_above(self, other: "Point") -> bool:
        return self.size - other.size > other.rise / 100


class Curve(NamedTuple):
    """A straight line or a parabola that opens upwards."""

    constant: float
    linear: float
    square: float = 0.0

    @classmethod
    def through(cls, points: Sequence[Point]) -> "Curve":
        """Gives the curve through two or three points, which must be in order."""
        *others, middle, last = points
        slope = _slope(middle, last)
        square = 0.0
        if others:
            square = max(0.0, (slope - _slope(others[0], middle)) / (last.value - others[0].value))
        linear = slope - square * (middle.value + last.value)
        return cls(last.size - linear * last.value - square * last.value**2, linear, square)

    def at(self, value: float) -> float:
        return self.constant + self.linear * value + self.square * value**2

    def reaches(self, size: float, start: int) -> float:
        """Gives the value at which the curve reaches `size`, from the smaller value `start` on."""
        slope = self.linear + 2 * self.square * start
        rest = max(0.0, size - self.at(start))
        root = slope + math.sqrt(slope**2 + 4 * self.square * rest)
        return start + 2 * rest / root if root > 0 else math.inf


def _slope(lower: Point, upper: Point) -> float:
    return (upper.size - lower.size) / (upper.value - lower.value)


def _points_of(trials: Sequence[Trial]) -> list[Point]:
    measured = ((trial, trial.peak_bytes) for trial in trials if not trial.ran_out)
    return sorted(
        Point(trial.value, peak, max(1, peak - trial.start_bytes)) for trial, peak in measured if peak is not None
    )


class Search:
    """What the trials so far show. `goal` is the highest peak that can fit, or None if that is unknown."""

    def __init__(self, trials: Sequence[Trial], values: range, original: int, goal: int | None) -> None:
        self._trials = trials
        self._values = values
        self._original = original
        self._goal = goal
        fitting = [trial for trial in trials if trial.fits]
        self.best = max(fitting, key=attrgetter("value"), default=None)
        self._under = _points_of(fitting)
        self._over = _points_of([trial for trial in trials if not trial.fits])
        # The smallest value that is known to be too large. An error of another kind may mean too small.
        if self.best:
            too_large = [trial for trial in trials if trial.value > self.best.value]
        else:
            too_large = [trial for trial in trials if trial.is_out_of_range or not trial.error]
        self._too_large = min((trial.value for trial in too_large), default=None)

    def _allowed(self, value: float) -> int:
        """Gives the largest of the values that is not above this one, or else the smallest."""
        return self._values[max(0, bisect_right(self._values, value) - 1)]

    def next_value(self) -> int | None:
        """Gives the value to try next, or None once there is no need of another trial, or none is left."""
        return self._wanted_value() if len(self._trials) < MOST_TRIALS else None

    def _wanted_value(self) -> int | None:
        if not self._trials:
            return self._allowed(self._original)
        if self.best is None:
            return self._smaller_value()
        if self._piles_up() or self._falls() or self.best.value == self._values[-1]:
            return None
        best = self.best.value
        # One that does not fit then ends the search.
        least = max(best + self._values.step, self._allowed(best * _CLOSE_ENOUGH))
        if self._too_large is None:
            aim = self._beyond_flat(self.best) if self._is_flat() else self._estimate()
            return None if aim is None else max(least, self._allowed(aim))
        if least >= self._too_large:
            return None
        # And likewise one that does.
        most = min(
            self._too_large - self._values.step, self._allowed(self._too_large / _CLOSE_ENOUGH) + self._values.step
        )
        return max(least, min(most, self._allowed(self._between(best, self._too_large))))

    def _smaller_value(self) -> int | None:
        if self._too_large is None:
            return None
        too_small = max((trial.value for trial in self._trials if trial.value < self._too_large), default=0)
        lowest = max(self._values[0], too_small + self._values.step)
        if lowest >= self._too_large:
            return None
        aim = math.sqrt(lowest * self._too_large)
        if self._goal is not None and len(self._trials) == len(self._over) == 1:
            (point,) = self._over
            aim = max(aim, point.value * (1 - (point.size - self._goal) / point.rise) * _AFTER_A_NEAR_MISS)
        return max(lowest, self._allowed(min(aim, self._too_large - 1)))

    def _estimate(self) -> float:
        """Gives the value whose peak would just reach the goal."""
        last = self._under[-1]
        if self._goal is None:
            return last.value * _FACTOR_WHILE_FLAT
        points = [*self._under, *self._over[:1]][-3:]
        if len(points) > 1:
            estimate = Curve.through(points).reaches(self._goal, last.value)
        else:
            estimate = last.value * (1 + max(0, self._goal - last.size) / last.rise)
        factor = estimate / last.value
        # Until three points show how it curves, a long step may land far too high, where a trial shows nothing.
        if len(points) < 3:
            factor = min(factor, max(2, math.sqrt(factor)))
        return last.value * min(factor, _LARGEST_FACTOR)

    def _between(self, best: int, too_large: int) -> float:
        middle = math.sqrt(best * too_large)
        failures = [trial for trial in self._trials if trial.value > best]
        if self._is_flat() or any(trial.error for trial in failures):
            return middle
        estimate = self._estimate()
        if estimate >= too_large:
            is_first_miss = failures[0] is self._trials[-1]
            return max(middle, too_large * _AFTER_A_NEAR_MISS) if is_first_miss else middle
        # Where the estimates keep missing by a little, they are no better than halving.
        latest = [trial.value for trial in self._trials[-3:]]
        is_creeping = len(latest) == 3 and all(max(pair) < min(pair) * _CLOSE_ENOUGH**2 for pair in pairwise(latest))
        return middle if is_creeping else estimate

    def _piles_up(self) -> bool:
        last = self._trials[-1]
        return last.peak_bytes is not None and last.growth_bytes * 20 > max(1, last.peak_bytes - last.start_bytes)

    def _falls(self) -> bool:
        are_exact = all(trial.is_exact for trial in self._trials)
        if not are_exact or self._too_large is not None:
            return False
        # Not by their rises, since only the first trial makes the libraries' workspaces.
        first = self._under[0]
        return first.size - self._under[-1].size > first.rise * 0.3 + _NOISE

    def flat_since(self) -> int | None:
        """Gives the smallest value that had the best one's peak, or None if that is the best one itself."""
        level = (point.value for point in self._under[:-1] if not self._under[-1].is_above(point))
        return next(level, None)

    def _is_flat(self) -> bool:
        return self.flat_since() is not None

    def _beyond_flat(self, best: Trial) -> int | None:
        """Gives the value to try while the peak does not grow, or None once the value has gone far enough.

        What grows may still lie under another moment's peak, such as the optimiser's.
        """
        flat_since = self.flat_since() or best.value
        has_stopped_growing = flat_since > self._under[0].value and best.value >= flat_since * _FACTOR_WHILE_FLAT
        # The variable may count epochs, and then it is the time that grows.
        quickest = min(trial.seconds or 0 for trial in self._trials if trial.fits)
        takes_longer = (best.seconds or 0) > max(_QUICK_SECONDS, quickest * 2)
        if takes_longer:
            far = self._allowed(max(self._original * _FACTOR_WHILE_FLAT, _FAR_IF_SLOWER))
        else:
            far = self._allowed(max(self._original * _FAR_FACTOR, _FAR))
        if has_stopped_growing or best.value >= far:
            return None
        return min(far, best.value * _FACTOR_WHILE_FLAT)

    def verdict(self) -> Verdict:
        if not self._trials:
            return Verdict.UNKNOWN
        is_done = self._wanted_value() is None
        if self.best is None:
            return Verdict.NOTHING_FITS if is_done else Verdict.UNKNOWN
        if self._piles_up():
            return Verdict.PILES_UP
        if self._falls():
            return Verdict.FALLS
        if not is_done:
            return Verdict.AT_LEAST
        if self._too_large is not None:
            return Verdict.FOUND
        first = self._under[0].value
        has_gone_far = self.best.value >= first * _FACTOR_WHILE_FLAT
        return Verdict.INDEPENDENT if has_gone_far and self.flat_since() == first else Verdict.AT_LEAST

    def formula(self) -> tuple[float, ...]:
        """Gives the factors of the simplest curve that the three largest values lie on, or four for a parabola."""
        points = _points_of([trial for trial in self._trials if trial.is_exact])
        for count in (2, 3):
            if len(points) > count and points[-1].is_above(points[-2]):
                check, *others = points[-count - 1 :]
                curve = Curve.through(others)
                # Beside a large constant, a knee would pass for a parabola.
                allowed = min(check.size / 20, (others[0].size - check.size) / 4 + _NOISE)
                if min(curve) > -check.size / 100 and abs(curve.at(check.value) - check.size) <= allowed:
                    return tuple(max(0.0, factor) for factor in curve)
        return ()
