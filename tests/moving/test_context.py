"""Restarting the context, as far as it can be shown without running a kernel."""

import pytest

from gpumagic._device import host
from tests.conftest import newest_only
from tests.support.kernels import MIB

ARRAYS = """
    a = filled(24 * MIB, 1)
    alias, view, rows = a, a[1000:5000], a.reshape(24, MIB)[3:5]
    class Box: pass
    box = Box()
    box.parts = {"small": [filled(7 + n, n) for n in range(5)], "empty": cp.empty(0)}
    tail = filled(MIB, 2)[-8:]
    def state(): return [digest(a, view, rows, tail, *box.parts["small"]), view.data.ptr - a.data.ptr, id(a)]
"""


@pytest.mark.all_packages
def test_arrays_keep_values_and_identity_while_native_memory_goes(moving_kernel):
    kernel = moving_kernel
    kernel.run(ARRAYS)
    kernel.run("leaks = [cp.cuda.runtime.malloc(64 * MIB) for _ in range(8)]")
    before, held = kernel.value("state()"), kernel.process_bytes()
    assert "can be restarted" in kernel.run("%gpureset --context --dry-run").text
    assert kernel.process_bytes() == held
    text = kernel.run("%gpureset --context").text
    assert round((held - kernel.process_bytes()) / MIB) == pytest.approx(512, abs=2), text
    assert "self-test passed" in text
    assert kernel.value("state()") == before
    assert kernel.value("alias is a and view.base is a")
    assert kernel.mib("a") == 24


def test_nothing_to_keep_leaves_the_gpu(moving_kernel):
    kernel = moving_kernel
    kernel.run("import gpumagic\n%gpumem on\na = filled(MIB)")
    held = kernel.process_bytes()
    kernel.run("report = gpumagic.reset('a', context=True)")
    assert kernel.process_bytes() == 0
    (gpu,) = kernel.value("report.to_dict()")["gpus"]
    assert (gpu["after_bytes"], sum(step["freed_bytes"] for step in gpu["steps"])) == (0, held)
    kernel.run("%gpureset --context")
    assert kernel.process_bytes() == 0
    kernel.run("b = filled(8 * MIB)")
    assert kernel.mib("b") == 8


def test_other_pools_bare_pointers_and_locals_are_carried(moving_kernel):
    moving_kernel.run("""
        import gpumagic, numpy
        own = cp.cuda.MemoryPool()
        def work():
            with cp.cuda.using_allocator(own.malloc): pooled = filled(MIB, 1)
            with cp.cuda.using_allocator(cp.cuda.memory._malloc): unpooled = filled(MIB, 2)
            objects = numpy.empty(1, object)
            objects[0] = filled(100, 3)
            pointer = filled(512, 4).data + 16
            parts = lambda: digest(pooled, unpooled, objects[0], cp.ndarray(8, "u1", pointer), local)
            local = filled(99, 5)
            plain = filled(5, 6)
            before = parts(), digest(plain)
            gpumagic.reset(context=True)
            assert (parts(), digest(plain)) == before and own.used_bytes() == MIB
        work()
    """)


OBSTACLES = {
    "bare memory": ("m = cp.cuda.Memory(1024)", "m is a bare Memory", "del m"),
    "unowned": (
        "u = cp.ndarray(8, 'u1', cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(a.data.ptr, 8, None, 0), 0))",
        "u is memory that CuPy does not own",
        "del u",
    ),
    "exported": ("export = Native(tail)", "tail is an array that was exported", "del export"),
    "pinned": ("import cupyx; host = cupyx.empty_pinned(1000)", "pinned host memory", "del host"),
    "thread": (
        "from concurrent import futures; pool = futures.ThreadPoolExecutor(1, 'my'); pool.submit(cp.empty, 1).result()",
        "another thread has used CuPy (my_0)",
        "pool.shutdown()",
    ),
    "working thread": (
        "import threading; go = threading.Event()\n"
        "worker = threading.Thread(target=lambda: go.wait(99) and a, name='worker'); worker.start()",
        "the thread 'worker' may be using the GPU",
        "go.set(); worker.join()",
    ),
    "unknown class": (
        "box.new = type('Handle2', (), {'__module__': 'cupy.cuda.device'})()",
        "box.new is a cupy.cuda.device.Handle2, which may hold",
        "del box.new",
    ),
    "binding's handle": (
        "from cuda.bindings import driver; box.handles = {'s': driver.CUstream(16)}",
        "box.handles['s'] is a stream",
        "del box.handles",
    ),
    "lost pool bytes": ("lost = Native(cp.cuda.alloc(MIB).mem)", "1 MiB of CuPy's pools is in use by some", "del lost"),
    "frozen": ("import gc; gc.freeze()", "gc.freeze()", "gc.unfreeze()"),
    "host RAM": (
        "from unittest import mock\n"
        "ram = mock.patch('gpumagic._device.host.available_bytes', lambda: MIB); ram.start();",
        "of host RAM, and this process can have 1 MiB more",
        "ram.stop();",
    ),
    "version": (
        "known, cp.__version__ = cp.__version__, '99.0.0'",
        "CuPy 99.0.0 is not built as expected",
        "cp.__version__ = known",
    ),
    "internals": (
        "known = cp._core.raw._get_raw_module; del cp._core.raw._get_raw_module",
        "is not built as expected",
        "cp._core.raw._get_raw_module = known",
    ),
    "another library": (
        "import sys; sys.modules['pycuda.driver'] = sys",
        "PyCUDA library is imported and may have used the GPU",
        "del sys.modules['pycuda.driver']",
    ),
}


def check_refusal(kernel, make, words, remove):
    """It must name the obstacle and touch nothing, even with --force, and pass once `remove` has run."""
    kernel.run(f"{make}\nspare = cp.empty(MIB, 'u1'); cp.empty(64 * MIB, 'u1');")
    before = [kernel.value("[state(), a.data.ptr]"), kernel.process_bytes()]
    for flags in ("--dry-run", "spare", "--force"):
        outcome = kernel.attempt(f"%gpureset --context {flags}")
        assert (outcome.error, words in outcome.text) == ("Refused", True), outcome.text
    assert [kernel.value("[state(), a.data.ptr]"), kernel.process_bytes()] == before
    if remove is None:
        return
    kernel.run(remove)
    kernel.run("%gpureset --context spare")
    assert kernel.value("state()") == before[0][0]


NOT_OF_CUPY = ("working thread", "binding's handle", "frozen", "host RAM", "another library")


@pytest.mark.parametrize("name", [newest_only(name) if name in NOT_OF_CUPY else name for name in OBSTACLES])
def test_refusals(moving_kernel, name):
    moving_kernel.run(ARRAYS)
    check_refusal(moving_kernel, *OBSTACLES[name])


def test_an_obstacle_that_goes_with_the_reset_is_none(moving_kernel):
    kernel = moving_kernel
    kernel.run(ARRAYS)
    kernel.run("def unowned(): return cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(a.data.ptr, 8, None, 0), 0)")
    kernel.run("import gc; gc.disable(); named = [unowned()]; cycle = [unowned()]; cycle.append(cycle); del cycle")
    kernel.run("cycle = [cp.cuda.Memory(8)]; cycle.append(cycle); del cycle")
    kernel.run("[unowned()]")
    assert "is memory that CuPy" in kernel.attempt("%gpureset --context --keep-outputs named").text
    kernel.attempt("def fail(local): 1 / 0\nfail(unowned())")
    assert "Out[" in kernel.run("%gpureset --context --dry-run named").text
    assert "Restarted" in kernel.run("%gpureset --context named").text


@pytest.mark.newest_only
def test_a_kept_refusal_holds_nothing(moving_kernel):
    moving_kernel.run("""
        import gpumagic, weakref
        m, a = cp.cuda.Memory(8), filled(MIB)
        try: gpumagic.reset(context=True)
        except gpumagic.Refused as error: kept = error
        reference = weakref.ref(a)
        del m, a
        assert reference() is None and kept
        gpumagic.reset(context=True);
    """)
    assert moving_kernel.process_bytes() == 0


STEPS = [
    ("_libraries.cupy.state.State.forget", 0),
    ("_device.host.RegisteredPages.register", 0),
    ("_device.driver.CudaDriver.copy", 3),
    ("_libraries.cupy.storage.Storage.detach", 2),
    ("_moving.context.restart.release_pools", 0),
    ("_device.context.destroy", 0),
    ("_device.context.apply_settings", 0),
    ("_libraries.cupy.storage.Storage.allocate", 2),
    ("_moving.context.restart.copy_to_gpu", 0),
    ("_libraries.cupy.storage.Storage.attach", 2),
    ("_libraries.cupy.state.State.passes_self_test", 0),
]


@pytest.mark.parametrize("fault", ["error", newest_only("interrupt"), newest_only("signal")])
def test_a_fault_at_any_step_loses_nothing(moving_kernel, fault):
    kernel = moving_kernel
    kernel.run(ARRAYS)
    before, stranded = kernel.value("state()"), 0
    for target, after in STEPS:
        kernel.run(f"calls = inject('gpumagic.{target}', {fault!r}, {after})")
        outcome = kernel.attempt("%gpureset --context")
        assert outcome.status == "error", target
        if "safe in host RAM" in outcome.text:
            stranded += 1
            assert "%gpuresume" in outcome.text
            assert "still in host RAM" in kernel.run("%gpupark").text
            assert "Resumed" in kernel.run("%gpuresume" if stranded % 2 else "pass").text
        assert kernel.value(f"[state(), len(calls) > {after}]") == [before, True], (target, outcome.text)
    assert stranded == (0 if fault == "signal" else 4)
    kernel.run("%gpureset --context")
    assert kernel.value("state()") == before


@pytest.mark.newest_only
def test_a_failed_restart_says_what_was_deleted_before_it(moving_kernel):
    moving_kernel.run(
        "a, b = filled(MIB), filled(MIB); inject('gpumagic._device.driver.CudaDriver.map_host', 'error');"
    )
    assert "and deleted b." in moving_kernel.attempt("%gpureset --context b").text


@pytest.fixture
def standin_kernel(start_kernel, nvidia):
    nvidia.set_gpus(2)
    kernel = start_kernel("standin")
    kernel.run(f"{kernel.import_cp}\nfrom tests.support.contents import *\npretend_self_test()\nMIB = 2**20")
    return kernel


@pytest.mark.newest_only
def test_a_wrong_result_fails_the_self_test(standin_kernel):
    standin_kernel.run(f"{ARRAYS}\n    pretend_self_test(error=1)")
    before = standin_kernel.value("state()")
    outcome = standin_kernel.attempt("%gpureset --context")
    assert outcome.status == "error"
    assert "the self-test gave a wrong result" in outcome.text
    assert "self-test passed" not in outcome.text
    assert standin_kernel.value("state()") == before


def test_managed_memory_is_refused(standin_kernel):
    standin_kernel.run(ARRAYS)
    make = "with cp.cuda.using_allocator(cp.cuda.MemoryPool(cp.cuda.malloc_managed).malloc): m = cp.empty(9)"
    check_refusal(standin_kernel, make, "m is managed memory", "del m")


@pytest.mark.newest_only
def test_two_gpus(standin_kernel, nvidia):
    kernel = standin_kernel
    kernel.run("""
        arrays = []
        for n in (0, 1):
            with cp.cuda.Device(n):
                arrays.append(filled(MIB, n))
                cp.cuda.runtime.malloc(64 * MIB)
    """)
    before = kernel.value("digest(*arrays)")

    def held():
        return [nvidia.process_bytes(kernel.pid, row) // MIB for row in (0, 1)]

    kernel.run("%gpureset --context --device 1")
    assert held() == [565, 501]
    kernel.run("%gpureset --context")
    assert held() == [501, 501]
    assert kernel.value("[digest(*arrays), [array.data.device_id for array in arrays]]") == [before, [0, 1]]


def test_force_needs_context(shell):
    assert "--force only goes with --context" in shell.run("%gpureset --force")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 900,
                "job/memory.current": 500,
                "job/memory.stat": "inactive_file 30\nactive_file 70\nshmem 200",
                "job/step/memory.max": "max",
            },
        ),
        (
            "5:cpu:/\n4:memory:/docker/1",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 500,
                "memory/memory.stat": "total_inactive_file 30\ntotal_active_file 70",
            },
        ),
    ],
)
def test_the_cgroup_limits_host_ram(tmp_path, monkeypatch, membership, files):
    for name, value in {**files, "self": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    assert host.available_bytes() == 500


def test_a_lowered_pool_limit_strands_nothing(moving_kernel):
    kernel = moving_kernel
    kernel.run(f"{ARRAYS}\n    pool = cp.get_default_memory_pool(); pool.set_limit(size=MIB)")
    before = kernel.value("state()")
    assert "Restarted" in kernel.run("%gpureset --context").text
    assert kernel.value("[state(), pool.get_limit()]") == [before, MIB]


@pytest.mark.newest_only
@pytest.mark.parametrize(("code", "name"), [(900, "capture"), (2, "OUT_OF_MEMORY"), (999, "UNKNOWN")])
def test_an_error_that_the_context_survives_is_never_forced_past(standin_kernel, nvidia, code, name):
    standin_kernel.run(ARRAYS)
    before = standin_kernel.value("state()")
    nvidia.fail("cuCtxSynchronize", code)
    for command in ("%gpureset", "%gpureset --context", "%gpureset --context --force", "%gpupark"):
        outcome = standin_kernel.attempt(command)
        assert (outcome.error, name in outcome.text, "for good" in outcome.text) == ("Refused", True, False)
    assert standin_kernel.value("state()") == before


CLASSIFY = """
    import contextlib, importlib, pkgutil, warnings, cupyx, cupy_backends
    from gpumagic._libraries.cuda_classes import is_known, library_classes
    warnings.simplefilter("ignore")
    for package in (cp, cupyx, cupy_backends):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.", onerror=id):
            # Some need a CUDA library that is not installed.
            with contextlib.suppress(Exception):
                if ".tools" not in module.name: importlib.import_module(module.name)
    classes = {
        f"{cls.__module__}.{cls.__name__}": is_known(cls)
        for cls in library_classes() if cls.__module__.startswith("cupy") and "distributed" not in cls.__module__
    }
"""


@pytest.mark.all_packages
def test_every_class_of_the_installed_cupy_is_classified(cupy_kernel):
    cupy_kernel.run(CLASSIFY)
    classes = cupy_kernel.value("classes")
    assert "cupy.cuda.graph.Graph" in classes
    assert [name for name, is_known in classes.items() if not is_known] == []
