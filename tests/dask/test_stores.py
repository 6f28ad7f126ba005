"""Reading a worker's results must not unspill one, or change which would be spilled next."""

from types import SimpleNamespace

import pytest

pytest.importorskip("distributed")

from distributed.spill import SpillBuffer

from gpumagic._dask.worker.results import held_results


def results_in(store, keys):
    worker = SimpleNamespace(data=store, state=SimpleNamespace(tasks=dict.fromkeys(keys), actors={}))
    return {key: value for part in held_results(worker) for key, value in part.items()}


def test_dasks_own_store(tmp_path):
    store, values = SpillBuffer(str(tmp_path), target=2500), {key: bytearray(1000) for key in "abc"}
    store.update(values)
    assert store["b"] is values["b"]
    metrics = dict(store.cumulative_metrics)
    found = results_in(store, values)
    assert [key for key in sorted(values) if found.get(key) is values[key]] == ["b", "c"]
    assert (list(store.slow), list(store.fast.order)) == (["a"], ["c", "b"])
    assert store.cumulative_metrics == metrics


class OnDevice(bytearray):
    """dask-cuda takes whatever has this attribute for a GPU array."""

    __cuda_array_interface__ = None


def test_a_store_of_several_levels_as_dask_cudas_device_host_file(tmp_path):
    module = pytest.importorskip("dask_cuda.device_host_file")
    store = module.DeviceHostFile(str(tmp_path), device_memory_limit=2500, memory_limit=10**6)
    values = {**{key: OnDevice(1000) for key in "abc"}, "host": bytearray(8)}
    store.update(values)
    # Where it puts a cuDF frame, which spills itself.
    store.others["frame"] = values["frame"] = ["spills itself"]
    assert store["b"] is values["b"]
    found = results_in(store, values)
    assert isinstance(found["a"], module.DeviceSerialized)
    assert [key for key in values if found[key] is values[key]] == ["b", "c", "host", "frame"]
    assert (list(store.device_buffer.fast.order), list(store.host_buffer.fast.order)) == (["c", "b"], ["a", "host"])


def test_a_store_of_proxies_as_dask_cudas_proxify_host_file(tmp_path):
    module = pytest.importorskip("dask_cuda.proxify_host_file")
    store = module.ProxifyHostFile(str(tmp_path), device_memory_limit=2500, memory_limit=10**6, spill_on_demand=False)
    store.update({key: OnDevice(1000) for key in "abc"})

    def uses():
        return [(proxy._pxy_get().is_serialized(), proxy._pxy_get().last_access) for proxy, _ in store.store.values()]

    before = uses()
    assert [is_spilled for is_spilled, _ in before] == [True, False, False]
    found = results_in(store, "abc")
    assert [found[key] is store.store[key] for key in "abc"] == [True] * 3
    assert uses() == before
