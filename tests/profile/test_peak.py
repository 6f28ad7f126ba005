"""--peak with a library that knows nothing of training."""

import random
import re
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumagic
from gpumagic._libraries.tracing import Purpose
from gpumagic._process.sites import Source
from gpumagic._profile.breakdown.origins import Line, Origins
from gpumagic._profile.breakdown.replay import Held, Replay
from gpumagic._profile.breakdown.summary import summarise
from gpumagic._records.kinds import PeakRole
from gpumagic._simulator.driver import this_pool
from gpumagic._snapshot.allocations import id_of
from tests.support.kernels import MIB


def roles(breakdown):
    assert sum(part["size_bytes"] for part in breakdown["parts"]) == breakdown["size_bytes"]
    return {part["role"]: part["size_bytes"] / MIB for part in breakdown["parts"]}


def test_lines_functions_and_variables(any_kernel):
    any_kernel.run("""
        points, old = cp.empty(8 * MIB, 'u1'), cp.empty(4 * MIB, 'u1')
        def distances():
            gaps = cp.empty(64 * MIB, 'u1')
            squares = cp.empty(32 * MIB, 'u1')
            return cp.empty(2 * MIB, 'u1')
    """)
    report = any_kernel.measure("d = distances()\ndel old\nlater = cp.empty(16 * MIB, 'u1')", "--peak")
    breakdown = report["breakdown"]
    assert (breakdown["size_bytes"], report["peak_live_method"]) == (report["peak_live_bytes"], "exact")
    assert roles(breakdown) == {"temporaries": 96, "other variables": 14}
    assert "points (8 MiB), old (4 MiB), d (2 MiB)" in any_kernel.shown
    assert "64 MiB  line 3 in distances(), from line 2  gaps = cp.empty(64 * MIB, 'u1')" in any_kernel.shown
    assert breakdown["place"] == "line 5 in distances()"
    assert max(map(sum, zip(*(series["sizes_bytes"] for series in breakdown["timeline"]), strict=True))) == 110 * MIB
    assert "work on the data in pieces" in any_kernel.shown


def test_it_leaves_no_hook_in_cupy(cupy_kernel):
    cupy_kernel.attempt("%%gpumem --peak --lines\ncp.empty(MIB); 1 / 0")
    assert cupy_kernel.value("list(cp.cuda.memory_hook.get_memory_hooks())") == []


def test_what_another_thread_allocates_in_cupy_is_unnamed(cupy_kernel):
    cupy_kernel.run("import threading; x = cp.empty(1)")
    code = "thread = threading.Thread(target=lambda: cp.empty(64 * MIB, 'u1').size); thread.start(); thread.join()"
    assert roles(cupy_kernel.measure(code, "--peak")["breakdown"])["unnamed"] == 64
    assert "could not follow every allocation" in cupy_kernel.shown


def test_errors_that_the_cell_caught_are_counted(any_kernel):
    any_kernel.run("cp.empty(1);")
    any_kernel.measure("for _ in 'ab':\n    try: cp.empty(2**50, 'u1')\n    except MemoryError: pass")
    assert "ran out of GPU memory 2 times and went on" in any_kernel.shown
    assert "went on" not in any_kernel.attempt("%%gpumem\ncp.empty(2**50, 'u1')").text


@pytest.mark.parametrize("ending", ["1 / 0", "raise KeyboardInterrupt", "mib(9000)"])
def test_it_reports_on_a_cell_that_fails(shell, ending):
    shown = shell.run(f"%%gpumem --peak\ndef work():\n    a = cp.empty(2**23)\n    {ending}\nwork()")
    assert "64 MiB  temporaries  line 3 in work()" in shown


def test_a_cell_that_only_frees_peaks_at_its_start(shell):
    shell.run("a = mib(8)")
    assert "Peak 8 MiB on simulated GPU 0\n  8 MiB  other variables  a" in shell.run("%%gpumem --peak\ndel a")


def test_a_list_that_grows(shell):
    shell.run("class Box: pass\nbox = Box(); box.seen = []")
    shown = shell.run("%%gpumem --peak\nfor _ in range(10): box.seen.append(mib(4))")
    assert "grows 4 MiB at a time, in box.seen; full after about 960 more" in shown
    assert "grows" not in shell.run("%%gpumem --peak\nfor _ in range(10): latest = mib(4)")


def test_source_text_stays_text(shell):
    shell.run("%%gpumem --peak -o report\nx = cp.empty(2**20)  # <img src=x onerror=alert(1)>")
    html = shell.user_ns["report"].to_html()
    assert "&lt;img" in html
    assert "<img" not in html


def test_more_allocations_than_a_tracer_holds(mib, monkeypatch):
    monkeypatch.setattr("gpumagic._libraries.tracing.MAX_EVENTS", 2000)
    with gpumagic.measure(peak=True) as measured:
        queue = this_pool().listeners[-1].func.__self__
        for number in range(3000):
            mib(100 if number == 1234 else 1)
            while queue.is_filling() and number % 500 == 0:
                time.sleep(0.01)
    breakdown = measured.report.gpus[0].breakdown
    assert (breakdown.lines[0].size_bytes, measured.report.notes) == (100 * MIB, ())
    assert len(breakdown.timeline[0].sizes_bytes) <= 96


def test_an_overflow_gives_a_note_and_no_wrong_answer(mib, monkeypatch):
    monkeypatch.setattr("gpumagic._libraries.tracing.MAX_EVENTS", 10)
    monkeypatch.setattr("gpumagic._profile.sampler._SECONDS_BETWEEN_CHECKS", 600)
    with gpumagic.measure(peak=True) as measured:
        for size in range(1, 20):
            mib(size)
    (report,) = measured.report.gpus
    assert (report.breakdown, report.peak_live_bytes) == (None, 19 * MIB)
    assert "could not follow every allocation of simulated" in measured.report.notes[0]


@given(st.integers(0, 2**32), st.integers(1, 600))
def test_a_replay_agrees_with_keeping_every_moment(seed, count):
    rng, origins = random.Random(seed), Origins(None)
    lines = [origins.with_meaning(Purpose(), Line(f"line {number}", ""), None, ()) for number in range(5)]
    alive = {256 * number: (rng.randint(1, 999), None) for number in range(1, 4)}
    held = {id_of(address): Held(size, PeakRole.VARIABLES, "old") for address, (size, _) in alive.items()}
    replay, moments = Replay(origins, sum(block.size for block in held.values()), held), [dict(alive)]
    events = []
    for _ in range(count):
        address = 256 * rng.randint(1, 12)
        if address in alive:
            events.append((0, address, -alive.pop(address)[0], lines[0]))
        else:
            alive[address] = rng.randint(1, 999), rng.choice(lines)
            events.append((0, address, *alive[address]))
        moments.append(dict(alive))
    while events:
        size = rng.randint(1, count)
        replay.feed(events[:size])
        del events[:size]
    replay.close({})
    breakdown = summarise(replay, lambda _: None, ())
    peak = max(moments, key=lambda moment: sum(size for size, _ in moment.values())).values()
    expected = {line.line.place: sum(size for size, origin in peak if origin is line) for line in lines}
    assert {line.place: line.size_bytes for line in breakdown.lines} == {k: v for k, v in expected.items() if v}
    assert sum(part.size_bytes for part in breakdown.parts) == breakdown.size_bytes == sum(size for size, _ in peak)
    assert all(sum(sample.sizes.values()) == sample.level for sample in replay.samples)


def test_a_cluster_refuses_it(cp):
    with pytest.raises(ValueError, match="--peak does not work on a Dask cluster"):
        gpumagic.measure(peak=True, client=sys)


def test_what_outlives_the_cell_has_the_size_that_the_ledger_gives_it():
    origins = Origins(Source("cell", "<module>", []))
    origin = origins.with_meaning(Purpose(), None, None, ())
    replay = Replay(origins, 0, {})
    replay.feed([(0, 4096, 3 * MIB, origin), (1, 8192, MIB, origin), (2, 8192, -MIB, origin)])
    replay.close({id_of(4096): Held(4 * MIB, PeakRole.OPTIMISER_STATE, "opt")})
    breakdown = summarise(replay, lambda origin: None, ())
    assert [(part.role, part.size_bytes / MIB) for part in breakdown.parts] == [
        ("optimiser state", 4),
        ("temporaries", 1),
    ]
    assert breakdown.size_bytes == 5 * MIB


def test_a_helpers_allocation_names_the_line_that_called_it(shell):
    shell.run("def load(size): return cp.empty(size * 2**20, 'u1')")
    shown = shell.run("%%gpumem --peak\nsmall = load(8)\nlarge = load(32)")
    assert re.search(r"32 MiB +line 1 in load\(\), from line 3 .*\n +8 MiB +line 1 in load\(\), from line 2 ", shown)
