"""%gpuoffload with PyTorch: on the GPU, and with CPU tensors under the stand-in driver."""

from importlib.util import find_spec

import pytest

from tests.conftest import REAL
from tests.moving.test_offload import offloaded

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="no PyTorch")

MODEL = """
    from torch import nn
    from torch.utils.checkpoint import checkpoint
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(2048, 256), nn.Linear(256, 2048, bias=False)
            self.head.weight = self.embed.weight
            self.lstm, self.norm = nn.LSTM(256, 256), nn.BatchNorm1d(256)
            self.block = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0)
        def forward(self, tokens):
            x = self.norm(self.lstm(self.embed(tokens))[0]).relu_()
            return self.head(checkpoint(self.block, x, use_reentrant=False)).log_softmax(1).mean()
    def build():
        torch.manual_seed(0)
        net = Net().to(DEVICE)
        return net, torch.optim.AdamW(net.parameters(), fused=True)
    def finish(loss):
        loss.backward(); opt.step(); opt.zero_grad(set_to_none=False)
    tokens = torch.arange(256, device=DEVICE)
    weights = lambda: [tensor.detach().cpu().clone() for tensor in net.state_dict().values()]
    is_same = lambda: all(map(torch.equal, weights(), expected))
    net, opt = build()
    for _ in range(4): finish(net(tokens))
    expected = weights()
    net, opt = build()
    finish(net(tokens))
"""


@pytest.fixture(params=["standin", REAL])
def kernel(request, start_kernel):
    kernel = start_kernel(request.param)
    if request.param == "real":
        kernel.run("import torch; DEVICE = 'cuda'")
    else:
        kernel.run(
            "import torch, tests.support.cpu_allocator; "
            "DEVICE = 'cpu'; tests.support.cpu_allocator.install_for_moving()"
        )
    return kernel


def test_training_goes_on_bit_identically(kernel):
    kernel.run(MODEL)
    address = kernel.value("net.embed.weight.data_ptr()")
    assert "Skipped" not in kernel.run("%gpuoffload opt").text
    assert (offloaded(kernel), kernel.value("net.embed.weight.data_ptr()")) == ({"opt": 14}, address)
    text = kernel.run("loss = net(tokens)\n%gpuoffload loss").text
    assert ("of loss to host RAM" in text, "Skipped" in text) == (True, False), text
    assert kernel.value("net.embed.weight.data_ptr()") == address
    assert "Skipped" not in kernel.run("%gpuoffload net tokens").text
    assert offloaded(kernel)["net"] == 14
    kernel.run("finish(loss); finish(net(tokens)); loss = net(tokens)")
    assert "Skipped" not in kernel.run("%gpuoffload --undo").text
    assert offloaded(kernel) == {}
    kernel.run("finish(loss); assert is_same() and net.head.weight is net.embed.weight")


def test_odd_tensors_follow(kernel):
    kernel.run("""
        import copy, io
        base = torch.arange(2**20, device=DEVICE).to(torch.complex64) * 1j
        with torch.inference_mode(): frozen = torch.ones(999, device=DEVICE)
        odd = [base[3::2], base.conj(), base.detach(), frozen]
        odd += [base.real[:9].to_sparse(), torch.eye(9, device=DEVICE).to_sparse_csr()]
        before = [tensor.to_dense().cpu().clone() for tensor in odd]
    """)
    assert "Skipped" not in kernel.run("%gpuoffload odd").text
    kernel.run("""
        assert all(torch.equal(tensor.to_dense().cpu(), old) for tensor, old in zip(odd, before))
        file = io.BytesIO()
        torch.save(base, file)
        file.seek(0)
        assert torch.equal(torch.load(file), copy.deepcopy(base))
        base += 1; assert odd[0][0].item() == 1 + 3j
        base.untyped_storage().resize_(2**24); assert odd[0][0].item() == 1 + 3j
    """)
    assert sum(offloaded(kernel).values()) == 0


def test_exports_are_skipped(kernel):
    kernel.run("x = torch.ones(2**20, device=DEVICE, requires_grad=True); loss = (x * x).sum()")
    for export in (
        "torch.utils.dlpack.to_dlpack(x.detach())",
        "x.detach()[5:].__dlpack__()",
        "torch.from_dlpack(x.data)",
    ):
        kernel.run(f"other = {export}")
        assert "Skipped 4 MiB of x" in kernel.run("%gpuoffload x").text, export
    assert "Offloaded 4 MiB of x" in kernel.run("del other\n%gpuoffload x").text
    kernel.run("other = torch.from_dlpack(x.detach())")
    assert "Skipped 4 MiB of x" in kernel.run("%gpuoffload --undo").text
    kernel.run("loss.backward(); assert other.sum().item() * 2 == x.grad.sum().item() == 2**21")


def test_only_work_on_the_gpu_is_noticed_before_it_runs():
    import torch

    from gpumagic._libraries.torch.threads import before_gpu_use

    with before_gpu_use(torch, lambda: 1 / 0):
        torch.UntypedStorage(8).copy_(torch.ones(2).untyped_storage())
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        with pytest.raises(ZeroDivisionError):
            torch.ops.aten.empty([2], device=torch.device("cuda"))


def test_a_new_optimisers_state_is_awaited(kernel):
    kernel.run("opt = torch.optim.AdamW(torch.nn.Linear(8, 8, device=DEVICE).parameters())")
    assert "goes to host RAM as it is made" in kernel.run("%gpuoffload opt").text


@pytest.mark.parametrize(
    "patch", ["torch._C, '_storage_Use_Count', lambda _: 2", "torch._C, '_storage_Use_Count', lambda _: 9"]
)
def test_counts_that_mean_something_else_are_refused(kernel, patch):
    kernel.run(f"from unittest import mock; x = torch.ones(2**20, device=DEVICE); mock.patch.object({patch}).start();")
    outcome = kernel.attempt("%gpuoffload x")
    assert (outcome.error, "does not count the users of a tensor" in outcome.text) == ("Refused", True), outcome.text


def test_nothing_moves_beside_a_graph_of_cudas_bindings(kernel):
    kernel.run("from cuda.bindings import driver; a, graphs = torch.ones(2**20, device=DEVICE), {1: driver.CUgraph()}")
    assert "a live CUDA graph may use" in kernel.run("%gpuoffload a").text
    assert "Offloaded 4 MiB" in kernel.run("del graphs\n%gpuoffload a").text


def test_a_view_whose_node_pytorch_refuses_to_give_breaks_nothing(kernel):
    kernel.run("""
        weight, n = torch.ones(2**19, dtype=torch.cfloat, device=DEVICE, requires_grad=True), 1
        with torch.no_grad(): view = torch.view_as_real(weight).add_(1)
        [view]
    """)
    for command in ("%gpumem why view", "%gpureset", "%gpuoffload --all", "%gpureset --compact", "%gpureset view"):
        kernel.run(command)
    assert kernel.value("weight[-1].imag.item()") == 1
