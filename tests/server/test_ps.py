"""gpumagic ps, and its agreement with the route and nvidia-smi."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pynvml
import pytest

from tests.server.test_holders import JOIN_GPU
from tests.support.kernels import MIB, TIMEOUT
from tests.support.servers import eventually, gpumagic, jupyter_environment, processes_of, server_command


def ps_json(environment):
    return json.loads(gpumagic(environment, "ps", "--json").stdout)


def impatient_ps(environment, timeout, *flags):
    """With the constant of this name set to half a second."""
    patch = f"from unittest import mock; mock.patch({timeout!r}, 0.5).start()"
    command = [sys.executable, "-c", f"{patch}; import runpy; runpy.run_module('gpumagic', run_name='__main__')"]
    return subprocess.run([*command, "ps", *flags], env=environment, capture_output=True, text=True, timeout=TIMEOUT)


def nvidia_smi_mib():
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=TIMEOUT).stdout.splitlines()
    return {int(pid): int(mib) for pid, mib in (line.split(",") for line in lines)}


@pytest.mark.parametrize("kind", ["standin", pytest.param("real", marks=pytest.mark.gpu)])
def test_the_route_and_ps_agree_with_the_driver(kind, launch, request):
    if kind == "real":
        environment, prelude, outside = {}, "", nvidia_smi_mib
    else:
        nvidia = request.getfixturevalue("nvidia")
        environment, prelude = nvidia.environment, "import tests.support.standin.cupy_stubs; "

        def outside():
            return {pid: nvidia.process_bytes(pid) // MIB for pid in pids}

    def hold(mib):
        return f"{prelude}import os, cupy; a = cupy.empty({mib * MIB}, 'u1'); print(os.getpid(), flush=True)"

    server = launch(server_command("--KernelManager.transport=ipc"), environment)
    small, large = server.open("small.ipynb"), server.open("large.ipynb")
    script = subprocess.Popen(
        [sys.executable, "-c", f"{hold(128)}; input()"], env=server.environment, stdin=-1, stdout=-1
    )
    request.addfinalizer(script.communicate)
    request.addfinalizer(script.kill)
    pids = [int(server.run(small, hold(256))), int(server.run(large, hold(512))), int(script.stdout.readline())]
    script.send_signal(signal.SIGSTOP)
    server.process_row(script.pid, stopped=True)

    expected = [outside()[pid] for pid in pids]
    assert expected[1] - expected[0] == 256
    from_ps = eventually(lambda: ps_json(server.environment), until=lambda answer: answer["kernels"])
    for status in (server.status(), from_ps):
        rows = [processes_of(status)[pid] for pid in pids]
        notebooks = {kernel["id"]: kernel["notebooks"] for kernel in status["kernels"]}
        assert [row["size_bytes"] / MIB for row in rows] == pytest.approx(expected, abs=1)
        assert [notebooks.get(row["kernel_id"]) for row in rows] == [["small.ipynb"], ["large.ipynb"], None]
        assert [row["stopped"] for row in rows] == [False, False, True]

    subprocess.run(rows[2]["end_command"], shell=True, check=True)
    assert script.wait(TIMEOUT) == -signal.SIGKILL
    eventually(lambda: script.pid not in processes_of(server.status()))


def test_the_table_flags_strays_and_keeps_names_as_text(server, nvidia, start_holder):
    nvidia.set_gpus(2)
    kernel = int(server.run(server.open("a\x1b[2J.ipynb"), JOIN_GPU))
    nvidia.add_process(300 * MIB, kernel)
    stopped = start_holder(200 * MIB)
    os.kill(stopped, signal.SIGSTOP)
    orphan = start_holder(100 * MIB, orphan=True)
    text = eventually(lambda: gpumagic(server.environment, "ps").stdout, until=lambda text: "ipynb" in text)
    heading, first, second, third, empty = (" ".join(line.split()) for line in text.splitlines())
    assert heading == "GPU 0 Stand-in card · 600 MiB of 16.00 GiB used · 12% utilised · 41 °C · 76 W"
    assert first.startswith(rf"300 MiB a\x1b[2J.ipynb PID {kernel}, ")
    assert f"PID {stopped}, STOPPED, python" in second
    assert second.endswith(f"; end it with kill -9 {stopped}")
    assert f"PID {orphan}, ORPHANED, python" in third
    assert empty.endswith("no compute processes")


def test_long_and_wide_names_keep_their_columns(server, nvidia):
    names = ("a.ipynb", "実験.ipynb", f"{'experiments/' * 3}train.ipynb", f"{'experiments/' * 8}test.ipynb")
    for name in names:
        nvidia.add_process(300 * MIB, int(server.run(server.open(name), JOIN_GPU)))
    text = eventually(lambda: gpumagic(server.environment, "ps").stdout, until=lambda text: text.count("ipynb") == 4)
    # Each of these two characters takes two columns.
    rows = text.replace("実験", "wide").splitlines()[1:]
    assert len({row.index("PID") for row in rows}) == 1
    assert names[2] in text
    assert "experiments/test.ipynb" in text


def test_it_says_that_a_gpu_is_lost(nvidia, tmp_path):
    nvidia.fail("nvmlDeviceGetComputeRunningProcesses_v3", pynvml.NVML_ERROR_GPU_IS_LOST)
    text = gpumagic(jupyter_environment(tmp_path, nvidia.environment), "ps").stdout
    assert "Figures are missing: the driver has lost this GPU" in text


def test_it_names_notebooks_over_tls_without_the_extension(launch, nvidia, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("no openssl")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=gpu.example"]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    command = server_command(f"--keyfile={key}", f"--certfile={certificate}", "--ServerApp.base_url=/user/a@b/")
    command = [word.replace("gpumagic=True", "gpumagic=False") for word in command]
    server = launch([*command, "--KernelManager.transport=ipc"], nvidia.environment)
    nvidia.add_process(MIB, int(server.run(server.open("a.ipynb"), JOIN_GPU)))
    # The token must not go to a proxy, and this one would refuse the connection.
    environment = {**server.environment, "https_proxy": "http://127.0.0.1:0", "no_proxy": ""}
    before = server.json("GET", "api/status")["last_activity"]
    (kernel,) = eventually(lambda: ps_json(environment)["kernels"])
    assert kernel["notebooks"] == ["a.ipynb"]
    assert server.json("GET", "api/status")["last_activity"] == before


def test_a_frozen_server_costs_only_the_names(server, nvidia):
    pid = int(server.run(server.open("a.ipynb"), JOIN_GPU))
    nvidia.add_process(MIB, pid)
    (server.folder / "jupyter_runtime_dir/jpserver-1.json").write_text("{half")
    server.process.send_signal(signal.SIGSTOP)
    result = impatient_ps(server.environment, "gpumagic._cli.ps._TIMEOUT_SECONDS")
    assert (result.returncode, f"PID {pid}" in result.stdout) == (0, True)
    assert result.stderr.endswith(f"Jupyter server with PID {server.process.pid}: no answer\n")


def test_it_explains_the_hosts_pids(nvidia, start_holder, tmp_path):
    start_holder(MIB)
    nvidia.write("pid_offset", 2**30)
    assert "their PIDs are the host's" in gpumagic(jupyter_environment(tmp_path, nvidia.environment), "ps").stdout


def test_it_ends_although_the_driver_hangs(nvidia, tmp_path):
    nvidia.write("hang/nvmlInitWithFlags", 1)
    environment = jupyter_environment(tmp_path, nvidia.environment)
    result = impatient_ps(environment, "gpumagic._status._TIMEOUT_SECONDS", "--json")
    assert result.returncode == 1
    assert "does not answer" in json.loads(result.stdout)["no_gpu_reason"]
