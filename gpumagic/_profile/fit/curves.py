"""Extends what a few values have needed to larger ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpumagic._records.fit import Trial

_LAST_DISTANCE = 0.4  # what the last run may cover with no caution
_TINY = 2**14
_AFTER_A_KNEE = 2.0  # the power to assume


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
