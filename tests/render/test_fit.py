"""The view of what --fit found."""

from dataclasses import replace

import pytest

from gpumagic._records.fit import Fit, Trial, Verdict
from tests.support.records import GPU, MIB, shown

SMALL = Trial(2, True, 0, 14 * MIB, seconds=0.1)
BEST = Trial(40, True, 0, 90 * MIB, seconds=0.25)
TRIALS = (Trial(64, False, 0, ran_out=True), SMALL, BEST, Trial(44, False, 0, 98 * MIB, seconds=0.275))
FOUND = Fit("bs", 64, Verdict.FOUND, 4, TRIALS, GPU, 40, 90 * MIB, limit_bytes=100 * MIB, margin_bytes=3 * MIB)


def test_a_fit_gives_the_value_the_trials_and_the_formula():
    assert replace(FOUND, formula=(10 * MIB, 2 * MIB, 0)).to_text().splitlines() == [
        "bs = 40 fits in the 100 MiB that this process can have · its peak was 90 MiB · with a margin of 3 MiB",
        "  value    peak  seconds a run  value / second",
        "      2  14 MiB          0.100              20  fits",
        "     40  90 MiB          0.250             160  fits",
        "     44  98 MiB          0.275             160  too close to the limit",
        "     64                                         out of memory",
        "Each trial ran the cell three times, and its peak leaves out the first.",
        "Estimated from the trials, the peak is about 10 MiB + 2 MiB × bs.",
    ]


@pytest.mark.parametrize(
    ("verdict", "fields", "words"),
    [
        (Verdict.AT_LEAST, {}, "a larger value may fit too"),
        (Verdict.FOUND, {"limit_bytes": None}, "bs = 40 fits on the GPU"),
        (Verdict.INDEPENDENT, {}, "The peak does not depend on bs · it was 90 MiB up to bs = 40"),
        (Verdict.FALLS, {}, "The peak falls as bs rises"),
        (Verdict.PILES_UP, {}, "Each run adds to what the last one kept"),
        (Verdict.NOTHING_FITS, {"trials": TRIALS[3:]}, "that this process can have · bs = 44 needs 98 MiB"),
        (Verdict.NOTHING_FITS, {"trials": TRIALS[:1]}, "bs = 64 runs out of memory"),
        (Verdict.UNKNOWN, {"value": None}, "too few trials were completed"),
        (Verdict.NO_GPU, {"no_gpu_reason": "there is no driver"}, "No GPU figures: there is no driver."),
    ],
)
def test_each_verdict_has_its_own_heading(verdict, fields, words):
    assert words in shown(replace(FOUND, verdict=verdict, **fields))[0]


def test_a_sampled_peak_proves_no_budget():
    sampled = replace(FOUND, trials=(SMALL, replace(BEST, is_exact=False, peak_bound_bytes=900 * MIB)), margin_bytes=0)
    assert shown(sampled)[0].endswith("that this process can have · its peak was at least 90 MiB")
    lines = shown(replace(sampled, is_budget=True))
    assert lines[0] == (
        "bs = 40 may fit in the budget of 100 MiB · not checked, since its peak could only be sampled · "
        "2 is known to fit"
    )
    assert lines[3] == "40 at least 90 MiB 0.250 160 not checked"


def test_a_training_that_was_cut_short_and_an_error_are_pointed_out():
    trials = (replace(BEST, was_cut_short=True), Trial(41, False, 0, error="ValueError: not a `multiple`"))
    lines = shown(replace(FOUND, trials=trials))
    assert lines[0].endswith("it is an error, and not the memory, that stops a larger value")
    assert "seconds a step" in lines[1]
    assert lines[3] == "41 ValueError: not a 'multiple'"
    assert lines[4].startswith("Each trial ended after three optimiser steps,")
