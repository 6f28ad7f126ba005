"""`gpumagic run`, beside plain `python`."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from textwrap import dedent

import pytest

from tests.conftest import REAL
from tests.support.kernels import MIB, ROOT, kernel_environment

pytestmark = pytest.mark.slow
RUN = ("-m", "gpumagic", "run")
IMPORTS = {
    "simulated": "from gpumagic._simulator import arrays as cp",
    "standin": "import tests.support.standin.cupy_stubs, cupy as cp",
    "real": "import cupy as cp",
}


@pytest.fixture
def python(request, tmp_path):
    kind = getattr(request, "param", "simulated")
    settings = {"GPUMAGIC_SIMULATE": str(tmp_path / "gpu")} if kind == "simulated" else {}
    settings |= request.getfixturevalue("nvidia").environment if kind == "standin" else {}

    def run(*arguments, script=None, **variables):
        if script:
            (tmp_path / "train.py").write_text(f"{IMPORTS[kind]}\n{dedent(script)}")
        environment = kernel_environment(settings | variables)
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, input="typed", text=True, capture_output=True)

    return run


@pytest.mark.parametrize("target", [["folder/job.py"], ["-m", "folder.job"], ["folder"]], ids=" ".join)
def test_the_program_sees_what_it_would_under_python(python, tmp_path, target):
    (tmp_path / "folder").mkdir()
    for name in ("job.py", "__main__.py"):
        (tmp_path / "folder" / name).write_text(
            "import atexit, pickle, sys\n"
            "class Mine: pass\n"
            "atexit.register(lambda: print(len(pickle.dumps(Mine))))\n"
            "print(sys.argv, sys.path[0], __name__, __file__, __package__, sorted(globals()), input())\n"
            "print(sys.stdout.line_buffering, sys.stdout.errors)\n"
        )
    arguments = [*target, "--peak", "-m", "--", "two words", "-h"]
    plain, measured = python(*arguments), python(*RUN, *arguments)
    assert (measured.returncode, measured.stdout) == (0, plain.stdout)
    assert measured.stderr.startswith("This process is not using a GPU")


@pytest.mark.parametrize(
    ("ending", "status"),
    [("exit(3)", 3), ("exit('words')", 1), ("1 / 0", 1), ("raise KeyboardInterrupt", -signal.SIGINT), ("def (", 1)],
)
def test_it_ends_as_under_python(python, ending, status):
    plain = python("train.py", script=f"kept = cp.empty(2**20)\n{ending}")
    measured = python(*RUN, "--budget", "1kb", "train.py")
    assert plain.returncode == measured.returncode == status
    assert plain.stderr in measured.stderr
    assert measured.stderr.count("Traceback") == plain.stderr.count("Traceback")
    assert "Host RAM" in measured.stderr


@pytest.mark.parametrize("python", ["simulated", "standin", REAL], indirect=True)
def test_a_peak_a_budget_and_the_files(python, tmp_path):
    script = "def step():\n    work = cp.empty(2**23)\n    return cp.empty(2**20)\nkept = step()"
    flags = ["--peak", "--budget", "70", "mib", "--html", "r.html", "--json", "r.json"]
    result = python(*RUN, *flags, "train.py", script=script, RANK="1", WORLD_SIZE="2")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Rank 1 of 2")
    assert "64 MiB  train.py:3  work = cp.empty(2**23)" in result.stderr
    assert "2 MiB above the budget of 70 MiB" in result.stderr
    assert "%" not in result.stderr
    report = json.loads((tmp_path / "r.rank1.json").read_text())
    assert (report["rank"], report["out_of_memory"], report["gpus"][0]["peak_live_bytes"]) == (1, None, 72 * MIB)
    assert "work = cp.empty(2**23)" in (tmp_path / "r.rank1.html").read_text("utf-8")


@pytest.mark.skipif(not find_spec("torch"), reason="no PyTorch")
def test_each_rank_of_torchrun_reports_for_itself(python, tmp_path):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        kept, total = cp.empty((dist.get_rank() + 1) * 2**20), torch.ones(1)
        dist.all_reduce(total)
        print(f"total {total.item()}\\n", end="")
        dist.destroy_process_group()
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = python(*torchrun, *RUN, "--json", "r.json", "train.py", script=script, **loopback)
    assert (result.returncode, result.stdout) == (0, "total 2.0\n" * 2), result.stderr
    for rank in (0, 1):
        assert f"Rank {rank} of 2" in result.stderr
        report = json.loads((tmp_path / f"r.rank{rank}.json").read_text())
        assert report["gpus"][0]["after"]["live_bytes"] == (rank + 1) * 8 * MIB


def test_the_note_follows_an_out_of_memory_error(python, tmp_path):
    script = "def step():\n    first = cp.empty(2**28)\n    second = cp.empty(2**28)\nstep()"
    result = python(*RUN, "--json", "r.json", "train.py", script=script)
    note = result.stderr.partition("OutOfMemoryError")[2].partition("Out of memory on")[2]
    assert "2.00 GiB  first in step" in note
    assert "%gpureset" not in result.stderr
    assert json.loads((tmp_path / "r.json").read_text())["out_of_memory"]["asked_bytes"] == 2**31


WORK = "import atexit, os, subprocess, sys, threading\ndef work(): cp.empty(2**22)\n"
CHILD = "import time; from gpumagic._simulator import arrays; arrays.empty(1); time.sleep(0.5)"
SHELL = shlex.join([sys.executable, "-c", CHILD])


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ("os._exit(0)", 0, "Within the budget"),
        ("work(); os._exit(0)", 1, "above the budget"),
        ("work(); os._exit(5)", 5, "Over the budget"),
        ("threading.Thread(target=lambda: [work(), os._exit(0)]).start()", 1, "above the budget"),
        ("threading.Timer(0.5, work).start()", 1, "above the budget"),
        ("threading.Thread(target=lambda: [cp, threading.Event().wait(99)], daemon=True).start()", 0, "Within"),
        ("atexit.register(work)", 1, "above the budget"),
        ("import contextlib; s = contextlib.ExitStack(); s.callback(work); atexit.register(s.close)", 1, "above"),
        ("class A:\n def __del__(_): work()\na = A()", 3, "the finaliser A.__del__"),
        ("work(); sys.stderr.close()", 1, "above the budget"),
        ("work(); sys.exit(256)", 1, "above the budget"),
        ("sys.excepthook = lambda *_: sys.exit(7)\n1 / 0", 7, "Host RAM"),
        ("sys.excepthook = lambda *_: [][0]\n1 / 0", 1, "ZeroDivisionError"),
        ("atexit.register(lambda: print(repr(sys.last_value), file=sys.stderr))\n[].pop()", 1, "IndexError('pop"),
        ("atexit.register(print, 'last', file=sys.stderr); sys.exit('bad config')", 1, "bad config\nlast"),
        ("os.execv('/bin/sh', ['sh', '-c', 'kill $$'])", 143, "replaced itself"),
        ("subprocess.Popen(['sleep', '2'])", 3, "is still running"),
        ("os.system('sleep 2 &')", 3, "is still running"),
        (f"import multiprocessing; multiprocessing.Process(target=os.system, args=[{SHELL!r}]).start()", 1, "child"),
        ("import multiprocessing as mp; manager, pool = mp.Manager(), mp.Pool(1); pool.map(abs, [1])", 0, "Within"),
        ("os.execvp('echo', ['echo', 'ran'])", 3, "not checked: the program replaced itself"),
        (f"subprocess.run([sys.executable, '-c', {CHILD!r}])", 1, "child processes held"),
    ],
)
def test_a_budget_covers_all_the_work_or_is_not_passed(python, script, status, words):
    result = python(*RUN, "--budget", "16MiB", "train.py", script=WORK + script)
    assert (result.returncode, words in result.stderr, result.stderr.count("Host RAM")) == (status, True, 1), (
        result.stderr
    )
    assert result.stdout == "ran\n" * ("execvp" in script)


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("libc.exit(0)", 3),
        ("libc.exit(5)", 5),
        ("threading.Timer(0.2, libc.exit, [0]).start()", 3),
        ("ctypes.pythonapi.Py_Exit(0)", 3),
        ("atexit.register(id, 0); ctypes.pythonapi.Py_Exit(0)", 3),
        ("if not os.fork(): libc.exit(0)\nassert os.wait()[1] == 0", 1),
    ],
)
def test_a_budget_does_not_pass_when_compiled_code_ends_the_program(python, ending, status):
    script = f"{WORK}import ctypes; libc = ctypes.CDLL(None); libc.puts(b'buffered'); work()\n{ending}"
    result = python(*RUN, "--budget", "16MiB", "train.py", script=script)
    assert result.returncode == status, result.stderr
    assert result.stderr.count("not checked: compiled code ended the program") == (status == 3)
    assert "buffered" in result.stdout


@pytest.mark.all_packages
def test_jax_shuts_down_after_the_report(python):
    script = """
        import atexit, logging, sys
        atexit.register(lambda: print(len(sys.modules["jax._src.xla_bridge"]._backends)))
        import jax
        jax.numpy.ones(1)
    """
    assert python(*RUN, "train.py", script=script, JAX_PLATFORMS="cpu").stdout == "1\n"


def test_a_budget_is_not_passed_without_a_gpu(python):
    hidden = "import sys; sys.modules['pynvml'] = None; from gpumagic._cli.main import main; sys.exit(main())"
    result = python("-c", hidden, "run", "--budget", "1GiB", "train.py", script="pass", GPUMAGIC_SIMULATE="")
    assert (result.returncode, "was not checked" in result.stderr) == (3, True), result.stderr


def test_a_forked_child_does_not_report(python):
    script = "import os\nif os.fork(): os.wait()"
    assert python("-W", "ignore", *RUN, "train.py", script=script).stderr.count("Host RAM") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "say what to run"),
        (["missing.py"], "there is no file missing.py"),
        (["--budget", "2G", "train.py"], "could mean 2GiB or 2GB"),
        (["--budget=2", "G", "--spill", "1", "GiB", "train.py"], "could mean 2GiB or 2GB"),
        (["--spill", "missing.py"], "there is no file missing.py"),
        (["--spill=train.py", "train.py"], "spilling takes on, off or a size"),
        (["--", "missing.py"], "there is no file missing.py"),
        (["--json", "-", "train.py"], "the report needs a file"),
        (["--json", "nowhere/r.json", "train.py"], "cannot be written to nowhere/r.json"),
        (["--html", "train.py", "train.py"], "is the script itself"),
    ],
)
def test_bad_arguments_run_nothing(python, arguments, words):
    result = python(*RUN, *arguments, script="print('ran')")
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


TESTS = """
import json, sys, unittest, pytest
kept = []
@pytest.fixture
def box(): return [cp.empty(2**24)]
@pytest.fixture(scope="module")
def shared(): return []

@pytest.mark.gpu_budget("10 mib")
@pytest.mark.gpu_no_leak
def test_within(box):
    box.append(cp.empty(2**20))
    cycle = [cp.empty(2**17)]; cycle.append(cycle)
@pytest.mark.gpu_budget(10 * 2**20)
def test_over():
    large = cp.empty(2**21)
@pytest.mark.gpu_budget("2G")
def test_ambiguous(): pass
@pytest.mark.gpu_no_leak
def test_leaks(shared):
    kept.append(cp.empty(2**20)); shared.append(cp.empty(2**19)); json.hidden = cp.empty(2**18)
@pytest.mark.gpu_no_leak
def test_own_failure():
    kept.append(cp.empty(2**20)); assert 1 == 2
@pytest.mark.gpu_budget("1MiB")
class TestOld(unittest.TestCase):
    def test_over(self): cp.empty(2**20)
@pytest.mark.gpu_budget("100MiB")
@pytest.mark.parametrize("size", [pytest.param(2**22, marks=pytest.mark.gpu_budget("3MiB"))])
def test_parameter(size): cp.empty(size)
def test_late(request): request.applymarker(pytest.mark.gpu_budget("1MiB"))
"""
PYTEST = ("-m", "pytest", "-q", "-rA", "--strict-markers", "-p", "gpumagic._pytest", "train.py")


@pytest.mark.parametrize("python", ["simulated", "standin", REAL], indirect=True)
def test_the_markers(python):
    shown = python(*PYTEST, script=TESTS, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout
    assert "6 failed, 1 passed, 1 error" in shown
    assert "over its budget of 3 MiB" in shown
    assert "added too late to be checked" in shown
    assert "PASSED train.py::test_within" in shown
    assert "The test took 16 MiB of" in shown
    assert "large = cp.empty(2**21)" in shown
    assert "gpu_budget: '2G' could mean" in shown
    leak = shown.partition("The test left 14 MiB in use")[2].splitlines()[1:4]
    assert [line.split()[2] for line in leak] == ["kept", "shared", "json.hidden"]
    assert "assert 1 == 2" in shown


LEAKS = """
import functools, logging, pytest, threading, unittest
pytestmark = pytest.mark.gpu_no_leak
class Engine:
    def __init__(self): self.kept = []
    def run(self): self.kept.append(cp.empty(2**20))
get_engine = functools.cache(Engine)
@pytest.fixture
def cached(): yield get_engine()
@pytest.fixture
def tidy():
    yield get_engine()
    get_engine().kept.clear()
@pytest.fixture
def own(): return Engine()

def test_leak_cached(cached): cached.run()
@pytest.mark.parametrize("engine", [Engine()])
def test_leak_parameter(engine): engine.run()
def test_fine_tidy(tidy): tidy.run()
def test_fine_own(own): own.run()
class TestInstance:
    def test_leak_shared(self): self.engine = get_engine(); self.engine.run()
    def test_fine_alone(self): self.engine = Engine(); self.engine.run()
@pytest.fixture
def scratch(): return [cp.empty(2**20)]
def test_leak_in_place_of_a_fixtures(scratch): scratch.pop(); get_engine().run()
def test_fine_requested(request): request.getfixturevalue("own").run()
def test_fine_logged(): logging.warning("%s", cp.empty(2**20))
class TestOld(unittest.TestCase):
    def setUp(self): self._engine = Engine()
    def test_fine_private(self): self._engine.run()
def test_skip_late(): threading.Timer(1, cp.empty, [1]).start()
"""


@pytest.mark.parametrize("flags", [[], ["-p", "xdist.plugin", "-n", "1"]], ids=["plain", "xdist"])
def test_a_leak_is_what_outlives_the_tests_own_fixtures(python, flags):
    shown = python(*PYTEST, *flags, script=LEAKS, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout
    assert "4 failed, 6 passed, 1 skipped" in shown
    assert (
        sorted(re.findall(r"^(PASSED|FAILED) .*test_(leak|fine)", shown, re.M))
        == [("FAILED", "leak")] * 4 + [("PASSED", "fine")] * 6
    )
    assert shown.count("\nThe test left 8 MiB in use") == 4


def test_the_markers_work_with_pytest_6(python):
    folder = ROOT / ".venv-pytest6"
    if not folder.exists():
        pytest.skip("scripts/check installs pytest 6")
    path = os.pathsep.join([str(folder), str(ROOT)])
    shown = python(*PYTEST, "-v", script=LEAKS, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONPATH=path).stdout
    assert ("pytest-6." in shown, "4 failed, 6 passed, 1 skipped" in shown) == (True, True), shown


def test_without_a_gpu_marked_tests_skip_and_the_others_import_nothing(python, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, pytest\n"
        "def test_plain(): assert [n for n in sys.modules if 'gpumagic' in n] == ['gpumagic', 'gpumagic._pytest']\n"
        "@pytest.mark.gpu_no_leak\n"
        "def test_marked(): assert False\n"
    )
    hidden = "import sys; sys.modules['pynvml'] = sys.modules['cuda'] = None; import pytest; pytest.main(sys.argv[1:])"
    shown = python("-c", hidden, *PYTEST[2:], GPUMAGIC_SIMULATE="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout
    assert "1 passed, 1 skipped" in shown
    assert "GPU memory cannot be checked" in shown


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]], ids=" ".join)
def test_the_locals_of_the_main_function_are_variables_at_the_peak(python, tmp_path, target):
    script = """
        import sys
        def main(mib):
            data = cp.empty(mib * 2**20, 'u1')
            cp.empty(2**24, 'u1')
            print(sys.gettrace() is None)
        main(32)
        if __name__ == "__main__":
            sys.exit(main(64))
    """
    result = python(*RUN, "--peak", "--json", "r.json", *target, script=script)
    (gpu,) = json.loads((tmp_path / "r.json").read_text())["gpus"]
    parts = {part["role"]: part["size_bytes"] // MIB for part in gpu["breakdown"]["parts"]}
    assert (parts, result.stdout.split()[-1]) == ({"other variables": 64, "temporaries": 16}, "True"), result.stderr
    assert re.search(r"64 MiB +other variables +data", result.stderr)


@pytest.mark.parametrize(
    ("call", "is_kept"),
    [
        ("status = main()\nprint('done')\nsys.exit(status)", True),
        ("try: main()\nexcept KeyboardInterrupt: pass", True),
        ("try: main()\nfinally: cp.empty(8)", False),
        ("main()\ncp.empty(8)", False),
    ],
)
def test_the_main_functions_arrays_are_kept_only_if_no_work_follows(python, call, is_kept):
    script = f"import sys\ndef main():\n    data = cp.empty(2**26, 'u1')\n{call}"
    shown = python(*RUN, "--peak", "train.py", script=script).stderr
    assert re.search(r"64 MiB +other variables +data" if is_kept else r"64 MiB +temporaries", shown), shown


def test_the_main_functions_files_close_when_it_returns(python):
    script = """
        import atexit
        atexit.register(lambda: print(open("log").read()))
        def main():
            data = cp.empty(2**26, 'u1')
            log = open("log", "w")
            log.write("whole")
        main()
    """
    result = python(*RUN, "--peak", "train.py", script=script)
    assert result.stdout == "whole\n"
    assert re.search(r"64 MiB +other variables +data", result.stderr)


def test_a_child_does_not_wait_for_a_pipe_that_the_main_function_kept_with_its_arrays(python):
    script = """
        import multiprocessing
        def wait(pipe):
            print("closed" if pipe.poll(30) else "left open")
        def main():
            spawn = multiprocessing.get_context("spawn")
            theirs, ours = spawn.Pipe(duplex=False)
            spawn.Process(target=wait, args=[theirs]).start()
            state = [ours, cp.empty(2**26, 'u1')]
        if __name__ == "__main__":
            main()
    """
    assert python(*RUN, "--peak", "train.py", script=script).stdout == "closed\n"
