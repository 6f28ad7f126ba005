"""Reading a worker's results must not unspill one, or change which would be spilled next."""

from types import SimpleNamespace

import pytest

pytest.importorskip("distributed")

import zict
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


class Untouchable(zict.common.ZictBase):
    def _fail(self, *_):
        raise AssertionError("the store was asked")

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = __contains__ = _fail


def test_a_store_of_several_levels_as_dask_cudas_device_host_file():
    store, loads = Untouchable(), []
    store.host_func, store.device_func, store.others = {}, {}, {"frame": ["spills itself"]}
    to_host = zict.Func(lambda value: ("serialised",), loads.append, store.host_func)
    store.device_buffer = zict.Buffer(store.device_func, to_host, 2)
    store.device_buffer.update({key: [key] for key in "abc"})
    found = results_in(store, [*"abc", "frame"])
    assert found == {"a": ("serialised",), "b": ["b"], "c": ["c"], "frame": ["spills itself"]}
    assert (loads, list(store.device_buffer.fast.order)) == ([], ["b", "c"])


def test_a_store_of_proxies_as_dask_cudas_proxify_host_file():
    class Proxy:
        def __getattribute__(self, name):
            raise AssertionError("the proxy was unspilled")

    store = Untouchable()
    store.store = {"a": (Proxy(), False)}
    assert results_in(store, "a")["a"] is store.store["a"]
