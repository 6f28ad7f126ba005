"""gpumagic demo, and the command line around it."""

import json
import re
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil
import pytest

from gpumagic._cli.demo import copy_tour
from gpumagic._core.errors import GpuMagicError
from tests.support.kernels import TIMEOUT
from tests.support.servers import eventually, gpumagic, jupyter_environment

LAB_FLAGS = ["--no-browser", "--ip", "127.0.0.1", "--port", "0", "--KernelManager.transport=ipc"]


def demo_command(*flags, without=None):
    hide = f"sys.modules[{without!r}] = None; " if without else ""
    main = f"import sys; {hide}from gpumagic._cli.main import main; sys.exit(main())"
    return [sys.executable, "-c", main, "demo", *flags, *LAB_FLAGS]


def page_config(server):
    page = server.request("GET", "lab")[1]
    return json.loads(re.search(r'id="jupyter-config-data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


def test_the_simulated_demo_opens_the_tour_and_cleans_up(launch, nvidia):
    server = launch(demo_command("--simulate"), nvidia.environment)
    assert page_config(server)["gpumagicDemo"]
    eventually(lambda: "/lab/tree/gpumagic-tour-simulated.ipynb?token=" in server.log)
    copy = server.folder / "gpumagic-tour-simulated.ipynb"
    first_cell = "".join(json.loads(copy.read_text())["cells"][1]["source"])
    session = server.open(copy.name)
    pid, shared = server.run(
        session, f"{first_cell}\nimport os; print(os.getpid(), os.getenv('GPUMAGIC_SIMULATE'))"
    ).split()[-2:]
    server.process_row(int(pid), kernel_id=session["kernel"]["id"])
    assert server.status()["gpus"][0]["label"] == "simulated GPU 0"

    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(TIMEOUT) == 0
    assert (copy.exists(), Path(shared).exists(), psutil.pid_exists(int(pid))) == (True, False, False)


def test_a_real_gpu_is_used_where_there_is_one(launch, nvidia):
    server = launch(demo_command(), nvidia.environment)
    assert "import cupy as cp" in (server.folder / "gpumagic-tour.ipynb").read_text()
    assert eventually(lambda: server.status()["gpus"])[0]["label"] == "GPU 0"


@pytest.mark.parametrize(
    ("cards", "reason"),
    [(0, "the NVIDIA driver lists no GPU"), (1, "pip install cupy-cuda13x, which is what the cuda13")],
)
def test_it_says_why_it_falls_back_on_the_simulated_gpu(launch, nvidia, cards, reason):
    nvidia.set_gpus(cards)
    server = launch(demo_command(without="cupy"), nvidia.environment)
    assert re.search(f"Using a simulated GPU: .*{reason}", server.log)
    assert eventually(lambda: server.status()["gpus"])[0]["label"] == "simulated GPU 0"


def test_it_names_the_extra_that_brings_jupyterlab():
    result = subprocess.run(demo_command(without="jupyterlab"), capture_output=True, text=True)
    assert result.returncode == 1
    assert "pip install 'jupyterlab>=4' numpy, which is what the lab extra brings" in result.stderr


def test_edits_to_the_copy_are_kept(tmp_path):
    assert "Copied the tour" in copy_tour(tmp_path, simulated=False)
    (tmp_path / "gpumagic-tour.ipynb").write_text("edited")
    assert "your earlier copy" in copy_tour(tmp_path, simulated=False)
    assert (tmp_path / "gpumagic-tour.ipynb").read_text() == "edited"


def test_a_folder_that_takes_no_copy_is_named(tmp_path):
    with pytest.raises(GpuMagicError, match=r"cannot write .*gone"):
        copy_tour(tmp_path / "gone", simulated=True)


def test_the_command_is_installed():
    result = subprocess.run([Path(sys.executable).with_name("gpumagic"), "--version"], capture_output=True, text=True)
    assert result.stdout == f"gpumagic {metadata.version('gpumagic')}\n"


@pytest.mark.parametrize(
    ("arguments", "message"), [(["ps", "--jsno"], "unrecognized arguments: --jsno"), (["top"], "invalid choice: 'top'")]
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    result = gpumagic(jupyter_environment(tmp_path, {}), *arguments)
    assert (result.returncode, message in result.stderr) == (2, True)
