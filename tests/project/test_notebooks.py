"""Each notebook shows what its text says that it will: when it is run, and in the outputs that it has."""

import os
import re
import shutil
import sysconfig
from importlib.util import find_spec

import nbformat
import pytest

from gpumagic._cli.demo import copy_tour, name_of_copy
from tests.support.kernels import ROOT

# What the outputs must show, in this order.
STORIES = {
    "tour": [
        r"\+64 MiB +edges.*\n.*\+32 MiB +tiles",
        r"mask \+16 MiB",
        r"OutOfMemoryError",
        r"in use .*\n +256 MiB +last traceback +activations in train.*\n +192 MiB +Out\[\d+\]",
        r"gave back .*\n +256 MiB +last traceback +activations in train.*\n +192 MiB +Out\[\d+\]",
        r"\(1.0, \(4096, 4096\)\)",
        r"Peak .* in average\(\)",
        r"320 MiB .* frames.append",
        r"Spilling is on",
        r"spilled to host RAM. The cell needed .*, and had 512 MiB",
        r"Spilling is off",
        r"Offloaded 128 MiB of",
        r"1.0",
        r"Parked, and left .* → 0 Bytes",
        r"Resumed on",
        r"\(1.0, \(4096, 4096\)\)",
    ],
    "stopped-process": [
        r"Child processes .*\n.*train\.py .* started by script",
        r"2\.\d+ GiB .* STOPPED, .*train\.py; end it with kill -9",
        r"used(?![\s\S]*train\.py)",
    ],
    "host-ram": [
        r"Host RAM .* \(\+[\d.]+ MiB\)",
        r"pinned 1.00 GiB",
        r"gave back 1.00 GiB of pinned host RAM",
        r"steady\nHost RAM: grows 16[.\d]* MiB per run",
        r"steady\nHost RAM: steady",
    ],
    "context-cost": [
        r"\+10 MiB +x.*\n +\+\d{3} MiB +outside the pools",
        r"gave back 10 MiB",
        r"\(\+10 MiB\)",
        r"→ 0 Bytes",
        r"Parked",
        r"\[0 2 4 6 8\]",
    ],
    "kernel-memory": [
        r"\+[\d.]+ [MG]iB +per-thread stack",
        r"gave back .*\n +[\d.]+ [MG]iB +per-thread stack",
        r"self-test passed",
        r"\[0. 1. 2. 3.\]\n\[0. 2. 4. 6.\]",
    ],
    "native-leak": [
        r"grows 16 MiB per run, outside the pools",
        r"16 MiB +line 3 +1 allocation, not freed: blur\(image\)",
        r"libblur.so may use CUDA",
        r"176 MiB +native allocations",
        r"\[0.00048828 ",
    ],
    "fine-tuning": [
        r"OutOfMemoryError",
        r"it needs about .*\nThe activations do not fit.*\n +fits in about .* model.gradient_checkpointing_enable",
        r"gave back [\d.]+ GiB",
        r"Peak [\d.]+ GiB",
        r"full in step 20, and up to [\d.]+ [MG]iB spilled to host RAM",
        r"batch_size = \d+ fits",
        r"5 steps with a batch size of \d+",
    ],
    "offloading": [
        r"OutOfMemoryError",
        r"%gpuoffload optimiser: same results",
        r"Offloaded 1.50 GiB of optimiser",
        r"2.00 GiB +embeddings[\s\S]*Offloaded to host RAM · 1.50 GiB",
        r"cuda:0",
        r"Brought back 1.50 GiB of optimiser",
    ],
    "pytorch-out-of-memory": [
        r"OutOfMemoryError",
        r"in use .*\n +[\d.]+ GiB +last traceback",
        r"gave back [\d.]+ GiB",
        r"11 steps, loss \d",
    ],
}


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def fails_on_purpose(cell):
    return "raises-exception" in cell.metadata.get("tags", ())


def run(kernel, path):
    shown = ""
    for cell in code_cells(path):
        outcome = kernel.attempt(cell.source)
        assert bool(outcome.error) == fails_on_purpose(cell), outcome.text
        shown += f"{outcome.text}{outcome.result or ''}\n"
    return shown


def check_story(name, shown):
    assert "gpumagic could not" not in shown
    rest = shown.replace("\r", "")
    for pattern in STORIES[name]:
        found = re.search(pattern, rest)
        assert found, f"{pattern}\n{rest}"
        rest = rest[found.end() :]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.whole_gpu] * ("out-of-memory" in name)) for name in STORIES]
)
def test_on_a_real_gpu(start_kernel, name):
    if name == "native-leak" and not shutil.which("nvcc"):
        pytest.skip("no nvcc")
    if name == "fine-tuning" and not find_spec("transformers"):
        pytest.skip("no transformers")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    check_story(name, run(start_kernel("real", {"PATH": path}, load=False), ROOT / f"notebooks/{name}.ipynb"))


def test_the_demos_copy_of_the_tour(start_kernel, tmp_path):
    copy_tour(tmp_path, simulated=True)
    copy = tmp_path / name_of_copy(simulated=True)
    assert not any(cell.outputs for cell in code_cells(copy))
    shown = run(start_kernel("simulated", load=False), copy)
    check_story("tour", shown)
    assert "simulated" in shown


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_stored_outputs(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    shown = "\n".join(
        output.get("text") or output.get("data", {}).get("text/plain") or "\n".join(output.get("traceback", ()))
        for output in outputs
    )
    check_story(path.stem, shown)
    assert "NVIDIA" in shown
    assert not re.search(r"simulated|Stand-in|site-packages|/tmp/", shown)
