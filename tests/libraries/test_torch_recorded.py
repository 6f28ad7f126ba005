"""PyTorch's snapshots and history as a real GPU gave them, so that reading them is tested without one.

The files in `recorded` are from PyTorch 2.11 on an H200, with and without expandable segments, after this code:

    mib(256); pins = mib(4); small = mib(0.25); whole = mib(64); mib(40)
    w = torch.ones(256, 256, device="cuda", requires_grad=True)
    def step(): (w @ w).tanh().sum().backward()
    step()
"""

import json
from itertools import accumulate
from types import SimpleNamespace

import pytest

from gpumagic._libraries.torch.allocator import InHostRam, read_pool
from gpumagic._libraries.torch.history import events_in
from tests.support.kernels import MIB, ROOT


@pytest.fixture(params=["plain", "expandable"])
def recorded(request):
    return json.loads((ROOT / f"tests/support/recorded/{request.param}.json").read_text())


def test_the_layout_agrees_with_the_counters_and_with_emptying_the_cache(recorded, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    cuda = SimpleNamespace(
        get_allocator_backend=lambda: "native",
        memory_stats_as_nested_dict=lambda _: recorded["statistics"],
        memory_snapshot=lambda: recorded["segments"],
        empty_cache=None,
    )
    pool = read_pool(SimpleNamespace(cuda=cuda), 0, InHostRam())
    layout, arrays = pool.layout(), dict(recorded["arrays"].values())
    blocks = dict(zip(layout.addresses, layout.sizes, strict=True))
    assert arrays.items() <= blocks.items()
    assert [blocks[address] for group in layout.workspaces for address in group] == [32 * MIB] * 2
    assert sum(layout.sizes) == sum(segment.live_bytes for segment in layout.segments) == pool.live_bytes
    assert sum(segment.size for segment in layout.segments) == recorded["reserved_after_empty_cache"]


def test_the_history_replays_to_the_counters(recorded):
    times, addresses, deltas, stacks = map(list, zip(*events_in(recorded["trace"], tuple), strict=True))
    levels, counters = list(accumulate(deltas)), recorded["statistics"]["allocated_bytes"]["all"]
    assert (max(levels), levels[-1], times) == (counters["peak"], counters["current"], sorted(times))
    made = {address: stack for address, delta, stack in zip(addresses, deltas, stacks, strict=True) if delta > 0}
    functions = {name: [frame[2] for frame in made[address]] for name, (address, _) in recorded["arrays"].items()}
    # Autograd's thread has no Python stack.
    assert (functions["pins"], functions["w"], functions["grad"]) == (["mib", "<module>"], ["<module>"], [])
