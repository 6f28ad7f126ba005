"""The model of a pool, on its own and against real pools."""

from importlib.util import find_spec

import pytest

from benchmarks.fit import CASES
from gpumagic._libraries.readings import Layout, PoolRules, Segment
from gpumagic._libraries.torch.allocator import POOL_RULES
from gpumagic._profile.fit.fragmentation import fragmentation, lasting_gaps
from tests.support.kernels import MIB


def changes(text):
    """`a+8` allocates 8 MiB, and `a-8` frees them."""
    return [(word[0], int(float(word[1:]) * MIB)) for word in text.split()]


@pytest.mark.parametrize(
    ("text", "rules", "mib"),
    [
        ("a+100 a-100 b+200 b-200 c+300", PoolRules(), 0),  # free segments go back
        ("a+300 a-300 b+100 c+100 d+100 b-100 d-100 c-100 e+300", PoolRules(), 0),  # neighbours are joined
        ("a+300 a-300 b+1 c+300", PoolRules(), 299),
        ("a+300 a-300 b+1 c+300", POOL_RULES, 0),  # PyTorch keeps small tensors apart
        ("a+300 a-300 b+2 c+300", POOL_RULES, 278),
        ("a+100 b+300 a-100 b-300 c+1 d+300 e+99", PoolRules(), 0),  # the smallest block that fits is taken
        ("", POOL_RULES, 0),
    ],
)
def test_what_a_pool_needs_beyond_the_peak(text, rules, mib):
    assert fragmentation(changes(text), rules) / MIB == pytest.approx(mib, abs=3)


def test_the_gaps_beside_older_arrays_are_used_but_not_those_beside_what_the_run_has_kept():
    layout = Layout([0, 40 * MIB], [10 * MIB] * 2, [Segment(at * MIB, 40 * MIB, 10 * MIB) for at in (0, 40)])
    run = changes("a+300 a-300 b+25 c+25 d+300")
    needs = [fragmentation(run, PoolRules(), lasting_gaps(layout, kept)) / MIB for kept in ((), {0})]
    assert needs == pytest.approx([0, 250], abs=3)


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("transformers"), reason="no transformers")
@pytest.mark.parametrize("name", ["GPT-2, checkpointed", "GPT-2, generating"])
def test_the_answer_of_fit_can_be_repeated_under_the_limit(torch_kernel, name):
    setup, cell = CASES[name]
    torch_kernel.run(f"n, is_limited = 8, True\n{setup}")
    shown = torch_kernel.run(f"%%gpumem --fit n -o fit\n{cell}").text
    torch_kernel.run(f"n = fit.value\nfor _ in range(5): {cell}")
    assert "to fragmentation" in shown
    assert torch_kernel.value("torch.cuda.memory_stats()['num_ooms']") == 0
    assert torch_kernel.value("torch.cuda.max_memory_allocated()") > 0.7 * 4096 * MIB, shown
