"""The route as a part of Jupyter: who may ask, and what asking does to the server."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pynvml
import pytest

from tests.support.kernels import MIB, TIMEOUT
from tests.support.servers import ROUTE, eventually, server_command


def test_it_describes_each_gpu(server, nvidia, start_holder):
    nvidia.set_gpus(8)
    small, large = start_holder(100 * MIB, row=7), start_holder(300 * MIB, row=7)
    status = eventually(server.status, until=lambda status: status["gpus"])
    assert (status["schema_version"], status["driver_version"], status["no_gpu_reason"]) == (1, "580.00", "")
    assert [gpu["label"] for gpu in status["gpus"]] == [f"GPU {index}" for index in range(8)]
    first, *_, last = status["gpus"]
    assert first["processes"] == []
    assert [(row["pid"], row["size_bytes"]) for row in last["processes"]] == [(large, 300 * MIB), (small, 100 * MIB)]
    assert last["memory"] == {"total_bytes": 16384 * MIB, "used_bytes": 400 * MIB, "free_bytes": 15384 * MIB}
    assert list(last["vitals"].values()) == [12, 41, 75.5, 300]


def test_mig_instances_stand_in_place_of_their_card(server, nvidia):
    nvidia.set_gpus(2, mig_instances=2)
    gpus = eventually(lambda: server.status()["gpus"])
    assert [gpu["label"] for gpu in gpus] == ["GPU 0", "GPU 1 MIG 0", "GPU 1 MIG 1"]
    assert [gpu["vitals"]["utilization_percent"] for gpu in gpus] == [12, None, None]


def test_a_figure_that_cannot_be_read_is_null(server, nvidia):
    for function in ("GetMemoryInfo", "GetMemoryInfo_v2", "GetComputeRunningProcesses_v3", "GetPowerUsage"):
        nvidia.fail(f"nvmlDevice{function}", pynvml.NVML_ERROR_NOT_SUPPORTED)
    (gpu,) = eventually(lambda: server.status()["gpus"])
    assert (gpu["memory"], gpu["processes"], gpu["vitals"]["power_watts"]) == (None, None, None)
    assert gpu["vitals"]["temperature_celsius"] == 41


def test_it_says_why_there_is_no_gpu_and_recovers(server, nvidia):
    nvidia.fail("nvmlInitWithFlags", pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    eventually(lambda: "driver is not loaded" in server.status()["no_gpu_reason"])
    (nvidia.folder / "fail/nvmlInitWithFlags").unlink()
    eventually(lambda: server.status()["gpus"])


def test_it_needs_a_login_and_only_reads(server):
    assert [server.request("GET", ROUTE, token=token)[0] for token in ("", "wrong", None)] == [403, 403, 200]
    assert {server.request(method, ROUTE, {})[0] for method in ("POST", "PUT", "PATCH", "DELETE")} == {405}


def test_an_authorizer_can_refuse_it(start_server):
    server = start_server("--ServerApp.authorizer_class=tests.support.server_plugins.NoGpuAccess")
    assert [server.request("GET", path)[0] for path in ("api/kernels", ROUTE)] == [200, 403]


def test_it_lives_under_the_base_url(start_server):
    server = start_server("--ServerApp.base_url=/user/a.b@c/")
    assert [server.request("GET", path)[0] for path in (f"/user/a.b@c/{ROUTE}", f"/{ROUTE}")] == [200, 404]


def test_installing_the_package_enables_it(launch, nvidia):
    command = [word for word in server_command() if "jpserver_extensions" not in word]
    assert launch(command, nvidia.environment).request("GET", ROUTE)[0] == 200


def test_it_starts_nvml_only_when_asked_and_never_cuda(server):
    mappings = Path(f"/proc/{server.process.pid}/maps")
    assert "libnvidia-ml" not in mappings.read_text()
    eventually(lambda: server.status()["gpus"])
    assert "libnvidia-ml" in mappings.read_text()
    assert "libcuda" not in mappings.read_text()


def test_only_failed_polls_are_logged(start_server):
    server = start_server("--debug")
    server.status()
    server.request("GET", ROUTE, token="wrong")
    eventually(lambda: f"403 GET /{ROUTE}" in server.log)
    assert f"200 GET /{ROUTE}" not in server.log


def test_polling_is_not_activity(server):
    # The idle shutdown and JupyterHub's culler both go by this figure.
    before = server.json("GET", "api/status")["last_activity"]
    server.status()
    assert server.json("GET", "api/status")["last_activity"] == before
    server.json("GET", "api/kernels")
    assert server.json("GET", "api/status")["last_activity"] > before


@pytest.mark.parametrize("function", ["nvmlInitWithFlags", "nvmlDeviceGetMemoryInfo_v2"])
def test_a_hanging_driver_blocks_neither_jupyter_nor_its_shutdown(server, nvidia, function):
    at_start = function == "nvmlInitWithFlags"
    if not at_start:
        eventually(lambda: server.status()["gpus"])
    nvidia.write(f"hang/{function}", 1)
    status = eventually(server.status, until=lambda status: status["age_seconds"] > 2)
    assert (len(status["gpus"]), "does not answer" in status["no_gpu_reason"]) == (0 if at_start else 1, at_start)

    threads = psutil.Process(server.process.pid).num_threads()
    with ThreadPoolExecutor(8) as tabs:
        ages = [json.loads(text)["age_seconds"] for _, text in tabs.map(server.request, ["GET"] * 40, [ROUTE] * 40)]
    assert min(ages) >= status["age_seconds"]
    assert psutil.Process(server.process.pid).num_threads() <= threads
    assert server.json("GET", "api/kernels") == []

    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(TIMEOUT) == 0


def test_figures_are_fresh_again_after_a_hang(server, nvidia, start_holder):
    nvidia.write("hang/nvmlDeviceGetTemperature", 1)
    eventually(lambda: server.status()["age_seconds"] > 2)
    pid = start_holder(MIB)
    (nvidia.folder / "hang/nvmlDeviceGetTemperature").unlink()
    assert server.process_row(pid)["size_bytes"] == MIB
    eventually(lambda: server.status()["age_seconds"] < 1)
