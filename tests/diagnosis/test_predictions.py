"""Each remedy of --peak is applied, and the peak that it predicted is held against the one that is then measured."""

import re
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="no PyTorch")

COMMON = """
    from torch import nn
    import torch.nn.functional as F
    torch.manual_seed(0)
    # The workspaces of a real GPU would hide the error of a prediction for a small model.
    SCALE = 8 if DEVICE == "cuda" else 1
    def train(loss, opt):
        loss.backward(); opt.step(); opt.zero_grad()
"""
OWN_TRANSFORMER = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)
            self.mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        def attention(self, q, k, v):
            return (q @ k.mT / 4).softmax(-1) @ v
        def forward(self, x):
            q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            x = x + self.out(self.attention(q, k, v).transpose(1, 2).flatten(2))
            return x + self.mlp(x)
    net = nn.Sequential(*(Block() for _ in range(8))).to(DEVICE)
    opt = torch.optim.AdamW(net.parameters())
    x = torch.randn(8 * SCALE, 256, 64, device=DEVICE)
"""
MLP = """
    net = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(128, 128), nn.GELU()))).to(DEVICE)
    opt = torch.optim.SGD(net.parameters(), 0.01)
    x = torch.randn(8192 * SCALE, 128, device=DEVICE)
"""
WIDE = """
    net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6 * SCALE))).to(DEVICE)
    opt = torch.optim.AdamW(net.parameters(), foreach=True)
    x = torch.randn(1, 1024, device=DEVICE)
"""
LLAMA = """
    import transformers
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=128, intermediate_size=512, num_hidden_layers=6, num_attention_heads=2,
        use_cache=False, attn_implementation=ATTENTION)
    net = transformers.LlamaForCausalLM(config).to(DEVICE, DTYPE)
    opt = torch.optim.AdamW(net.parameters())
    x = torch.randint(1000, (2 * SCALE, 512), device=DEVICE)
"""
VISION = """
    import torchvision
    net = torchvision.models.{}.to(DEVICE)
    opt = torch.optim.SGD(net.parameters(), 0.01)
    x = torch.randn(8 * SCALE, 3, 128, 128, device=DEVICE)
"""
VIT = "VisionTransformer(128, 8, 8, 4, 128, 512)"
TRAIN = "train(net(x).square().mean(), opt)"
TRAIN_LM = "train(net(x, labels=x).loss, opt)"
SCORE = "net.eval()(x)[0].sum().item()"
TEACHER = "teacher, net = net, nn.Linear(128, 128).to(DEVICE); opt = torch.optim.SGD(net.parameters(), 0.01)"
BY_HAND = {
    "smaller_batch": """
def step():
    for half in x.chunk(2): net(half).square().mean().backward()
    opt.step(); opt.zero_grad()""",
    "attention": "Block.attention = staticmethod(F.scaled_dot_product_attention)",
}


def llama(vocabulary=1000, attention="sdpa", dtype="float32"):
    return f"    VOCABULARY, ATTENTION, DTYPE = {vocabulary}, {attention!r}, torch.{dtype}{LLAMA}"


def case(name, model, step, kind, *marks):
    packages = [package for package in ("transformers", "torchvision") if package in model]
    marks += tuple(pytest.mark.skipif(not find_spec(package), reason=f"no {package}") for package in packages)
    marks += (pytest.mark.all_packages,) if packages else ()
    return pytest.param(model, step, kind, marks=marks, id=f"{name}, {kind}")


@pytest.mark.parametrize(
    ("model", "step", "kind"),
    [
        *(
            case("own transformer", OWN_TRANSFORMER, TRAIN, kind)
            for kind in ("checkpointing", "mixed_precision", "attention", "smaller_batch")
        ),
        case("own transformer", OWN_TRANSFORMER, SCORE, "no_grad"),
        case("MLP", MLP, TRAIN, "checkpointing"),
        case("MLP", MLP, SCORE, "no_grad"),
        case("MLP", f"{MLP}    {TEACHER}", "train(F.mse_loss(net(x), teacher(x)), opt)", "no_grad"),
        case("wide", WIDE, TRAIN, "fused_optimiser"),
        *(case("Llama", llama(), TRAIN_LM, kind) for kind in ("checkpointing", "mixed_precision", "narrower_type")),
        case("Llama", llama(), SCORE, "no_grad"),
        case("Llama", llama(attention="eager"), TRAIN_LM, "attention"),
        case("Llama", llama(16000, dtype="bfloat16"), TRAIN_LM, "chunked_loss"),
        *(case("ResNet", VISION.format("resnet50()"), TRAIN, kind) for kind in ("checkpointing", "mixed_precision")),
        case("ResNet", VISION.format("resnet50()"), SCORE, "no_grad"),
        case("ViT", VISION.format(VIT), SCORE, "no_grad"),
        case("ViT", VISION.format(VIT), TRAIN, "checkpointing"),
    ],
)
def test_a_remedy_gives_the_peak_that_it_predicts(training_kernel, model, step, kind):
    kernel = training_kernel
    kernel.run(COMMON + model)
    if (model, kind, kernel.value("DEVICE")) == (OWN_TRANSFORMER, "mixed_precision", "cpu"):
        pytest.skip("only a GPU's autocast runs softmax in float32")
    kernel.run(f"def step(): {step}\nstep()")
    before = kernel.measure("step()", "--peak")["breakdown"]
    remedy = next((remedy for remedy in before["remedies"] if remedy["kind"] == kind), None)
    assert remedy, kernel.shown
    code = remedy["code"] or BY_HAND[kind]
    kernel.run(re.sub('"cuda"', "DEVICE", code) + "\nstep()")
    after = kernel.measure("step()")["peak_live_bytes"]
    print(f"PREDICTED {kind}: {before['size_bytes'] >> 20} -> {remedy['peak_bytes'] >> 20}, measured {after >> 20} MiB")
    assert remedy["peak_bytes"] == pytest.approx(after, rel=0.2 if kind == "mixed_precision" else 0.1)
    assert after < before["size_bytes"] * 0.9
