"""How long it takes to report on a Dask cluster of 2 and of 16 worker processes, which share one GPU.

Run it as `python -m benchmarks.dask_report`. That needs CuPy and about 10 GiB of GPU memory, mostly for the
16 contexts. With `--simulate` it needs no GPU.
"""

import argparse
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import distributed

import gpumagic

RUNS = 7
RESULTS_PER_WORKER = 100
RESULT_BYTES = 2**18


def make_result(_: int) -> Any:
    arrays = import_module("gpumagic._simulator.arrays" if os.environ.get("GPUMAGIC_SIMULATE") else "cupy")
    return arrays.empty(RESULT_BYTES, "u1")


def milliseconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def measure_nothing(client: distributed.Client) -> None:
    with gpumagic.measure(client=client) as measured:
        pass
    assert all(worker.state == "ok" for worker in measured.report.workers), measured.report


def time_cluster(count: int) -> tuple[str, list[float]]:
    global results
    options = {"n_workers": count, "threads_per_worker": 1, "dashboard_address": None, "memory_limit": "4GiB"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        results = [
            client.submit(make_result, number, workers=[number % count]) for number in range(count * RESULTS_PER_WORKER)
        ]
        distributed.wait(results)
        # The first also imports gpumagic on each worker.
        figures = [milliseconds(lambda: gpumagic.snapshot(client=client))]
        actions = (
            lambda: client.run(lambda: None),
            lambda: gpumagic.snapshot(client=client).to_html(),
            lambda: measure_nothing(client),
            lambda: gpumagic.reset(client=client).to_html(),
        )
        figures += [statistics.median(milliseconds(action) for _ in range(RUNS)) for action in actions]
        snapshot = gpumagic.snapshot(client=client)
        assert (snapshot.rows[0].name, snapshot.rows[0].size_bytes) == ("results", len(results) * RESULT_BYTES), (
            snapshot
        )
        results = []
    return snapshot.hosts[0].gpus[0].gpu.name, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="use the simulated GPU")
    with tempfile.TemporaryDirectory() as folder:
        simulate = parser.parse_args().simulate
        if simulate:
            os.environ["GPUMAGIC_SIMULATE"] = folder
        timings = {count: time_cluster(count) for count in (2, 16)}
    card = "simulated GPU" if simulate else timings[2][0]
    print(
        f"{card}, {os.cpu_count()} cores, Python {platform.python_version()}, distributed {distributed.__version__}\n"
    )
    print("| workers | first snapshot | an empty `client.run` | snapshot | an empty measured block | reset |")
    print("| --- " * 6 + "|")
    for count, (_, figures) in timings.items():
        print(f"| {count} | {' | '.join(f'{figure:,.0f} ms' for figure in figures)} |")


if __name__ == "__main__":
    main()
