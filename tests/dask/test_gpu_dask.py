"""Two Dask workers with CuPy on a real GPU, checked against NVML from outside."""

from importlib.util import find_spec

import pytest

from tests.support.clusters import ENVIRONMENT, Notebook, named, shares, states
from tests.support.kernels import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("distributed"), reason="needs the dask extra")]

# Eight chunks of 64 MiB, each filled with its own number.
PERSIST = """
import cupy, dask.array as da
def fill(block_id=None):
    return cupy.full(16 * MIB, block_id[0], "i4")
def sums():
    chunks = distributed.futures_of(x)
    places = client.who_has(chunks)
    return [on(places[chunk.key][0], lambda values: int(values.sum()), chunk).result() for chunk in chunks]
x = da.map_blocks(fill, chunks=((16 * MIB,) * 8,), dtype="i4", meta=cupy.empty(0, "i4")).persist()
wait(x); None
"""


@pytest.fixture
def notebook(start_kernel):
    notebook = Notebook(start_kernel("real", ENVIRONMENT))
    # Each worker gets its context now, however the chunks fall.
    notebook.run("on(0, waste, 1); on(1, waste, 1); gpumagic.reset(client=client); None")
    return notebook


def test_a_persisted_array_agrees_with_nvml(notebook):
    report = notebook.measure(PERSIST)
    assert states(report) == ["ok", "ok"]
    assert named(report["changes"])["x"]["delta_bytes"] == 512 * MIB
    assert shares(report, "process_bytes") == notebook.process_bytes()
    assert sum(shares(report, "peak_live_bytes")) == 512 * MIB
    snapshot, outside = notebook.snapshot(), notebook.process_bytes()
    print(notebook.shown)
    rows = named(snapshot["rows"])
    assert shares(snapshot, "process_bytes") == outside
    assert sum(row["size_bytes"] for row in rows.values()) == snapshot["usage"]["process_bytes"] == sum(outside)
    assert (rows["x"]["size_bytes"], rows["x"]["prefixes"]) == (512 * MIB, ["fill"])


def test_a_reset_frees_the_caches_and_leaves_the_array_intact(notebook):
    notebook.run(PERSIST)
    notebook.run("on(0, waste, 256); on(1, waste, 512); None")
    before = notebook.process_bytes()
    report = notebook.reset()
    print(notebook.shown)
    freed = [old - new for old, new in zip(before, notebook.process_bytes(), strict=True)]
    assert shares(report, "freed_bytes") == freed
    assert freed == pytest.approx([256 * MIB, 512 * MIB], abs=8 * MIB)
    assert named(report["still_held"])["x"]["size_bytes"] == 512 * MIB
    assert sorted(notebook.value("sums()")) == [number * 16 * MIB for number in range(8)]


def test_fft_plans_on_task_threads_go_except_beside_a_running_task(notebook):
    notebook.run("""
        def transform():
            import cupy
            return float(cupy.fft.fft(cupy.ones((8, 1000003), "c8"))[0, 0].real)
        on(0, transform); on(1, transform); None
    """)
    plans = named(notebook.snapshot()["rows"])["CuPy FFT plans"]
    assert [item["size_bytes"] > 64 * MIB for item in plans["items"]] == [True, True]
    notebook.run("task = hold(1)")
    report = notebook.reset()
    print(notebook.shown)
    assert named(report["steps"])["CuPy FFT plans"]["freed_bytes"] >= plans["size_bytes"] // 2
    assert [skip["workers"] for skip in report["skipped"] if skip["kind"] == "busy"] == [["1"]]
    # Even the busy worker gives back the cache of one of the transform's arrays.
    assert min(shares(report, "freed_bytes")) >= 8 * 1000003 * 8
    assert shares(report, "live_bytes")[1] >= plans["size_bytes"] // 2
    assert notebook.value("(go_on.set(), task.result())[1]") == "done"
    assert notebook.reset()["usage"]["live_bytes"] < MIB
    assert notebook.value("on(1, transform).result()") == pytest.approx(1000003, rel=1e-3)
