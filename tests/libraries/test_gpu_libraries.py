"""JAX, Numba and RMM on a real GPU."""

from importlib.util import find_spec

import pytest

from tests.support.kernels import MIB

pytestmark = pytest.mark.gpu


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"no {module}")


@pytest.fixture
def jax_kernel(start_kernel):
    kernel = start_kernel("real", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.04"})
    kernel.run("import jax, jax.numpy as jnp")
    return kernel


@needs("jax")
def test_jax_arrays_inside_its_reservation(jax_kernel):
    jax_kernel.run("%%gpumem\n%gpureset")
    assert jax_kernel.process_bytes() == 0, "looking must not start JAX"
    report = jax_kernel.measure(
        "params = {'layers': [jnp.ones(2**24), jnp.ones(2**25)]}; jax.block_until_ready(params);"
    )
    assert report["peak_live_method"] == "exact"
    rows = jax_kernel.rows()
    assert [item["path"] for item in rows["params"]["items"]] == ["params['layers'][1]", "params['layers'][0]"]
    assert rows["params"]["size_bytes"] == 192 * MIB
    statistics = jax_kernel.value("jax.devices()[0].memory_stats()")
    assert rows["JAX cache"]["size_bytes"] == statistics["pool_bytes"] - statistics["bytes_in_use"]
    assert "XLA_PYTHON_CLIENT_PREALLOCATE=false" in jax_kernel.shown
    assert jax_kernel.reset("params") == 0


@needs("jax")
def test_jax_out_of_memory(jax_kernel):
    note = jax_kernel.attempt("keep = jnp.ones(2**24); jnp.ones(2**32).block_until_ready()").text
    assert "JAX asked for 16.00 GiB" in note
    assert "under the limit from XLA_PYTHON_CLIENT_MEM_FRACTION" in note


@needs("jax")
def test_jax_fit_with_a_result_that_is_kept(jax_kernel):
    jax_kernel.run("n = 8")
    shown = jax_kernel.run("%%gpumem --fit n --budget 500MiB -o fit\nx = jnp.ones(n * 2**18).block_until_ready()").text
    assert 0.85 * 250 <= jax_kernel.value("fit.value") <= 250, shown


@needs("jax")
def test_jax_fit_stays_within_its_pool(jax_kernel):
    jax_kernel.run("n = 8")
    shown = jax_kernel.run("%%gpumem --fit n -o fit\njnp.ones(n * 2**18).block_until_ready();").text
    limit = jax_kernel.value("jax.devices()[0].memory_stats()['bytes_limit']")
    assert 0.85 * limit <= jax_kernel.value("fit.value") * MIB <= limit, shown


@needs("numba")
def test_numba_arrays_and_queued_frees(start_kernel):
    kernel = start_kernel("real")
    kernel.run("%%gpumem\nfrom numba import cuda")
    assert kernel.process_bytes() == 0
    kernel.run("tail = cuda.device_array(2**28, 'u1')[-4:]; gone = cuda.device_array(2**27, 'u1'); del gone")
    assert (kernel.mib("tail"), kernel.mib("Numba cache")) == (256, 128)
    assert kernel.reset() == 128
    assert "Numba asked for 4.00 TiB" in kernel.attempt("cuda.device_array(2**42, 'u1')").text
    assert kernel.reset("tail") == 256


@needs("rmm")
def test_cupy_allocating_through_an_rmm_pool(gpu_kernel):
    gpu_kernel.run("""
        import rmm; from rmm.allocators.cupy import rmm_cupy_allocator
        rmm.reinitialize(pool_allocator=True, initial_pool_size=1024 * MIB, maximum_pool_size=1024 * MIB)
        cp.cuda.set_allocator(rmm_cupy_allocator)
    """)
    report = gpu_kernel.measure("a = cp.ones(256 * MIB, 'u1'); column = {'data': rmm.DeviceBuffer(size=64 * MIB)}")
    assert (report["peak_live_bytes"], report["peak_live_method"]) == (320 * MIB, "sampled")
    assert [gpu_kernel.mib(name) for name in ("a", "column", "RMM pool")] == [256, 64, 704]
    assert "RMM never shrinks its pool" in gpu_kernel.shown
    assert gpu_kernel.reset("column") == 0
    assert gpu_kernel.value("int(a[-1])") == 1
    assert "Out of memory on" in gpu_kernel.attempt("cp.empty(2**32, 'u1')").text


@needs("rmm")
def test_rmm_without_a_pool(start_kernel):
    kernel = start_kernel("real")
    kernel.run("import rmm; buffer = rmm.DeviceBuffer(size=2**28)")
    assert kernel.mib("buffer") == 256
    assert kernel.reset("buffer") == 256


@needs("rmm")
@pytest.mark.parametrize(
    ("resource", "row", "freed"),
    [
        ("CudaAsyncMemoryResource()", "RMM cache", 128),
        ("ArenaMemoryResource(rmm.mr.CudaMemoryResource(), 192 * MIB)", "RMM pool", 0),
    ],
)
def test_rmms_other_pools(gpu_kernel, resource, row, freed):
    gpu_kernel.run(f"""
        import rmm; from rmm.allocators.cupy import rmm_cupy_allocator
        rmm.mr.set_current_device_resource(rmm.mr.{resource}); cp.cuda.set_allocator(rmm_cupy_allocator)
        a = cp.empty(64 * MIB, "u1"); cp.empty(128 * MIB, "u1");
    """)
    assert (gpu_kernel.mib("a"), gpu_kernel.mib(row), gpu_kernel.reset()) == (64, 128, freed)


@needs("numba")
def test_numbas_peak_is_exact(start_kernel):
    kernel = start_kernel("real")
    kernel.run("from numba import cuda; kept = cuda.device_array(2**20, 'u1')")
    report = kernel.measure("for size in (2**26, 2**25): cuda.device_array(size, 'u1')", "--budget 65MiB")
    assert (report["peak_live_bytes"], report["peak_live_method"], "Within" in kernel.shown) == (
        65 * MIB,
        "exact",
        True,
    )


@needs("jax")
def test_jaxs_budget_passes_only_below_its_earlier_peak(jax_kernel):
    jax_kernel.run("import time\ndef use(mib): jnp.ones(mib * 2**18).block_until_ready()\nuse(512); use(1)")
    assert "was not checked" in jax_kernel.run("%%gpumem --budget 256MiB\nuse(1)").text
    assert "the peak was at most" in jax_kernel.run("%%gpumem --budget 2GiB\nuse(1)").text
