"""Small workloads that run out of memory for different causes, for `benchmarks.advice`.

A remedy's own code is run where it has some. Otherwise `fixes` has, by kind, what a user would do on reading its text,
with `{n}` for the first number in that.
"""

from typing import NamedTuple

PRELUDE = """
import torch
from torch import nn
import torch.nn.functional as F
torch.manual_seed(0)

def limit(mib):
    cuda.set_per_process_memory_fraction(mib * 2**20 / TOTAL)

def mlp(layers, width):
    return nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(width, width), nn.GELU()))).to(DEVICE)

def llama(dtype=torch.float32, attention="sdpa", **sizes):
    import transformers
    usual = dict(vocab_size=1000, hidden_size=128, intermediate_size=512, num_hidden_layers=8, num_attention_heads=4)
    config = transformers.LlamaConfig(**usual | sizes, attn_implementation=attention, max_position_embeddings=8192)
    return transformers.LlamaForCausalLM(config).to(DEVICE, dtype)

def tokens(*shape):
    return torch.randint(1000, shape, device=DEVICE)

def train(loss_of, steps=2):
    for _ in range(steps):
        loss_of().backward()
        opt.step()
        opt.zero_grad()
"""
CUPY = "import cupy as cp; cp.get_default_memory_pool().set_limit({} * 2**20)\n"
BATCH = {"smaller_batch": "batch = {n}"}


class Workload(NamedTuple):
    set_up: str
    cell: str
    fixes: dict[str, str] = BATCH


DESIGNED = {
    "activations of a plain MLP": Workload(
        "net = mlp(16, 128); opt = torch.optim.SGD(net.parameters(), 0.01); batch = 49152; limit(600)",
        "train(lambda: net(torch.randn(batch, 128, device=DEVICE)).square().mean())",
    ),
    "activations of a Llama": Workload(
        "model = llama(); opt = torch.optim.AdamW(model.parameters()); batch = 32; limit(500)",
        "train(lambda: model(ids := tokens(batch, 256), labels=ids).loss)",
    ),
    "Trainer with too large a batch": Workload(
        """
import transformers
model = llama(); data = [{"input_ids": ids, "labels": ids} for ids in tokens(64, 256).cpu()]
settings = dict(per_device_train_batch_size=32, max_steps=2, save_strategy="no", disable_tqdm=True); limit(500)""",
        'transformers.Trainer(model, transformers.TrainingArguments("out", **settings), train_dataset=data).train();',
        {"smaller_batch": "settings['per_device_train_batch_size'] = {n}"},
    ),
    "activations of a ResNet": Workload(
        """
import torchvision
net = torchvision.models.resnet18().to(DEVICE)
opt = torch.optim.SGD(net.parameters(), 0.01); batch = 40; limit(600)""",
        "train(lambda: net(torch.randn(batch, 3, 224, 224, device=DEVICE)).square().mean())",
    ),
    "inference without no_grad": Workload(
        "net = mlp(24, 128).eval(); limit(500)", "net(torch.randn(40000, 128, device=DEVICE)).mean().item()"
    ),
    "a teacher that keeps its graph": Workload(
        """
teacher = mlp(24, 128); student = mlp(2, 128); opt = torch.optim.SGD(student.parameters(), 0.01); limit(600)
def loss_of():
    x = torch.randn(batch, 128, device=DEVICE)
    return F.mse_loss(student(x), teacher(x))
batch = 32768""",
        "train(loss_of)",
    ),
    "losses kept with their graphs": Workload(
        "net = mlp(4, 128); keep = lambda loss: loss; limit(500)",
        "losses = []\nfor _ in range(40): losses.append(keep(net(torch.randn(8192, 128, device=DEVICE)).mean()))",
        {"detach": "keep = lambda loss: loss.item()"},
    ),
    "checkpointing in eval mode": Workload(
        """
model = llama().eval(); model.gradient_checkpointing_enable()
opt = torch.optim.AdamW(model.parameters()); batch = 32; limit(500)""",
        "train(lambda: model(ids := tokens(batch, 256), labels=ids, use_cache=False).loss)",
    ),
    "Adam's temporaries": Workload(
        "net = mlp(10, 2048); opt = torch.optim.AdamW(net.parameters(), foreach=True); limit(790)",
        "train(lambda: net(torch.randn(1, 2048, device=DEVICE)).sum())",
    ),
    "Adam's state": Workload(
        "net = mlp(16, 2048); opt = torch.optim.AdamW(net.parameters(), foreach=True); limit(800)",
        "train(lambda: net(torch.randn(1, 2048, device=DEVICE)).sum())",
    ),
    "the whole score matrix": Workload(
        """
model = llama(attention="eager", num_hidden_layers=4)
opt = torch.optim.SGD(model.parameters(), 0.01); limit(500)""",
        "train(lambda: model(ids := tokens(1, 3072), labels=ids).loss)",
    ),
    "a large vocabulary": Workload(
        """
model = llama(torch.bfloat16, vocab_size=64000, hidden_size=32, intermediate_size=64, num_hidden_layers=2)
opt = torch.optim.SGD(model.parameters(), 0.01); limit(600)""",
        "train(lambda: model(ids := tokens(1, 1024), labels=ids).loss)",
    ),
    "a KV cache for the longest context": Workload(
        "import transformers; model = llama().eval(); slots = 131072; limit(500)",
        """
with torch.no_grad():
    model(tokens(1, 32), past_key_values=transformers.StaticCache(config=model.config, max_cache_len=slots))""",
        {"kv_cache": "slots = 32"},
    ),
    "evaluation gathers logits": Workload(
        """
import transformers
model = llama(vocab_size=16000, hidden_size=32, intermediate_size=64, num_hidden_layers=2, use_cache=False)
data = [{"input_ids": ids, "labels": ids} for ids in tokens(128, 64).cpu()]; settings = {}; limit(500)""",
        """
arguments = transformers.TrainingArguments("out", disable_tqdm=True, **settings)
transformers.Trainer(model, arguments, eval_dataset=data, compute_metrics=lambda _: {}).evaluate();""",
        {"evaluation": "settings['eval_accumulation_steps'] = 1"},
    ),
    "a loaded checkpoint": Workload(
        """
net = mlp(12, 2048); checkpoint = {name: value.clone() for name, value in net.state_dict().items()}
opt = torch.optim.SGD(net.parameters(), 0.01); batch = 8; limit(540)""",
        "train(lambda: net(torch.randn(batch, 2048, device=DEVICE)).sum())",
    ),
    "a model in float64": Workload(
        "net = mlp(3, 128).double(); dtype = torch.float64; batch = 160000; limit(400)",
        "with torch.no_grad(): net(torch.randn(batch, 128, device=DEVICE, dtype=dtype))",
        {"narrower_type": "net.float(); dtype = torch.float32", **BATCH},
    ),
    "the old model beside the new": Workload(
        "net = mlp(20, 2048); limit(500)", "net = mlp(20, 2048)", {"delete_first": "del net"}
    ),
    "CuPy: one request": Workload(
        CUPY.format(500) + "points = cp.ones((2048, 64), 'f4'); rows = 2048",
        """
def distances(a, b): return cp.sqrt(((a[:, None] - b[None]) ** 2).sum(axis=2))
result = cp.concatenate([distances(points[start : start + rows], points) for start in range(0, 2048, rows)])""",
        {"pieces": "rows = 128"},
    ),
    "CuPy: a list that grows": Workload(
        CUPY.format(500) + "keep = lambda frame: frame",
        "frames = []\nfor _ in range(60): frames.append(keep(cp.ones((2048, 2048), 'f4')))",
        {"growth": "keep = lambda frame: frame.get()"},
    ),
    "CuPy: an old output": Workload(
        CUPY.format(500) + "cp.ones(75 * 2**20, 'f4')", "image = cp.ones(75 * 2**20, 'f4')"
    ),
}
# Written after the rules, from the causes in public bug reports and questions.
FROM_REPORTS = {
    "validation inside the training loop": Workload(
        """
import contextlib
net = mlp(16, 128); opt = torch.optim.SGD(net.parameters(), 0.01); context = contextlib.nullcontext; batch = 65536
def validate():
    net.eval()
    with context(): return net(torch.randn(batch, 128, device=DEVICE)).mean().item()
limit(600)""",
        "net.train(); train(lambda: net(torch.randn(4096, 128, device=DEVICE)).mean()); validate()",
        {"no_grad": "context = torch.no_grad", **BATCH},
    ),
    "a running total of losses": Workload(
        """
net = mlp(4, 128); opt = torch.optim.SGD(net.parameters(), 0.01); keep = lambda loss: loss; limit(500)
def epoch():
    total = 0
    for _ in range(60):
        total += keep(net(torch.randn(8192, 128, device=DEVICE)).square().mean())
    return total""",
        "epoch()",
        {"detach": "keep = lambda loss: loss.item()"},
    ),
    "resuming loads the checkpoint onto the GPU": Workload(
        "net = mlp(20, 2048); torch.save(net.state_dict(), 'net.pt'); where = None; limit(500)",
        "net.load_state_dict(torch.load('net.pt', map_location=where))",
        {"second_copy": "where = 'cpu'"},
    ),
    "all pairwise distances": Workload(
        "points = torch.randn(16384, 16, device=DEVICE); rows = 16384; limit(500)",
        "nearest = [torch.cdist(part, points).topk(2, largest=False).indices for part in points.split(rows)]",
        {"pieces": "rows = 1024"},
    ),
    "generating with many beams": Workload(
        "model = llama(num_hidden_layers=16).eval(); batch = 32; limit(500)",
        "model.generate(tokens(batch, 256), num_beams=4, max_new_tokens=4, pad_token_id=0);",
    ),
    "Lightning with too large a batch": Workload(
        """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(16, 128)
    def training_step(self, x): return self.net(x[0]).square().mean()
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
task = Task(); data = torch.randn(128, 768, 128); batch = 64; limit(600)""",
        """
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), batch)
lightning.Trainer(max_epochs=1, barebones=True, accelerator=DEVICE, devices=1).fit(task, loader)""",
    ),
    "float32 weights for inference": Workload(
        """
import transformers
config = transformers.LlamaConfig(vocab_size=1000, hidden_size=1024, intermediate_size=4096, num_hidden_layers=10)
model = transformers.LlamaForCausalLM(config).eval(); limit(500)""",
        "with torch.no_grad(): model.to(DEVICE)(tokens(1, 16))",
    ),
    "embeddings collected on the GPU": Workload(
        "net = mlp(2, 512); keep = lambda output: output; limit(400)",
        """
outputs = []
with torch.no_grad():
    for _ in range(80):
        outputs.append(keep(net(torch.randn(4096, 512, device=DEVICE))))""",
        {"growth": "keep = lambda output: output.cpu()"},
    ),
    "MultiheadAttention returns its weights": Workload(
        """
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)
    def forward(self, x): return self.attention(x, x, x, need_weights=weights)[0]
net = Encoder().to(DEVICE); opt = torch.optim.SGD(net.parameters(), 0.01); weights = True; limit(500)""",
        "train(lambda: net(torch.randn(1, 4096, 64, device=DEVICE)).square().mean())",
        {"attention": "weights = False"},
    ),
    "segmenting one large image": Workload(
        """
def block(): return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
net = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Sequential(*(block() for _ in range(8))), nn.Conv2d(16, 2, 1)).to(DEVICE)
opt = torch.optim.Adam(net.parameters()); side = 768; limit(750)""",
        "train(lambda: net(torch.randn(1, 3, side, side, device=DEVICE)).square().mean())",
        {"smaller_input": "side = 384"},
    ),
    "a hidden state that is never detached": Workload(
        """
cell = nn.GRUCell(256, 256).to(DEVICE); keep = lambda state: state; limit(400)
def run():
    state = torch.zeros(4096, 256, device=DEVICE)
    for _ in range(30):
        state = cell(torch.randn(4096, 256, device=DEVICE), keep(state))
        state.mean().backward(retain_graph=True)""",
        "run()",
        {"detach": "keep = lambda state: state.detach()"},
    ),
    "CuPy: an FFT in double precision": Workload(
        CUPY.format(600) + "dtype = 'f8'",
        "image = cp.ones((4096, 4096), dtype); smooth = cp.fft.ifft2(cp.fft.fft2(image) * 0.5).real",
        {"narrower_type": "dtype = 'f4'; del image"},
    ),
    "JAX: vmap over a large batch": Workload(
        """
import os; os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(2**30 / TOTAL)
import jax, jax.numpy as jnp
def spread(v): return jnp.sort(jnp.outer(v, v).ravel())[v.size]
rows = jnp.ones((6000, 256)); over_rows = jax.jit(jax.vmap(spread))""",
        "over_rows(rows).block_until_ready();",
        {"pieces": "over_rows = jax.jit(lambda rows: jax.lax.map(spread, rows, batch_size=100))"},
    ),
}
