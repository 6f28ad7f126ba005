"""The views of a cell's report."""

import pytest

from gpumagic._records.devices import DeviceMemory
from gpumagic._records.kinds import Phase
from gpumagic._records.ledger import Item
from gpumagic._records.report import (
    Accumulation,
    BudgetCheck,
    Growth,
    NativeSite,
    PeakLine,
    Repetition,
    Share,
    SourceLine,
)
from gpumagic._render.report import one_line
from tests.support.records import (
    MEMORY,
    MIB,
    breakdown,
    cache,
    change,
    gpu_report,
    ledger,
    outside,
    report,
    shown,
    variable,
)

CHANGES = (
    change(variable("a", 32), "new"),
    change(variable("b", 12), "grown", before_mib=4),
    change(variable("c", 0), "freed", before_mib=2),
    change(cache(1), "new"),
)


def test_a_report_lists_changes_that_add_up_to_the_heading():
    assert report(gpu_report(*CHANGES, peak_process_bytes=200 * MIB)).to_text().splitlines() == [
        "GPU 0 T4 · this process 106 MiB → 145 MiB (+39 MiB) · peak in use 64 MiB · process peak 200 MiB (sampled)",
        "  +32 MiB  a           new",
        "   +8 MiB  b           grown to 12 MiB",
        "   -2 MiB  c           freed",
        "   +1 MiB  CuPy cache",
        "Host RAM 50 MiB (±0)",
    ]


def test_top_nets_the_changes_that_it_cuts():
    lines = shown(report(gpu_report(*CHANGES), top=1))
    assert lines[1:-1] == ["+32 MiB a new", "+6 MiB 2 more b, c; --top 3 lists all", "+1 MiB CuPy cache"]


def test_a_sampled_peak_is_marked_and_a_flat_process_peak_is_left_out():
    gpu = gpu_report(peak_live_method="sampled", peak_process_bytes=100 * MIB)
    assert shown(report(gpu))[0] == "GPU 0 T4 · this process 100 MiB (±0) · peak in use 64 MiB (sampled)"


def test_without_the_processs_figure_the_whole_gpus_change_stands_in():
    before = ledger(outside(None), memory=DeviceMemory(1000 * MIB, 370 * MIB, 630 * MIB))
    gpu = gpu_report(before=before, after=ledger(outside(None), memory=MEMORY), delta_bytes=None)
    assert " · this process unknown (whole GPU +30 MiB) · " in shown(report(gpu))[0]


@pytest.mark.parametrize(
    ("verdict", "note"),
    [
        ((False, True), "Within the budget of 80 MiB."),
        ((False, False), "Within the budget of 80 MiB: the peak was at most 70 MiB."),
        ((True, False), "Over the budget of 80 MiB."),
        ((False, False, False, "a thread ran on"), "The budget of 80 MiB was not checked, since a thread ran on."),
    ],
)
def test_a_budget_passes_fails_or_is_not_checked(verdict, note):
    assert shown(report(gpu_report(peak_bound_bytes=70 * MIB), budget=BudgetCheck(80 * MIB, *verdict)))[-1] == note


def test_without_a_gpu_a_budget_is_not_checked():
    assert shown(report(no_gpu_reason="there is no driver", budget=BudgetCheck(MIB, False, False, checked=False))) == [
        "No GPU figures: there is no driver.",
        "Host RAM 50 MiB (±0)",
        "The budget of 1 MiB was not checked, since there are no GPU figures.",
    ]


def test_the_peak_says_when_it_came_what_made_it_and_what_piles_up():
    shares = [Share("net.*", 48 * MIB, count=4), Share("net", 16 * MIB)]
    made_by = (PeakLine("line 3", "net(x)", 64 * MIB, (PeakLine("linear.py:9", "x @ w", 40 * MIB),)),)
    growth = (Accumulation("losses", "", 2 * MIB, 1266, True), Accumulation("", "line 5", MIB, None, False))
    peak = breakdown(*shares, phase=Phase.BACKWARD, step=2, steps=5, place="line 4", lines=made_by, growth=growth)
    assert shown(report(gpu_report(breakdown=peak)))[:-2] == [
        "Peak 64 MiB on GPU 0 · in the backward pass of step 2 of 5, at line 4",
        "Memory grows 2 MiB per step, in losses; full near step 1,300.",
        "Memory grows 1 MiB at a time, from line 5.",
        "64 MiB activations net.* ×4 (48 MiB), the rest of net (16 MiB)",
        "at the peak made by",
        "64 MiB line 3 net(x)",
        "40 MiB linear.py:9 x @ w",
    ]


def test_a_line_that_allocated_nothing_has_no_figures():
    keeps = SourceLine(2, "a = f()", 8 * MIB, 8 * MIB, 8 * MIB, functions=(Item("f", 8 * MIB),))
    lines = (SourceLine(1, "n = 1"), keeps, SourceLine(3, "a + a", 8 * MIB, 0, 16 * MIB))
    rows = shown(report(gpu_report(lines=lines)))[2:-1]
    assert rows == ["1 n = 1", "+8 MiB 8 MiB 2 a = f() 8 MiB in f", "±0 16 MiB 3 a + a"]


def test_native_allocations_that_top_cuts_still_count_as_not_freed():
    partly = NativeSite(2, "run()", "solve", 3, 12 * MIB, 1, 4 * MIB)
    leaked = NativeSite(None, "", "", 1, MIB, 1, MIB)
    assert shown(report(native=(partly, leaked, leaked, leaked), top=2))[2:] == [
        "Native allocations · 7 MiB not freed · 2 more places not listed",
        "12 MiB line 2 3 allocations, 1 not freed (4 MiB): run(), in solve",
        "1 MiB another thread 1 allocation, not freed",
    ]


@pytest.mark.parametrize(
    ("growth", "verdict"),
    [
        ((0,), "steady"),
        ((0, (), MIB), "rose by 1 MiB, but not in most runs; more runs can tell whether that is a leak"),
        ((MIB, (Item("kept", MIB),)), "grows 1 MiB per run, held by kept"),
        ((MIB, (Item("outside the pools", MIB),)), "grows 1 MiB per run, outside the pools; --native finds the line"),
    ],
)
def test_repeats_tell_a_leak_from_a_single_rise(growth, verdict):
    lines = shown(report(repetition=Repetition(5, 2, (Growth("GPU 0", *growth),))))
    assert lines[2:] == ["5 runs · the first 2 taken as warm-up", f"GPU 0: {verdict}"]


def test_a_single_run_gives_no_verdict():
    assert shown(report(repetition=Repetition(1, 1, ())))[-1] == "1 run · too few to tell a leak from the warm-up"


def test_trackings_line_names_holders_first_and_is_silent_without_a_change():
    lines = shown(one_line(report(gpu_report(*reversed(CHANGES)))))
    assert lines == ["GPU 0 · 145 MiB (+39 MiB) · c -2 MiB, b +8 MiB, a +32 MiB, 1 more · peak in use 64 MiB"]
    assert one_line(report(gpu_report(change(variable("a", 8), "replaced", before_mib=8)))) == []
