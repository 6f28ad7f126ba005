"""Who the route says holds the memory."""

import getpass
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gpumagic._device.processes import notebook_of
from tests.server.conftest import HOLDER
from tests.support.kernels import MIB
from tests.support.servers import TOKEN, eventually, kill_tree, processes_of, server_command

LOAD_CUDA = "import ctypes, os; ctypes.CDLL('libcuda.so.1')"
JOIN_GPU = f"{LOAD_CUDA}; print(os.getpid())"


def kernel_of(server, session):
    return next(kernel for kernel in server.status()["kernels"] if kernel["id"] == session["kernel"]["id"])


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_another_notebook_is_called_by_its_name_while_that_is_true(server, nvidia):
    folder = Path(server.info["root_dir"])
    (folder / "other.ipynb").touch()
    pid = int(server.run(server.open("other.ipynb"), JOIN_GPU))
    assert (notebook_of(pid), notebook_of(server.process.pid)) == ("other.ipynb", None)
    (folder / "other.ipynb").rename(folder / "renamed.ipynb")
    assert notebook_of(pid) is None


def test_a_kernel_is_followed_through_a_rename_and_a_restart(server, nvidia):
    session = server.open("old.ipynb")
    kernel_id = session["kernel"]["id"]
    first = int(server.run(session, JOIN_GPU))
    nvidia.add_process(MIB, first)
    row = server.process_row(first, kernel_id=kernel_id)
    assert (row["stopped"], row["orphaned"], row["end_command"]) == (False, False, None)
    assert (kernel_of(server, session)["notebooks"], kernel_of(server, session)["is_local"]) == (["old.ipynb"], True)

    server.json("PATCH", f"api/sessions/{session['id']}", {"path": "work/<b>né.ipynb"})
    server.open("console-1", "console", {"id": kernel_id})
    assert kernel_of(server, session)["notebooks"] == ["work/<b>né.ipynb"]

    server.json("POST", f"api/kernels/{kernel_id}/restart", {})
    second = int(server.run(session, JOIN_GPU))
    nvidia.add_process(MIB, second)
    assert second != first
    server.process_row(second, kernel_id=kernel_id)


def test_a_busy_kernel_has_no_idle_time(server):
    session = server.open("a.ipynb")

    def ran_and_is_idle():
        server.run(session, "pass")
        return kernel_of(server, session)["execution_state"] == "idle"

    eventually(ran_and_is_idle)
    eventually(lambda: kernel_of(server, session)["idle_seconds"] > 0.5)
    server.run(session, "import time; time.sleep(600)", wait=False)
    eventually(lambda: kernel_of(server, session)["execution_state"] == "busy")
    assert kernel_of(server, session)["idle_seconds"] is None


@pytest.mark.parametrize(("script", "orphaned"), [('"$@"; true', False), ('"$@" &', True)])
def test_a_kernels_descendants_go_with_it(server, nvidia, request, script, orphaned):
    session = server.open("a.ipynb")
    command = ["sh", "-c", script, "sh", sys.executable, "-c", HOLDER]
    code = f"import subprocess; child = subprocess.Popen({command}, stdout=-1); print(int(child.stdout.readline()))"
    pid = int(server.run(session, code))
    request.addfinalizer(lambda: kill_tree(pid))
    nvidia.add_process(MIB, pid)
    server.process_row(pid, kernel_id=session["kernel"]["id"], orphaned=orphaned)


def test_the_end_command_ends_a_stopped_process(server, start_holder):
    pid = start_holder(MIB, "two words", before="import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); ")
    row = server.process_row(pid, stopped=False, orphaned=False, end_command=None, user=getpass.getuser())
    assert row["command"].endswith(" 'two words'")
    os.kill(pid, signal.SIGSTOP)
    subprocess.run(server.process_row(pid, stopped=True)["end_command"], shell=True, check=True)
    eventually(lambda: has_ended(pid))


def test_the_end_command_ends_an_orphan(server, start_holder):
    pid = start_holder(MIB, orphan=True)
    row = server.process_row(pid, orphaned=True, stopped=False, kernel_id=None)
    subprocess.run(row["end_command"], shell=True, check=True)
    eventually(lambda: has_ended(pid))


@pytest.mark.skipif(os.getuid() != 0, reason="only root can start a process as another user")
def test_another_users_command_line_stays_private(server, start_holder):
    start_holder(MIB)
    pid = start_holder(MIB, "--password=secret", before=f"{LOAD_CUDA}; os.setuid(65534); ")
    os.kill(pid, signal.SIGSTOP)
    row = server.process_row(pid, stopped=True)
    assert (row["user"], row["command"], row["end_command"]) == ("nobody", None, None)
    assert "secret" not in json.dumps(server.status())


def test_a_hosts_pid_is_not_taken_for_a_local_process(server, nvidia, start_holder, request):
    bystander = subprocess.Popen(["sleep", "600"])
    request.addfinalizer(bystander.wait)
    request.addfinalizer(bystander.kill)
    bystander.send_signal(signal.SIGSTOP)
    holder = start_holder(MIB)
    nvidia.write("pid_offset", (bystander.pid - holder) % 2**32)
    row = server.process_row(bystander.pid, size_bytes=MIB)
    assert [name for name, value in row.items() if value] == ["pid", "size_bytes"]

    nvidia.write("pid_offset", 2**31)
    assert server.process_row(holder + 2**31)["name"] is None


def test_a_gateways_kernel_is_remote(start_server, launch, nvidia):
    gateway = start_server()
    flags = [f"--gateway-url=http://127.0.0.1:{gateway.info['port']}", f"--GatewayClient.auth_token={TOKEN}"]
    server = launch(server_command(*flags), nvidia.environment)
    session = server.open("far.ipynb")
    pid = int(gateway.run(session, JOIN_GPU))
    nvidia.add_process(MIB, pid)
    assert server.process_row(pid)["kernel_id"] is None
    assert (kernel_of(server, session)["notebooks"], kernel_of(server, session)["is_local"]) == (["far.ipynb"], False)

    gateway.close()
    assert len(server.status()["kernels"]) == 1


def test_the_simulated_gpu_says_that_it_is(launch, tmp_path):
    server = launch(server_command("--KernelManager.transport=ipc"), {"GPUMAGIC_SIMULATE": str(tmp_path)})
    session = server.open("a.ipynb")
    pid = int(server.run(session, "import os, gpumagic._simulator.arrays as cp; a = cp.ones(1); print(os.getpid())"))
    server.process_row(pid, kernel_id=session["kernel"]["id"])
    assert [gpu["label"] for gpu in server.status()["gpus"]] == ["simulated GPU 0"]
    assert list(processes_of(server.status())) == [pid]
