"""The GPU memory of a kernel's child processes."""

import re

import psutil
import pytest

from tests.conftest import REAL
from tests.support.kernels import MIB
from tests.support.servers import eventually


@pytest.fixture(params=["simulated", REAL])
def kernel(request, start_kernel):
    """Gives a kernel with no CUDA context, and a module `work` whose functions take 256 MiB in a child."""
    kernel = start_kernel(request.param)
    source = f"""
import sys, time
def hold(_=None):
    global kept
    {kernel.import_cp}
    kept = cp.empty(256 * 2**20, "u1")
def add(count):
    global more
    {kernel.import_cp}
    import gpumagic
    more = None; gpumagic.reset(); more = cp.empty(count * 256 * 2**20, "u1")
if __name__ == "__main__":
    hold(); print(flush=True); time.sleep(float(sys.argv[1]))
"""
    kernel.run(f"open('work.py', 'w').write({source!r})\nimport gpumagic, multiprocessing, subprocess, sys, work")
    return kernel


def test_a_shell_commands_peak_is_shown_and_can_fail_a_budget(kernel):
    shown = kernel.run("%%gpumem -o report\n!{sys.executable} work.py 1").text
    (child,) = kernel.value("report.to_dict()")["children"]
    assert child["peak_bytes"] > 256 * MIB
    assert (child["size_bytes"], child["advice"]) == (0, "")
    assert re.search(r"MiB  python\S* work.py 1 +PID \d+, has left the GPU\ngpumagic run", shown), shown
    assert "not using a GPU" not in shown
    assert kernel.attempt("%%gpumem --budget 200MiB\n!{sys.executable} work.py 1").error == "BudgetExceeded"


@pytest.mark.parametrize(
    ("start", "has_owner"),
    [
        ("job = subprocess.Popen([sys.executable, 'work.py', '99'], stdout=-1); job.stdout.readline();", True),
        ("job = {1: multiprocessing.get_context('spawn').Pool(1)}; job[1].map(work.hold, [1]);", True),
        (
            "from concurrent.futures import ProcessPoolExecutor\n"
            "job = ProcessPoolExecutor(1, multiprocessing.get_context('spawn')); job.submit(work.hold).result()",
            True,
        ),
        (
            "import torch\n"
            "options = dict(num_workers=1, persistent_workers=True, multiprocessing_context='spawn')\n"
            "job = torch.utils.data.DataLoader(range(2), worker_init_fn=work.hold, **options); list(job);",
            True,
        ),
        (
            "import torch\n"
            "options = dict(num_workers=1, persistent_workers=True, multiprocessing_context='spawn')\n"
            "job = [(torch.utils.data.DataLoader(range(2), worker_init_fn=work.hold, **options),)]; list(job[0][0]);",
            True,
        ),
        ("subprocess.Popen([sys.executable, 'work.py', '99'], stdout=-1).stdout.readline();", False),
    ],
    ids=["Popen", "pool", "executor", "DataLoader", "DataLoader in a tuple", "no variable"],
)
def test_a_child_is_listed_with_its_owner_and_ends_as_advised(kernel, start, has_owner):
    if "torch" in start and not kernel.value("bool(__import__('importlib.util').util.find_spec('torch'))"):
        pytest.skip("no PyTorch")
    kernel.run(f"{kernel.import_cp}\nown = cp.empty(8)\n{start}")
    shown = kernel.run("%gpumem -o snapshot").text
    (child,) = kernel.value("snapshot.to_dict()")["children"]
    assert (child["size_bytes"], child["owner"]) == (kernel.outside(child["pid"]), "job" if has_owner else "")
    assert shown.count(str(child["pid"])) == 1 + (not has_owner), "it is not one of the other processes too"
    if has_owner:
        assert f"PID {child['pid']}" in kernel.run("%gpumem why job").text
    assert "a reset never ends them" in kernel.run("%gpureset").text
    assert ("worker process" in shown) == ("Popen" not in start)
    assert "breaks any pool" not in shown
    assert (".terminate()" in child["advice"]) == (".Pool(" in start)
    assert psutil.Process(child["pid"]).status() != psutil.STATUS_ZOMBIE

    kernel.run(child["advice"].split("`")[1])
    eventually(lambda: not kernel.value("len(gpumagic.snapshot().children)"))


def test_why_finds_a_child_by_any_way_to_its_handle(kernel):
    kernel.run("jobs = {subprocess.Popen([sys.executable, 'work.py', '99'], stdout=-1)}; (same,) = jobs")
    kernel.run("same.stdout.readline(); unrelated = [subprocess.Popen(['true'])]")
    for subject in ("jobs", "same", "list(jobs)[0]"):
        assert "work.py 99" in kernel.run(f"%gpumem why {subject}").text
    assert "work.py 99" not in kernel.run("%gpumem why unrelated").text
    assert "a reset never ends them" in kernel.run("%gpureset --dry-run jobs same").text
    # No expression leads into a set.
    kernel.run(kernel.value("gpumagic.snapshot().children[0].advice").split("`")[1])
    assert kernel.value("same.wait(30)") < 0


def test_a_reset_says_what_deleting_a_pool_does_to_its_workers(kernel):
    kernel.run("pool = multiprocessing.get_context('spawn').Pool(1); pool.map(work.hold, [1]);")
    forecast = kernel.run("%gpureset --dry-run pool").text
    assert "Deleting pool may also end child processes that hold" in forecast
    shown = kernel.run("%gpureset pool").text
    assert re.search(r"Deleting pool (also ended|may also end) child processes", shown), shown
    assert "never ends" not in forecast + shown
    eventually(lambda: not kernel.value("len(multiprocessing.active_children())"))


def test_parking_and_the_widget_count_the_children_as_this_kernels(kernel):
    kernel.run("job = subprocess.Popen([sys.executable, 'work.py', '99'], stdout=-1); job.stdout.readline();")
    kernel.run(f"{kernel.import_cp}\nown = cp.empty(8)")
    kernel.run("from gpumagic._ipython.widget import read_levels\nfrom gpumagic._setup.runtime import this_runtime")
    size = kernel.outside(kernel.value("job.pid"))
    assert kernel.value("read_levels(this_runtime()).gpus[0].children_bytes") == size
    assert re.search(r"they are not parked\n.*work.py 99", kernel.run("%gpupark").text)
    assert "work.py 99" in kernel.run("%gpumem").text
    kernel.run("job.kill()")


@pytest.mark.parametrize("before", ["", "work.hold()"], ids=["no context", "an array"])
def test_fit_does_not_judge_a_script_in_a_child(kernel, before):
    kernel.run(f"size = 8\n{before}")
    shown = kernel.run("%%gpumem --fit size -o fit\n!{sys.executable} work.py 0.5").text
    assert kernel.value("[fit.verdict, fit.value, fit.runs, fit.trials]") == ["in_a_child", None, 1, []]
    assert "the GPU work is in a child process" in shown
    assert "fits" not in shown


def test_fit_holds_a_worker_to_its_budget(kernel):
    kernel.run(f"{kernel.import_cp}\nimport time\nsize = 1; own = cp.empty(8)")
    kernel.run("pool = multiprocessing.get_context('spawn').Pool(1); pool.map(work.hold, [1]);")
    budget = kernel.value("gpumagic.snapshot().children[0].size_bytes") + 600 * MIB
    work = "pool.apply(work.add, [size]); time.sleep(0.1)"
    shown = kernel.run(f"%%gpumem --fit size --max 4 --budget {budget}B -o fit\ncp.empty(size * 2**20)\n{work}").text
    assert kernel.value("fit.value") == 2, shown
    assert re.search(r"child processes held .*Child processes held up to", shown, re.DOTALL), shown
    kernel.run(f"pool.apply(work.add, [4])\nget_ipython().run_cell_magic('gpumem', '--fit size -o fit', {work!r})")
    assert kernel.value("fit.verdict") == "in_a_child"


def test_looking_leaves_a_childs_exit_status_to_its_owner(shell):
    shell.run("import subprocess, time\njob = subprocess.Popen(['sh', '-c', 'exit 7'])")
    shell.run("%%gpumem\ntime.sleep(0.2)")
    assert shell.user_ns["job"].wait() == 7


def test_the_note_says_that_it_is_a_child_that_has_the_room(start_kernel):
    kernel = start_kernel("simulated")
    child = f"{kernel.import_cp}; x = cp.empty(3 * 2**30, 'u1'); print(flush=True); input()"
    kernel.run(
        f"import subprocess, sys\njob = subprocess.Popen([sys.executable, '-c', {child!r}], stdin=-1, stdout=-1)"
    )
    note = kernel.attempt(f"job.stdout.readline()\n{kernel.import_cp}\ncp.empty(2**30, 'u1')").text
    assert "but for this process's own children, which hold 3.20 GiB" in note
