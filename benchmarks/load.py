"""gpumagic in a heavy kernel: very many arrays, large host data, 10,000 cells, and the time to load.

Needs a GPU, CuPy, PyTorch and pandas. Run it as `python -m benchmarks.load`, or with `--stand-in` for no GPU.
"""

import argparse
import compileall
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.timing import describe_machine, kernel, seconds, value

ROOT = Path(__file__).parent.parent
MIB = 2**20
FEW = 100_000
MANY = 1_000_000
CELLS = 10_000
HOST_DATA = {
    "none": "data = None",
    "a list of 10 million numbers": "data = list(range(10**7))",
    "a dict of a million keys": "data = {str(n): n for n in range(10**6)}",
    "a list of 200,000 records": "data = [{'id': n, 'tags': [n]} for n in range(200_000)]",
    "a DataFrame of 2 million rows": """
import numpy, pandas
data = pandas.DataFrame(numpy.ones((2 * 10**6, 20)))
data["label"] = pandas.Series(list(map(str, range(len(data)))), dtype=object)
""",
    "nesting 200,000 deep": "data = None\nfor _ in range(200_000): data = [data]",
}
ALLOCATING = "kept.append(cp.empty(2**20, 'u1'))"
# Naming a variable makes tracking walk it again, and a closure makes it search.
HOST_CELLS = {
    "idle": "pass",
    "allocating": ALLOCATING,
    "allocating, names the data": f"{ALLOCATING}; data;",
    "the same, into a closure": "hide(cp.empty(2**20, 'u1')); data;",
}
HOST_SETUP = """
kept = [cp.empty(2**10) for _ in range(100)]
def hiding():
    hidden = []
    return lambda array: hidden.append(array)
"""
TIMED_LOAD = """
from time import perf_counter
started = perf_counter()
%load_ext gpumagic
loaded = perf_counter()
%gpumem -q
took = loaded - started, perf_counter() - loaded
"""


@dataclass(frozen=True)
class Bench:
    environment: Mapping[str, str]
    has_gpu: bool

    def kernel(self, *cells: str) -> AbstractContextManager[Any]:
        return kernel(*cells, environment=self.environment)

    @property
    def import_cupy(self) -> str:
        return f"import {'' if self.has_gpu else 'tests.support.standin.cupy_stubs, '}cupy as cp"


def table(headings: Sequence[str], rows: Iterator[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def timed(client: Any, source: str, runs: int) -> float:
    return median(seconds(client, source) for _ in range(runs))


def loading(bench: Bench) -> str:
    # As pip does when it installs.
    compileall.compile_dir(ROOT / "gpumagic", quiet=1)
    times = []
    for _ in range(5):
        with bench.kernel(TIMED_LOAD) as client:
            times.append(value(client, "took"))
    load, first = (median(column) * 1000 for column in zip(*times, strict=True))
    return f"`%load_ext gpumagic` takes {load:.0f} ms, and the first `%gpumem` after it {first:.0f} ms."


def _report_times(client: Any, make: str, count: int) -> list[float]:
    seconds(client, f"arrays += [{make} for _ in range({count} - len(arrays))]")
    cells = {"%gpumem": 1, "%gpumem -o snapshot": 5, f"%%gpumem\narrays[0] = {make}": 5}
    times = [timed(client, cell, runs) for cell, runs in cells.items()]
    row = value(client, "snapshot.to_dict()['gpus'][0]['rows'][0]")
    assert (row["name"], row["size_bytes"]) == ("arrays", count * 512), row
    return times


def many_arrays(bench: Bench) -> str:
    make = "cp.empty(16, 'u1')"
    cases = {"CuPy, cut from one block": (f"{bench.import_cupy}; cp.empty(2**30, 'u1').size", make, (FEW, MANY))}
    if bench.has_gpu:
        cases["CuPy, each from the driver"] = (bench.import_cupy, make, (FEW,))
        cases["PyTorch"] = ("import torch", "torch.empty(4, device='cuda')", (FEW, MANY))

    def rows() -> Iterator[Sequence[str]]:
        for name, (setup, source, counts) in cases.items():
            with bench.kernel(setup, f"arrays = [{source}]", "%load_ext gpumagic", "%%gpumem\n%gpumem") as client:
                few, *more = (_report_times(client, source, count) for count in counts)
            yield name, f"{FEW:,}", *(f"{time:.2f} s" for time in few)
            for many in more:
                yield name, f"{MANY:,}", *(f"{a:.2f} s ({a / b:.1f}×)" for a, b in zip(many, few, strict=True))

    return table(["arrays", "count", "first `%gpumem`", "`%gpumem`", "`%%gpumem`"], rows())


def _added_by_tracking(client: Any, source: str) -> float:
    runs = 15 if source == "pass" else 3
    added = []
    for _ in range(3):
        plain = timed(client, source, runs)
        for setup in ("%gpumem on", "pass"):
            seconds(client, setup)
        added.append(timed(client, source, runs) - plain)
        seconds(client, "%gpumem off")
    return median(added)


def host_data(bench: Bench) -> str:
    def rows() -> Iterator[Sequence[str]]:
        with bench.kernel(bench.import_cupy, HOST_SETUP, "%load_ext gpumagic", "%%gpumem\npass") as client:
            for name, setup in HOST_DATA.items():
                seconds(client, f"hide = hiding()\n{setup}")
                measured = timed(client, f"%%gpumem\n{ALLOCATING}", 3) - timed(client, ALLOCATING, 3)
                added = [*(_added_by_tracking(client, source) for source in HOST_CELLS.values()), measured]
                yield name, *(f"{time * 1000:+.1f} ms" for time in added)

    return table(["host data", *HOST_CELLS, "`%%gpumem`, allocating"], rows())


def shared_arrays(bench: Bench) -> str:
    setup = "arrays = [cp.empty(16, 'u1') for _ in range(2000)]\nfor n in range(200): globals()[f'list{n}'] = [*arrays]"
    cells = {"idle": "pass", "allocating": ALLOCATING, "allocating, names a list": f"{ALLOCATING}; list1;"}
    with bench.kernel(bench.import_cupy, HOST_SETUP, setup, "%load_ext gpumagic") as client:
        added = [f"{_added_by_tracking(client, source) * 1000:+.1f} ms" for source in cells.values()]
    return table(["under `%gpumem on`", *cells], iter([("200 lists that share 2,000 arrays", *added)]))


def _growth(bench: Bench, switch: str, header: str) -> tuple[int, int]:
    """Runs many cells, and gives the growth in resident bytes, and how many objects that they dropped are alive."""
    setup = "import gc, os, weakref\nclass Box: pass\nboxes = weakref.WeakSet()\ngc.disable()"
    cell = f"{header}box = Box(); boxes.add(box); box.array = cp.empty({{}} % 7 * 2**16 + 1, 'u1')"
    with bench.kernel(bench.import_cupy, setup, switch, *map(cell.format, range(10))) as client:
        # With the collector off, even a cycle of ours would keep a box.
        alive = value(client, "[len(boxes) - 1, gc.enable(), gc.collect()][0]")
        process = psutil.Process(value(client, "os.getpid()"))
        before = process.memory_info().rss
        for number in range(CELLS):
            seconds(client, cell.format(number))
        return process.memory_info().rss - before, alive + value(client, "len(boxes) - 1")


def many_cells(bench: Bench) -> str:
    ways = {
        "plain kernel": ("pass", ""),
        "`%gpumem on`": ("%load_ext gpumagic\n%gpumem on", ""),
        "`%%gpumem`": ("%load_ext gpumagic", "%%gpumem\n"),
    }
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda way: _growth(bench, *way), ways.values()))
    rows = (
        (name, f"{growth / MIB:.1f} MiB", f"{(growth - results[0][0]) / MIB:+.1f} MiB", str(alive))
        for name, (growth, alive) in zip(ways, results, strict=True)
    )
    return table([f"{CELLS:,} cells", "growth", "beyond the plain kernel", "dropped objects alive"], rows)


PARTS = {"loading": loading, "host": host_data, "shared": shared_arrays, "arrays": many_arrays, "cells": many_cells}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="use the stand-in driver of the tests")
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; can be repeated")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gm") as name:
        folder = Path(name)
        environment = {"IPYTHONDIR": name, "PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])}
        if flags.stand_in:
            from tests.support import standin

            environment |= standin.StandIn(standin.build(folder), folder / "nvidia").environment
        machine = f"stand-in GPU, Python {platform.python_version()}" if flags.stand_in else describe_machine()
        print(f"{machine}, {os.cpu_count()} cores")
        for part in flags.only or PARTS:
            print(f"\n{PARTS[part](Bench(environment, not flags.stand_in))}", flush=True)


if __name__ == "__main__":
    main()
