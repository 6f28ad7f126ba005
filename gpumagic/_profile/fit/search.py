"""Chooses the next value to try. It approaches from below, so that no run is out of memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpumagic._records.fit import Trial, Verdict

MOST_RUNS = 8
_MARGIN = 0.08  # of the room for what grows, since a pool cannot use every byte
_CLOSE_ENOUGH = 1.03
_LAST_DISTANCE = 0.4  # what the last run may cover with no caution
_TINY = 2**14
_AFTER_A_KNEE = 2.0  # the power to assume
_SMALL_VALUE = 32  # below it, growth with the square is seldom what counts
_LARGEST_BLIND_FACTOR = 16
_FAR, _FAR_IF_SLOWER, _QUICK_SECONDS = 8192, 256, 0.1


class Point(NamedTuple):
    """What a value needs."""

    value: int
    size: int
    rise: int  # above what is in use whatever the value
    trial: Trial

    @classmethod
    def of(cls, trial: Trial, base: int) -> "Point":
        size = trial.peak_bytes + trial.repeat_adds_bytes
        return cls(trial.value, size, max(1, size - base), trial)


class Curve(NamedTuple):
    """A straight line or a parabola that opens upwards."""

    constant: float
    linear: float
    square: float = 0.0

    @classmethod
    def through(cls, points: Sequence[Point]) -> "Curve":
        """Two or three points, in order."""
        *others, middle, last = points
        slope, square = _slope(middle, last), 0.0
        if others:
            square = max(0.0, (slope - _slope(others[0], middle)) / (last.value - others[0].value))
        linear = slope - square * (middle.value + last.value)
        return cls(last.size - linear * last.value - square * last.value**2, linear, square)

    def at(self, value: float) -> float:
        return self.constant + self.linear * value + self.square * value**2

    def reaches(self, size: float, start: int) -> float:
        """The value at which it does, from a smaller one on."""
        slope, rest = self.linear + 2 * self.square * start, max(0.0, size - self.at(start))
        root = slope + math.sqrt(slope**2 + 4 * self.square * rest)
        return start + 2 * rest / root if root > 0 else math.inf


def _slope(lower: Point, upper: Point) -> float:
    return (upper.size - lower.size) / (upper.value - lower.value)


def _grows(lower: Point, upper: Point) -> bool:
    return upper.size - lower.size > lower.rise / 100


def first_value(original: int) -> int:
    # Batch normalisation cannot train on one sample.
    return 1 if original == 1 else 2


class Search:
    """What the runs so far show."""

    def __init__(self, trials: Sequence[Trial], original: int, capacity: int, budget: int | None) -> None:
        self._trials, self._original = trials, original
        # The next run starts with what this one has kept. A first run that sets something up, such as an optimiser's
        # state, or that replaces what a larger value left, says nothing about the later ones.
        is_set_up = trials[0].changes_what_is_held and not trials[0].ran_out
        steady = trials[1:] if is_set_up else trials
        self._base = min((one.start_bytes + min(0, one.kept_bytes) for one in steady), default=0)
        points = {one.value: Point.of(one, self._base) for one in steady}
        self.points = sorted(points.values())
        least = min(capacity, *(trial.peak_bytes for trial in trials))
        goal = int(capacity - (capacity - least) * _MARGIN)
        # A run may pass the goal, but a pool cannot use the last byte.
        self._ceiling = (capacity + goal) // 2
        self.is_budget = budget is not None and budget <= goal
        self._goal, self.limit = (budget, budget) if budget is not None and self.is_budget else (goal, capacity)
        self._over = [point for point in self.points if point.size > self._goal or point.trial.ran_out][:1]
        self._under = self.points[: self.points.index(self._over[0])] if self._over else self.points
        self.best = self._under[-1] if self._under else None

    def _is_flat(self) -> bool:
        return not self._over and (len(self._under) < 2 or not _grows(*self._under[-2:]))

    def _falls(self) -> bool:
        return len(self._under) > 1 and self._under[-1].rise < self._under[-2].rise * 0.7

    def next_value(self) -> int | None:
        """None once there is no need of another run."""
        if self.best is None:
            if self._over:
                return self._over[0].value // 2 or None
            first = self._trials[0]
            return first.value * 2 if first.peak_bytes + first.kept_bytes <= self._ceiling else 1
        if self._over and self._over[0].trial.ran_out:
            # Such a run did not get as far as its peak, so there is no curve to follow.
            middle = (self.best.value + self._over[0].value) // 2
            return middle if middle > self.best.value * _CLOSE_ENOUGH else None
        if self._falls():
            return None
        if self._is_flat():
            return self._beyond_flat(self.best)
        value, is_last = self.best.value, len(self._trials) == MOST_RUNS - 1
        # Between a value that fits and one that does not, a straight line errs on the safe side.
        has_to_fit = self._over and (len(self.points) > len(self._under) + 1 or is_last)
        estimate = Curve.through([*self._under, *self._over][-2 if has_to_fit else -3 :]).reaches(self._goal, value)
        if self._over:
            estimate = min(estimate, self._over[0].value - 1)
        elif self._under[2:] and self._under[-2].rise >= _TINY and not _grows(*self._under[-3:-1]):
            # A curve through a knee says little, so growth with the square is assumed.
            estimate = min(estimate, value * math.sqrt((self._goal - self._base) / self.best.rise))
        if int(estimate) <= value * _CLOSE_ENOUGH:
            return None
        # A little less, so that the allocator's rounding does not spoil the check.
        aim = max(estimate * (0.96 if is_last else 0.99), min(int(estimate), 25))
        return max(value + 1, int(aim if self._over else min(aim, value * self._safe_factor())))

    def _safe_factor(self) -> float:
        """How far the value can rise even if memory starts to grow with its square, as far as the runs left allow."""
        *others, middle, last = self._under[-3:]
        power, growing = max(1.0, math.log(last.rise / middle.rise, last.value / middle.value)), float(last.rise)
        # Just after a knee, the slope between the last two is too low.
        if others and _slope(middle, last) < _slope(others[0], middle) * 2:
            growing = min(growing, _slope(middle, last) * last.value)
        elif others and middle.rise >= _TINY:
            power = max(power, _AFTER_A_KNEE)
        # Distances are logarithms of how many times the growing part can be multiplied.
        distance, to_goal = (math.log1p((size - last.size) / growing) for size in (self._ceiling, self._goal))
        if not (runs := MOST_RUNS - 1 - len(self._trials)):
            return math.exp(distance / power)
        needed = 1 - ((distance - to_goal + _LAST_DISTANCE) / distance) ** (1 / runs) if distance else 0
        # A pool rounds tiny arrays up, which hides how fast they grow.
        feared = max(3 if middle.rise < _TINY else 2, power + 0.5)
        return math.exp(distance * max(needed / power, 1 / feared))

    def _beyond_flat(self, best: Point) -> int | None:
        """What grows may still lie under another moment's peak, such as the optimiser's."""
        # The variable may count epochs, and then it is the time that grows.
        before = self._under[-2].trial.seconds if self._under[1:] else math.inf
        takes_longer = best.trial.seconds > max(_QUICK_SECONDS, before * 2)
        if best.value >= max(self._original, _FAR_IF_SLOWER if takes_longer else _FAR):
            return None
        room = max(0, self._ceiling - self._base) / best.rise
        return int(
            best.value * min(_LARGEST_BLIND_FACTOR, max(math.sqrt(room), 2 if best.value < _SMALL_VALUE else 1.2))
        )

    def verdict(self) -> Verdict:
        is_done = self.next_value() is None
        if self.best is None:
            return Verdict.NOTHING_FITS if is_done else Verdict.UNKNOWN
        if self._falls() and not self._over:
            return Verdict.FALLS if self.best.trial.is_exact else Verdict.PEAKS_MISSED
        if is_done or len(self._trials) == MOST_RUNS:
            if self._is_flat() and not _grows(self._under[0], self.best):
                return Verdict.INDEPENDENT
            if is_done and not self._is_flat():
                return Verdict.FOUND
        return Verdict.AT_LEAST

    def formula(self) -> tuple[float, ...]:
        """The simplest curve that the three largest values lie on, or four for a parabola."""
        for count in (2, 3):
            if len(self.points) > count:
                curve, (value, size, *_) = Curve.through(self.points[-count:]), self.points[-count - 1]
                if min(curve) > -size / 100 and _grows(*self.points[-2:]) and abs(curve.at(value) - size) <= size / 20:
                    return tuple(max(0.0, factor) for factor in curve[:count])
        return ()
