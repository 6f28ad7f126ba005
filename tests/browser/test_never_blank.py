"""Whatever is wrong, the panel says so, and says what to do."""

import pynvml
import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.support.kernels import MIB
from tests.support.lab import SETUP, start_jupyter
from tests.support.servers import ROUTE


def opened(lab):
    lab.visit()
    lab.show_panel()
    return lab


def test_each_fault_of_the_driver_in_turn(start_lab, nvidia, cuda_pid):
    nvidia.fail("nvmlInitWithFlags", pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    lab = opened(start_lab(nvidia.environment))
    expect(lab.panel.locator(".gm-Notice")).to_contain_text("driver")
    expect(lab.panel.locator(".gm-Notice")).to_contain_text("gpumagic doctor")
    expect(lab.status_item).to_have_count(0)

    nvidia.set_gpus(0)
    (nvidia.folder / "fail/nvmlInitWithFlags").unlink()
    expect(lab.panel.locator(".gm-Notice")).to_contain_text("lists no GPU")
    expect(lab.panel.locator(".gm-Notice")).to_contain_text("No GPU on")
    expect(lab.panel.locator(".gm-Notice")).to_contain_text("gpumagic demo")

    nvidia.set_gpus(1)
    nvidia.add_process(512 * MIB, cuda_pid)
    expect(lab.share("Other processes")).to_have_text("512 MiB")

    nvidia.write("hang/nvmlDeviceGetMemoryInfo_v2", 1)
    expect(lab.panel.get_by_role("alert")).to_contain_text("The driver is not answering")
    expect(lab.panel.locator(".gm-mod-stale .gm-Card")).to_be_visible()
    (nvidia.folder / "hang/nvmlDeviceGetMemoryInfo_v2").unlink()
    expect(lab.panel.locator(".gm-Notice, .gm-mod-stale")).to_have_count(0)

    nvidia.fail("nvmlDeviceGetComputeRunningProcesses_v3", pynvml.NVML_ERROR_NOT_SUPPORTED)
    expect(lab.share("Used, holders unknown")).to_have_text("512 MiB")
    expect(lab.panel).to_contain_text("The driver does not list the processes on GPU 0")
    for function in ("nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetMemoryInfo"):
        nvidia.fail(function, pynvml.NVML_ERROR_NOT_SUPPORTED)
    expect(lab.cards).to_contain_text("does not report this GPU's memory size")
    expect(lab.panel.get_by_role("alert")).to_have_count(0)

    for function in ("GetMemoryInfo_v2", "GetMemoryInfo", "GetComputeRunningProcesses_v3"):
        nvidia.fail(f"nvmlDevice{function}", pynvml.NVML_ERROR_GPU_IS_LOST)
    expect(lab.panel.get_by_role("alert")).to_contain_text("The driver has lost this GPU, which needs a reset")
    expect(lab.status_item).to_have_text("GPU: no figures")


def test_server_extension_missing(start_lab, simulated, folder):
    config = folder / "jupyter_config_dir/jupyter_server_config.json"
    config.parent.mkdir()
    config.write_text('{"ServerApp": {"jpserver_extensions": {"gpumagic": false}}}')
    lab = opened(start_lab(simulated))
    expect(lab.panel.get_by_role("alert")).to_contain_text("jupyter server extension enable gpumagic")


def test_a_lost_connection_looks_stale_and_recovers(start_lab, simulated):
    lab = opened(start_lab(simulated))
    lab.open("work.ipynb", f"{SETUP}\nx = mib(312)")
    lab.track()
    lab.run(0)
    expect(lab.share("This notebook")).to_have_text("512 MiB")
    lab.stop_server()
    expect(lab.panel.locator(".gm-Notice")).to_contain_text("Connection lost")
    expect(lab.panel.locator(".gm-mod-stale .gm-Card")).to_be_visible()
    expect(lab.status_item).to_contain_text("stale")
    expect(lab.panel.locator(".gm-mod-stale .gm-Ledger")).to_contain_text("312 MiB")
    expect(lab.panel).to_contain_text("There is no connection to the kernel")
    lab.click("Reclaim…")
    expect(lab.reclaim_box).to_contain_text("There is no connection to the kernel. Reclaim waits")
    lab.click("Cancel")

    for file in (lab.server.folder / "jupyter_runtime_dir").glob("jpserver-*"):
        file.unlink()
    lab.server = start_jupyter(lab.server.folder, simulated, f"--port={lab.server.info['port']}")
    expect(lab.share("Free")).to_have_text("4.00 GiB")
    expect(lab.row("x")).to_have_count(0)
    expect(lab.panel.locator(".gm-Notice, .gm-mod-stale")).to_have_count(0)


def test_other_answers_of_the_server(lab):
    lab.open("far.ipynb", "")
    status = lab.server.status()
    status["kernels"][0]["is_local"] = False
    for answer, message in (
        ({"json": status}, f"Shown here are the GPUs of {status['hostname']}"),
        ({"status": 403}, "The server refused access"),
        ({"status": 500}, "The server could not read the GPUs"),
        ({"json": {"schema_version": 2}}, "another version of gpumagic"),
    ):
        lab.page.route(f"**/{ROUTE}*", lambda route, _, answer=answer: route.fulfill(**answer))
        expect(lab.panel.locator(".gm-Notice").first).to_contain_text(message)
