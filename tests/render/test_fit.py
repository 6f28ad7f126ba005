"""The view of what --fit found."""

from dataclasses import replace

import pytest

from gpumagic._records.fit import Fit, Trial, Verdict
from tests.support.records import GPU, MIB, shown

TRIALS = (Trial(2, 0, 14 * MIB, 0, 0.1), Trial(40, 0, 90 * MIB, 0, 0.1))
FOUND = Fit("bs", 8, Verdict.FOUND, 2, TRIALS, GPU, 40, 90 * MIB, limit_bytes=100 * MIB, is_budget=True)


def test_a_fit_gives_the_value_the_runs_and_the_formula():
    assert replace(FOUND, formula=(10 * MIB, 2 * MIB, 0)).to_text().splitlines() == [
        "bs = 40 fits in the budget of 100 MiB · checked at 90 MiB · 10 MiB (10%) to spare",
        "  bs    peak     kept",
        "   2  14 MiB  0 Bytes",
        "  40  90 MiB  0 Bytes",
        "On GPU 0 the cell needs about 10 MiB + 2 MiB × bs.",
        "The cell ran 2 times. bs is 8 again.",
    ]


def test_fragmentation_counts_against_the_gpu_but_not_against_a_budget():
    fit = replace(FOUND, fragmentation_bytes=4 * MIB)
    assert shown(fit)[0].endswith("checked at 90 MiB · 10 MiB (10%) to spare")
    assert shown(replace(fit, is_budget=False))[0] == (
        "bs = 40 fits in the 100 MiB that this process can have · checked at 90 MiB · "
        "repeats lose about 4 MiB to fragmentation · 6 MiB (6%) to spare"
    )


@pytest.mark.parametrize(
    ("verdict", "fields", "words"),
    [
        (Verdict.AT_LEAST, {}, "to spare · a larger value may fit too"),
        (Verdict.INDEPENDENT, {}, "The peak does not depend on bs · it was 90 MiB up to bs = 40"),
        (Verdict.FALLS, {}, "The peak falls as bs rises"),
        (Verdict.PEAKS_MISSED, {}, "No value of bs was found · the sampled peak fell as bs rose"),
        (Verdict.PILES_UP, {}, "Each run adds to what the last one kept"),
        (Verdict.NOTHING_FITS, {"needed_bytes": 120 * MIB}, "fits in the budget of 100 MiB · bs = 1 needs 120 MiB"),
        (Verdict.NOTHING_FITS, {"needed_bytes": None}, "bs = 1 runs out of memory"),
        (Verdict.UNKNOWN, {"limit_bytes": None}, "the driver does not say how much memory is free"),
        (Verdict.NO_GPU, {"no_gpu_reason": "there is no driver"}, "No GPU figures: there is no driver."),
    ],
)
def test_each_verdict_has_its_own_heading(verdict, fields, words):
    assert words in shown(replace(FOUND, verdict=verdict, **fields))[0]


def test_a_sampled_peak_and_a_caught_error_are_pointed_out():
    lines = shown(replace(FOUND, trials=(*TRIALS, Trial(50, 0, 99 * MIB, 0, 0.1, is_exact=False, ran_out=True))))
    assert lines[4] == "50 99 MiB 0 Bytes ran out of memory, and caught the error"
    assert lines[5] == "Some peaks were sampled, so a brief one may have been missed."


def test_a_first_run_that_fails_explains_where_the_search_starts():
    assert shown(Fit("bs", 8, Verdict.UNKNOWN, runs=1, unfinished_value=2)) == [
        "No value of bs was found · too few runs were completed",
        "The run with bs = 2 did not finish.",
        "--fit starts at 2, or at 1 if bs is 1. A cell that needs more can use 32 * bs.",
        "The cell ran once. bs is 8 again.",
    ]
