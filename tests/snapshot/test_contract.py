"""What must hold alike on the simulated GPU, on CuPy's real pool over the stand-in, and on a real GPU."""

from tests.support.kernels import MIB


def changes(report):
    return {change["name"]: (change["status"], round(change["delta_bytes"] / MIB)) for change in report["changes"]}


def test_a_deleted_array_is_cache(any_kernel):
    any_kernel.run("keep = cp.empty(256 * MIB, 'u1'); gone = cp.empty(512 * MIB, 'u1'); del gone")
    rows = any_kernel.ledger()["rows"]
    assert [(row["part"], row["size_bytes"] // MIB) for row in rows[:2]] == [("variable", 256), ("cache", 512)]
    assert any_kernel.reset() == 512
    assert any_kernel.mib("keep") == 256


def test_a_view_keeps_its_base(any_kernel):
    any_kernel.run("head = cp.empty(512 * MIB, 'u1')[:4]")
    assert any_kernel.mib("head") == 512
    assert "a view of 4 Bytes keeps its whole base; use .copy()" in any_kernel.shown
    assert any_kernel.reset() == 0


def test_a_list_is_one_row(any_kernel):
    any_kernel.run("batches = [cp.empty(8 * MIB, 'u1') for _ in range(40)]")
    assert any_kernel.mib("batches") == 320
    assert "list of 40" in any_kernel.shown
    assert any_kernel.reset() == 0


def test_an_old_output(any_kernel):
    any_kernel.run("class Box: pass\na = Box(); a.values = cp.empty(512 * MIB, 'u1'); a")
    any_kernel.run("del a")
    assert any_kernel.mib("Out[3]") == 512
    assert any_kernel.reset() == 512
    any_kernel.run("40 + 2")
    assert any_kernel.value("_") == 42


def test_the_traceback_of_an_out_of_memory_error(any_kernel):
    any_kernel.run("def train():\n    acts = cp.empty(1024 * MIB, 'u1')\n    cp.empty(2**42, 'u1')")
    assert any_kernel.attempt("train()").error == "OutOfMemoryError"
    assert any_kernel.mib("last traceback") == 1024
    assert "acts in train" in any_kernel.shown
    assert any_kernel.reset() == 1024
    assert "%debug can no longer open it" in any_kernel.shown


def test_garbage(any_kernel):
    any_kernel.run("""
        import gc; gc.disable()
        class Node: pass
        node = Node(); node.me = node; node.values = cp.empty(256 * MIB, 'u1'); del node
    """)
    assert any_kernel.mib("garbage") == 256
    assert any_kernel.mib("garbage") == 256, "looking must not collect"
    assert any_kernel.reset() == 256


def test_a_small_array_pins_a_large_block(any_kernel):
    any_kernel.run("big = cp.empty(1024 * MIB, 'u1'); del big; idx = cp.empty(1000, 'i8')")
    (stuck,) = [row for row in any_kernel.ledger()["rows"] if row["kind"] == "stuck"]
    assert (stuck["size_bytes"], stuck["detail"]) == (1024 * MIB - 8192, "pinned by idx")
    assert any_kernel.reset() == 0
    assert any_kernel.reset("idx") == 1024


def test_kinds_of_change_are_told_apart(any_kernel):
    any_kernel.run("""
        def mib(n): return cp.empty(n * MIB, 'u1')
        same, swapped, old, shared = mib(2), mib(4), mib(8), mib(64)
        growing, shrinking, box = [mib(16)], [mib(2), mib(6)], [shared]
    """)
    report = any_kernel.measure("""
        fresh = mib(32); swapped = mib(4); growing.append(mib(10))
        del old, shrinking[1], shared
    """)
    assert changes(report).items() >= {
        ("fresh", ("new", 32)),
        ("swapped", ("replaced", 0)),
        ("growing", ("grown", 10)),
        ("shrinking", ("shrunk", -6)),
        ("old", ("freed", -8)),
        ("shared", ("moved", -64)),
        ("box", ("new", 64)),
    }
    assert "same" not in changes(report)
    assert "still held by box" in any_kernel.shown


def test_a_reused_address_is_not_taken_for_the_old_array(any_kernel):
    any_kernel.run("old = cp.empty(8 * MIB, 'u1')")
    report = any_kernel.measure("del old; new = cp.empty(8 * MIB, 'u1')")
    assert changes(report) == {"old": ("freed", -8), "new": ("new", 8)}


def test_the_peak_counts_temporaries_exactly(any_kernel):
    any_kernel.run("keep = cp.empty(16 * MIB, 'u1'); cp.empty(512 * MIB, 'u1').size")
    report = any_kernel.measure("[cp.empty(n * MIB, 'u1') for n in (64, 32)].clear(); small = cp.empty(MIB, 'u1')")
    assert (report["peak_live_bytes"], report["peak_live_method"]) == (112 * MIB, "exact")


def test_the_peak_counts_other_threads(any_kernel):
    report = any_kernel.measure("""
        import threading
        thread = threading.Thread(target=lambda: cp.empty(64 * MIB, 'u1')); thread.start(); thread.join()
    """)
    assert (report["peak_live_bytes"], report["peak_live_method"]) == (64 * MIB, "exact")


def test_measurements_nest(any_kernel):
    any_kernel.run("""
        import gpumagic
        with gpumagic.measure() as outer:
            cp.empty(128 * MIB, 'u1').size
            with gpumagic.measure() as inner:
                kept = cp.empty(8 * MIB, 'u1')
    """)
    peaks = any_kernel.value("[measured.report.gpus[0].peak_live_bytes for measured in (outer, inner)]")
    assert peaks == [128 * MIB, 8 * MIB]


def test_tracking_prints_one_line_for_a_cell_that_changed_memory(any_kernel):
    any_kernel.run("first = cp.empty(8 * MIB, 'u1')\n%gpumem on")
    (line,) = any_kernel.run("second = cp.empty(64 * MIB, 'u1')").text.splitlines()
    assert "(+64 MiB) · second +64 MiB · peak in use 72 MiB" in line
    assert any_kernel.run("host = [1, 2, 3]").text == ""
    any_kernel.run("%gpumem off")
    assert any_kernel.run("del second").text == ""


def test_lines_show_kept_and_peak_bytes(any_kernel):
    any_kernel.run("def build():\n    scratch = cp.empty(64 * MIB, 'u1')\n    return cp.empty(2 * MIB, 'u1')")
    cell = "a = cp.empty(8 * MIB, 'u1')\nfor step in range(3):\n    b = build()"
    lines = any_kernel.measure(cell, "--lines")["lines"]
    figures = [
        (line["number"], line["kept_bytes"] // MIB, line["peak_bytes"] and line["peak_bytes"] // MIB) for line in lines
    ]
    assert figures == [(2, 8, 8), (3, 0, None), (4, 2, 76)]
    assert "b = build()" in any_kernel.shown
    assert "2 MiB in build (line 3 of its cell)" in any_kernel.shown


def test_repeat_tells_a_leak_from_a_warm_up(any_kernel):
    any_kernel.run("kept, table = [], {}")
    steady = any_kernel.run("%%gpumem --repeat 5\nif not table: table[0] = cp.empty(32 * MIB, 'u1')\nx = cp.empty(MIB)")
    assert ": steady\nHost RAM" in steady.text
    leaking = any_kernel.run("%%gpumem --repeat 5\nkept.append(cp.empty(64 * MIB, 'u1'))")
    assert "grows 64 MiB per run, held by kept" in leaking.text
    assert any_kernel.value("len(kept)") == 5


def test_a_budget_fails_the_cell_on_a_brief_peak(any_kernel):
    assert (
        "Within the budget of 64 MiB." in any_kernel.run("%%gpumem --budget 64MiB\ncp.empty(64 * MIB, 'u1').size").text
    )
    outcome = any_kernel.attempt("%%gpumem --budget 64MiB\ncp.empty(65 * MIB, 'u1').size")
    assert (outcome.status, outcome.error) == ("error", "BudgetExceeded")
    assert "1 MiB above the budget of 64 MiB" in outcome.text


def test_why_lists_every_holder(any_kernel):
    any_kernel.run("import json; a = cp.empty(64 * MIB, 'u1'); box = {'head': a[:4]}; json.kept = [a]")
    shown = any_kernel.run("%gpumem why a").text
    assert "box['head']" in shown
    assert "json.kept[0]" in shown
    assert "64 MiB is freed only if all of a, box and json.kept go." in shown


def test_a_note_follows_an_out_of_memory_error(any_kernel):
    any_kernel.run(
        "keep = cp.empty(256 * MIB, 'u1')\ndef train():\n    acts = cp.empty(128 * MIB, 'u1'); cp.empty(2**42, 'u1')"
    )
    note = any_kernel.attempt("train()").text.partition("Out of memory on")[2]
    for words in ("asked for 4.00 TiB", "256 MiB  keep", "too large by itself", "traceback holds 128 MiB"):
        assert words in note
    any_kernel.run("%config GpuMagics.explain_oom = False")
    assert "Out of memory on" not in any_kernel.attempt("train()").text
