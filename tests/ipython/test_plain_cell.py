"""A measured cell behaves as the same cell without the magic, in real kernels."""

import os
import sys

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from tests.support.kernels import kernel_environment, kernel_manager

BODIES = [
    "6 * 7",
    "6 * 7;",
    "6 * 7  # a comment\n\n",
    "import asyncio\nawait asyncio.sleep(0, 42)",
    "\n\n    x = 3\n    x",
    "text = '''a\n  b\n\n%c'''\ntext",
    "found = %pwd\n!echo shell\nbool(found)",
    "%%capture\nprint('hidden')",
    "%%time\n42",
    "pwd",
    "from __future__ import annotations\nx: Undefined = 1\nx",
    "# only a comment",
    "1 / 0",
    "import asyncio\nawait asyncio.sleep(0)\n1 / 0",
    "def f(:",
    "raise SystemExit",
]


@pytest.fixture
def kernel(start_kernel):
    kernel = start_kernel("simulated")
    kernel.run(f"{kernel.import_cp}\ndef mib(n): return cp.empty(n * 2**20, 'u1')\nfirst = mib(1)")
    return kernel


@pytest.mark.parametrize("flags", ["", "--repeat 2 --lines"])
def test_status_and_result_are_those_of_the_plain_cell(kernel, flags):
    for body in BODIES:
        plain, measured = kernel.attempt(body), kernel.attempt(f"%%gpumem {flags}\n{body}")
        assert (measured.status, measured.error, measured.result) == (plain.status, plain.error, plain.result), body
        assert measured.text.count("this process") == (plain.error != "SyntaxError"), body
        assert "hidden\n" not in measured.text.replace("('hidden')", ""), body


def test_a_traceback_has_the_editors_line_numbers_and_no_frame_of_ours(kernel):
    text = kernel.attempt("%%gpumem\n\na = mib(4)\n1 / 0").text
    assert "----> 4 1 / 0" in text.replace("1/0", "1 / 0")
    assert "gpumagic" not in text
    assert "+4 MiB  a" in text


def test_stacked_under_other_magics(kernel):
    assert "+4 MiB  a" in kernel.run("%%time\n%%gpumem\na = mib(4)").text
    assert kernel.run("%%capture seen\n%%gpumem\nb = mib(8)").text == ""
    assert "+8 MiB  b" in kernel.value("seen.outputs[0].data['text/plain']")
    assert kernel.run("%%timeit -n 2 -r 2\n%%gpumem\nmib(1)").text.count("this process") == 1


def test_an_interrupt_is_an_interrupt_and_gets_its_report(kernel):
    wait = "import time\nprint('started', flush=True)\nfor _ in range(6000): time.sleep(0.01)"
    outcome = kernel.attempt(f"%%gpumem\na = mib(4)\n{wait}", interrupt_on="started")
    assert outcome.error == "KeyboardInterrupt"
    assert "+4 MiB  a" in outcome.text


def test_repeat_shows_progress_and_can_be_interrupted(kernel):
    kernel.run("import time; kept = []")
    cell = "kept.append(mib(1)); time.sleep(0.1)\nif len(kept) == 14: print('started', flush=True); time.sleep(60)"
    outcome = kernel.attempt(f"%%gpumem --repeat 100\n{cell}", interrupt_on="started")
    assert outcome.error == "KeyboardInterrupt"
    assert " of 100. Interrupt to stop early." in outcome.text
    assert "13 runs" in outcome.text
    assert "grows 1 MiB per run" in outcome.text


def test_a_silent_request_is_not_measured(kernel):
    kernel.client.execute_interactive("%%gpumem\nquiet = 5", silent=True, timeout=60)
    assert kernel.run("quiet").text == ""


def test_the_debugger_does_not_keep_a_dropped_traceback(kernel):
    kernel.attempt("def train():\n    acts = mib(64)\n    1 / 0\ntrain()")
    assert kernel.attempt("%debug", typed="quit").status == "ok"
    assert kernel.reset() == 64
    kernel.attempt("train()")
    assert "train" in kernel.attempt("%debug", typed="quit").text


@pytest.mark.parametrize(
    ("cell", "error"),
    [("%%gpumem\n1 / 0", "ZeroDivisionError"), ("%%gpumem --budget 1MiB\ncp.empty(2**20).size", "BudgetExceeded")],
)
def test_nbclient_stops_at_a_failing_cell(tmp_path, cell, error):
    cells = ["%load_ext gpumagic\nfrom gpumagic._simulator import arrays as cp", "%%gpumem\n6 * 7", cell, "'too far'"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client = NotebookClient(notebook, km=kernel_manager(tmp_path, AsyncKernelManager), timeout=120)
    with pytest.raises(CellExecutionError, match=error):
        client.execute(env=kernel_environment({"GPUMAGIC_SIMULATE": str(tmp_path)}), cleanup_kc=True)
    assert [output.output_type for output in notebook.cells[1].outputs] == ["execute_result", "display_data"]
    assert notebook.cells[3].outputs == []


@pytest.mark.skipif(os.name != "posix", reason="pexpect needs a terminal")
def test_in_a_terminal(tmp_path):
    import pexpect

    environment = kernel_environment({"GPUMAGIC_SIMULATE": str(tmp_path), "IPYTHONDIR": str(tmp_path)})
    arguments = ["-m", "IPython", "--simple-prompt", "--colors=nocolor", "--ext=gpumagic"]
    with pexpect.spawn(sys.executable, arguments, env=environment, encoding="utf-8", timeout=60) as terminal:
        terminal.sendline("from gpumagic._simulator import arrays as cp")
        terminal.sendline("%%gpumem\na = cp.empty(2**23)\n6 * 7\n\n")
        terminal.expect_exact(": 42")
        terminal.expect_exact("+64 MiB  a")
        terminal.sendline("%gpureset a")
        assert terminal.expect_exact("gave back 64 MiB") == 0
