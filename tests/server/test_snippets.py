"""Each code block of the manual runs as it is printed, on the simulated GPU.

A block gets only the names that stand for the reader's own code, so it must do its own imports.
"""

import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from traitlets.config import Config

from gpumagic._ipython.magics import GpuMagics
from tests.support.clusters import ENVIRONMENT, LOCAL
from tests.support.kernels import TIMEOUT, kernel_environment
from tests.support.servers import TOKEN, server_command
from tests.support.snippets import PAGES, snippets_of

READERS_CODE = """
from gpumagic._simulator import arrays as cp
def make_batch(size): return cp.empty((size, 2**26), "u1")
def train_step(batch=None): return cp.empty(2**20, "u1").size
class Results:
    def to_csv(self, path): open(path, "w").close()
model, results, batch_size = train_step, Results(), 2
image = mask = batch = cp.ones((8, 8))
batches = [batch, batch]
"""
A_CLUSTER = f"""
client = __import__("distributed").Client(processes=False, n_workers=1, protocol="tcp", **{LOCAL})
x = __import__("dask").delayed(sum)([1, 2])
"""
# tests/project/test_packaging.py installs the project, and scripts/check runs these tests.
NOT_RUN = ("pip install", "scripts/check")


def cases(language, split=lambda code: [code]):
    found = [(page, piece) for page in PAGES for code in snippets_of(page, language) for piece in split(code)]
    return [pytest.param(code, id=f"{page.stem}-{number}") for number, (page, code) in enumerate(found)]


def with_start(found, *starts, wanted=True):
    return [case for case in found if case.values[0].startswith(starts) == wanted]


def is_test(case):
    return "def test_" in case.values[0]


PYTHON, COMMANDS = cases("python"), cases("sh", str.splitlines)


@pytest.fixture
def project(tmp_path):
    """A folder with the reader's programs, and the environment to run them in."""
    (tmp_path / "package").mkdir()
    for name in ("train.py", "package/train.py"):
        (tmp_path / name).write_text(READERS_CODE)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return tmp_path, kernel_environment({"GPUMAGIC_SIMULATE": str(tmp_path / "gpu"), "PATH": path})


@pytest.mark.parametrize("code", [case for case in with_start(PYTHON, "c.", wanted=False) if not is_test(case)])
def test_a_cell(start_kernel, project, code):
    folder, environment = project
    needs_dask = "--dask" in code
    if needs_dask and not find_spec("distributed"):
        pytest.skip("no Dask")
    kernel = start_kernel("simulated", {"PATH": environment["PATH"], **ENVIRONMENT})
    kernel.run(f"%cd {folder}\n{READERS_CODE}{A_CLUSTER * needs_dask}")
    assert "Error" not in kernel.run(code).text
    assert kernel.run("globals().get('_exit_code', 0)").result == "0"


@pytest.mark.parametrize("code", with_start(PYTHON, "c."))
def test_a_configuration(code):
    config = Config()
    exec(code, {"c": config})
    traits = GpuMagics.class_traits(config=True)
    assert config.GpuMagics
    for name, value in config.GpuMagics.items():
        assert traits[name].validate(None, value)


def run(command, folder, environment):
    done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, timeout=TIMEOUT)
    assert done.returncode == 0, done
    return (done.stdout + done.stderr).decode()


@pytest.mark.slow
@pytest.mark.parametrize("code", list(filter(is_test, PYTHON)))
def test_a_test(project, code):
    fixture = "@__import__('pytest').fixture(name='model')\ndef make_model(): return make_batch(1)"
    (project[0] / "test_it.py").write_text(f"{READERS_CODE}{fixture}\n{code}")
    assert "1 passed" in run("pytest --strict-markers test_it.py", *project)


@pytest.mark.slow
@pytest.mark.parametrize("command", with_start(COMMANDS, *NOT_RUN, "gpumagic demo", "curl", wanted=False))
def test_a_command(project, command):
    assert "simulated GPU 0" in run(command, *project)


@pytest.mark.parametrize("command", with_start(COMMANDS, "gpumagic demo"))
def test_the_demo(launch, project, command):
    # A test listens on no public address or fixed port.
    words = shlex.split(command.replace("0.0.0.0", "127.0.0.1").replace("8899", "0"))
    server = launch([sys.executable, "-m", *words], {})
    assert server.status()["gpus"]


@pytest.mark.parametrize("command", with_start(COMMANDS, "curl"))
def test_a_request(launch, project, command):
    folder, environment = project
    server = launch(server_command(), {"GPUMAGIC_SIMULATE": environment["GPUMAGIC_SIMULATE"]})
    command = command.replace("localhost:8888", f"127.0.0.1:{server.info['port']}")
    assert "simulated GPU 0" in run(command, folder, {**environment, "TOKEN": TOKEN, "no_proxy": "127.0.0.1"})
