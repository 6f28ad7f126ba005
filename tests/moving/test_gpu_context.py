"""Restarting the context on a real GPU."""

import re

import pytest

from tests.moving.test_context import ARRAYS, check_refusal
from tests.support.kernels import MIB

pytestmark = pytest.mark.gpu

ROUND = """
    arrays = random_set({seed})
    before = fingerprint(arrays)
    {command}
"""


def check_rounds(kernel, command, count):
    """The battery runs right after each one, so it also makes the state that the next must deal with."""
    kernel.run("import gc, psutil\nfrom tests.support.battery import *\nrun_battery();")
    device, host = [], []
    for seed in range(count):
        kernel.run(ROUND.format(seed=seed, command=command))
        kernel.run("assert run_battery() > 30 and fingerprint(arrays) == before\ndel arrays\n%gpureset")
        device.append(kernel.process_bytes())
        host.append(kernel.value("psutil.Process().memory_info().rss"))
    print("MiB on the device", [size // MIB for size in device], "and on the host", [size // MIB for size in host])
    assert max(device[5:]) <= max(device[:5]) + 2 * MIB
    assert min(host[-5:]) <= max(host[:10]) + 32 * MIB


@pytest.mark.timeout(600)
def test_fifty_restarts(gpu_kernel):
    check_rounds(gpu_kernel, "%gpureset --context", 50)


TEXTURE = """
t = cp.cuda.texture
channel = t.ChannelFormatDescriptor(32, 0, 0, 0, cp.cuda.runtime.cudaChannelFormatKindFloat)
resource = t.ResourceDescriptor(cp.cuda.runtime.cudaResourceTypeArray, cuArr=t.CUDAarray(channel, 8, 8))
texture = t.TextureObject(resource, t.TextureDescriptor((1, 1), 0, 0))
del resource"""
GRAPH = """
tail += 0
with cp.cuda.Stream(non_blocking=True) as s:
    s.begin_capture(); tail += 0; graph = s.end_capture()
del s"""
COUNTER = """'__device__ int n; extern "C" __global__ void count() { n++; }'"""
OBSTACLES = {
    "stream": ("box.streams = [cp.cuda.Stream()]", "box.streams[0] is a stream", "box.streams.pop().synchronize()"),
    "current stream": ("cp.cuda.Stream().use();", "current stream", "cp.cuda.Stream.null.use();"),
    "event": ("e = cp.cuda.Event()", "e is an event", "e.record(); e.synchronize(); del e"),
    "graph": (GRAPH, "graph is a CUDA graph", "graph.launch(); del graph"),
    "texture": (TEXTURE, "texture is a texture", "del texture"),
    "plan": (
        "import cupyx.scipy.fftpack as f; plan = f.get_fft_plan(cp.ones(64, 'c8'))",
        "plan is an FFT plan",
        "f.fft(cp.ones(64, 'c8'), plan=plan); del plan",
    ),
    "generator": ("rs = cp.random.RandomState(1)", "rs is a random generator", "rs.rand(2); del rs"),
    "global generator": ("rs = cp.random.get_random_state()", "rs is a random generator", "rs.rand(2); del rs"),
    "globals": (
        f"k = cp.RawKernel({COUNTER}, 'count'); k((1,), (1,), ())",
        "k is a module with device",
        "k((1,), (1,), ()); del k",
    ),
    "function": (
        """f = cp.RawKernel('extern "C" __global__ void f() {}', 'f').kernel""",
        "f is a compiled kernel",
        "f((1,), (1,), ()); del f",
    ),
    "cuda.core": (
        "from cuda.core import Device; Device().set_current(); box.s = Device().create_stream()",
        "box.s is a stream",
        None,
    ),
    "mdspan": ("m = a.mdspan(index_type=cp.int32)", "m is an mdspan", "del m"),
    "other pinned memory": (
        "first, p = (cp.cuda.runtime.hostAlloc(4096, 0) for _ in range(2)); cp.cuda.runtime.freeHost(first)",
        "4 KiB of pinned host memory",
        "cp.cuda.runtime.freeHost(p)",
    ),
    "pinned tensor": ("import torch; t = torch.ones(MIB).pin_memory()", "4 MiB of pinned host memory", None),
    "exported": ("capsule = tail.__dlpack__()", "tail is an array that was exported", "del capsule"),
    "imported": ("d = cp.from_dlpack(tail)", "d is memory imported through DLPack", "del d"),
}


@pytest.fixture
def kernel(gpu_kernel):
    gpu_kernel.run("import gpumagic\nfrom tests.support.contents import *")
    gpu_kernel.run(ARRAYS)
    return gpu_kernel


@pytest.mark.parametrize("name", OBSTACLES)
def test_refusals(kernel, name):
    check_refusal(kernel, *OBSTACLES[name])


BODY = 'extern "C" __global__ void k(int* o) {{ {} }}'
GLOBALS = {
    "braces": ("__device__ int n{0};", "*o = ++n;"),
    "first value": ("static __device__ long n = 7;", "*o = ++n - 7;"),
    "static local": ("", "static int n; *o = ++n;"),
    "struct": ("namespace { __device__ struct S { int n; } s; }", "*o = ++s.n;"),
    "macro": ("#define G(x) __dev##ice__ int x\nG(n);", "*o = ++n;"),
}


def check_counter_is_refused(kernel, words):
    """`count()` must go on counting."""
    assert kernel.value("[count(), count()]") == [1, 2]
    for _ in range(2):
        outcome = kernel.attempt("%gpureset --context --force")
        assert (outcome.error, words in outcome.text) == ("Refused", True), outcome.text
    assert kernel.value("count()") == 3


@pytest.mark.parametrize("name", GLOBALS)
def test_device_globals_are_found_in_the_compiled_image(kernel, name):
    declaration, statement = GLOBALS[name]
    kernel.run(f"""
        k, o = cp.RawKernel({declaration + BODY.format(statement)!r}, "k"), cp.zeros(1, "i4")
        def count(): k((1,), (1,), (o,)); return int(o[0])
    """)
    check_counter_is_refused(kernel, "k is a module with device globals that have changed")
    assert "Restarted" in kernel.run("%gpureset --context k").text


SOURCE = "__device__ int n;" + BODY.format("*o = ++n;")
LAUNCH = "\ndef count(): o = cp.zeros(1, 'i4'); get()((1,), (1,), (o,)); return int(o[0])"
HOLDERS = {
    "memo": (f"get = lambda: cp.RawKernel({SOURCE!r}, 'k'){LAUNCH}", "cupy.clear_memo()"),
    "user's memo": (f"get = cp.memoize()(lambda: cp.RawModule(code={SOURCE!r}).get_function('k')){LAUNCH}", "(n)"),
    "cleared memo": (
        f"k = cp.RawKernel({SOURCE!r}, 'k'); k.compile(); cp.clear_memo(); get = lambda: k{LAUNCH}",
        "(n)",
    ),
    "elementwise": (
        "k = cp.ElementwiseKernel('', 'int32 y', 'static int n; y = ++n', 'counter')\n"
        "def count(): y = int(k(cp.zeros(1, 'i4'))[0]); cp.clear_memo(); return y",
        "k is a module with device globals",
    ),
    "reduction": (
        "k = cp.ReductionKernel('T x', 'T y', 'x', 'a + b', 'y = ++n', '0', 'counter', preamble='__device__ int n;')\n"
        "def count(): return int(k(cp.zeros(1, 'i4')))",
        "k is a module with device globals",
    ),
    **{
        kind: (
            f"open('k.cu', 'w').write({SOURCE!r})\n!nvcc -arch=native -{kind} k.cu -o k.bin\n"
            f"k = cp.RawModule(path='k.bin').get_function('k'); get = lambda: k{LAUNCH}",
            "k is a module with device globals that have changed (n)",
        )
        for kind in ("cubin", "fatbin", "ptx")
    },
}


@pytest.mark.parametrize("name", HOLDERS)
def test_device_globals_are_found_whatever_holds_the_module(kernel, name):
    kernel.run(HOLDERS[name][0])
    check_counter_is_refused(kernel, HOLDERS[name][1])


def test_constants_in_a_module_are_no_obstacle(kernel):
    source = "#include <cuda/std/tuple>\nstatic __device__ const int t[] = {4, 5}; __constant__ int c[] = {6, 7};"
    source += BODY.format('if (*o > 99) printf("%d", *o); *o = t[*o % 2] + c[*o % 2] + sin(1e9 * *o);')
    kernel.run(f"k, o = cp.RawKernel({source!r}, 'k'), cp.zeros(1, 'i4'); k((1,), (1,), (o,))")
    kernel.run("%gpureset --context")
    kernel.run("o.fill(0); k((1,), (1,), (o,)); assert int(o[0]) == 10")


def test_pinned_host_memory_outlives_a_failed_context(kernel):
    kernel.run("""
        import cupyx, torch
        t = torch.arange(MIB, device="cuda")
        large, small, host = t.to("cpu", non_blocking=True), t[:9].to("cpu", non_blocking=True), cupyx.zeros_pinned(5)
        torch.cuda.synchronize(); host += 2
    """)
    assert kernel.attempt("t[torch.tensor([2**30], device='cuda')].cpu()").status == "error"
    kernel.run("%gpureset --context --force")
    assert kernel.process_bytes() == 0
    kernel.run("torch.save(large, 'large.pt'); assert torch.equal(torch.load('large.pt'), torch.arange(MIB))")
    assert kernel.value("[small.tolist(), host.sum()]") == [list(range(9)), 10]
    kernel.run("del large, small, host")


LIBRARIES = {
    "PyTorch": ("import torch", "t = torch.ones(4, device='cuda')", "int(t.sum())"),
    "JAX": (
        "import os; os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'false'; import jax",
        "t = jax.numpy.ones(4)",
        "int(t.sum())",
    ),
    "Numba": ("import numpy, numba.cuda", "t = numba.cuda.to_device(numpy.ones(4))", "int(t.copy_to_host().sum())"),
    "RMM": ("import rmm", "t = rmm.DeviceBuffer.to_device(b'abcd')", "len(t.tobytes())"),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_another_library_is_an_obstacle_once_it_has_used_the_gpu(kernel, name):
    load, use, read = LIBRARIES[name]
    if kernel.attempt(load).error == "ModuleNotFoundError":
        pytest.skip(f"no {name}")
    # RMM gives no sign of having been used.
    assert kernel.attempt("%gpureset --context").error == ("Refused" if name == "RMM" else "")
    kernel.run(use)
    outcome = kernel.attempt("%gpureset --context --force")
    assert re.search(f"{name} .* used the GPU", outcome.text)
    assert ("%gpupark" in outcome.text) == (name != "JAX")
    assert kernel.value(read) == 4


def test_an_unknown_native_library_needs_force(kernel, load_library):
    kernel.run(f"{load_library}\nfor _ in range(8): native.leak(size)")
    before, held = kernel.value("state()"), kernel.process_bytes()
    outcome = kernel.attempt("%gpureset --context")
    assert (outcome.error, "libleaky.so" in outcome.text, "--force" in outcome.text) == ("Refused", True, True)
    assert kernel.process_bytes() == held
    assert "512 MiB  native" in kernel.run("%gpureset --context --force --dry-run").text
    kernel.run("report = gpumagic.reset(context=True, force=True)")
    restart = kernel.value("report.to_dict()")["gpus"][0]["restart"]
    assert (restart["native_bytes"], restart["native_count"], restart["forced_libraries"]) == (
        512 * MIB,
        8,
        ["libleaky.so"],
    )
    # The self-test loads a kernel, which can take a page.
    assert held - kernel.process_bytes() >= 510 * MIB
    assert kernel.value("state()") == before


def test_limits_kernel_attributes_and_generators_survive(kernel):
    kernel.run("""
        runtime = cp.cuda.runtime
        limits = {runtime.cudaLimitStackSize: 2048, runtime.cudaLimitMallocHeapSize: 32 * MIB}
        for limit in limits.items(): runtime.deviceSetLimit(*limit)
        wide = cp.RawKernel('extern "C" __global__ void w(int* x) { extern __shared__ int s[]; *x = *s = 3; }', "w")
        wide.max_dynamic_shared_size_bytes = 60_000
        generator, twin = cp.random.default_rng(5), cp.random.default_rng(5)
        generator.random(9), twin.random(9), cp.random.seed(1), cp.random.rand(3), cp.ones((9, 9)) @ cp.ones(9)
        expected = twin.random(9).tolist()
    """)
    text = kernel.run("%gpureset --context").text
    assert "cupy.random.seed" in text
    assert "native allocations  " not in text.partition("Still held")[0]
    kernel.run("""
        assert {limit: runtime.deviceGetLimit(limit) for limit in limits} == limits
        x = cp.zeros(1, "i4")
        wide((1,), (1,), (x,), shared_mem=60_000)
        assert x.tolist() == [3] and generator.random(9).tolist() == expected
    """)


@pytest.mark.parametrize(
    "first", ["k((1,), (1,), ())", "cp.cuda.Device().cublas_handle", "cp.random.rand(2)", "cp.cuda.Stream()"]
)
def test_any_call_can_be_the_first_after_leaving_the_gpu(gpu_kernel, first):
    gpu_kernel.run("""k = cp.RawKernel('extern "C" __global__ void k() {}', 'k'); k((1,), (1,), ())""")
    gpu_kernel.run(f"{first}; cp.sort(cp.asarray([2, 1]));")
    gpu_kernel.run("%gpureset --context")
    assert gpu_kernel.process_bytes() == 0
    gpu_kernel.run(f"{first}; assert cp.sort(cp.asarray([2, 1])).tolist() == [1, 2]")


def test_the_async_pool(kernel):
    kernel.run(
        "pool = cp.cuda.MemoryAsyncPool(); cp.cuda.set_allocator(pool.malloc); "
        "b = cp.arange(1001); c = filled(64 * MIB)"
    )
    before = kernel.value("[state(), digest(b, c)]")
    kernel.run("%gpureset --context")
    assert kernel.value("[state(), digest(b, c)]") == before
    assert kernel.mib("c") == 64


@pytest.mark.parametrize("fault", ["cupy", "torch"])
def test_after_a_sticky_error_the_memory_is_handed_back(kernel, fault):
    code = {
        "cupy": """cp.RawKernel('extern "C" __global__ void f() { *(int*)8 = 1; }', 'f')((1,), (1,), ()); a.get()""",
        "torch": "import torch; t = torch.ones(4, device='cuda'); t[torch.tensor([9], device='cuda')].cpu()",
    }
    assert kernel.attempt(code[fault]).status == "error"
    held = kernel.process_bytes()
    outcome = kernel.attempt("%gpureset --context")
    assert all(words in outcome.text for words in ("--force", "cannot use CUDA again", "What it held (a,")), (
        outcome.text
    )
    kernel.run("%gpureset --context --force --dry-run")
    assert kernel.process_bytes() == held > 0
    assert "cannot use CUDA again" in kernel.run("%gpureset --context --force").text
    assert kernel.process_bytes() == 0
    kernel.run("del a, alias, view, rows\n%gpumem")
    assert kernel.value("MIB") == MIB


def test_long_copies_show_progress_while_a_widget_and_tracking_run(kernel):
    kernel.run("%gpumem on\nmonitor = gpumagic.Monitor(interval=0.05)\nlarge = cp.arange(2**30)")
    text = kernel.run("%%gpumem\n%gpureset --context").text
    assert "Copying to host RAM" in text
    assert kernel.value("int(large.sum())") == 2**29 * (2**30 - 1)
