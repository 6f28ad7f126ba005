"""What only a real GPU can show of offloading, compacting and parking without loss."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.moving.test_offload import offloaded
from tests.support.kernels import MIB

pytestmark = pytest.mark.gpu
ALLOCATORS = ["expandable_segments:False", "expandable_segments:True"]


def test_what_a_graph_a_library_or_another_process_may_point_to_is_skipped(torch_kernel):
    kernel = torch_kernel
    kernel.run("""
        import cupy as cp, numba.cuda
        free, to_cupy, by_interface, to_numba, shared = (torch.ones(MIB, device="cuda") for _ in range(5))
        to_torch = cp.ones(MIB, "f4")
        others = [cp.from_dlpack(to_cupy), cp.asarray(by_interface), numba.cuda.as_cuda_array(to_numba)]
        others += [shared.untyped_storage()._share_cuda_(), torch.from_dlpack(to_torch)]
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool): pooled = torch.ones(MIB, device="cuda")
    """)
    text = kernel.run("%gpuoffload --all").text
    assert offloaded(kernel) == {"free": 4}, text
    assert all(words in text for words in ("another process", "MemPool", "made from its address", "PyTorch array")), (
        text
    )
    kernel.run("graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): free += 1")
    assert "Skipped 4 MiB of free: a live CUDA graph" in kernel.run("%gpuoffload --undo").text
    kernel.run("graph.replay(); del graph\n%gpuoffload --undo\nassert free.sum().item() == 2 * MIB")


def test_deleting_it_waits_for_queued_work_and_spoils_no_capture(torch_kernel):
    torch_kernel.run("""
        x, y, total = (torch.ones(MIB, device="cuda") for _ in range(3))
        %gpuoffload x y
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9); total += x; del x
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total += 1; del y
        graph.replay()
        assert total.sum().item() == 3 * MIB
    """)
    assert offloaded(torch_kernel) == {}


def test_it_makes_room_under_a_limit_as_the_note_says(torch_kernel):
    torch_kernel.run("torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1]); old = mib(700)")
    assert "600 MiB  %gpuoffload old" in torch_kernel.attempt("new = mib(600)").text
    torch_kernel.run("%gpuoffload old\nnew = mib(600)")
    assert "700 MiB of old stays in host RAM" in torch_kernel.run("%gpuoffload --undo").text


FRAGMENTED = """
    import gpumagic, torch
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sizes) for _ in range(6) for sizes in ((1024, 1792), (1792, 1024))]
    torch.empty(2**30, device="cuda").numel()
    net = torch.nn.Sequential(*layers).cuda(); opt = torch.optim.AdamW(net.parameters()); losses = []
    for rows in (16384, 4096, 9000):
        opt.zero_grad()
        loss = net(torch.ones(rows, 1024, device="cuda")).square().mean()
        loss.backward()
        opt.step()
        losses.append(loss.detach())
    pending = net(torch.ones(8, 1024, device="cuda")).sum()
    tensors = [*net.parameters(), *losses, *(tensor for state in opt.state.values() for tensor in state.values())]
    before = [tensor.detach().cpu().clone() for tensor in tensors]
    expected = torch.autograd.grad(pending, net[0].weight, retain_graph=True)[0].cpu()
"""
UNCHANGED = """
    assert all(torch.equal(tensor.cpu(), old) for tensor, old in zip(tensors, before))
    assert torch.equal(torch.autograd.grad(pending, net[0].weight)[0].cpu(), expected)
"""


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_compacting_after_training(start_kernel, allocator):
    kernel = start_kernel("real", {"PYTORCH_CUDA_ALLOC_CONF": allocator})
    kernel.run(FRAGMENTED)
    forecast = kernel.value("gpumagic.reset(compact=True, dry_run=True).gpus[0].after_bytes")
    text = kernel.run("%gpureset --compact").text
    ratio = kernel.value("torch.cuda.memory_reserved() / torch.cuda.memory_allocated()")
    print(ratio, text)
    assert (ratio < 1.2, offloaded(kernel)) == (True, {})
    assert kernel.process_bytes() == pytest.approx(forecast, abs=64 * MIB)
    assert "--compact" not in kernel.shown
    kernel.run(UNCHANGED)


def test_a_compacted_tensor_keeps_its_stream_whatever_the_limit(torch_kernel):
    torch_kernel.run("""
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            mib(512).numel(); x = torch.full((4 * MIB,), 7, device="cuda")
        torch.cuda.set_per_process_memory_fraction(1e-6)
    """)
    assert torch_kernel.reset("--compact") == pytest.approx(480, abs=24)
    on_its_stream = "[segment['stream'] == stream.cuda_stream for segment in torch.cuda.memory_snapshot()]"
    assert torch_kernel.value(on_its_stream) == [True]
    assert torch_kernel.value("[x.cpu().unique().tolist(), torch.cuda.get_per_process_memory_fraction() < 2e-6]") == [
        [7],
        True,
    ]


def test_jaxs_pool_goes_once_nothing_keeps_it(start_kernel):
    kernel = start_kernel("real", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"})
    kernel.run(
        "import jax; double = jax.jit(lambda x: x * 2); d = {'x': double(jax.numpy.ones(9))}; gpus = jax.devices()"
    )
    assert "kept by d, gpus" in kernel.run("%gpureset --compact").text
    assert kernel.value("float(d['x'].sum())") == 18
    before = kernel.process_bytes()
    text = kernel.run("%gpureset --compact d gpus").text
    assert before - kernel.process_bytes() > 1000 * MIB, text
    assert kernel.value("double(jax.numpy.ones(2)).tolist()") == [2, 2]


@pytest.mark.parametrize("flag", ["", "--offload"])
def test_a_mistaken_save_in_a_parked_cell_completes(torch_kernel, flag):
    torch_kernel.run(f"x = torch.arange(2**24, device='cuda')\n%gpupark {flag}")
    assert "Resumed, because" in torch_kernel.run("%%gpupark\ntorch.save(x, 'x.pt')").text
    torch_kernel.run("assert torch.equal(torch.load('x.pt'), x) and x[-1].item() == 2**24 - 1")
    assert offloaded(torch_kernel) == {}


FILL = """
import sys
from cuda.bindings import driver as cuda
cuda.cuInit(0), cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
assert not cuda.cuMemAlloc(cuda.cuMemGetInfo()[1] - int(sys.argv[1]) * 2**20)[0]
while sys.argv[1] == "16" and not cuda.cuMemAlloc(2**21)[0]: pass
print("full", flush=True)
sys.stdin.read()
"""


@contextmanager
def gpu_filled(leaving_mib=16):
    """With the default, until not one more page can be had."""
    command, pipe = [sys.executable, "-c", FILL, str(leaving_mib)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as other:
        assert other.stdout.readline() == b"full\n"
        yield


VALUES = """
    import cupy as cp, numpy, torch
    model = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.BatchNorm1d(4096)).cuda()
    model(torch.randn(8, 4096, device="cuda")).square().sum().backward()
    expected = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    gradient = model[0].weight.grad.cpu()
    a = cp.arange(2**27); part = a[5:99:2]
"""


@pytest.mark.whole_gpu
def test_on_a_full_gpu(start_kernel):
    fragmented, parked, *lost = kernels = [start_kernel("real") for _ in range(4)]
    for kernel, code in zip(kernels, (FRAGMENTED, VALUES, VALUES, VALUES), strict=True):
        kernel.run(code)
    # As if the room had gone just after the check for it.
    for kernel, flag in zip(lost, ("", "--offload"), strict=True):
        kernel.run(
            f"import gpumagic._moving.parking.parked as p; p.free_memory_problem = lambda _: ''\n%gpupark {flag}"
        )
    parked.run("import gpumagic; needed = gpumagic.park(offload=True).host_bytes")
    needed = int(parked.run("%%gpupark\nneeded").result) // MIB
    with gpu_filled(needed + 700):
        assert "1.00 GiB of a stays in host RAM" in parked.run("assert int(a[-1]) == 2**27 - 1").text
    with gpu_filled():
        for kernel in lost:
            assert "values are safe" in kernel.attempt("%gpuresume").text
        assert "Offloaded 168" in fragmented.run("%gpuoffload opt").text
    for kernel in lost:
        kernel.run("""
            torch.save(model.state_dict(), "saved.pt")
            assert all(torch.equal(tensor, expected[name]) for name, tensor in torch.load("saved.pt").items())
            assert torch.equal(model[0].weight.grad, gradient) and model(torch.ones(2, 4096)).shape == (2, 4096)
            assert (a.get() == numpy.arange(2**27)).all() and cp.asnumpy(part).tolist() == list(range(5, 99, 2))
        """)
        for code in ("model.cuda()", "torch.ones(2, device='cuda')", "a + 1"):
            assert "cannot use the GPU again" in kernel.attempt(code).text
    with gpu_filled():
        before = fragmented.process_bytes()
        assert "Moved" in fragmented.run("%gpureset --compact").text
        assert before - fragmented.process_bytes() > 3000 * MIB
    fragmented.run(UNCHANGED)


TRAINERS = {
    "torch": """
        import torch
        class Trainer:
            def __init__(self):
                torch.manual_seed(0)
                layers = torch.nn.Linear(1024, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 1024)
                self.net = torch.nn.Sequential(*layers).cuda()
                self.state = torch.optim.AdamW(self.net.parameters(), fused=True); self.forward(64); self.backward()
            def forward(self, rows):
                torch.empty(2**25, device="cuda")
                self.pending = self.net(torch.randn(rows, 1024, device="cuda")).square().mean()
            def backward(self): self.pending.backward(); self.state.step(); self.state.zero_grad()
            def values(self): return [weight.detach().cpu().numpy().tobytes() for weight in self.net.parameters()]
    """,
    "cupy": """
        import cupy as cp
        class Trainer:
            def __init__(self):
                self.random, self.weights = cp.random.default_rng(0), cp.eye(1024, dtype="f4")
                self.state = cp.zeros_like(self.weights)
            def forward(self, rows):
                cp.empty(2**25, "f4")
                x = self.random.standard_normal((rows, 1024), "f4"); self.pending = x.T, cp.tanh(x @ self.weights)
            def backward(self):
                self.state = 0.9 * self.state + cp.matmul(*self.pending); self.weights -= 1e-5 * self.state
            def values(self): return self.weights.get().tobytes()
    """,
}
SOAK = """
    import gc, gpumagic, os, psutil, random, signal
    def soak(is_disturbed):
        trainer, chance, sizes, done = Trainer(), random.Random(0), [], []
        moves = {
            "state": lambda: gpumagic.offload(trainer.state),
            "pending": lambda: gpumagic.offload(trainer.pending),
            "all": lambda: gpumagic.offload(all=True),
            "undo": lambda: gpumagic.offload(undo=True),
            "compact": lambda: gpumagic.reset(compact=True),
            "park": lambda: gpumagic.park(offload=number % 80 == 0),
        }
        for number in range(200):
            trainer.forward(64 + number % 7 * 64)
            name = "park" if number % 40 == 0 else chance.choice(list(moves)[:-1])
            delay = chance.uniform(0.001, 0.4) if chance.random() < 0.3 else 99
            if is_disturbed:
                try:
                    try:
                        signal.setitimer(signal.ITIMER_REAL, delay); report = moves[name]()
                        name = name if name == "park" or any(gpu.moved for gpu in report.gpus) else "nothing"
                    finally:
                        signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    name = "interrupt"
                gpumagic.resume(); done.append(name)
            trainer.backward()
            if number % 50 == 49:
                gpumagic.offload(undo=True); gc.collect(); sizes.append(psutil.Process().memory_info().rss / 2**20)
        return trainer.values(), sizes, done
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT));
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize("library", TRAINERS)
def test_two_hundred_rounds_change_no_bit(start_kernel, monkeypatch, library):
    monkeypatch.setattr("tests.support.kernels.TIMEOUT", 500)
    kernel = start_kernel("real")
    kernel.run(TRAINERS[library])
    kernel.run(SOAK)
    kernel.run("expected, *_ = soak(False); result, sizes, done = soak(True)")
    sizes, done = kernel.value("[sizes, done]")
    print(sizes, {name: done.count(name) for name in set(done)})
    assert kernel.value("result == expected")
    assert set(done) >= {"state", "pending", "all", "undo", "compact", "park", "interrupt"}
    assert sizes[-1] - sizes[1] < 32
