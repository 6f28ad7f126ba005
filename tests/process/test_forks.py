"""A process that forks while it is measured, as a DataLoader does."""

import gc
import os
import signal
import threading
from importlib.util import find_spec

import pytest

from gpumagic._heap.objects import collector_paused

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")

IN_A_CHILD = """
import multiprocessing, os, gpumagic
def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode
"""


def test_a_child_can_measure_and_does_not_disturb_its_parent(cupy_kernel):
    cupy_kernel.run(f"{IN_A_CHILD}\na = cp.empty(8 * MIB, 'u1')\n%config GpuMagics.sample_interval = 0.001\n%gpumem on")
    report = cupy_kernel.measure("""
        import warnings
        def look():
            warnings.showwarning = lambda message, *_: "gpumagic" in str(message) and os._exit(3)
            with gpumagic.measure() as measured:
                pass
            # The parent's thread for NVML is not here, and waiting for it would look like a hang.
            assert "does not answer" not in str(measured.report)
        endings = [in_a_child(look) for _ in range(3)]
        b = cp.empty(4 * MIB, 'u1')
    """)
    assert cupy_kernel.value("endings") == [0] * 3
    deltas = {change["name"]: change["delta_bytes"] for change in report["changes"] if change["part"] == "variable"}
    assert deltas == {"b": 2**22}
    assert report["peak_live_method"] == "exact"


def test_a_child_can_leave_the_block_that_its_parent_entered(cupy_kernel):
    cupy_kernel.run(f"{IN_A_CHILD}\na = cp.empty(8 * MIB, 'u1'); allocator = cp.cuda.get_allocator()")
    cupy_kernel.run("""
        import contextlib
        def leave():
            block.close()
            assert cp.cuda.get_allocator() is allocator
        with contextlib.ExitStack() as block:
            measured = block.enter_context(gpumagic.measure(lines=True))
            ending = in_a_child(leave)
            b = cp.empty(4 * MIB, 'u1')
    """)
    assert cupy_kernel.value("[ending, measured.report.gpus[0].peak_live_bytes]") == [0, 12 * 2**20]


@pytest.mark.skipif(not find_spec("torch"), reason="no PyTorch")
def test_the_workers_of_a_data_loader(cupy_kernel):
    cupy_kernel.run("""
        import torch
        def loader(**options):
            pairs = torch.utils.data.TensorDataset(torch.arange(64))
            return torch.utils.data.DataLoader(pairs, 16, num_workers=2, multiprocessing_context="fork", **options)
        kept = [cp.empty(MIB, "u1")]
        lasting = loader(persistent_workers=True, pin_memory=torch.cuda.is_available())
        def epoch(batches):
            kept.extend(cp.empty(MIB, "u1") for _ in batches)
            return sum(int(batch.sum()) for batch, in batches)
        %gpumem on
    """)
    tracked = cupy_kernel.run("epoch(lasting)")
    assert (tracked.result, "kept +4 MiB" in tracked.text) == ("2016", True)
    report = cupy_kernel.measure("totals = [epoch(loader()), epoch(lasting)]", "--lines")
    assert {change["name"]: change["delta_bytes"] for change in report["changes"]}["kept"] == 8 * 2**20
    cupy_kernel.run("%gpureset kept\nkept = []")
    assert cupy_kernel.value("[*totals, epoch(lasting)]") == [2016] * 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_by_another_thread_during_a_walk_leaves_the_child_as_it_would_be():
    handler, endings = signal.getsignal(signal.SIGINT), []

    def fork():
        pid = os.fork()
        if not pid:
            os._exit(0 if gc.isenabled() and signal.getsignal(signal.SIGINT) is handler else 1)
        endings.append(os.waitpid(pid, 0)[1])

    with collector_paused():
        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()
    assert endings == [0]


LOOKS = ["%gpumem", "%%gpumem --peak --lines --budget 1GiB\npass", "%gpureset --compact", "%gpumem on", "%gpupark"]


@pytest.mark.parametrize(
    ("kind", "setup", "work"),
    [
        ("standin", "import tests.support.standin.cupy_stubs, cupy", "cupy.empty(4)"),
        pytest.param("real", "import cupy", "cupy.ones(4).get()", marks=pytest.mark.gpu),
        pytest.param("real", "import torch", "torch.ones(4, device='cuda').cpu()", marks=pytest.mark.gpu),
    ],
)
def test_looking_leaves_cuda_to_a_child(start_kernel, kind, setup, work):
    kernel = start_kernel(kind)
    kernel.run(f"{setup}\n{IN_A_CHILD}")
    for cell in [*LOOKS, "%%gpumem --native\npass", "%gpumem doctor"]:
        kernel.run(cell)
    assert kernel.run(f"in_a_child(lambda: {work})").result == "0"
