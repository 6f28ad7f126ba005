"""Memory that looks like something else, and what a reset costs with PyTorch."""

from importlib.util import find_spec

import pytest

from gpumagic._setup.runtime import this_runtime
from tests.profile import test_training
from tests.support.kernels import MIB

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="no PyTorch")
kernel = test_training.kernel


@needs_torch
def test_a_reset_collects_once_and_walks_no_module(kernel):
    kernel.run("""
        import gc, warnings, gpumagic._freeing.plan
        del gpumagic._freeing.plan.program_roots
        net = torch.nn.Sequential(torch.nn.LayerNorm(1024), torch.nn.Tanh()).to(DEVICE)
        def fail():
            out = net(torch.ones(4096, 1024, device=DEVICE)).exp(); 1 / 0
        def live(): return cuda.memory_stats_as_nested_dict(0)["allocated_bytes"]["all"]["current"]
        w = torch.ones(2**22, device=DEVICE, requires_grad=True)
        with warnings.catch_warnings(action="ignore"): w.tanh().sum().backward(create_graph=True)
        collections = []
        gc.collect(); gc.disable(); gc.callbacks.append(lambda phase, _: collections.append(phase))
    """)
    assert kernel.attempt("fail()").error == "ZeroDivisionError"
    assert kernel.value("live()") > 72 * MIB
    kernel.run("%gpureset")
    assert kernel.value("[live() < 72 * 2**20, collections.count('start')]") == [True, 1]
    assert "create_graph" in kernel.run("%gpureset --dry-run w").text
    kernel.run("%gpureset w")
    assert kernel.value("[live() < 2**20, collections.count('start')]") == [True, 2]


@needs_torch
def test_what_the_allocators_segments_are_taken_for(start_kernel):
    kernel = start_kernel("simulated")
    kernel.run("""
        import sys, tests.support.cpu_allocator
        from types import SimpleNamespace as Fields
        cuda, SIZE = tests.support.cpu_allocator.install(), 2**25
        def segment(number, pool=(0, 0), stream=0):
            block = {"address": number * SIZE, "size": SIZE, "requested_size": SIZE, "state": "active_allocated"}
            blocks = [] if any(pool) else [block]
            sizes = {"total_size": SIZE, "allocated_size": SIZE * len(blocks), "is_expandable": False}
            return block | sizes | {"device": 0, "stream": stream, "segment_pool_id": pool, "blocks": blocks}
        segments = [*map(segment, range(1, 6)), segment(6, stream=1)]
        segments += map(segment, (7, 8, 9), [(1, 0), (0, 1), (0, 2)])
        cuda.memory_snapshot = lambda: segments
        cuda.memory_stats_as_nested_dict = lambda _: {
            name: {"all": {"current": count * SIZE, "allocated": 0}}
            for name, count in (("allocated_bytes", 6), ("reserved_bytes", 9))
        }
        containers = {0: Fields(tree_manager=Fields(cuda_graphs_thread_pool=(0, 2)))}
        sys.modules["torch._inductor.cudagraph_trees"] = Fields(local=Fields(tree_manager_containers=containers))
    """)
    rows = kernel.rows()
    assert {name: row["size_bytes"] // MIB for name, row in rows.items() if row["part"] != "outside"} == {
        "cuBLAS workspaces": 64,
        "unnamed in PyTorch": 128,
        "CUDA graph pools": 32,
        "private pools": 32,
        "torch.compile's graph pool": 32,
    }
    assert "torch.compiler.reset()" in kernel.run("%gpureset --dry-run").text


@pytest.mark.gpu
def test_autocasts_weights_a_private_pool_and_a_tensor_that_was_sent(torch_kernel):
    torch_kernel.run("""
        net = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(4)])
        casting = torch.autocast("cuda", torch.bfloat16); casting.__enter__()
        net(torch.ones(1, 4096, device="cuda")).sum().item()
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool): mib(64)
        None
    """)
    rows = {name: row["size_bytes"] // MIB for name, row in torch_kernel.rows().items()}
    assert (rows["unnamed in PyTorch"], rows["private pools"]) == (128, 64), torch_kernel.shown
    assert rows["cuBLAS workspaces"] < 64
    torch_kernel.run("""
        from torch.multiprocessing.reductions import reduce_tensor
        casting.__exit__(None, None, None); del net
        message = reduce_tensor(mib(64))[1]
        torch.UntypedStorage._release_ipc_counter_cuda(message[11], message[12])
    """)
    assert "other processes have released" in torch_kernel.run("%gpureset").text
    assert torch_kernel.value("torch.cuda.memory_allocated()") < MIB


def test_a_pool_on_another_pool_counts_once(cupy_kernel):
    cupy_kernel.run("""
        def borrow(size):
            block = cp.get_default_memory_pool().malloc(size)
            return cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(block.ptr, size, block, 0), 0)
        pool = cp.cuda.MemoryPool(borrow); cp.cuda.set_allocator(pool.malloc)
        a = cp.empty(64 * MIB, 'u1'); cp.empty(32 * MIB, 'u1');
    """)
    rows = cupy_kernel.ledger()["rows"]
    assert sum(row["size_bytes"] for row in rows if row["part"] != "outside") == 96 * MIB, cupy_kernel.shown
    assert (cupy_kernel.mib("a"), "garbage" in cupy_kernel.shown) == (64, False)
    assert "gave back 32 MiB" in cupy_kernel.run("%gpureset").text


def test_a_pool_on_a_custom_allocator_that_asks_the_driver_is_counted(cupy_kernel):
    cupy_kernel.run("""
        pool = cp.cuda.MemoryPool(lambda size: cp.cuda.MemoryPointer(cp.cuda.Memory(size), 0))
        cp.cuda.set_allocator(pool.malloc)
        a = cp.empty(64 * MIB, 'u1'); cp.empty(32 * MIB, 'u1');
    """)
    assert (cupy_kernel.mib("a"), cupy_kernel.mib("CuPy cache"), cupy_kernel.reset()) == (64, 32, 32)


def test_parking_is_not_advised_where_it_would_be_refused(shell, monkeypatch):
    shell.run("a = mib(8)")
    assert "%gpupark" in shell.run("%gpureset")
    with monkeypatch.context() as patch:
        patch.setattr(type(this_runtime().driver.checkpoint()), "obstacle", lambda _: "the driver is too old")
        assert "%gpupark" not in shell.run("%gpureset")
    monkeypatch.setattr("gpumagic._device.host.available_bytes", lambda: 0)
    assert "%gpupark" not in shell.run("%gpureset")
