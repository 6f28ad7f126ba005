"""The note on real training code: what it says, what it must not say, and that following it works."""

import re
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="no PyTorch")

SET_UP = """
    from torch import nn
    import gpumagic._ipython.session as session
    notes, diagnose = [], session.diagnose
    session.diagnose = lambda *arguments: notes.append(diagnose(*arguments)) or notes[-1]
    if DEVICE == "cuda":
        TOTAL, WORKSPACES = cuda.mem_get_info()[1], 100
    else:
        TOTAL, WORKSPACES = tests.support.cpu_allocator.TOTAL_BYTES, 0
    def limit(mib):
        cuda.set_per_process_memory_fraction((mib + WORKSPACES) * 2**20 / TOTAL)
    class Net(nn.Module):
        def __init__(self, first=nn.Identity):
            super().__init__()
            self.stem, self.head = nn.Linear(16, 16), nn.Linear(16, 1)
            parts = lambda: [first(), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)]
            self.blocks = nn.ModuleList(nn.Sequential(*parts()) for _ in range(16))
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = x + block(x * 1)
            return self.head(x)
    net = Net().to(DEVICE)
    opt = torch.optim.SGD(net.parameters(), 0.01)
    def loss_of(rows=65536):
        return net(torch.ones(rows, 16, device=DEVICE)).square().mean()
    limit(250)
"""


@pytest.fixture
def kernel(training_kernel):
    training_kernel.run(SET_UP)
    return training_kernel


def note_of(kernel, cell):
    outcome = kernel.attempt(cell)
    assert "gpumagic could not" not in outcome.text, outcome.text
    return outcome.text[outcome.text.index("Out of memory on") :]


@pytest.mark.parametrize(
    ("before", "cell", "kind"),
    [
        ("", "loss_of().backward()", "checkpointing"),
        # The forward pass is in a helper, and a pretrained model comes in eval mode.
        ("net.eval();", "loss_of().backward()", "checkpointing"),
        ("net = Net(lambda: nn.LeakyReLU(inplace=True)).to(DEVICE)", "loss_of().backward()", "checkpointing"),
        ("opt = torch.optim.SGD(net.head.parameters(), 0.01)", "loss_of().backward()", "no_grad"),
        ("", "for _ in range(2): net.train(); loss_of(8).backward()\nnet.eval(); loss_of().item()", "no_grad"),
    ],
)
def test_the_first_remedy_makes_it_fit(kernel, before, cell, kind):
    kernel.run(before)
    note = note_of(kernel, cell)
    remedy = kernel.value("notes[0].to_dict()['remedies'][0]")
    assert (remedy["kind"], remedy["is_enough"]) == (kind, True), note
    assert not re.search(r"\.detach\(|Fragmentation|_wrapped_call_impl", note), note
    names = kernel.value("dir()")
    kernel.run(remedy["code"].replace('"cuda"', "DEVICE"))
    assert {"block", "module"}.isdisjoint(set(kernel.value("dir()")) - set(names))
    kernel.run(cell)


def test_what_an_earlier_model_keeps_is_not_extrapolated(kernel):
    kernel.run("first = Net().to(DEVICE)")
    assert "needs at least" in note_of(kernel, "net(first(torch.ones(24000, 16, device=DEVICE)).repeat(1, 16))")


def test_losses_that_are_summed_for_one_backward_pass_are_needed(kernel):
    note = note_of(kernel, "loss = 0\nfor _ in range(40): loss += loss_of(4096)\nloss.backward()")
    assert "detach" not in note
    kernel.run("del loss\n%gpureset")
    assert "total keeps" in note_of(kernel, "total = 0\nfor _ in range(40): total += loss_of(4096)")


def test_the_traceback_is_named_before_and_after_it_takes_another_cells_room(kernel):
    assert re.search(r"traceback holds \d+.* MiB", note_of(kernel, "loss_of().backward()"))
    kernel.run("import gpumagic._snapshot.search as search")
    kernel.run("by_the_heap, search._search_unreached = search._search_unreached, None")
    note = note_of(kernel, "loss_of(16384).backward()")
    assert "earlier error's traceback" in note, note
    kernel.run("search._search_unreached, search._old_errors_explain_all = by_the_heap, lambda _: False")
    assert "native" not in note_of(kernel, "loss_of(16000).backward()")
    kernel.run("%gpureset")
    kernel.run("loss_of(16384).backward()")


def test_an_optimiser_with_complex_weights_is_not_told_to_fuse(kernel):
    kernel.run("""
        weights = nn.ParameterList(torch.ones(1024, 1024, dtype=torch.cfloat, device=DEVICE) for _ in range(20))
        opt = torch.optim.AdamW(weights.parameters(), foreach=True)
        limit(0); cuda.set_per_process_memory_fraction(720 * 2**20 / TOTAL)
    """)
    note = note_of(kernel, "sum(weight.sum().real for weight in weights).backward(); opt.step()")
    assert ("foreach=False" in note, "fused" in note) == (True, False), note
    kernel.run("%gpureset")


def test_an_error_in_a_group_gets_its_note(shell):
    shown = shell.run("""
        import asyncio
        async def work(): mib(5000)
        async def main():
            async with asyncio.TaskGroup() as group: group.create_task(work())
        asyncio.run(main())
    """)
    assert type(shell.last_execution_result.error_in_exec) is ExceptionGroup
    assert re.search(r"Out of memory on .* it needs at least 4.88 GiB", shown), shown
