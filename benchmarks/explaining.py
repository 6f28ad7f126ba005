"""How long explaining and resetting take after training a transformers model, beside one `gc.collect()`.

Needs a GPU, PyTorch and transformers. Run it as `python -m benchmarks.explaining`.
"""

import statistics
import time
from typing import Any

from benchmarks.timing import describe_machine, kernel, seconds
from benchmarks.workloads import TRAINING

RUNS = 3
SETUP = """
import gc
def fail(size):
    with model.lm_head.register_forward_hook(lambda *_: torch.empty(size, device="cuda")):
        model(tokens, labels=tokens)
"""
ERROR = "fail(-1)"
OUT_OF_MEMORY = "fail(2**40)"
# What to run before each run, and what to time.
CASES = [
    ("pass", "%gpumem"),
    ("pass", "%gpumem why model"),
    ("pass", "%gpumem why model.lm_head.weight"),
    ("pass", "%gpumem why output.logits"),
    ("big = torch.ones(2**26, device='cuda')", "%gpureset big"),
    (ERROR, "%gpureset"),
    (f"%gpureset\n{ERROR}", "%gpumem why last traceback"),
]
# These search the modules, so one run has to do.
SEARCHES = [
    ("import json; json.kept = [output.logits, output.logits + 1]", "%gpumem why output.logits"),
    ("pass", "%gpumem"),
]


def _failing(client: Any, source: str) -> float:
    started = time.perf_counter()
    client.execute_interactive(source, output_hook=lambda _: None, timeout=120, stop_on_error=False)
    return time.perf_counter() - started


def _times(client: Any, setup: str, source: str, runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        _failing(client, setup)
        times.append(seconds(client, source))
    return times


def _note_times(client: Any, errors: int) -> list[float]:
    """Times what the note adds to the last of some errors in a row. Printing a traceback takes time of its own."""
    times = []
    for explains in (False, *[True] * RUNS):
        seconds(client, f"%gpureset\n%config GpuMagics.explain_oom = {explains}")
        for _ in range(errors - 1):
            _failing(client, ERROR)
        times.append(_failing(client, OUT_OF_MEMORY))
    return [took - times[0] for took in times[1:]]


def main() -> None:
    print(describe_machine(), end="\n\n")
    print("| | after | first run | median | in collections |\n| --- | --- | --- | --- | --- |")
    with kernel(*TRAINING, SETUP, "%load_ext gpumagic") as client:
        collection = statistics.median(_times(client, "pass", "gc.collect();", RUNS))

        def show(what: str, after: str, times: list[float]) -> None:
            median = statistics.median(times)
            figures = f"{times[0] * 1000:.0f} ms | {median * 1000:.0f} ms | {median / collection:.1f}"
            print(f"| {what} | {after} | {figures} |", flush=True)

        show("`gc.collect()`", "", [collection])
        for setup, source in CASES:
            show(f"`{source}`", f"`{setup.splitlines()[-1]}`", _times(client, setup, source, RUNS))
        show("the out-of-memory note", "a reset", _note_times(client, 1))
        show("the out-of-memory note", "another error", _note_times(client, 2))
        seconds(client, "%gpureset")
        for setup, source in SEARCHES:
            show(f"`{source}`", f"`{setup}`", _times(client, setup, source, 1))


if __name__ == "__main__":
    main()
