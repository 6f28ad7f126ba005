"""The search behind --fit, on cells whose peak is a formula."""

import random
import re
from bisect import bisect_right
from itertools import pairwise
from operator import add

import pytest

from gpumagic._libraries.tracing import levels_of
from gpumagic._profile.fit.search import MOST_RUNS, Search, first_value
from gpumagic._profile.fit.trials import Trials
from gpumagic._records.fit import Trial, Verdict

MIB, GIB = 2**20, 2**30


def search(rise, capacity, budget=None, start=0, state=0, original=32, seconds=lambda value: 0.5):
    """`rise` gives how far a value takes memory above the start. The first run makes `state`, after its peak."""
    trials, value = [], first_value(original)
    while value and len(trials) < MOST_RUNS:
        kept = 0 if trials else state
        size = int(rise(value))
        peak = start + max(kept, size + -size % 512)
        assert peak <= capacity, [*trials, value]
        trials.append(Trial(value, start, peak, kept, seconds(value)))
        start += kept
        found = Search(trials, original, capacity, budget)
        value = found.next_value()
    return found


def largest(rise, room):
    return bisect_right(range(2**50), room, key=rise) - 1


def batch(rng):
    each, gradients = rng.uniform(2, 400) * MIB, rng.uniform(0, 500) * MIB
    return lambda n: gradients + each * n


def knee(rng):
    each, optimiser = rng.uniform(2, 200) * MIB, rng.uniform(200, 2000) * MIB
    return lambda n: max(optimiser, optimiser / 4 + each * n)


def sequence(rng):
    each, pairs = rng.uniform(0.05, 4) * MIB, rng.uniform(50, 5000)
    return lambda n: 100 * MIB + each * n + pairs * n * n


def attention_overtakes(rng):
    each, pairs = rng.uniform(0.2, 2) * MIB, rng.uniform(100, 2000)
    return lambda n: max(each * n, each * n / 10 + pairs * n * n)


def knee_then_square(rng):
    optimiser, pairs = rng.uniform(200, 2000) * MIB, rng.uniform(2000, 100_000)
    return lambda n: max(optimiser, pairs * n * n)


def elements(rng):
    each = rng.choice([4, 8, 24, 1000])
    return lambda n: each * n


def grid(rng):
    each = rng.choice([4, 8, 64])
    return lambda n: each * n**3


@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("shape", [batch, knee, sequence, attention_overtakes, knee_then_square, elements, grid])
def test_it_comes_within_15_percent_and_never_runs_out_of_memory(shape, has_budget):
    for rng in map(random.Random, range(200)):
        rise, start, state = shape(rng), int(rng.uniform(0, 2) * GIB), rng.choice([0, GIB])
        limit = int(rng.uniform(12, 80) * GIB)
        found = search(rise, limit + has_budget * 60 * GIB, limit if has_budget else None, start, state)
        true = largest(rise, limit - start - state)
        assert 0.85 * true <= found.best.value <= true, [point.value for point in found.points]
        assert found.best.size <= found.limit == limit


def events_of(cell, size, variables):
    """In `cell`, `x+2` makes twice `size` and then replaces x with it, and `x-` deletes x."""
    events = []
    for name, sign, factor in re.findall(r"(\w+)([+-])([\d.]*)", cell):
        old = variables.pop(name, None)
        if sign == "+":
            variables[name] = object(), int(size * float(factor or 1))
            events.append((0, *variables[name], None))
        if old:
            events.append((0, old[0], -old[1], None))
    return events


def rise_of(events):
    return max(levels_of(events))


def trial_of(value, start, events):
    levels = list(levels_of(events))
    return Trial(value, start, start + max(levels), levels[-1], 0.5)


def test_a_repeat_has_each_kept_array_at_its_new_size():
    runs, variables, start = Trials(), {}, 0
    for cell in ("x+1 state+50 loss+1 y+1", "x+10 loss+1 y+100"):
        events = events_of(cell, GIB, variables)
        runs.add(trial_of(1, start, events), events)
        start = runs.all[-1].end_bytes
    assert (runs.all[-1].peak_bytes, runs.all[-1].repeat_adds_bytes) == (162 * GIB, 99 * GIB)


@pytest.mark.parametrize("has_events", [True, False])
@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize(
    "cell",
    ["x+", "x+ y+", "x- x+", "x+ t+0.8 t-", "x+ t+ t-", "x+ t+3 t-", "t+0.9 t- x- x+", "t+3 x+ t-", "x+ t+2 y+0.01 t-"],
)
def test_a_cell_that_keeps_what_it_makes(cell, has_budget, has_events):
    for rng in map(random.Random, range(100)):
        each, base, limit = rng.uniform(0.01, 30) * MIB, int(rng.uniform(0, 2) * GIB), int(rng.uniform(12, 80) * GIB)
        capacity, variables = limit + has_budget * 60 * GIB, {}
        start = base + sum(event[2] for event in events_of(cell, rng.choice([0, 64 * each]), variables))
        runs, value = Trials(), first_value(64)
        trials = runs.all
        while value and len(trials) < MOST_RUNS:
            events = events_of(cell, value * each, variables)
            trial = trial_of(value, start, events)
            runs.add(trial, events if has_events else ())
            assert trial.peak_bytes <= capacity, trials
            found = Search(trials, 64, capacity, limit if has_budget else None, runs.moments())
            start, value = trial.end_bytes, found.next_value()
        events_of(cell, each, variables)
        kept = sum(size for _, size in variables.values())
        true = (limit - base) / (kept + rise_of(events_of(cell, each, variables)))
        assert found.verdict() in (Verdict.FOUND, Verdict.AT_LEAST), trials
        assert 0.85 * true <= found.best.value <= true, trials


@pytest.mark.parametrize("seen", [max, add])
def test_a_sampled_peak_may_or_may_not_include_the_array_that_was_replaced(seen):
    runs, start, value = Trials(), 0, 2
    while value and len(runs.all) < MOST_RUNS:
        assert start + value * MIB <= 8 * GIB, runs.all
        runs.add(Trial(value, start, seen(start, value * MIB), value * MIB - start, 0.5, is_exact=False), ())
        found = Search(runs.all, 8, 8 * GIB, None)
        start, value = value * MIB, found.next_value()
    assert 0.85 * 4096 <= found.best.value <= 4096


def test_what_a_value_over_the_budget_has_left_does_not_count_for_the_next():
    runs = Trials()
    for before, value in pairwise((0, 2, 5, 5, 80, 16)):
        runs.add(Trial(value, before * MIB, max(before, value) * MIB, (value - before) * MIB, 0.5), ())
    assert Search(runs.all, 8, GIB, 40 * MIB).next_value() == 16
    runs.add(Trial(16, 16 * MIB, 16 * MIB, 0, 0.5), ())
    assert Search(runs.all, 8, GIB, 40 * MIB).best.value == 16


@pytest.mark.parametrize("last", [50, 30])
def test_results_that_pile_up_are_noticed_without_events(last):
    runs = Trials()
    for start, value in ((0, 2), (2, 50), (52, last)):
        assert not runs.piles_up
        runs.add(Trial(value, start * GIB, (start + value) * GIB, value * GIB, 0.5), ())
    assert runs.piles_up


def training_step(rng, room):
    """Gives the events of a step, in which the optimiser's temporaries may hide the activations."""
    weights, each = int(room * rng.uniform(0.005, 0.2)), 2 ** rng.uniform(1, 12) * MIB
    pairs, kept = rng.choice([0, each / 100]), rng.choice([0, 0.001, 0.03, 0.3])

    def events(n, variables):
        forward = f"output+{kept * n * each + 1:f} hidden+{n * each:f} scores+{n * n * pairs + 2:f} scores-"
        state = "" if "state" in variables else f"state+{2 * weights}"
        rest = f"gradients+{weights} hidden- {state} update+{weights + 512} update- gradients-"
        return events_of(f"{forward} {rest}", 1, variables)

    return events


def test_it_sees_what_grows_under_the_optimisers_peak():
    for rng in map(random.Random, range(500)):
        capacity = int(rng.uniform(12, 80) * GIB)
        step, variables, runs, start, value = training_step(rng, capacity), {}, Trials(), 0, 2

        def need(n, step=step):
            variables = {}
            step(n, variables)
            return sum(size for _, size in variables.values()) + rise_of(step(n, variables))

        true = largest(need, capacity)
        if true < 2:
            continue
        while value and len(runs.all) < MOST_RUNS:
            events = step(value, variables)
            runs.add(trial_of(value, start, events), events)
            assert runs.all[-1].peak_bytes <= capacity, runs.all
            found = Search(runs.all, 8, capacity, None, runs.moments())
            start, value = runs.all[-1].end_bytes, found.next_value()
        assert int(0.85 * true) <= found.best.value <= true, runs.all


def test_a_tight_budget_does_not_hide_a_knee():
    found = search(lambda n: max(50 * MIB, 20 * MIB + n * 2**15), 4 * GIB, 130 * MIB, start=20 * MIB, state=40 * MIB)
    assert 0.85 * 1600 <= found.best.value <= 1600


def test_a_line_and_a_parabola_are_recognised():
    assert search(lambda n: GIB + n * MIB, 80 * GIB, 8 * GIB).formula() == pytest.approx((GIB, MIB))
    assert search(lambda n: n * MIB + n * n * 2048, 80 * GIB, 8 * GIB).formula() == pytest.approx((0, MIB, 2048), abs=1)


def test_a_knee_is_not_taken_for_a_parabola():
    trials = [Trial(n, 0, max(2000, 1500 + 8 * n) * MIB, 0, 0.5) for n in (3, 29, 91, 161)]
    assert Search(trials, 8, 80 * GIB, None).formula() == ()


def test_a_peak_that_stays_the_same():
    assert search(lambda n: GIB, 80 * GIB).verdict() is Verdict.INDEPENDENT


def test_a_number_of_epochs_is_not_raised_for_ever():
    found = search(lambda n: MIB, 80 * GIB, seconds=lambda n: n / 100)
    assert (found.verdict(), found.best.value) == (Verdict.INDEPENDENT, 256)


@pytest.mark.parametrize("state", [0, GIB])
def test_nothing_fits(state):
    found = search(lambda n: GIB + n * GIB, 80 * GIB, GIB, state=state)
    assert (found.verdict(), found.best, found.points[0].value) == (Verdict.NOTHING_FITS, None, 1)


def test_a_first_run_that_fits_only_without_the_optimisers_state_proves_nothing():
    assert search(lambda n: n * GIB, 80 * GIB, 4 * GIB, state=3 * GIB).best.value == 1


def test_a_budget_above_the_gpus_size_gives_way():
    found = search(lambda n: n * GIB, 20 * GIB, 100 * GIB)
    assert (found.is_budget, found.limit, found.best.value) == (False, 20 * GIB, 18)


def test_a_sampled_peak_that_falls_proves_nothing():
    trials = [Trial(value, 0, peak * MIB, 0, 0.01, is_exact=False) for value, peak in ((2, 20), (5, 20), (32, 1))]
    assert Search(trials, 32, GIB, None).verdict() is Verdict.PEAKS_MISSED
