"""Chooses the next value to try. It approaches from below, so that no run is out of memory."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpumagic._records.fit import Trial, Verdict

_LAST_DISTANCE = 0.4  # what the last run may cover with no caution
_TINY = 2**14
_AFTER_A_KNEE = 2.0  # the power to assume
MOST_RUNS = 8
_MARGIN = 0.08  # of the room for what grows, since a pool cannot use every byte
_CLOSE_ENOUGH = 1.03
_NEAR = 0.75
_NOISE = 2**22  # as from rounding many tiny arrays up
_SMALL_VALUE = 32  # below it, growth with the square is seldom what counts
_LARGEST_BLIND_FACTOR = 16
_FAR = 8192
_FAR_IF_SLOWER = 256
_QUICK_SECONDS = 0.1

# The moments of a run: by how much of what grows with the value is alive, how far the level is below the peak.
Moments = Mapping[int, int]


class Point(NamedTuple):
    """What a value needs."""

    value: int
    size: int
    rise: int  # above what is in use whatever the value
    trial: Trial

    @classmethod
    def of(cls, trial: Trial, base: int) -> "Point":
        return cls(trial.value, trial.needed_bytes, max(1, trial.needed_bytes - base), trial)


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


def grows(lower: Point, upper: Point) -> bool:
    return upper.size - lower.size > lower.rise / 100


class Approach(NamedTuple):
    """Two or three points in order, whose sizes are to rise to `goal`, and must not pass `ceiling`."""

    points: Sequence[Point]
    goal: float
    ceiling: float

    def estimate(self) -> float:
        """Gives the value that reaches the goal."""
        *others, middle, last = self.points
        estimate = Curve.through(self.points).reaches(self.goal, last.value)
        if others and middle.rise >= _TINY and not grows(others[0], middle):
            # A curve through a knee says little, so growth with the square is assumed.
            return min(estimate, last.value * math.sqrt(1 + (self.goal - last.size) / last.rise))
        return estimate

    def safe_factor(self, runs_left: int) -> float:
        """Gives the factor by which the value can rise even if memory starts to grow with its square.

        It is only as cautious as the runs left allow.
        """
        *others, middle, last = self.points
        power = max(1.0, math.log(last.rise / middle.rise, last.value / middle.value))
        growing = float(last.rise)
        # Just after a knee, the slope between the last two is too low.
        if others and _slope(middle, last) < _slope(others[0], middle) * 2:
            growing = min(growing, _slope(middle, last) * last.value)
        elif others and middle.rise >= _TINY:
            power = max(power, _AFTER_A_KNEE)
        # Distances are logarithms of how many times the growing part can be multiplied.
        distance = math.log1p((self.ceiling - last.size) / growing)
        to_goal = math.log1p((self.goal - last.size) / growing)
        if runs_left <= 1:
            return math.exp(distance / power)
        needed = 1 - ((distance - to_goal + _LAST_DISTANCE) / distance) ** (1 / (runs_left - 1)) if distance else 0
        # A pool rounds tiny arrays up, which hides how fast they grow.
        feared = max(3 if middle.rise < _TINY else 2, power + 0.5)
        return math.exp(distance * max(needed / power, 1 / feared))


def first_value(original: int) -> int:
    # Batch normalisation cannot train on one sample.
    return 1 if original == 1 else 2


def _is_warm_up(first: Trial, second: Trial | None = None) -> bool:
    """Says whether the first run says nothing about the later ones.

    It may make an optimiser's state, replace what a larger value left, or try out CUDA kernels for a compiler.
    """
    if first.ran_out:
        return False
    most = second.rise_bytes * max(1, first.value / second.value) ** 3 + _NOISE if second else math.inf
    return first.changes_what_is_held or first.rise_bytes > most


class Search:
    """What the runs so far show."""

    def __init__(
        self,
        trials: Sequence[Trial],
        original: int,
        capacity: int,
        budget: int | None,
        moments: Mapping[int, Moments] = {},
    ) -> None:
        """Sorts the trials into those that fit and those that do not. `moments` are by value."""
        self._trials = trials
        self._original = original
        self._moments = moments
        steady = trials[1:] if _is_warm_up(*trials[:2]) else trials
        self._base = min((trial.start_bytes + min(0, trial.kept_bytes) for trial in steady), default=0)
        points = {trial.value: Point.of(trial, self._base) for trial in steady}
        self.points = sorted(points.values())
        least = min(capacity, *(trial.peak_bytes for trial in trials))
        full = max(least, self._base + int((capacity - self._base) / (1 + self._fragmentation())))
        goal = int(min(capacity - (capacity - least) * _MARGIN, full - (full - least) * _MARGIN / 2))
        # A run may pass the goal, but a pool cannot use the last byte.
        self._ceiling = (full + goal) // 2
        self.is_budget = budget is not None and budget <= goal
        if budget is not None and self.is_budget:
            # What a repeat needs may have been estimated a little low.
            has_estimates = any(trial.is_repeat_estimated for trial in trials)
            margin = max(0, budget - least) * _MARGIN / 2 if has_estimates else 0
            self._goal = int(budget - margin)
            self.limit = budget
        else:
            self._goal = goal
            self.limit = capacity
        most = self._goal if self.is_budget else self._ceiling
        self._over = [point for point in self.points if point.size > most or point.trial.ran_out][:1]
        self._under = self.points[: self.points.index(self._over[0])] if self._over else self.points
        self.best = self._under[-1] if self._under else None

    def _fragmentation(self) -> float:
        """Gives the fragmentation as a share of the rise.

        It changes with the arrays' sizes, so only the largest values count.
        """
        near = (point for point in self.points if point.value >= self.points[-1].value * _NEAR)
        return max((point.trial.fragmentation_bytes / point.rise for point in near), default=0)

    def _is_flat(self) -> bool:
        if self._over:
            return False
        if len(self._under) > 1 and grows(*self._under[-2:]):
            return False
        return self._growing_part() is None

    def _falls(self) -> bool:
        return len(self._under) > 1 and self._under[-1].rise < self._under[0].rise * 0.7 - _NOISE

    def next_value(self) -> int | None:
        """Gives the value to try next, or None once there is no need of another run."""
        value = self._new_value()
        last = self._trials[-1]
        has_repeated = len({trial.value for trial in self._trials}) < len(self._trials)
        if self.best and self.best.trial is last:
            # One repeat shows how to estimate the others, and one more checks the answer.
            wants_repeat = not (value and has_repeated)
        else:
            # Its peak may be only what a larger value had left.
            wants_repeat = last.kept_bytes < 0 and any(point.trial is last for point in self._over)
        return last.value if wants_repeat and last.is_repeat_estimated else value

    def _new_value(self) -> int | None:
        if self.best is None:
            if self._over:
                return self._over[0].value // 2 or None
            first = self._trials[0]
            room = (self._ceiling - first.end_bytes) / max(1, first.rise_bytes)
            return next((value for value in (5, 3, 2) if (value / first.value) ** 2 <= room), 1)
        if self._over and self._over[0].trial.ran_out:
            # Such a run did not get as far as its peak, so there is no curve to follow.
            middle = (self.best.value + self._over[0].value) // 2
            return middle if middle > self.best.value * _CLOSE_ENOUGH else None
        if self._falls():
            return None
        if self._is_flat():
            return self._beyond_flat(self.best)
        if self.best.size >= self._goal:
            return None
        value = self.best.value
        runs_left = MOST_RUNS - len(self._trials)
        if self._over:
            # Between a value that fits and one that does not, a straight line errs on the safe side.
            has_to_fit = len(self.points) > len(self._under) + 1 or runs_left == 1
            point_count = 2 if has_to_fit else 3
            curve = Curve.through([*self._under, *self._over][-point_count:])
            estimate = min(curve.reaches(self._goal, value), self._over[0].value - 1)
            most = math.inf
        else:
            approach = self._growing_part() or Approach(self._under[-3:], self._goal, self._ceiling)
            estimate = approach.estimate()
            most = value * approach.safe_factor(runs_left)
        if int(estimate) <= value * _CLOSE_ENOUGH:
            return None
        # A little less, so that the allocator's rounding does not spoil the check.
        aim = max(estimate * (0.96 if runs_left == 1 else 0.99), min(int(estimate), 25))
        return max(value + 1, int(min(aim, most)))

    def _times_until(self, size: int, point: Point) -> float:
        """Says how many times what grows can be multiplied before some moment of the run needs `size`."""
        moments = self._moments[point.value].items()
        return 1 + min(((size - point.size + depth) / growing for growing, depth in moments), default=math.inf)

    def _growing_part(self) -> Approach | None:
        """Gives the approach of only what grows, which has no knee, as the peak can have.

        It gives None if that part is unknown, is negligible or does not follow the value.
        """
        points = []
        for point in self._under[-3:]:
            size = max(self._moments.get(point.value, ()), default=0)
            if size:
                points.append(point._replace(size=size, rise=size))
        if len(points) < 2:
            return None
        best = self._under[-1]
        if points[-1].value != best.value:
            return None
        *_, middle, last = points
        if last.size * 100 < best.rise or (last.size / middle.size) ** 2 < last.value / middle.value:
            return None
        goal = last.size * self._times_until(self._goal, best)
        ceiling = last.size * self._times_until(self._ceiling, best)
        return Approach(points, goal, ceiling)

    def _beyond_flat(self, best: Point) -> int | None:
        """Gives the value to try while the peak has not grown, or None once the value has gone far enough.

        What grows may still lie under another moment's peak, such as the optimiser's.
        """
        # The variable may count epochs, and then it is the time that grows.
        seconds_before = self._under[-2].trial.seconds if len(self._under) > 1 else math.inf
        takes_longer = best.trial.seconds > max(_QUICK_SECONDS, seconds_before * 2)
        far = max(self._original, _FAR_IF_SLOWER if takes_longer else _FAR)
        if best.value >= far:
            return None
        if best.value in self._moments:
            room = self._times_until(self._ceiling, best)
        else:
            room = max(0, self._ceiling - self._base) / best.rise
        if len(self._under) == 1:
            least_factor: float = 1
        elif best.value < _SMALL_VALUE:
            least_factor = 2
        else:
            least_factor = 1.2
        # If even the next value may not fit, a smaller one shows what grows.
        if len(self._under) == 1 and best.value > 1 and room * best.value < best.value + 1:
            return best.value - 1
        factor = min(_LARGEST_BLIND_FACTOR, max(math.sqrt(room), least_factor))
        # Odd, or else what grows would often take a size that something else has had in each run.
        value = int(best.value * factor - 1) | 1
        return min(far, max(best.value + 1, value))

    def verdict(self) -> Verdict:
        is_done = self.next_value() is None
        if self.best is None:
            return Verdict.NOTHING_FITS if is_done else Verdict.UNKNOWN
        if self._falls() and not self._over:
            return Verdict.FALLS if self.best.trial.is_exact else Verdict.PEAKS_MISSED
        if is_done or len(self._trials) == MOST_RUNS:
            if self._is_flat() and not grows(self._under[0], self.best):
                return Verdict.INDEPENDENT
            if is_done and not self._is_flat():
                return Verdict.FOUND
        return Verdict.AT_LEAST

    def formula(self) -> tuple[float, ...]:
        """Gives the factors of the simplest curve that the three largest values lie on, or four for a parabola."""
        points = [point for point in self.points if not point.trial.ran_out]
        for count in (2, 3):
            if len(points) > count and grows(*points[-2:]):
                check, *others = points[-count - 1 :]
                curve = Curve.through(others)
                # Beside a large constant, a knee would pass for a parabola.
                allowed = min(check.size / 20, (others[0].size - check.size) / 4 + _NOISE)
                if min(curve) > -check.size / 100 and abs(curve.at(check.value) - check.size) <= allowed:
                    return tuple(max(0.0, factor) for factor in curve[:count])
        return ()
