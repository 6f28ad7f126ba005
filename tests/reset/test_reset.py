"""What %gpureset does with IPython's own references."""

import sys
import types

import pytest

import gpumagic

FAIL = "def train():\n    acts = mib(64)\n    1 / 0\ntrain()"


def test_only_outputs_whose_going_frees_something_are_dropped(shell):
    shell.run("import json; kept = mib(8); json.test_kept = mib(4)")
    try:
        for cell in ("kept", "'host data'", "json.test_kept", "kept[:5]", "[mib(16), kept]"):
            shell.run(cell)
        assert "gave back 16 MiB" in shell.run("%gpureset")
    finally:
        shell.run("del json.test_kept")
    assert sorted(shell.user_ns["Out"]) == [3, 4, 5, 6]
    assert "_7" not in shell.user_ns


def test_outputs_that_share_an_array_go_together(shell):
    for cell in ("mib(16)", "(_, 1)", "_[0][:9]"):
        shell.run(cell)
    assert "16 MiB  Out[2], Out[3], Out[4]" in shell.run("%gpureset")


def test_the_underscores_go_on_working(shell):
    for cell in ("1", "mib(8)", "3", "%gpureset"):
        shell.run(cell)
    assert [shell.user_ns[name] for name in ("_", "__", "___")] == [3, "", 1]
    shell.run("4")
    assert [shell.user_ns[name] for name in ("_", "__")] == [4, 3]


def test_an_underscore_that_the_user_assigned_stays(shell):
    shell.run("mib(16)")
    shell.run("_ = mib(8)")
    assert "gave back 16 MiB" in shell.run("%gpureset")
    assert shell.user_ns["_"].nbytes == 8 << 20


def test_outputs_that_are_no_longer_in_out(shell):
    shell.run("mib(16)")
    shell.run("Out.clear()")
    assert "16 MiB  _2" in shell.run("%gpumem")
    assert "gave back 16 MiB" in shell.run("%gpureset")


def test_a_name_goes_with_ipythons_references_to_it(shell):
    shell.run("a = [mib(16)]; b = mib(8); other = mib(4); a")
    shell.run("{'inside': a}")
    shown = shell.run("%gpureset a, b  # both")
    assert "gave back 24 MiB" in shown
    assert "Deleted a, b, Out[2], Out[3]." in shown
    assert {"a", "b", "other"} & shell.user_ns.keys() == {"other"}


def test_a_name_whose_memory_stays_says_who_has_it(shell):
    shell.run("a = mib(16); box = [a]")
    assert "16 MiB is still held by box" in shell.run("%gpureset a")


@pytest.mark.parametrize(("flag", "freed"), [("", 80), ("--keep-outputs", 64), ("--keep-traceback", 16)])
def test_flags_spare_outputs_and_the_traceback(shell, flag, freed):
    shell.run("mib(16)")
    shell.run(FAIL)
    assert f"gave back {freed} MiB" in shell.run(f"%gpureset {flag}")
    assert hasattr(sys, "last_traceback") == (flag == "--keep-traceback")


def test_a_dry_run_touches_nothing(shell):
    shell.run("a = mib(4); mib(16)")
    shell.run(FAIL)
    before = shell.run("%gpumem").splitlines()[:-1]
    assert "would give back about 84 MiB" in shell.run("%gpureset a --dry-run")
    assert shell.run("%gpumem").splitlines()[:-1] == before


@pytest.mark.parametrize("cell", ["kept = mib(8)\ndef f(x): 1 / 0\nf(kept)", "kept = mib(8); 1 / 0"])
def test_a_traceback_that_frees_nothing_stays(shell, cell):
    shell.run(cell)
    assert "gave back nothing" in shell.run("%gpureset")
    assert sys.last_type is ZeroDivisionError


@pytest.mark.parametrize(
    "failure",
    [
        "eval('(')",
        "raise ValueError from KeyError()",
        "raise ExceptionGroup('', [KeyError()])",
        "raise KeyboardInterrupt",
    ],
)
def test_every_kind_of_failure_lets_go(shell, failure):
    shell.run(f"def train():\n    acts = mib(64)\n    {failure}\ntrain()")
    assert "gave back 64 MiB" in shell.run("%gpureset")


def test_an_error_that_the_user_stored_stays_whole(shell):
    shell.run(FAIL)
    shell.run("import sys; error = sys.last_value")
    assert "gave back nothing" in shell.run("%gpureset")


def test_a_stack_limit_that_no_kernel_explains(shell):
    shell.run("from gpumagic._simulator.driver import this_driver; a = mib(1); this_driver().set_stack_limit(0, 2048)")
    assert "%gpureset --stack lowers it and frees 32 MiB" in shell.run("%gpureset")
    assert "gave back 32 MiB" in shell.run("%gpureset --STACK")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("model modle", "did you mean 'model'?"),
        ("model --dry", "unrecognized arguments: --dry"),
        ("model.weight", "give plain names"),
        ("model Out", "'Out' is not a variable"),
        ("model --device 3", "this machine has simulated GPU 0"),
        ("model --device", "expected one argument"),
        ("model 'x", "no closing quotation"),
    ],
)
def test_a_usage_error_frees_nothing(shell, arguments, words):
    shell.run("model = mib(8); mib(16)")
    assert words in shell.run(f"%gpureset {arguments}")
    shown = shell.run("%gpumem")
    assert "8 MiB  model" in shown
    assert "16 MiB  Out[2]" in shown


@pytest.mark.parametrize(
    "holder",
    ["keep = (lambda x: lambda: x)(a)", "import numpy; keep = numpy.zeros(1, [('x', 'O')]); keep['x'][0] = a"],
)
def test_an_output_that_something_hidden_shares_stays_and_says_why(shell, holder):
    shell.run(f"a = mib(8); {holder}; [a]")
    shell.run("del a")
    assert "Skipped Out[2]: something else holds its memory too" in shell.run("%gpureset")
    assert "both keep and Out[2] go" in shell.run("%gpumem why Out[2]")


@pytest.mark.newest_only
@pytest.mark.parametrize(
    "holder",
    [
        "library.Kind.kept = a",
        "exec('def wrap(x): return lambda: x', vars(library)); library.f = library.wrap(a)",
        "exec('def f(x=None): pass', vars(library)); library.f.__defaults__ = (a,)",
        "library.table = {'cells': numpy.empty(1, object)}; library.table['cells'][0] = a",
        "table = {'cells': numpy.empty(1, object)}; table['cells'][0] = a",
    ],
    ids=["class attribute", "closure", "default argument", "a module's object array", "a nested object array"],
)
def test_an_output_and_a_traceback_stay_if_anything_else_has_their_array(shell, monkeypatch, holder):
    library = types.ModuleType("library")
    library.Kind = type("Kind", (), {"__module__": "library"})
    monkeypatch.setitem(sys.modules, "library", library)
    shell.run(f"import library, numpy\na = mib(8); {holder}; a")
    shell.run("def fail(x): 1 / 0\nfail(a)")
    shell.run("del a")
    report = gpumagic.reset()
    assert (report.dropped_outputs, report.dropped_traceback) == ((), False)
    assert 2 in shell.user_ns["Out"]
    assert sys.last_traceback
    vars(library).clear()
    shell.run("table = None")
    assert "gave back 8 MiB" in shell.run("%gpureset")


def test_a_spared_output_is_named_as_the_holder(shell):
    shell.run("a = [mib(8)]; a")
    assert "8 MiB is still held by Out[2]" in shell.run("%gpureset a --keep-outputs")


def test_an_output_that_frees_under_1_mib_is_kept(shell):
    for cell in ("cp.ones(2**13, 'u1')", "mib(1)", "cp.ones(2**20 - 512, 'u1')"):
        shell.run(cell)
    assert "keeps outputs under 1 MiB" in shell.run("%gpumem")
    shown = shell.run("%gpureset")
    assert ("1 MiB  Out[3]" in shown, "Skipped" in shown) == (True, False)
    assert list(shell.user_ns["Out"]) == [2, 4]
