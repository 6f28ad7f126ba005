"""Cells that reach the shell in other ways than from a Jupyter notebook."""

import subprocess
import sys

import nbformat
import pytest

from tests.support.kernels import MIB, kernel_environment


@pytest.fixture
def colab(shell, monkeypatch):
    """Colab's shell lets a cell magic with flags run without a body, by giving it a space."""
    run = shell.run_cell_magic
    monkeypatch.setattr(shell, "run_cell_magic", lambda name, line, body: run(name, line, body or (line and " ")))
    return shell


def test_flags_work_on_colab(colab):
    assert "BudgetExceeded" in colab.run("%%gpumem --lines --budget 3MiB -o report\na = mib(4)")
    assert colab.user_ns["report"].gpus[0].lines[0].kept_bytes == 4 * MIB
    colab.run("kept = []")
    assert "grows 2 MiB per run, held by kept" in colab.run("%%gpumem --repeat 5\nkept.append(mib(2))")


def test_a_wrapper_from_an_earlier_cell_is_not_taken_for_the_cell(shell, monkeypatch):
    shell.run("run = get_ipython().run_cell_magic\ndef wrapper(*arguments): return run(*arguments)")
    monkeypatch.setattr(shell, "run_cell_magic", shell.user_ns["wrapper"])
    assert "another thread" not in shell.run("%%gpumem --lines -o report\na = mib(4)\nb = mib(2)")
    assert [line.kept_bytes for line in shell.user_ns["report"].gpus[0].lines] == [4 * MIB, 2 * MIB]


def notebook(folder, *cells):
    path = folder / "child.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), path)
    return path


def test_each_cell_of_a_notebook_that_is_run_is_measured_by_itself(shell, tmp_path):
    cells = ["%%gpumem --budget 2MiB -o first\na = mib(1)", "b = mib(8)", "%%gpumem --lines -o last\nc = mib(2)"]
    shell.run(f"%%gpumem -o whole\n%run {notebook(tmp_path, *cells)}")
    first, last, whole = (shell.user_ns[name].gpus[0] for name in ("first", "last", "whole"))
    assert [gpu.after.live_bytes - gpu.before.live_bytes for gpu in (first, last, whole)] == [MIB, 2 * MIB, 11 * MIB]
    assert [(line.source, line.kept_bytes) for line in last.lines] == [("c = mib(2)", 2 * MIB)]


def test_a_budget_stops_a_notebook_that_is_run(shell, tmp_path):
    path = notebook(tmp_path, "%%gpumem --budget 2MiB\nmib(4);", "went_on = True")
    assert "BudgetExceeded" in shell.run(f"%run {path}")
    assert ("went_on" in shell.user_ns, shell.last_execution_succeeded) == (False, False)


def test_a_silent_cell_is_measured(shell):
    shell.run_cell("%%gpumem -q -o report\na = mib(4)", silent=True)
    assert shell.user_ns["report"].gpus[0].peak_live_bytes == 4 * MIB


def test_the_next_cell_of_a_notebook_resumes_unless_all_of_it_runs_parked(shell, tmp_path):
    note = "states.append(bool(gpumagic.snapshot().gpus))"
    shell.run(f"a, states = mib(1), []\n%run {notebook(tmp_path, f'%%gpupark{chr(10)}{note}', note)}")
    shell.run(f"%%gpupark\n%run {notebook(tmp_path, note)}")
    shell.run(f"%run {notebook(tmp_path, f'%%gpupark{chr(10)}pass')}\n{note}")
    assert shell.user_ns["states"] == [False, True, False, True]


def test_ipython_runs_a_notebook_from_the_command_line(tmp_path):
    path = notebook(
        tmp_path,
        "%load_ext gpumagic\nfrom gpumagic._simulator import arrays as cp",
        "%%gpumem --budget 9MiB\na = cp.empty(2**20)",
        "%gpupark",
        "%%gpumem --budget 9MiB\nb = cp.empty(2**20)",
        "print('went', 'on')",
    )
    environment = kernel_environment({"GPUMAGIC_SIMULATE": str(tmp_path / "gpu"), "IPYTHONDIR": str(tmp_path)})
    done = subprocess.run([sys.executable, "-m", "IPython", path], env=environment, capture_output=True, text=True)
    words = ["Within the budget", "Parked", "Resumed", "BudgetExceeded", "went on"]
    assert ([word in done.stdout for word in words], done.returncode) == ([True] * 4 + [False], 1), done.stdout


def test_a_budget_fails_a_cell_under_capture(shell):
    assert "BudgetExceeded" in shell.run("%%capture\n%%gpumem --budget 1MiB\nb = mib(8)")
    assert not shell.last_execution_result.success
