"""Parking on a real GPU."""

import subprocess
import sys
import time

import pytest

from tests.moving.test_gpu_context import check_rounds

pytestmark = pytest.mark.gpu


@pytest.mark.timeout(600)
def test_twenty_parkings(gpu_kernel):
    check_rounds(gpu_kernel, "%gpupark", 20)


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_every_library_goes_on(start_kernel, allocator):
    kernel = start_kernel("real", {"PYTORCH_CUDA_ALLOC_CONF": allocator})
    kernel.run("""
        import cupy as cp, jax, numba.cuda, torch
        a, n = cp.arange(2**27), numba.cuda.to_device(torch.arange(9).numpy())
        model, x = torch.nn.Linear(512, 512).cuda(), torch.randn(64, 512).pin_memory()
        model(x.cuda()).square().sum().backward()
        expected, model.weight.grad = model.weight.grad.cpu(), None
        loss = model(x.cuda()).square().sum()
        counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph): counter += 1
        stream, random = cp.cuda.Stream(), cp.random.RandomState(1)
    """)
    assert "is in host RAM" in kernel.run("%%gpumem --lines\nimport gpumagic; gpumagic.park();").text
    assert kernel.process_bytes() == 0
    # Long enough for a library's own thread to wake.
    time.sleep(11)
    kernel.run("""
        loss.backward(); graph.replay()
        assert torch.equal(model.weight.grad.cpu(), expected) and counter.item() == 1
        with stream: assert int(a.sum()) == 2**26 * (2**27 - 1) and random.rand(2).size == 2
        assert n.copy_to_host().sum() == 36
        %gpupark
    """)
    assert kernel.process_bytes() == 0
    assert kernel.exit_code_on_shutdown() == 0


WAITS = {
    "cupy": (
        "import cupy as cp; a, stream, event = cp.arange(9), cp.cuda.Stream(), cp.cuda.Event()",
        "cp.cuda.Device().synchronize() cp.cuda.Stream.null.synchronize() stream.synchronize() stream.done",
    ),
    "torch": (
        "import torch; a, stream, event = torch.arange(9).cuda(), torch.cuda.Stream(), torch.cuda.Event()",
        "torch.cuda.synchronize() torch.cuda.current_stream().synchronize() stream.query() event.query()",
    ),
}


@pytest.mark.parametrize("library", WAITS)
def test_no_way_of_waiting_for_the_gpu_crashes_it(start_kernel, library):
    kernel, (setup, waits) = start_kernel("real"), WAITS[library]
    waits = [*waits.split(), "event.synchronize()"]
    kernel.run(f"{setup}; event.record()\nfrom concurrent.futures import ThreadPoolExecutor\n%gpupark")
    for wait in waits:
        for code in (wait, f"ThreadPoolExecutor().submit(lambda: {wait}).result()"):
            text = kernel.attempt(f"%%gpupark\nprint({code})").text
            # CuPy takes any error for "not done".
            assert ("False" if wait.endswith("done") else "used the GPU while parked") in text, text
    kernel.run("\n".join([*waits, "assert int(a.sum()) == 36"]))


@pytest.mark.parametrize("tracing", ["%%gpumem --native\nt + 1", "with torch.profiler.profile(): t.sum().item()"])
def test_it_is_refused_once_cupti_has_run(torch_kernel, tracing):
    torch_kernel.run("t = torch.arange(9).cuda()")
    torch_kernel.run(tracing)
    outcome = torch_kernel.attempt("%gpupark")
    assert (outcome.error, "a profiler or %%gpumem --native" in outcome.text) == ("Refused", True), outcome.text
    assert torch_kernel.run("torch.cuda.synchronize(); t.sum().item()").result == "36"


def test_jax_is_refused(start_kernel):
    kernel = start_kernel("real", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    kernel.run("import jax; j = jax.numpy.arange(9)")
    outcome = kernel.attempt("%gpupark")
    assert (outcome.error, "JAX polls the GPU" in outcome.text) == ("Refused", True), outcome.text
    assert kernel.value("int(j.sum())") == 36


def test_memory_shared_with_another_process_is_refused(torch_kernel):
    torch_kernel.run("t = torch.ones(4, device='cuda'); handle = t.untyped_storage()._share_cuda_()")
    assert "CUDA IPC" in torch_kernel.attempt("%gpupark").text
    assert torch_kernel.value("t.sum().item()") == 4


def test_a_training_thread_is_named_and_goes_on(torch_kernel):
    torch_kernel.run("from tests.support.training import Training\ntraining = Training('cuda')")
    outcome = torch_kernel.attempt("%gpupark")
    assert (outcome.error, "'training'" in outcome.text) == ("Refused", True), outcome.text
    assert torch_kernel.value("training.stop()") == []
    torch_kernel.run("%gpupark")
    assert torch_kernel.process_bytes() == 0


LOADER = """
    import multiprocessing, time
    may_load = multiprocessing.Event()
    def load(i): i and may_load.wait(); return torch.full((2**18 * (i + 1),), float(i))
    class Indexed(torch.utils.data.Dataset):
        def __len__(self): return 8
        def __getitem__(self, i): return load(i)
    class Streamed(torch.utils.data.IterableDataset):
        def __iter__(self): return map(load, range(torch.utils.data.get_worker_info().id, 8, 2))
    options = dict(batch_size=None, num_workers=2, pin_memory=True, persistent_workers=True, prefetch_factor=6)
    w = torch.ones(1, device="cuda")
"""


@pytest.mark.parametrize("dataset", ["Indexed", "Streamed"])
def test_a_dataloader_parks_once_its_batches_are_pinned(torch_kernel, dataset):
    torch_kernel.run(LOADER)
    torch_kernel.run(
        f"loader = torch.utils.data.DataLoader({dataset}(), **options); it = iter(loader); first = next(it)"
    )
    outcome = torch_kernel.attempt("%gpupark")
    assert (outcome.error, "DataLoader" in outcome.text) == ("Refused", True), outcome.text
    torch_kernel.run("may_load.set()\n%gpupark")
    assert torch_kernel.process_bytes() == 0
    torch_kernel.run("assert [batch.cuda()[0].item() for batch in (first, *it)] == list(range(8))\n%gpupark")
    assert torch_kernel.process_bytes() == 0
    torch_kernel.run("assert len(list(loader)) == 8")


def test_the_compilers_threads_are_no_obstacle(torch_kernel):
    torch_kernel.run("import tqdm; bar = tqdm.tqdm(); f = torch.compile(torch.sin); t = f(torch.zeros(9).cuda())")
    torch_kernel.run("%gpupark")
    assert torch_kernel.process_bytes() == 0
    torch_kernel.run("assert f(t).sum().item() == 0")


FILL = """
import cupy
held = cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - 2**30)
print("full", flush=True)
input()
"""


@pytest.mark.whole_gpu
@pytest.mark.timeout(900)
def test_resuming_while_another_process_fills_the_gpu_then_leaves(gpu_kernel):
    kernel = gpu_kernel
    kernel.run("a = cp.arange(2**27)\n%gpupark")
    with subprocess.Popen([sys.executable, "-c", FILL], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"full\n"
        outcome = kernel.attempt("ran = True")
        assert (outcome.error, f"PID {other.pid}" in outcome.text) == ("Refused", True), outcome.text
        assert kernel.run("%%gpupark\n'ran' in globals()").result == "False"
        assert kernel.process_bytes() == 0
        other.communicate(b"\n")
    kernel.run("assert int(a.sum()) == 2**26 * (2**27 - 1)")
