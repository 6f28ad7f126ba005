"""The JAX and TensorFlow adapters on those libraries' CPU builds, each in a process of its own."""

from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.all_packages


@pytest.mark.skipif(not find_spec("jax"), reason="no JAX")
def test_jax_arrays_in_pytrees(start_kernel):
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    kernel = start_kernel("simulated", devices)
    kernel.run(f"""
        {kernel.import_cp}; cp.empty(1)
        import jax, jax.numpy as jnp, gpumagic
        from gpumagic._libraries.jax import Adapter
        from gpumagic._setup.runtime import this_runtime
        adapter = Adapter(jax, 'cpu')
        this_runtime().libraries = lambda: [adapter]
        gpumagic.snapshot()
        assert not jax._src.xla_bridge._backends, 'looking must not start JAX'
        params = {{'layers': [jnp.ones(2**18), jnp.ones(2**19)]}}
        donated = jnp.ones(2**20); updated = jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
        mesh = jax.sharding.Mesh(jax.devices(), 'x')
        sharded = jax.device_put(jnp.ones(2**22), jax.NamedSharding(mesh, jax.sharding.PartitionSpec('x')))
        rows = gpumagic.snapshot().gpus[0].rows
    """)
    assert kernel.value("{item.path: item.size_bytes >> 20 for row in rows for item in row.items}") == {
        "params['layers'][0]": 1,
        "params['layers'][1]": 2,
        "updated": 4,
        "sharded.addressable_data(0)": 8,
    }
    limit_name = "adapter.failed_allocation(ValueError('RESOURCE_EXHAUSTED: Out of memory')).limit_name"
    assert kernel.value(limit_name) == "XLA_CLIENT_MEM_FRACTION"
    kernel.run("%env XLA_PYTHON_CLIENT_MEM_FRACTION=0.5")
    assert kernel.value(limit_name) == "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.mark.skipif(not find_spec("tensorflow"), reason="no TensorFlow")
def test_tensorflows_figures_are_read_only_once_it_runs(start_kernel):
    kernel = start_kernel("standin", {"TF_CPU_ALLOCATOR_USE_BFC": "true"})
    kernel.run(f"{kernel.import_cp}; keep = cp.empty(2**20, 'u1'); import tensorflow as tf")
    assert "TensorFlow" not in kernel.run("%gpumem").text
    kernel.run("from tensorflow.python.eager import context; assert not context.context()._initialized")
    # The CPU build has no GPU, so it is asked about the CPU. With the setting above, that has the same allocator.
    kernel.run("""
        visible, memory_info = tf.config.get_visible_devices, tf.config.experimental.get_memory_info
        tf.config.get_visible_devices = lambda kind: visible({'GPU': 'CPU'}[kind])
        tf.config.experimental.get_memory_info = lambda device: memory_info({'GPU:0': 'CPU:0'}[device])
        kept = tf.ones(2**24)
    """)
    assert kernel.mib("TensorFlow tensors") == 64
    assert "TF_FORCE_GPU_ALLOW_GROWTH=true" in kernel.shown
    report = kernel.measure("temporary = tf.ones(2**25)\ndel temporary")
    assert (report["peak_live_bytes"] >> 20, report["peak_live_method"]) == (1 + 64 + 128, "sampled")
