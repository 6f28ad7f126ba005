"""The parts of the live widget."""

import re
from dataclasses import replace
from datetime import UTC, datetime

from gpumagic._records.devices import Level, Levels
from gpumagic._records.kinds import Kind
from gpumagic._render.live import gauges_html, holders_view, reclaim_view, table_view
from tests.support.records import GPU, MEMORY, MIB, cache, gpu_reset, ledger, reset, shown, snapshot, step, variable


def gauge_and_keys(process_bytes):
    page = gauges_html(Levels((Level(GPU, MEMORY, process_bytes, live_bytes=200 * MIB, cache_bytes=0),)))
    return page, re.findall(r"</span>([^<]+)</span>", page)


def test_the_gauge_divides_the_whole_gpu_and_leaves_out_empty_shares():
    page, keys = gauge_and_keys(350 * MIB)
    assert keys == ["in use 200 MiB", "outside the pools 150 MiB", "other processes 50 MiB", "free 600 MiB"]
    assert re.findall(r"width:([\d.]+)%", page) == ["20.00", "15.00", "5.00", "60.00"]
    assert "this process 350&nbsp;MiB" in page


def test_without_the_processs_figure_the_gauge_does_not_blame_others():
    page, keys = gauge_and_keys(None)
    assert keys == ["in use 200 MiB", "outside the pools, and other processes 200 MiB", "free 600 MiB"]
    assert "this process" not in page


def test_without_a_gpu_the_widget_gives_the_reason():
    assert "No GPU figures: no driver." in gauges_html(Levels((), "no driver"))
    assert shown(reclaim_view(reset(no_gpu_reason="no driver"))) == ["No GPU figures: no driver."]


def test_holders_leave_out_the_cache_and_name_the_gpu_only_among_several():
    first = ledger(variable("a", 8), cache(4))
    second = ledger(cache(4), gpu=replace(GPU, index=1))
    assert shown(holders_view([first], 5)) == ["Largest holders · after the last cell", "8 MiB a"]
    assert shown(holders_view([first, second], 5)) == ["Largest holders on GPU 0 · after the last cell", "8 MiB a"]


def test_reclaiming_says_what_it_would_drop_and_then_what_it_dropped():
    gpu = gpu_reset(step(Kind.OUTPUT, "Out[1]", 8), held=(variable("a", 4), cache(2)))
    done = reset(gpu, dropped_outputs=("Out[1]", "Out[2]"), dropped_traceback=True)
    rows = ["8 MiB Out[1]", "Reclaim cannot free", "2 MiB CuPy cache"]
    losses = "Out[1], Out[2] and the last traceback. Your variables stay."
    forecast = shown(reclaim_view(replace(done, dry_run=True)))
    assert forecast == ["Would give back about 8 MiB on GPU 0", *rows, f"This drops {losses}"]
    assert shown(reclaim_view(done)) == ["Gave back 8 MiB on GPU 0", *rows, f"Dropped {losses}"]
    assert shown(reclaim_view(reset(gpu_reset()))) == ["Nothing to give back on GPU 0"]


def test_a_saved_table_says_how_old_it_is():
    lines = shown(table_view(snapshot(), datetime(2020, 3, 5, 14, 30, tzinfo=UTC)))
    assert lines[-1] == "Not live: these figures are from 2020-03-05 14:30:00 UTC. Run %gpumem watch for live ones."
