"""The view of the history."""

from dataclasses import replace

from gpumagic._records.history import CellRecord, History
from tests.support.records import MIB, shown

HOST_ONLY = CellRecord(1, "n = 1", 0.25, 50 * MIB)
CELL = CellRecord(2, "a = f()", 1.5, 60 * MIB, "GPU 0", 108 * MIB, 8 * MIB, 8 * MIB, 8 * MIB, 16 * MIB, "exact")


def test_the_history_charts_peaks_stars_sampled_ones_and_shows_no_zero_for_unknown():
    unknown = replace(CELL, process_bytes=None, delta_bytes=None, peak_live_bytes=8 * MIB, peak_live_method="sampled")
    assert History((HOST_ONLY, CELL, replace(unknown, execution_count=3))).to_text().splitlines() == [
        "GPU 0 · 3 measured cells",
        "   █▄",
        "  cell  process  change  in use    peak  host RAM  seconds",
        "   [1]                                     50 MiB     0.25  n = 1",
        "   [2]  108 MiB  +8 MiB   8 MiB  16 MiB    60 MiB     1.50  a = f()",
        "   [3]  unknown           8 MiB  8 MiB*    60 MiB     1.50  a = f()",
        "* sampled",
    ]


def test_three_growing_runs_are_flagged_even_where_top_cuts_the_cell():
    superseded = replace(CELL, execution_count=1, growing_runs=3, is_latest_run=False)
    cells = (superseded, replace(CELL, growing_runs=3), replace(CELL, execution_count=3, growing_runs=2))
    lines = shown(History(cells, top=1))
    assert lines[0] == "GPU 0 · 3 measured cells · the last 1 listed"
    assert lines[3].startswith("[3] ")
    assert lines[4:] == ["[2] a = f() grew in each of its last 3 runs; try %%gpumem --repeat 5"]


def test_each_gpu_has_a_table_of_its_own():
    lines = shown(History((CELL, replace(CELL, gpu="GPU 1"))))
    assert [line for line in lines if "measured" in line] == ["GPU 0 · 1 measured cell", "GPU 1 · 1 measured cell"]


def test_a_history_without_a_gpu_or_without_cells_says_so():
    assert shown(History((HOST_ONLY,)))[0] == "No GPU · 1 measured cell"
    assert shown(History(())) == ["No cell has been measured yet. %gpumem on measures them all."]


def test_a_cells_backticks_are_its_own():
    history = History((CellRecord(1, "!echo `date`", 0.1, 0),))
    assert shown(history)[-1].endswith("!echo `date`")
