import pytest

from tests.conftest import newest_only
from tests.support.kernels import MIB

_STORAGE = "gpumagic._libraries.cupy.storage.Storage"
# Each with how many calls of it pass first.
STEPS_OUT = [
    ("gpumagic._device.host.RegisteredPages.register", 0),
    ("gpumagic._device.driver.CudaDriver.copy", 0),
    (f"{_STORAGE}.attach", 0),
]
STEPS_BACK = [(f"{_STORAGE}.allocate", 0), ("gpumagic._device.driver.CudaDriver.copy", 1), (f"{_STORAGE}.attach", 1)]
PINNED = """
    big = cp.empty(1024 * MIB, "u1")
    del big
    idx = filled(8000)
    part = idx[100:]
"""


@pytest.mark.all_packages
def test_a_small_array_is_moved_out_of_the_block_that_it_pins(moving_kernel):
    kernel = moving_kernel
    kernel.run(PINNED)
    before = kernel.value("digest(idx, part)")
    assert "--compact" in kernel.rows()["CuPy cache, stuck"]["advice"]
    assert kernel.reset() == 0
    assert "%gpureset --compact" in kernel.shown
    assert kernel.reset("--compact") == pytest.approx(1023, abs=1)
    assert "Moved idx (8 KiB). Raw addresses" in kernel.shown
    assert "--compact" not in kernel.shown
    assert kernel.value("digest(idx, part)") == before


def test_arrays_that_pin_nothing_stay(moving_kernel):
    kernel = moving_kernel
    kernel.run("whole = filled(64 * MIB)")
    kernel.run(PINNED)
    address = kernel.value("whole.data.ptr")
    kernel.run("%gpureset --compact")
    assert kernel.value("whole.data.ptr") == address


def test_what_something_else_refers_to_is_skipped(moving_kernel):
    kernel = moving_kernel
    kernel.run(PINNED)
    address = kernel.value("idx.data.ptr")
    for holder, reason in {
        "idx.data": "holds its pointer",
        "idx.data.mem": "holds its memory",
        "Native(part)": "exported",
        "__import__('cuda.bindings.driver').bindings.driver.CUdeviceptr(part.data.ptr)": "a CUdeviceptr",
        "cp.cuda.UnownedMemory(part.data.ptr, 8, None, 0)": "made from its address",
    }.items():
        kernel.run(f"other = {holder}")
        assert kernel.reset("--compact") == 0
        assert "Skipped moving idx" in kernel.shown
        assert reason in kernel.shown
        assert kernel.value("idx.data.ptr") == address
    assert "Moved idx" in kernel.run("%gpureset --compact other").text


def test_a_dry_run_does_not_move_what_it_deletes(moving_kernel):
    moving_kernel.run(f"{PINNED}    del part")
    text = moving_kernel.run("%gpureset --compact --dry-run idx").text
    assert ("Would delete idx" in text, "Would move" in text) == (True, False)


WORKER = """
import threading, time
stop = threading.Event()
def work():
    while not stop.is_set(): idx.size; time.sleep(0.01)
worker = threading.Thread(target=work, name="worker"); worker.start()
"""
OBSTACLES = {
    "thread": (WORKER, "the thread 'worker' may be using the GPU", "stop.set(); worker.join()"),
    "frozen": ("import gc; gc.freeze()", "gc.freeze()", "gc.unfreeze()"),
    "unknown class": (
        "new = [type('View', (), {'__module__': 'cupy.cuda.memory'})()]",
        "new[0] is a cupy.cuda.memory.View",
        "del new",
    ),
}
OBSTACLES["in an object array"] = (
    "import numpy; from cuda.bindings import driver\n"
    "objects = numpy.empty(2, object); objects[0] = driver.CUtensorMap(); objects = objects[:1]",
    "a cuda.bindings.driver.CUtensorMap",
    "del objects",
)
REAL_OBSTACLES = {
    "mdspan": ("args = (idx.mdspan(index_type=cp.int32), 1)", "args[0] is an mdspan", "del args"),
    "descriptor": (
        "import cupyx.cusparse as s; vector = s.DnVecDescriptor.create(idx.view('f4'))",
        "vector is a cuSPARSE descriptor",
        "del vector",
    ),
    "view": (
        "from cuda.core.utils import StridedMemoryView as V; seen = V.from_cuda_array_interface(idx, -1)",
        "seen is a cuda.core",
        "del seen",
    ),
}


def check_refusal(kernel, make, words, remove):
    kernel.run(PINNED)
    kernel.run(make)
    address, values = kernel.value("[idx.data.ptr, digest(idx)]")
    for flags in ("--dry-run", ""):
        outcome = kernel.attempt(f"%gpureset --compact {flags}")
        assert (outcome.error, words in outcome.text) == ("Refused", True), outcome.text
    assert kernel.value("idx.data.ptr") == address
    kernel.run(remove)
    assert "Moved idx" in kernel.run("%gpureset --compact").text
    assert kernel.value("digest(idx)") == values


@pytest.mark.parametrize("name", [name if name == "unknown class" else newest_only(name) for name in OBSTACLES])
def test_refusals(moving_kernel, name):
    check_refusal(moving_kernel, *OBSTACLES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_OBSTACLES)
def test_what_holds_an_address_is_refused(gpu_kernel, name):
    gpu_kernel.run("from tests.support.contents import *")
    check_refusal(gpu_kernel, *REAL_OBSTACLES[name])


def test_a_thread_that_nothing_can_wake_is_no_obstacle(moving_kernel):
    moving_kernel.run(PINNED)
    moving_kernel.run("""
        import queue, threading, time
        requests, answers = queue.Queue(), queue.Queue()
        threading.Thread(target=lambda: answers.put(requests.get() and idx.size)).start()
        before = digest(idx); time.sleep(0.2)
    """)
    assert "Moved idx" in moving_kernel.run("%gpureset --compact").text
    moving_kernel.run("requests.put(1); assert answers.get(timeout=30) == idx.size and digest(idx) == before")


@pytest.mark.parametrize("fault", [newest_only("error"), newest_only("interrupt"), "signal"])
def test_a_fault_at_any_step_loses_nothing(moving_kernel, fault):
    kernel = moving_kernel
    for target, after in STEPS_OUT + STEPS_BACK:
        kernel.run(f"idx = part = None\n%gpureset\nif 1:{PINNED}calls = inject({target!r}, {fault!r}, {after})")
        before = kernel.value("digest(idx, part)")
        assert kernel.attempt("%gpureset --compact").status == "error"
        assert kernel.value("[digest(idx, part), len(calls)]") == [before, after + 1]
        kernel.run("%gpuoffload --undo")
        assert (kernel.value("digest(idx, part)"), kernel.ledger()["offloaded"]) == (before, [])


@pytest.mark.gpu
def test_a_graph_is_refused(gpu_kernel):
    kernel = gpu_kernel
    kernel.run("""
        cp.empty(1024 * MIB, "u1")
        idx = cp.arange(1000)
        idx += 0
        stream = cp.cuda.Stream(non_blocking=True)
        with stream:
            stream.begin_capture()
            idx += 1
            graph = stream.end_capture()
    """)
    outcome = kernel.attempt("%gpureset --compact")
    assert (outcome.error, "graph" in outcome.text) == ("Refused", True)
    kernel.run("graph.launch(); assert int(idx[0]) == 1")
    before = kernel.process_bytes()
    kernel.run("%gpureset --compact graph")
    assert before - kernel.process_bytes() >= 1022 * MIB


@pytest.mark.gpu
def test_queued_work_finishes_and_the_array_keeps_its_stream(gpu_kernel):
    gpu_kernel.run("""
        import gpumagic
        spin = cp.RawKernel(
            'extern "C" __global__ void spin(long* x) { for (long t = clock64(); clock64() - t < 1e9;); *x = 7; }',
            "spin",
        )
        stream = cp.cuda.Stream(non_blocking=True)
        with stream:
            cp.empty(256 * MIB, "u1")
            x = cp.zeros(1, "i8")
            spin((1,), (1,), (x,))
        assert gpumagic.reset(compact=True).gpus[0].moved[0].path == "x"
        assert x.tolist() == [7]
        del x
        pool = cp.get_default_memory_pool()
        pool.free_all_blocks(stream)
        assert pool.total_bytes() == 0
    """)


@pytest.mark.gpu
def test_memory_shared_with_other_libraries_stays(gpu_kernel):
    kernel = gpu_kernel
    kernel.run("import torch, numba.cuda; cp.empty(256 * MIB, 'u1'); idx = cp.arange(1000)")
    address = kernel.value("idx.data.ptr")
    for share in ("torch.from_dlpack(idx)", "torch.as_tensor(idx, device='cuda')", "numba.cuda.as_cuda_array(idx)"):
        kernel.run(f"other = {share}")
        assert "Skipped moving" in kernel.run("%gpureset --compact").text
        assert kernel.value("[idx.data.ptr, int(other[5])]") == [address, 5]
