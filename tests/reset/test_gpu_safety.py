"""The stack, CUDA graphs and sticky errors, on a real GPU."""

import pytest

from tests.support.kernels import MIB

pytestmark = pytest.mark.gpu

HUNGRY = """
    out = cp.zeros(1, 'f4')
    def launch():
        kernel = cp.RawKernel('''extern "C" __global__ void k(float *out, int j) {
            volatile float s[4096]; for (int i = 0; i < 4096; i++) s[i] = i; out[0] = s[j]; }''', 'k')
        kernel((1,), (1,), (out, 7))
    runtime = cp.cuda.runtime
    card = cp.cuda.Device().attributes
    threads = card['MultiProcessorCount'] * card['MaxThreadsPerMultiProcessor']
"""
LIMIT = "runtime.deviceGetLimit(runtime.cudaLimitStackSize)"


def stack_mib(kernel, high, low):
    return pytest.approx((high - low) * kernel.value("threads") / MIB, abs=2)


def test_a_stack_that_a_kernel_grew(gpu_kernel):
    gpu_kernel.run(HUNGRY + "    launch()")
    assert gpu_kernel.mib("per-thread stack") == stack_mib(gpu_kernel, 16384, 1024)
    assert gpu_kernel.reset() == stack_mib(gpu_kernel, 16384, 1024)
    gpu_kernel.run("out.fill(0); launch()")
    assert gpu_kernel.value("float(out[0])") == 7


def test_a_stack_limit_that_the_user_chose(gpu_kernel):
    gpu_kernel.run(HUNGRY + "    runtime.deviceSetLimit(runtime.cudaLimitStackSize, 4096)")
    assert gpu_kernel.reset() == 0
    assert "%gpureset --stack" in gpu_kernel.shown
    gpu_kernel.run("launch()")
    assert gpu_kernel.reset() == stack_mib(gpu_kernel, 16384, 4096)
    assert gpu_kernel.value(LIMIT) == 4096
    assert gpu_kernel.reset("--stack") == stack_mib(gpu_kernel, 4096, 1024)


def test_a_stack_limit_that_a_kernel_covered_up_in_the_same_cell(gpu_kernel):
    gpu_kernel.run(HUNGRY + "    runtime.deviceSetLimit(runtime.cudaLimitStackSize, 4096); launch()")
    assert gpu_kernel.reset() == 0
    assert "%gpureset --stack" in gpu_kernel.shown


def test_a_live_cupy_graph_keeps_its_temporaries(gpu_kernel):
    gpu_kernel.run("""
        x = cp.ones(16 * MIB, 'f4'); y = cp.empty_like(x); stream = cp.cuda.Stream()
        with stream:
            cp.add(x * 2, 1, out=y); stream.synchronize()
            stream.begin_capture(); cp.add(x * 2, 1, out=y); graphs = {'step': stream.end_capture()}
    """)
    assert gpu_kernel.reset() == 0
    assert "Skipped CuPy cache: a live CUDA graph" in gpu_kernel.shown
    gpu_kernel.run("x.fill(5); graphs['step'].launch(); cp.cuda.Device().synchronize()")
    assert gpu_kernel.value("float(y[-1])") == 11
    before = gpu_kernel.process_bytes()
    gpu_kernel.run("%gpureset graphs")
    assert before - gpu_kernel.process_bytes() >= 64 * MIB


def test_a_live_torch_graph_keeps_its_workspaces(torch_kernel):
    torch_kernel.run("""
        x = torch.ones(1024, 1024, device='cuda'); stream = torch.cuda.Stream(); graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            x @ x
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            y = (x @ x + 1) * 2
        mib(256).numel()
    """)
    assert torch_kernel.mib("CUDA graph pools") >= 4
    assert torch_kernel.reset() == 256
    assert "Skipped cuBLAS workspaces: a live CUDA graph" in torch_kernel.shown
    torch_kernel.run("x.fill_(2); graph.replay()")
    assert torch_kernel.value("y[0, 0].item()") == (4 * 1024 + 1) * 2


def test_measuring_spares_a_capture_and_a_reset_refuses(gpu_kernel):
    gpu_kernel.run("""
        import time
        x = cp.zeros(8); x += 1; stream = cp.cuda.Stream(); stream.use(); stream.begin_capture()
    """)
    gpu_kernel.run("%%gpumem\nx += 1; time.sleep(0.2)")
    for cell in ("%gpumem on", "pass", "pass"):
        gpu_kernel.run(cell)
    assert gpu_kernel.attempt("%gpureset").error == "Refused"
    gpu_kernel.run("graph = stream.end_capture(); graph.launch(); stream.synchronize()")
    assert gpu_kernel.value("float(x[0])") == 2


def test_after_a_sticky_error_only_a_restart_helps(torch_kernel):
    torch_kernel.run("keep = mib(64); mib(128).numel()")
    outcome = torch_kernel.attempt("%%gpumem\nkeep[torch.tensor([2**30], device='cuda')].cpu()")
    assert outcome.status == "error"
    assert "Only a kernel restart helps" in outcome.text
    assert "gpumagic could not" not in outcome.text
    assert torch_kernel.mib("keep") == 64
    refusal = torch_kernel.attempt("%gpureset keep")
    assert refusal.error == "Refused"
    assert "Only a kernel restart helps" in refusal.text
    assert torch_kernel.mib("keep") == 64


@pytest.mark.parametrize("blocks", [False, True])
def test_a_capture_that_was_left_open_is_no_fatal_error(gpu_kernel, blocks):
    gpu_kernel.run(f"x = cp.zeros(8); x += 1; stream = cp.cuda.Stream(non_blocking={not blocks})")
    gpu_kernel.run("with stream: stream.begin_capture(); x += 1")
    for command in ("%gpureset", "%gpureset --compact", "%gpureset --context --force", "%gpupark"):
        outcome = gpu_kernel.attempt(command)
        assert (outcome.error, "End the capture" in outcome.text) == ("Refused", True), outcome.text
    gpu_kernel.run("graph = stream.end_capture(); graph.launch(); stream.synchronize(); assert float(x[0]) == 2")


CAPTURES = {
    "frozen": ("stream = cp.cuda.Stream()", "stream.begin_capture()", "graphs = [stream.end_capture()]; gc.freeze()"),
    "cuda.core": (
        "from cuda.core import Device; Device().set_current(); builder = Device().create_graph_builder(); "
        "stream = cp.cuda.ExternalStream(int(builder.stream.handle))",
        "builder.begin_building()",
        "graphs = [builder.end_building().complete()]",
    ),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_a_graph_that_is_hard_to_see_keeps_its_temporaries(gpu_kernel, name):
    make, begin, end = CAPTURES[name]
    gpu_kernel.run(f"""
        import gc
        x = cp.ones(16 * MIB, 'f4'); {make}
        with stream:
            cp.add(x * 2, 1, out=x); stream.synchronize()
            {begin}; cp.add(x * 2, 1, out=x); {end}
    """)
    assert gpu_kernel.reset() == 0
    assert "Skipped CuPy cache: a live CUDA graph" in gpu_kernel.shown


def test_measuring_spares_a_capture_under_the_async_backend(start_kernel):
    kernel = start_kernel("real", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    kernel.run("import gpumagic, time, torch; a = torch.ones(9, device='cuda'); graph = torch.cuda.CUDAGraph()")
    kernel.measure("""
        with torch.cuda.graph(graph):
            b = a * 2; time.sleep(0.3)
            with gpumagic.measure(): c = b + 1
    """)
    kernel.run("graph.replay(); assert c[0].item() == 3")


def test_looking_spares_another_threads_captures(torch_kernel):
    torch_kernel.run("""
        import concurrent.futures, gpumagic, time
        a = torch.ones(MIB, device="cuda"); (a * 2 + 1).sum().item()
        def capture():
            for _ in range(40):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph): b = a * 2; time.sleep(0.05); c = b + 1
                graph.replay(); assert c[0].item() == 3
        done = concurrent.futures.ThreadPoolExecutor().submit(capture)
        while not done.done(): gpumagic.snapshot()
        done.result()
    """)
