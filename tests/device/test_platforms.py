"""What one card cannot show: the real pynvml, cuda-bindings and CuPy pool over the stand-in driver."""

import os

import pytest

from tests.support import standin
from tests.support.kernels import MIB

NOT_SUPPORTED, FUNCTION_NOT_FOUND, DRIVER_NOT_LOADED, GPU_IS_LOST, ILLEGAL_ADDRESS = 3, 13, 9, 15, 700


@pytest.fixture
def start(start_kernel):
    def start(**environment):
        kernel = start_kernel("standin", environment)
        kernel.run(f"{kernel.import_cp}; import gpumagic\ndef mib(n): return cp.empty(n * 2**20, 'u1')")
        return kernel

    return start


def test_several_gpus_are_numbered_as_nvidia_smi_does(nvidia, start):
    nvidia.set_gpus(4)
    kernel = start(CUDA_VISIBLE_DEVICES="3,1,2")
    kernel.run("a = mib(64); mib(128).size\nwith cp.cuda.Device(1): b = [mib(32)]; mib(256).size")
    shown = kernel.run("%gpumem -o s").text
    assert [line.partition(" Stand-in")[0] for line in shown.splitlines() if "Stand-in" in line] == [
        "GPU 1",
        "GPU 3 (cuda:0)",
    ]
    assert kernel.value("[[row.name for row in gpu.rows][0] for gpu in s.gpus]") == ["b", "a"]
    assert kernel.value("[gpu.process_bytes for gpu in s.gpus]") == [
        nvidia.process_bytes(kernel.pid, n) for n in (1, 3)
    ]
    assert "gave back 128 MiB on GPU 3 (cuda:0)" in kernel.run("%gpureset --device cuda:0").text
    assert nvidia.process_bytes(kernel.pid, 1) == standin.CONTEXT_BYTES + 288 * MIB
    for spelling in ("1", "GPU1", "CUDA:1", nvidia.uuids[1], nvidia.uuids[1][4:12].upper()):
        assert "about 256 MiB on GPU 1" in kernel.run(f"%gpureset --dry-run --device {spelling}").text
    assert "this machine has GPU 0, GPU 1, GPU 2, GPU 3 (cuda:0)" in kernel.attempt("%gpureset --device 4").text
    assert "gave back 256 MiB on GPU 1" in kernel.run("%gpureset").text
    assert nvidia.process_bytes(kernel.pid, 2) == 0


def test_no_context_is_made_on_the_first_gpu(nvidia, start):
    nvidia.set_gpus(2)
    kernel = start()
    kernel.run("cp.cuda.Device(1).use()")
    assert "GPU 1" in kernel.run("%%gpumem\nimport time; a = mib(8); time.sleep(0.1)\n%gpureset").text
    assert nvidia.process_bytes(kernel.pid, 0) == 0


def test_a_mig_instance(nvidia, start):
    nvidia.set_gpus(1, mig_instances=2)
    kernel = start(CUDA_VISIBLE_DEVICES="2")
    assert "GPU 0 MIG 1 Stand-in 1g.10gb · this process 0 Bytes → 564 MiB" in kernel.run("%%gpumem\na = mib(64)").text


@pytest.mark.parametrize(
    ("file", "value"),
    [("pid_offset", 100_000), ("process_bytes", 0), ("process_bytes", standin.NOT_AVAILABLE)],
    ids=["host PIDs in a container", "zero in a container", "WSL2"],
)
def test_without_a_figure_for_the_process(nvidia, start, file, value):
    nvidia.write(file, value)
    kernel = start()
    kernel.run("first = mib(8)")
    shown = kernel.run("%%gpumem -o r\na = mib(64); mib(32).size").text
    assert "this process unknown (whole GPU +96 MiB) · peak in use 104 MiB" in shown
    assert "The driver gives no figure for this process" in shown
    assert "Other processes" not in shown
    assert kernel.value("[r.gpus[0].after.process_bytes, r.gpus[0].after.rows[-1].size_bytes]") == [None, None]
    assert "gave back 32 MiB" in kernel.run("%gpureset").text


def test_the_note_falls_back_on_the_whole_gpus_figures(nvidia, start):
    nvidia.write("process_bytes", standin.NOT_AVAILABLE)
    nvidia.add_process(14 * 2**30)
    note = (
        start()
        .attempt("a = mib(8); raise cp.cuda.memory.OutOfMemoryError(2**32, 0)")
        .text.partition("Out of memory on")[2]
    )
    assert "it needs at least 4.01 GiB, and has 948 MiB" in note
    assert "GiB of the GPU is used outside this process's pools, probably by other processes" in note


def test_unified_memory(nvidia, start):
    for function in ("nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2"):
        nvidia.fail(function, NOT_SUPPORTED)
    kernel = start()
    kernel.run("a = mib(64)")
    assert kernel.ledger()["memory"] is None
    assert "does not say how full this GPU is" in kernel.shown


def test_managed_memory_is_not_in_the_drivers_figure(start):
    kernel = start()
    kernel.run("a = mib(8); cp.cuda.set_allocator(cp.cuda.MemoryPool(cp.cuda.malloc_managed).malloc); b = mib(64)")
    assert [kernel.mib(name) for name in ("a", "b", "managed memory", "outside the pools")] == [8, 64, -64, 500]
    # The array outlives its pool.
    kernel.run("cp.cuda.set_allocator(cp.get_default_memory_pool().malloc); import gc; gc.collect();")
    assert [kernel.mib(name) for name in ("a", "b", "managed memory", "outside the pools")] == [8, 64, -64, 500]


def test_an_old_driver_has_only_the_first_memory_query(nvidia, start):
    nvidia.fail("nvmlDeviceGetMemoryInfo_v2", FUNCTION_NOT_FOUND)
    kernel = start()
    kernel.run("a = mib(64)")
    assert kernel.ledger()["memory"]["free_bytes"] == (16384 - 600 - 564) * MIB


def test_other_processes_stand_beside_the_ledger(nvidia, start):
    nvidia.add_process(3 * 2**30)
    kernel = start()
    kernel.run("a = mib(64)")
    (other,) = kernel.ledger()["other_processes"]
    assert (other["pid"], other["size_bytes"]) == (os.getpid(), 3 * 2**30)
    assert "Other processes hold 3.00 GiB" in kernel.shown


def test_the_free_memory_is_read_again_after_a_cell_that_changes_nothing(nvidia, start):
    kernel = start()
    assert "14.86 GiB free" in kernel.run("%%gpumem\na = mib(64)").text
    nvidia.add_process(3 * 2**30)
    assert "11.86 GiB free" in kernel.run("%%gpumem\na.size").text


def test_cuda_works_but_nvml_does_not(nvidia, start):
    nvidia.fail("nvmlInitWithFlags", DRIVER_NOT_LOADED)
    kernel = start()
    assert "the NVIDIA driver is not loaded" in kernel.run("%gpumem").text
    shown = kernel.run("%%gpumem\na = mib(64)").text
    assert "cuda:0 Stand-in card · this process unknown" in shown
    assert "+64 MiB  a" in shown


def test_the_gpu_is_lost_during_a_cell(nvidia, start):
    kernel = start()
    kernel.run("a = mib(8)")
    fail = nvidia.folder / "fail/nvmlDeviceGetComputeRunningProcesses_v3"
    shown = kernel.run(f"%%gpumem\nb = mib(4); open({str(fail)!r}, 'w').write('{GPU_IS_LOST}');").text
    assert "this process unknown" in shown
    assert "+4 MiB  b" in shown


def test_a_sticky_error(nvidia, start):
    kernel = start()
    kernel.run("a = mib(8); mib(64).size")
    nvidia.fail("cuCtxSynchronize", ILLEGAL_ADDRESS)
    refusal = kernel.attempt("%gpureset a")
    assert refusal.error == "Refused"
    assert "(CUDA_ERROR_ILLEGAL_ADDRESS). Only a kernel restart helps" in refusal.text
    nvidia.fail("cuCtxGetLimit", ILLEGAL_ADDRESS)
    assert (kernel.mib("a"), kernel.mib("CuPy cache")) == (8, 64)
    assert "Only a kernel restart helps" in kernel.shown


def test_without_a_gpu_it_says_why_once(nvidia, start_kernel):
    nvidia.set_gpus(0)
    kernel = start_kernel("standin")
    first, second = (kernel.run("%%gpumem\nhost = bytearray(b'x') * 2**26; 6 * 7") for _ in range(2))
    assert first.result == second.result == "42"
    assert "No GPU figures: the NVIDIA driver lists no GPU" in first.text
    assert second.text.startswith("Host RAM")
    assert "No GPU figures" in kernel.run("%gpureset host").text
    assert "was not checked" in kernel.run("%%gpumem --budget 1GiB --lines --native --repeat 3\npass").text
    for cell in ("%%gpumem -q -o report --budget 1GiB\npass", "with __import__('gpumagic').measure(budget=1) as m: 0"):
        assert "RuntimeWarning: The GPU budget of 1" in kernel.run(cell).text
    assert kernel.value("[result.to_dict()['budget']['checked'] for result in (report, m.report)]") == [False, False]
    assert not kernel.value("'host' in globals()")


def test_out_of_memory_before_there_is_a_context(nvidia, start):
    nvidia.add_process(15 * 2**30)
    note = start().attempt("raise cp.cuda.runtime.CUDARuntimeError(2)").text
    assert "Other processes hold 15.00 GiB of GPU 0" in note
