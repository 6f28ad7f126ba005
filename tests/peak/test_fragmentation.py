"""The model of a pool, on its own and against real pools."""

from importlib.util import find_spec

import pytest

from benchmarks.fit import CASES
from gpumagic._libraries.protocol import PoolRules
from gpumagic._libraries.torch.allocator import POOL_RULES
from gpumagic._profile.fit.fragmentation import fragmentation
from tests.kernels import MIB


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


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("transformers"), reason="no transformers")
@pytest.mark.parametrize("name", ["GPT-2, checkpointed", "GPT-2, generating"])
def test_the_answer_of_fit_can_be_repeated_under_the_limit(torch_kernel, name):
    setup, cell = CASES[name]
    torch_kernel.run(f"{setup}\nn = 8")
    shown = torch_kernel.run(f"%%gpumem --fit n -o fit\n{cell}").text
    torch_kernel.run(f"n = fit.value\nfor _ in range(5): {cell}")
    assert "goes to fragmentation" in shown
    assert torch_kernel.value("torch.cuda.memory_stats()['num_ooms']") == 0
    assert torch_kernel.value("torch.cuda.max_memory_allocated()") > 0.7 * 4096 * MIB, shown
