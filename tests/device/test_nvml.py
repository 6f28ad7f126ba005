"""Each NVML call failing, hanging or talking nonsense, and the GPU disappearing, on the stand-in driver."""

import re
from contextlib import contextmanager

import pytest

from tests.support.kernels import MIB
from tests.support.standin import HERE

UNKNOWN, GPU_IS_LOST = 999, 15
SOURCE = (HERE / "nvml.c").read_text()
CALLS = re.findall(r"int (nvml\w+)\([^)]*\) {\s+MAY_", SOURCE)
PROCESSES, MEMORY = "nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetMemoryInfo_v2"
FRESH_START = """
import gpumagic
from dataclasses import asdict
from gpumagic._device import nvml
from gpumagic._setup.runtime import this_runtime
from gpumagic._setup.gpu_monitor import open_monitor
from gpumagic._status import Reader
assert nvml._TIMEOUT_SECONDS and nvml._WAKING_SECONDS, "the tests set these"
def start_afresh():
    this_runtime().gpu_monitor.close()
    this_runtime().gpu_monitor = open_monitor(bounded=True)
def as_the_server_reads():
    reading = Reader(this_runtime().gpu_monitor).read()
    return [[gpu.memory and gpu.memory.total_bytes, *asdict(gpu.vitals).values()] for gpu in reading.gpus]
"""


@pytest.fixture
def start(nvidia, start_kernel):
    def start(**environment):
        (nvidia.folder / "nonsense").mkdir()
        kernel = start_kernel("standin", environment)
        kernel.run(f"{kernel.import_cp}\na = cp.empty(8 * 2**20, 'u1')\n{FRESH_START}")
        return kernel

    return start


@contextmanager
def fault(nvidia, kind, calls, value=1):
    for call in calls:
        nvidia.write(f"{kind}/{call}", value)
    try:
        yield
    finally:
        for call in calls:
            (nvidia.folder / kind / call).unlink()


@pytest.mark.parametrize(("kind", "value"), [("fail", UNKNOWN), ("hang", 1), ("nonsense", 0xFE), ("nonsense", 0)])
def test_each_call_going_wrong(nvidia, start, kind, value):
    """Every figure is then right or unknown, and the holders are still named."""
    nvidia.set_gpus(1, mig_instances=1)
    kernel = start(CUDA_VISIBLE_DEVICES="1")
    truth, readings = nvidia.process_bytes(kernel.pid, row=1), kernel.value("as_the_server_reads()")
    assert len(CALLS) == 16
    for call in CALLS:
        with fault(nvidia, kind, [call], value):
            kernel.run(f"nvml._TIMEOUT_SECONDS = nvml._WAKING_SECONDS = {0.15 if kind == 'hang' else 60}")
            kernel.run("start_afresh()")
            shown = kernel.run("%%gpumem -o report\npass").text
            ledger = kernel.value("report.to_dict()")["gpus"][0]["after"]
            for figures in kernel.value("as_the_server_reads()"):
                assert all(figure in (None, 0, right) for figure, right in zip(figures, readings[0], strict=True)), call
        assert (ledger["rows"][0]["name"], ledger["live_bytes"]) == ("a", 8 * MIB), call
        assert ledger["process_bytes"] in (truth, None), call
        assert ledger["memory"] is None or ledger["memory"]["used_bytes"] in (truth, truth + 600 * MIB), call
        assert ledger["notes"] or (ledger["process_bytes"] and ledger["memory"]), call
        if kind == "hang" and call in (PROCESSES, MEMORY, "nvmlInitWithFlags", "nvmlDeviceGetUUID"):
            assert "the NVIDIA driver does not answer" in shown, call


def test_a_hang_costs_one_wait_and_ends_by_itself(nvidia, start):
    kernel = start()
    kernel.run("%gpumem on")
    kernel.run("pass")
    with fault(nvidia, "hang", [MEMORY, PROCESSES]):
        assert not kernel.run("pass").text
        assert "the NVIDIA driver does not answer" in kernel.run("c = cp.empty(2**20, 'u1')").text
        # From here on, any second wait would outlast the test.
        kernel.run("nvml._TIMEOUT_SECONDS = 3600")
        assert "b +4 MiB" in kernel.run("b = cp.empty(4 * 2**20, 'u1')").text
        assert "gave back 4 MiB" in kernel.run("%gpureset b").text
        threads = kernel.value("[thread.name for thread in __import__('threading').enumerate()]")
        assert threads.count("gpumagic NVML") == 1
    shown = kernel.run("while not gpumagic.snapshot().gpus[0].process_bytes: pass").text
    assert "outside the pools" not in shown
    assert kernel.mib("a") == 8


def test_an_interrupt_ends_the_wait(nvidia, start):
    kernel = start()
    kernel.run("%gpumem\nnvml._TIMEOUT_SECONDS = 3600")
    with fault(nvidia, "hang", [PROCESSES]):
        outcome = kernel.attempt("import threading; threading.Timer(0.5, print, ['now']).start()\n%gpumem", "now")
    assert outcome.error == "KeyboardInterrupt"
    assert kernel.mib("a") == 8


def test_a_cell_that_keeps_the_gil_is_not_taken_for_a_hang(nvidia, start):
    kernel = start()
    kernel.run("import ctypes, pathlib, time; nvml._TIMEOUT_SECONDS = 1")
    # The sampler is in a slow call when the cell takes the GIL for longer than the timeout.
    report = kernel.measure(f"""
        hang = pathlib.Path({str(nvidia.folder / "hang" / PROCESSES)!r})
        hang.write_text("1"); time.sleep(0.1); hang.unlink()
        ctypes.PyDLL(None).usleep(1_500_000);
    """)
    assert report["after"]["notes"] == []


def test_a_figure_below_what_the_pools_hold_is_called_into_doubt(nvidia, start):
    nvidia.write("process_bytes", 1)
    assert "The driver counts less than the pools hold" in start().run("%gpumem").text


def test_the_gpu_disappears(nvidia, start):
    kernel = start()
    kernel.run("cp.empty(2**24, 'u1').size; allocator = cp.cuda.get_allocator()\n%gpumem on")
    kernel.run("pass")
    with fault(nvidia, "fail", [*CALLS, "cuCtxGetLimit", "cuCtxSynchronize"], GPU_IS_LOST):
        (nvidia.folder / "fail/cuCtxGetLimit").write_text(str(UNKNOWN))
        kernel.run("""
            from gpumagic._device.protocols import CudaError
            def lost(*_): raise CudaError("CUDA_ERROR_UNKNOWN")
            this_runtime().driver.use_device = this_runtime().driver.extents = lost
        """)
        assert kernel.run("6 * 7").result == "42"
        for cell in ("%gpumem", "%%gpumem --lines\ndel a"):
            shown = kernel.run(cell).text
            assert "the driver has lost this GPU" in shown
            assert "this process unknown" in shown
        assert kernel.attempt("%gpureset").error == "Refused"
        kernel.run("%unload_ext gpumagic")
    assert kernel.value("cp.cuda.get_allocator() is allocator")
