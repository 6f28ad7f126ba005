"""The choice of values, on cells that are only a formula."""

import random

import pytest

from gpumagic._fit.search import MOST_TRIALS, Search
from gpumagic._records.fit import Trial, Verdict

MIB, GIB = 2**20, 2**30
ALL = range(1, 10**9)


def search(peak, goal, original=32, values=ALL, usable=1.0, is_budget=False, error=lambda value: "", **fields):
    """Runs a search. A trial is out of memory once its peak is above the `usable` share of the goal."""
    trials = []
    found = Search(trials, values, original, None)
    while found.next_value() is not None:
        value = found.next_value()
        assert value in values
        assert value not in [trial.value for trial in trials]
        size = int(peak(value))
        if error(value):
            trial = Trial(value, False, 0, error=error(value), is_out_of_range=error(value) == "IndexError")
        elif size > goal * usable and not is_budget:
            trial = Trial(value, False, 0, ran_out=True)
        else:
            trial = Trial(value, size <= goal, 0, size, **{"seconds": 0.01, **fields})
        trials = [*trials, trial]
        found = Search(trials, values, original, goal)
    assert len(trials) <= MOST_TRIALS
    return found, trials


def largest(peak, most):
    low, high = 0, 10**9
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if peak(middle) <= most else (low, middle)
    return low


def random_cell(rng, goal):
    """Gives a peak that is linear, quadratic or cubic, and may be hidden under another moment's, or rounded up."""
    answer = 10 ** rng.uniform(0.3, 4.5)
    constant = goal * rng.uniform(0, 0.7)
    power = rng.choice([1, 1, 2, 3])
    linear_share = rng.choice([0, 0, 0.5])
    floor = rng.choice([0, 0, constant + (goal - constant) * rng.uniform(0, 0.6)])
    block = rng.choice([1, 1, 8]) if answer > 100 else 1

    def peak(value):
        share = (value + -value % block) / answer
        return max(floor, constant + (goal - constant) * (linear_share * share + (1 - linear_share) * share**power))

    return peak, answer


@pytest.mark.parametrize("is_budget", [False, True])
def test_the_answer_is_within_five_per_cent(is_budget):
    rng = random.Random(0)
    for _ in range(1000):
        goal = int(rng.uniform(4, 80) * GIB)
        peak, answer = random_cell(rng, goal)
        usable = 1 if is_budget else rng.choice([1, rng.uniform(0.8, 1)])
        original = max(1, int(answer * 10 ** rng.uniform(-2, 1.5)))
        true = largest(peak, goal * usable)
        found, trials = search(peak, goal, original, usable=usable, is_budget=is_budget)
        value = found.best.value if found.best else 0
        assert 0.95 * true <= value <= true, (true, [(trial.value, trial.fits) for trial in trials])


@pytest.mark.parametrize("original", [1, 2, 8, 10**9 - 1])
def test_one_is_tried_before_giving_up(original):
    found, _ = search(lambda value: value * 3 * GIB, 4 * GIB, original)
    assert (found.best.value, found.verdict()) == (1, Verdict.FOUND)
    found, trials = search(lambda value: value * 5 * GIB, 4 * GIB, original)
    assert (trials[-1].value, found.verdict()) == (1, Verdict.NOTHING_FITS)


@pytest.mark.parametrize(
    ("values", "answer", "verdict"),
    [
        (range(8, 10**9, 8), 96, Verdict.FOUND),
        (range(1, 51), 50, Verdict.AT_LEAST),
        (range(64, 1000, 64), 64, Verdict.FOUND),
        (range(101, 1000), None, Verdict.NOTHING_FITS),
    ],
)
def test_only_the_allowed_values_are_tried(values, answer, verdict):
    found, _ = search(lambda value: value * MIB, 100 * MIB, 7, values)
    assert (found.best and found.best.value, found.verdict()) == (answer, verdict)


def test_an_index_that_is_out_of_range_bounds_the_value():
    for original in (32, 10**6):
        found, _ = search(
            lambda value: value * MIB, 50 * GIB, original, error=lambda value: "IndexError" * (2000 < value < 50 * 1024)
        )
        assert 1900 <= found.best.value <= 2000


def test_another_error_below_a_value_that_is_too_large_means_too_small():
    found, _ = search(lambda value: value**2 * 4096, GIB, 2048, error=lambda value: "ValueError" * (value < 224))
    assert 490 <= found.best.value <= 512
    found, _ = search(lambda value: value * 3 * GIB, 4 * GIB, 8, error=lambda value: "ValueError" * (value == 1))
    assert found.verdict() is Verdict.NOTHING_FITS


def test_a_peak_that_does_not_grow_is_followed_less_far_if_the_time_does():
    found, _ = search(lambda value: GIB, 4 * GIB)
    assert (found.best.value, found.verdict()) == (8192, Verdict.INDEPENDENT)
    slower = [Trial(2, True, 0, GIB, seconds=1), Trial(256, True, 0, GIB, seconds=128)]
    assert Search(slower, ALL, 2, 4 * GIB).verdict() is Verdict.INDEPENDENT


def test_a_peak_that_stops_growing_ends_the_search():
    found, trials = search(lambda value: min(value, 100) * MIB, 4 * GIB)
    assert (found.verdict(), len(trials) < 6) == (Verdict.AT_LEAST, True)


def test_a_peak_that_falls_counts_only_if_it_is_exact():
    assert search(lambda value: GIB / value, 4 * GIB, 2)[0].verdict() is Verdict.FALLS
    assert search(lambda value: GIB / value, 4 * GIB, 2, is_exact=False)[0].verdict() is not Verdict.FALLS


def test_without_the_gpus_size_the_errors_decide():
    trials = []
    while Search(trials, ALL, 4, None).next_value():
        value = Search(trials, ALL, 4, None).next_value()
        trials.append(Trial(value, True, 0, value * MIB) if value <= 700 else Trial(value, False, 0, ran_out=True))
    assert 665 <= Search(trials, ALL, 4, None).best.value <= 700


@pytest.mark.parametrize(
    ("peak", "factors"),
    [
        (lambda value: 100 * MIB + 3 * MIB * value, (100, 3, 0)),
        (lambda value: 100 * MIB + MIB * value**2 / 4, (100, 0, 0.25)),
    ],
)
def test_the_formula(peak, factors):
    found, _ = search(peak, 4 * GIB, 2)
    assert [factor / MIB for factor in found.formula()] == pytest.approx(factors, abs=0.01)


def test_workspaces_that_the_first_trial_makes_are_no_fall():
    mib = 2**20
    trials = [Trial(8, True, 400 * mib, 434 * mib, seconds=0.01), Trial(82, True, 433 * mib, 438 * mib, seconds=0.01)]
    assert Search(trials, ALL, 8, 4096 * mib).next_value() > 82
