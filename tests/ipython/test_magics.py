"""Flags, help, settings, tracking and the history."""

import html
import re
import threading
import weakref

import pytest
from IPython.utils.capture import capture_output

import gpumagic


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--line", "--line (did you mean --lines?)"),
        ("--help", "--budget SIZE"),
        ("-q\n%%gpumem --repeat 3", "a cell takes one %%gpumem"),
        ("--top many", "'many' is not a whole number"),
        ("-o 2x", "cannot be the name of a variable"),
        ("--repeat 1", "from 2 to 100000"),
        ("--repeat 99999999999", "from 2 to 100000"),
        ("--budget 2G", "could mean 2GiB or 2GB"),
        ("on", "unrecognized arguments: on"),
    ],
)
def test_after_a_usage_error_the_cell_does_not_run(shell, flags, words):
    assert words in shell.run(f"%%gpumem {flags}\nran = True")
    assert "ran" not in shell.user_ns
    assert not shell.last_execution_succeeded


@pytest.mark.parametrize(
    "flags", ["--budget 2 GiB", "--BUDGET=2gib", "--budget '2 GiB'  # --repeat 3", "--budget $size"]
)
def test_flags_as_people_type_them(shell, flags):
    shell.run("size = '2GiB'")
    assert "Within the budget of 2.00 GiB" in shell.run(f"%%gpumem {flags}\na = mib(1)")


def test_storing_and_silence(shell):
    assert shell.run("%%gpumem -q -o report\na = mib(4)") == ""
    assert shell.user_ns["report"].gpus[0].changes[1].name == "a"
    assert not shell.user_ns["Out"]


def test_top_comes_from_the_flag_or_the_config(shell):
    shell.run("a, b, c, d = map(mib, (1, 2, 3, 4))\n%config GpuMagics.top = 1")
    assert "6 MiB  3 more" in shell.run("%gpumem")
    assert "3 MiB  2 more" in shell.run("%gpumem --top 2")
    assert gpumagic.snapshot().top == 1


@pytest.mark.parametrize(
    ("magic", "words"), [("%%gpumem", "--budget"), ("%gpumem", "why EXPR"), ("%gpureset", "--dry-run")]
)
def test_help(shell, magic, words):
    assert words in shell.run(f"{magic}?")


def test_run_cell_magic_as_an_exported_notebook_calls_it(shell, capsys):
    shell.run("kept = []")
    assert shell.run_cell_magic("gpumem", "--repeat 3 --lines --top 1,000", "kept.append(mib(4))\nlen(kept)") == 3
    assert "grows 4 MiB per run" in capsys.readouterr().out
    with pytest.raises(gpumagic.BudgetExceeded):
        shell.run_cell_magic("gpumem", "--budget 1MiB", "pass")
    with pytest.raises(ZeroDivisionError):
        shell.run_cell_magic("gpumem", "", "late = mib(2); 1 / 0")
    assert "+2 MiB  late" in capsys.readouterr().out


def test_a_fault_of_ours_never_fails_the_cell(shell, monkeypatch):
    monkeypatch.setattr("gpumagic._profile.measurement.take_raw_snapshot", lambda *_, **__: 1 / 0)
    with pytest.warns(RuntimeWarning, match="gpumagic could not start measuring") as caught:
        assert "42" in shell.run("%%gpumem\n6 * 7")
    assert len(caught) == 1
    assert shell.last_execution_succeeded


def test_unloading_leaves_nothing_behind(shell):
    def hooks():
        callbacks = sum(map(len, shell.events.callbacks.values()))
        return callbacks, len(shell.input_transformers_cleanup), len(shell.ast_transformers)

    shell.run("%unload_ext gpumagic")
    bare = hooks()
    for cell in ("%load_ext gpumagic", "%reload_ext gpumagic", "%gpumem on", "a = mib(1)", "%unload_ext gpumagic"):
        shell.run(cell)
    assert hooks() == bare
    assert not [thread for thread in threading.enumerate() if "gpumagic" in thread.name]
    assert "not found" in shell.run("%gpumem")


def test_tracking_follows_a_name_that_goes_while_the_memory_stays(shell):
    shell.run("%gpumem ON")
    shell.run("a = mib(8); a")
    assert "a -8 MiB, Out[3] +8 MiB" in shell.run("del a")


def test_tracking_adds_no_line_to_a_cell_that_reports_for_itself(shell):
    shell.run("%gpumem on")
    assert shell.run("%%gpumem\na = mib(8)").count("GPU 0") == 1
    assert "±0" not in shell.run("%gpureset a")
    assert shell.run("%%capture\nb = mib(4)").count("b +4 MiB") == 1


def test_tracking_does_not_charge_a_cell_with_a_silent_request(shell):
    shell.run("%gpumem on")
    shell.run("a = mib(1)")
    shell.run_cell("between = mib(8)", silent=True)
    assert shell.run("pass") == ""


def test_tracking_does_not_charge_a_cell_with_what_a_thread_did_before_it(shell, mib):
    shell.run("kept = [mib(1)]\n%gpumem on")
    shell.run("pass")
    thread = threading.Thread(target=lambda: shell.user_ns["kept"].append(mib(64)))
    thread.start()
    thread.join()
    shown = shell.run("small = mib(2)")
    assert "small +2 MiB" in shown
    assert "kept" not in shown


def test_tracking_keeps_nothing_alive(shell):
    shell.run("%gpumem on")
    shell.run("class Box(list): pass\nbox = Box(mib(1) for _ in range(2))")
    gone = weakref.ref(shell.user_ns.pop("box"))
    assert gone() is None


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ("model[0].append(mib(16))", "model +16 MiB"),
        ("model[0].clear()", "model -4 MiB"),
        ("other.append(model[0].pop())", "other +4 MiB"),
        ("other.append(mib(16))", "other +16 MiB"),
    ],
)
def test_tracking_sees_a_large_variable_change_behind_a_function(shell, change, line):
    shell.run(f"model = [[mib(4)], *([[]] for _ in range(3000)), mib(1)]; other = []\ndef step(): {change}\n%gpumem on")
    assert "unrelated +2 MiB" in shell.run("unrelated = mib(2)")
    assert line in shell.run("step(); small = mib(1)")


def test_tracking_names_the_large_variable_that_a_function_moved_an_array_to(shell):
    shell.run("A, B = ({key: [key] for key in range(2000)} for _ in range(2)); A['x'] = mib(100)")
    shell.run("def move(): B['x'] = A.pop('x')\n%gpumem on")
    shell.run("move(); other = mib(1)")
    assert "B -100 MiB" in shell.run("del B").replace("\N{MINUS SIGN}", "-")


def test_tracking_sees_large_host_data_gain_an_array_behind_a_function(shell):
    shell.run("table = [[[]] for _ in range(3000)]\ndef step(): table[9].append(mib(16))\n%gpumem on")
    assert "unrelated +2 MiB" in shell.run("unrelated = mib(2)")
    assert "table +16 MiB" in shell.run("step()")


def test_a_cell_that_only_hands_an_array_between_hidden_holders(shell):
    shell.run("def closure(kept): return lambda: kept\nfirst, second = closure([mib(4)]), closure([])")
    assert re.search(r"\+4 MiB +second", shell.run("%%gpumem\nsecond().append(first().pop())"))


def test_a_report_has_its_paths_after_an_inner_magic(shell):
    inner = "get_ipython().run_cell_magic('gpumem', '-q', 'len(table)')"
    with capture_output() as captured:
        shell.run(f"%%gpumem\ntable = dict(first=mib(1), second=mib(2))\n{inner};")
    assert "table['second']" in html.unescape(captured.outputs[0].data["text/html"])


def test_the_history_flags_a_cell_that_grows_each_time(shell):
    shell.run("kept = []\n%gpumem on")
    for _ in range(3):
        shell.run("steady = mib(1)")
        shell.run("kept.append(mib(4))")
    flagged = [line for line in shell.run("%gpumem history").splitlines() if "grew in each" in line]
    assert len(flagged) == 1
    assert "kept.append(mib(4)) grew in each of its last 3 runs" in flagged[0]


def test_the_history_is_bounded(shell):
    assert "No cell has been measured" in shell.run("%gpumem history")
    shell.run("%config GpuMagics.history_length = 3\n%gpumem on")
    for number in range(6):
        shell.run(f"x = {number}")
    assert [cell.source for cell in gpumagic.history()] == ["x = 3", "x = 4", "x = 5"]


def test_repeat_finds_a_host_leak_and_a_hidden_holder(shell):
    # Fresh pages, since malloc would reuse what earlier tests have left resident in this process.
    shell.run("import json, mmap; json.test_kept, host, filling = [], [], b'x' * 2**26")
    leak = "host.append(mmap.mmap(-1, 2**26)); host[-1].write(filling)"
    try:
        shown = shell.run(f"%%gpumem --repeat 6\njson.test_kept.append(mib(4)); {leak}")
    finally:
        shell.run("del json.test_kept")
    assert "grows 4 MiB per run, held by json.test_kept" in shown
    assert "Host RAM: grows 6" in shown


def test_repeat_can_come_from_a_variable(shell):
    shell.run("flags, runs = '--repeat 3', []")
    shell.run("%%gpumem $flags\nruns.append(1)")
    assert shell.user_ns["runs"] == [1, 1, 1]


def test_tracking_notices_when_a_new_error_replaces_the_traceback(shell):
    shell.run("%gpumem on")
    shell.run("def f(): acts = mib(8); 1 / 0\nf()")
    assert "last traceback -8 MiB" in shell.run("1 / 0")
    assert "x +4 MiB" in shell.run("%gpureset\nx = mib(4)")


@pytest.mark.parametrize("line", ["step(4)", "x = 1", "--lines", "--budget=2GiB"])
def test_the_line_magic_points_to_the_cell_magic(shell, line):
    assert "%%gpumem" in shell.run(f"%gpumem {line}")


def test_a_traceback_shows_the_header_as_it_was_written(shell):
    shown = re.sub(r"\x1b\[[\d;]*m", "", shell.run("%%gpumem --top 3\n1 / 0"))
    assert "%%gpumem --top 3" in shown
    assert "run_cell_magic" not in shown


def test_an_odd_character_in_a_name_is_escaped_in_html_too(shell):
    shell.run("globals()['a\\u202eb'] = mib(1)\n%gpumem -o snapshot")
    assert "a\\u202eb" in shell.user_ns["snapshot"].to_html()


@pytest.mark.parametrize("magic", ["%%time", "%%capture", "%%timeit -n1 -r1", "%%time\n\n%%capture"])
def test_lines_and_peak_see_through_a_stacked_magic(shell, magic):
    shell.run(f"%%gpumem --lines --peak -o report\n{magic}\nsmall = cp.empty(2**17)\nlarge = cp.empty(2**20)")
    (report,) = shell.user_ns["report"].gpus
    expected = {"small = cp.empty(2**17)": 2**20, "large = cp.empty(2**20)": 2**23}
    assert {line.source: line.allocated_bytes for line in report.lines if line.allocated_bytes} == expected
    assert {line.source: line.size_bytes for line in report.breakdown.lines} == expected


def test_repeat_sees_a_leak_through_outputs_and_one_in_some_runs(shell):
    assert "grows 40 MiB per run, held by Out[2]" in shell.run("%%gpumem --repeat 5\nmib(40)")
    shell.run("import itertools; kept, runs = [], itertools.count(1)")
    cell = "if next(runs) % 3 == 0: kept.append(mib(6))"
    assert "rose by 6 MiB, but not in most runs" in shell.run(f"%%gpumem --repeat 5\n{cell}")
    assert "per run, held by kept" in shell.run(f"%%gpumem --repeat 12\n{cell}")


def test_repeat_runs_under_prun_and_time(shell):
    shell.run("runs = []")
    assert "3 runs" in shell.run("%%prun -q\n%%gpumem --repeat 3\nruns.append(0)")
    assert "put %%gpumem in the first line" in shell.run("%%prun -q\n%%gpumem --fit bs\nruns.append(bs)")
    shell.run("%%time\n%%gpumem --repeat 3\nruns.append(1)")
    shell.run("%%gpumem --repeat 2\n%%prun -q\nruns.append(2)")
    assert shell.user_ns["runs"] == [0, 0, 0, 1, 1, 1, 2, 2]


def test_the_history_keeps_a_leak_apart_from_a_cell_with_the_same_first_line(shell):
    shell.run("kept = []\n%gpumem on")
    for cell in [*["n = 4\nkept.append(mib(n))"] * 3, "n = 4\nprint(n)"]:
        shell.run(cell)
    assert "grew in each of its last 3 runs" in shell.run("%gpumem history")


def test_variables_that_a_measured_cell_parks_are_not_called_freed(shell):
    shell.run("a, b = mib(8), mib(4)")
    shell.run("%%gpumem -o report\ndel b; gpumagic.park()")
    changes = shell.user_ns["report"].gpus[0].changes
    statuses = {change.name: change.status for change in changes if change.part == "variable"}
    assert statuses == {"a": "parked", "b": "freed"}
    shell.run("%gpuresume")


def test_a_row_that_changes_has_its_paths_and_a_stored_report_has_them_all(shell):
    shell.run("old, box = {'first': mib(1), 'second': mib(2)}, {'a': mib(1), 'b': mib(2)}")
    with capture_output() as shown:
        shell.run_cell("%%gpumem\nbox['c'] = mib(4)")
    assert "box['c']" in html.unescape(shown.outputs[0].data["text/html"])
    shell.run("%%gpumem -o report\nold['renamed'] = old.pop('second')")
    (report,) = shell.user_ns["report"].gpus
    paths = [{item.path for row in ledger.rows for item in row.items} for ledger in (report.before, report.after)]
    assert (paths[0] - paths[1], paths[1] - paths[0]) == ({"old['second']"}, {"old['renamed']"})
