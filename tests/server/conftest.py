import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.kernels import kernel_environment
from tests.support.servers import Server, kill_tree, server_command

# As much of a CUDA program as the process table can see.
HOLDER = "import ctypes, os, time; ctypes.CDLL('libcuda.so.1'); print(os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture
def launch(request):
    """Starts a command that serves Jupyter."""
    if not find_spec("jupyter_server"):
        pytest.skip("no Jupyter server")

    def start(command, environment, folder=None):
        if folder is None:
            # A socket's path must be short.
            temporary = tempfile.TemporaryDirectory(prefix="gpumagic", ignore_cleanup_errors=True)
            request.addfinalizer(temporary.cleanup)
            folder = Path(temporary.name)
        server = Server(folder, environment, command)
        request.addfinalizer(server.close)
        server.wait_until_up()
        return server

    return start


@pytest.fixture
def start_server(launch, nvidia):
    """Starts a server over the stand-in driver. Its kernels use socket files, as parallel tests race for ports."""
    return lambda *flags: launch(server_command("--KernelManager.transport=ipc", *flags), nvidia.environment)


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def start_holder(request, nvidia):
    """Starts a process that holds memory on the stand-in, and gives its PID."""

    def start(size, *arguments, row=0, before="", orphan=False):
        command = [sys.executable, "-c", before + HOLDER, *arguments]
        if orphan:
            command = ["sh", "-c", '"$@" &', "sh", *command]
        environment = kernel_environment(nvidia.environment)
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True)
        with process.stdout:
            pid = int(process.stdout.readline())
        request.addfinalizer(process.wait)
        request.addfinalizer(lambda: kill_tree(pid))
        if orphan:
            process.wait()
        nvidia.add_process(size, pid, row)
        return pid

    return start
