"""CuPy's own features. Those without a launch also run in CI, on the real pool over the stand-in."""

import pytest

from tests.conftest import REAL
from tests.support.kernels import MIB


@pytest.mark.parametrize("kind", ["standin", REAL])
def test_looking_starts_nothing(start_kernel, kind):
    kernel = start_kernel(kind)
    kernel.run("%gpumem on")
    assert "not using a GPU" in kernel.run("%%gpumem\ntotal = sum(range(1000))").text
    kernel.run("%gpumem\n%gpureset\nimport sys\nfrom cuda.bindings import driver")
    assert kernel.value("[name for name in ('numpy', 'cupy', 'torch', 'jax', 'numba') if name in sys.modules]") == []
    kernel.run(kernel.import_cp + ("; import torch" if kind == "real" else ""))
    kernel.run("%%gpumem\n%gpumem\n%gpureset")
    assert kernel.value("driver.cuDeviceGetCount()[0].name") == "CUDA_ERROR_NOT_INITIALIZED"
    assert kernel.process_bytes() == 0


@pytest.mark.parametrize("kind", ["standin", REAL])
def test_the_peak_is_exact_in_the_cell_that_imports_cupy(start_kernel, kind):
    kernel = start_kernel(kind)
    report = kernel.measure(f"{kernel.import_cp}\ncp.empty(2**28, 'u1').size")
    assert (report["peak_live_bytes"], report["peak_live_method"]) == (256 * MIB, "exact")
    assert kernel.value("cp.cuda.get_allocator() == cp.get_default_memory_pool().malloc")


@pytest.mark.all_packages
@pytest.mark.parametrize("kind", ["standin", REAL])
def test_it_works_when_first_loaded_after_the_trouble(start_kernel, kind):
    kernel = start_kernel(kind, load=False)
    kernel.run(kernel.import_cp)
    kernel.attempt("def train():\n    acts = cp.empty(2**28, 'u1')\n    1 / 0\ntrain()")
    kernel.run("%load_ext gpumagic")
    assert kernel.mib("last traceback") == 256
    assert kernel.reset() == 256


def test_the_first_traceback_is_dropped_where_pytest_is_not_installed(start_kernel):
    kernel = start_kernel("standin")
    kernel.run(f"import sys; sys.modules['pytest'] = None; {kernel.import_cp}")
    if kernel.value("'cupy.testing._pytest_impl' in sys.modules"):
        pytest.skip("this CuPy does not wait for a traceback to load cupy.testing")
    kernel.attempt("def train():\n    acts = cp.empty(2**28, 'u1')\n    1 / 0\ntrain()")
    assert kernel.reset() == 256


def test_an_error_in_the_allocator_shows_no_frame_of_ours(cupy_kernel):
    outcome = cupy_kernel.attempt("%%gpumem -q\ncp.empty(2**42, 'u1')")
    assert outcome.error == "OutOfMemoryError"
    assert "watch.py" not in outcome.text


def test_an_allocator_that_the_cell_chose_stays(cupy_kernel):
    report = cupy_kernel.measure("""
        pool = cp.cuda.MemoryPool(); cp.cuda.set_allocator(pool.malloc)
        a = cp.empty(64 * MIB, 'u1')
    """)
    assert (report["peak_live_bytes"], report["peak_live_method"]) == (64 * MIB, "sampled")
    assert cupy_kernel.value("cp.cuda.get_allocator() == pool.malloc")


def test_a_report_sees_the_cache_come_unstuck_though_the_counters_stay(cupy_kernel):
    cupy_kernel.run("def mib(n): return cp.empty(n * MIB, 'u1')\nmib(256); box = [mib(64)]")
    cupy_kernel.run("%%gpumem\npass")
    cell = "%%gpumem\nbox.clear(); cp.get_default_memory_pool().free_all_blocks(); box.append(mib(64)); mib(192);"
    assert "-192 MiB  CuPy cache, stuck" in cupy_kernel.run(cell).text


def test_a_pool_that_the_user_made(cupy_kernel):
    cupy_kernel.run("""
        pool = cp.cuda.MemoryPool()
        with cp.cuda.using_allocator(pool.malloc):
            a = cp.empty(64 * MIB, 'u1'); cp.empty(128 * MIB, 'u1').size
    """)
    assert (cupy_kernel.mib("a"), cupy_kernel.mib("CuPy cache")) == (64, 128)
    assert cupy_kernel.reset() == 128


def test_arrays_without_a_pool(cupy_kernel):
    cupy_kernel.run("cp.cuda.set_allocator(None)")
    report = cupy_kernel.measure("a = cp.empty(64 * MIB, 'u1'); b = a[5:]; raw = cp.cuda.Memory(32 * MIB)")
    assert (report["peak_live_bytes"], report["peak_live_method"]) == (96 * MIB, "sampled")
    assert (cupy_kernel.mib("a"), cupy_kernel.mib("raw")) == (64, 32)


@pytest.mark.parametrize(
    ("pieces", "size"),
    [
        ([(0, 16), (16, 2**20 - 16)], 2**20),
        ([(100, 2**20 - 100)], 2**20),
        ([(0, 300), (400, 100), (4096, 1000)], 1500),
    ],
)
def test_unaligned_pieces_of_foreign_memory_count_once(cupy_kernel, pieces, size):
    cupy_kernel.run(f"""
        start = cp.cuda.runtime.malloc(2 * MIB)
        pieces = [cp.cuda.UnownedMemory(start + offset, size, None, 0) for offset, size in {pieces}]
    """)
    assert cupy_kernel.rows()["pieces"]["size_bytes"] == size


def test_a_subclass_is_read_without_its_properties(cupy_kernel):
    cupy_kernel.run("""
        class Touchy(cp.ndarray):
            data = nbytes = shape = dtype = property(lambda self: 1 / 0)
        a = Touchy(64 * MIB, 'u1'); a.mask = cp.empty(8 * MIB, 'u1')
    """)
    assert [item["path"] for item in cupy_kernel.rows()["a"]["items"]] == ["a", "a.mask"]


def test_the_pinned_pool(cupy_kernel):
    cupy_kernel.run(
        "a = cp.empty(1); kept = cp.cuda.alloc_pinned_memory(8 * MIB); cp.cuda.alloc_pinned_memory(32 * MIB);"
    )
    assert "of it pinned 40 MiB" in cupy_kernel.run("%gpumem").text
    assert cupy_kernel.run("%gpureset").text.startswith("%gpureset gave back 32 MiB of pinned host RAM\n")
    assert "of it pinned 8 MiB" in cupy_kernel.run("%gpumem").text


@pytest.mark.gpu
def test_a_displayed_array(gpu_kernel):
    gpu_kernel.run("a = cp.ones(512 * MIB, 'u1'); a")
    gpu_kernel.run("del a")
    assert gpu_kernel.mib("Out[3]") == 512
    assert gpu_kernel.reset() == 512


@pytest.mark.gpu
def test_sparse_matrices(gpu_kernel):
    gpu_kernel.run("import cupyx.scipy.sparse as sparse; matrix = sparse.identity(4 * MIB, 'f8', 'csr')")
    row = gpu_kernel.rows()["matrix"]
    assert round(row["size_bytes"] / MIB) == 64
    assert {item["path"] for item in row["items"]} == {"matrix.data", "matrix.indices", "matrix.indptr"}


@pytest.mark.gpu
def test_fft_plans(gpu_kernel):
    gpu_kernel.run(
        "x = cp.ones((64, 1000003), 'c8'); cp.fft.fft(x); del x; cp.get_default_memory_pool().free_all_blocks()"
    )
    assert gpu_kernel.mib("CuPy FFT plans") == 1978
    # A plan also has tables of its own, outside the pool.
    assert 1978 <= gpu_kernel.reset() <= 2030
    assert gpu_kernel.value("float(cp.fft.fft(cp.ones(8))[0].real)") == 8


@pytest.mark.gpu
def test_the_async_pool(gpu_kernel):
    gpu_kernel.run("""
        cp.cuda.set_allocator(cp.cuda.MemoryAsyncPool().malloc)
        keep = cp.ones(64 * MIB, 'u1'); a = cp.ones(512 * MIB, 'u1'); del a
    """)
    assert (gpu_kernel.mib("keep"), gpu_kernel.mib("CuPy async cache")) == (64, 512)
    assert gpu_kernel.reset() == 512
    report = gpu_kernel.measure("cp.ones(128 * MIB, 'u1').size")
    assert (report["peak_live_bytes"], report["peak_live_method"]) == (192 * MIB, "exact")


def test_lines_leave_the_users_hook_alone(cupy_kernel):
    cupy_kernel.run("""
        class Mine(cp.cuda.MemoryHook):
            name, calls = 'mine', 0
            def malloc_postprocess(self, **_): self.calls += 1
        mine = Mine(); mine.__enter__();
    """)
    assert cupy_kernel.measure("a = cp.empty(MIB, 'u1')", "--lines")["lines"][0]["kept_bytes"] == MIB
    assert cupy_kernel.value("[list(cp.cuda.memory_hook.get_memory_hooks()), mine.calls]") == [["mine"], 1]


def test_the_note_names_a_limit_that_the_user_set(cupy_kernel):
    cupy_kernel.run("cp.get_default_memory_pool().set_limit(100 * MIB); grid = cp.empty(64 * MIB, 'u1')")
    note = cupy_kernel.attempt("grid = cp.empty(64 * MIB, 'u1')").text
    assert "needs at least 128 MiB, and has 100 MiB under the limit from set_limit" in note
    assert "The old grid (64 MiB) was alive" in note


def test_why_skips_the_heap_only_when_the_counts_add_up(cupy_kernel):
    cupy_kernel.run(
        "import gc, json; a = cp.empty(64 * MIB, 'u1'); box = [a[4:], a[:], a]; get_objects = gc.get_objects"
    )
    cupy_kernel.run("gc.get_objects = None")
    assert "only if both a and box go" in cupy_kernel.run("%gpumem why a").text
    for view in ("a[8:]", "a[:]", "cp.ndarray(4, memptr=a.data)"):
        cupy_kernel.run(f"gc.get_objects = get_objects; json.kept = {view}")
        assert "all of a, box and json.kept go" in cupy_kernel.run("%gpumem why a").text


def test_why_sees_a_module_that_holds_the_base_of_a_view(cupy_kernel):
    cupy_kernel.run("import json; json.kept = cp.empty(8 * MIB, 'u1'); head = json.kept[:4]")
    assert "only if both head and json.kept go" in cupy_kernel.run("%gpumem why head").text


def test_lines_say_when_they_missed_another_threads_allocations(cupy_kernel):
    cell = "import threading; t = threading.Thread(target=lambda: cp.empty(MIB)); t.start(); t.join()"
    assert cupy_kernel.measure(cell, "--lines")["lines"] is None
    assert "--lines may have missed some allocations" in cupy_kernel.shown


def test_tracking_leaves_a_long_loop_of_small_allocations_alone(cupy_kernel):
    cupy_kernel.run("%gpumem on")
    is_plain = "print(cp.cuda.get_allocator() == cp.get_default_memory_pool().malloc)"
    shown = cupy_kernel.run(f"a = cp.empty(MIB)\nfor step in range(2000): cp.empty(4)\n{is_plain}").text
    assert shown.startswith("True")
    assert "(sampled)" in shown
    assert "peak in use 24 MiB\n" in cupy_kernel.run("b = cp.empty(MIB); cp.empty(MIB).size").text


def test_tracking_sees_a_native_allocation_after_idle_cells(cupy_kernel):
    cupy_kernel.run("a = cp.empty(1)\n%gpumem on")
    assert [cupy_kernel.run("pass").text for _ in range(3)] == ["", "", ""]
    assert "outside the pools +64 MiB" in cupy_kernel.run("address = cp.cuda.runtime.malloc(64 * MIB)").text


@pytest.mark.parametrize(
    "cell",
    [
        "cp.get_default_memory_pool().malloc(64 * MIB);",
        "with cp.cuda.using_allocator(None): cp.empty(64 * MIB, 'u1')",
        "old = cp.cuda.get_allocator(); cp.cuda.set_allocator(None); cp.empty(MIB); cp.cuda.set_allocator(old)",
    ],
)
def test_a_peak_under_another_allocator_is_not_called_exact(cupy_kernel, cell):
    cupy_kernel.run("a, original = cp.empty(1), cp.cuda.set_allocator")
    assert cupy_kernel.measure(cell)["peak_live_method"] == "sampled"
    assert cupy_kernel.value("original is cp.cuda.set_allocator")


def test_an_interrupt_that_lands_in_the_hook_of_a_free_is_not_lost(cupy_kernel):
    cupy_kernel.run("""
        import sys, time
        def interrupt_a_free(frame, event, _):
            if frame.f_code.co_name == "free_postprocess":
                raise KeyboardInterrupt
        a, usual = cp.empty(MIB, 'u1'), sys.unraisablehook
    """)
    cell = "%%gpumem --peak\nsys.settrace(interrupt_a_free); del a\nfor _ in range(3000): time.sleep(0.01)"
    assert cupy_kernel.attempt(cell).error == "KeyboardInterrupt"
    assert cupy_kernel.value("sys.unraisablehook is usual")


def test_lines_that_miss_another_threads_temporaries_say_so(cupy_kernel):
    cupy_kernel.run("from concurrent.futures import ThreadPoolExecutor; cp.empty(MIB, 'u1').size")
    cell = "cp.empty(64 * MIB, 'u1').size\nwith ThreadPoolExecutor() as pool: pool.submit(lambda: cp.empty(MIB).size)"
    assert "--lines may have missed some allocations" in cupy_kernel.run(f"%%gpumem --lines\n{cell}").text
