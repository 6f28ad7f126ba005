"""The views of a Dask cluster's snapshot, report and reset."""

import pytest

from gpumagic._records.cluster import ClusterReport, ClusterReset, ClusterSkipped, ClusterSnapshot, Standout, Worker
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Snapshot
from gpumagic._records.messages import Message
from gpumagic._records.report import BudgetCheck
from tests.support.records import (
    HOST,
    MIB,
    cluster,
    gpu_report,
    gpu_reset,
    outside,
    report,
    reset,
    shown,
    snapshot,
    step,
    usage,
    variable,
)

SILENT = Worker("w9", "w9", "far", "timed_out", "did not answer")
EXACT = usage(108, 8, delta_bytes=8 * MIB, peak_live_bytes=16 * MIB, peak_live_method="exact")


def test_a_snapshot_has_a_row_for_each_worker_and_a_total():
    workers = cluster({"w0": usage(300, 200), "w1": usage(100, 0)}, snapshot(), missing=[SILENT])
    standout = Standout("w0", 300 * MIB, 100 * MIB, "frame")
    assert ClusterSnapshot(*workers, (variable("frame", 200), outside(200)), standout).to_text().splitlines() == [
        "Dask cluster · 2 of 3 workers · 2 × T4 · workers hold 400 MiB · in use 200 MiB",
        "  host   GPU  worker  process   in use  cache",
        "  node   0    w0      300 MiB  200 MiB      0  stands out",
        "         1    w1      100 MiB        0      0",
        "  far         w9                               did not answer",
        "  total               400 MiB  200 MiB      0",
        "Held by",
        "  200 MiB  frame",
        "  200 MiB  outside the pools",
        "Worker w0 stands out: it holds 300 MiB, and the others' median is 100 MiB. Most of the difference is frame.",
    ]


def test_top_lists_the_largest_workers_sums_the_rest_and_folds_all_into_the_html():
    workers = cluster({"w0": usage(10, 1), "w1": usage(40, 4), "w2": usage(20, 2)}, snapshot())
    record = ClusterSnapshot(*workers, rows=(), top=1)
    rows = ["node 1 w1 40 MiB 4 MiB 0", "2 more 30 MiB 3 MiB 0 --top 3 lists all", "total 70 MiB 7 MiB 0"]
    assert shown(record)[2:5] == rows
    assert "w0" in record.to_html().partition("All 3 workers</summary>")[2]


def test_a_sum_of_peaks_is_a_bound_and_a_sum_with_an_unknown_is_unknown():
    sampled = usage(None, 4, peak_live_bytes=6 * MIB, peak_live_method="sampled")
    assert shown(ClusterReport(*cluster({"w0": EXACT, "w1": sampled}, report(gpu_report())), (), 1.0)) == [
        "Dask cluster · 2 workers · 2 × T4 · workers hold unknown · peak in use ≤ 22 MiB",
        "host GPU worker process change in use peak in use",
        "node 0 w0 108 MiB +8 MiB 8 MiB 16 MiB",
        "1 w1 unknown unknown 4 MiB ~6 MiB",
        "total unknown unknown 12 MiB ≤ 22 MiB",
        "A peak marked ~ is sampled, and may be too low.",
    ]


@pytest.mark.parametrize(
    ("verdict", "missing", "note"),
    [
        ((False, True), [], "Within the {}."),
        ((True, True), [SILENT], "Over the {}."),
        ((False, False, False), [SILENT], "The {} was not checked on worker w9."),
        ((False, False, False, "a task ran on"), [], "The {} was not checked, since a task ran on."),
    ],
)
def test_a_budget_passes_only_if_every_worker_was_checked(verdict, missing, note):
    workers = cluster({"w0": EXACT}, report(gpu_report()), missing)
    lines = shown(ClusterReport(*workers, (), 1.0, budget=BudgetCheck(20 * MIB, *verdict)))
    assert lines[-1] == note.format("budget of 20 MiB for each worker")


@pytest.mark.parametrize(
    ("dry_run", "heading", "column", "held"),
    [
        (False, "gave back 8 MiB · 1 worker · 1 × T4 · 0.5 s", "given back", "Still held"),
        (True, "would give back about 8 MiB · 1 worker · 1 × T4", "would go", "Would stay"),
    ],
)
def test_a_reset_reports_and_a_dry_run_forecasts(dry_run, heading, column, held):
    workers = cluster({"w0": usage(100, 0, freed_bytes=8 * MIB)}, reset(gpu_reset()))
    steps = (step(Kind.CACHE, "CuPy cache", 8),)
    skipped = (ClusterSkipped(Kind.GARBAGE, "garbage", Message("a task is running"), ("w0",)),)
    assert shown(ClusterReset(dry_run, *workers, 8 * MIB, steps, skipped, (outside(100),), 0.5)) == [
        f"%gpureset --dask {heading}",
        "8 MiB CuPy cache",
        "Skipped garbage on worker w0: a task is running.",
        f"host GPU worker {column} process after in use",
        "node 0 w0 8 MiB 100 MiB 0",
        held,
        "100 MiB outside the pools",
    ]


def test_many_workers_without_a_gpu_share_a_row_and_get_no_figures():
    workers = tuple(Worker(name, name, "node", "ok", result=Snapshot((), HOST, "no driver")) for name in "abcd")
    lines = shown(ClusterSnapshot(workers, (), usage(None, 0), ()))
    assert lines[:2] == ["Dask cluster · 4 workers", "host GPU worker"]
    assert lines[2:] == ["node 4 workers no GPU figures: no driver (a, b, c, d)"]
    assert shown(ClusterSnapshot((), (), usage(None, 0), ())) == ["Dask cluster · no workers"]
