"""How close `--fit` comes to the largest value that really fits under a limit on the pool.

Needs a GPU with 70 GiB free, CuPy, PyTorch, transformers and Lightning.
Run it as `python -m benchmarks.fit [CELL ...]`.
Cells that are named run one after another with no limit, and fill the GPU.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.timing import describe_machine, kernel, seconds, value

_TORCH = """
import torch, transformers as T
from torch import nn
torch.backends.cuda.matmul.allow_tf32 = True
if is_limited: torch.cuda.set_per_process_memory_fraction(4 * 2**30 / torch.cuda.mem_get_info()[1])
model = ({}).cuda()
optimiser = torch.optim.AdamW(model.parameters())
def update(loss): loss.backward(); optimiser.step(); optimiser.zero_grad()
def ids(*shape): return torch.randint(1, 16000, shape, device="cuda")
def noise(*shape): return torch.randn(shape, device="cuda")
def loss_on(tokens): return model(tokens, labels=tokens).loss
def empty(): optimiser.zero_grad(); optimiser.state.clear(); torch.cuda.empty_cache()
"""
_CUPY = """
import cupy as cp
if is_limited: cp.get_default_memory_pool().set_limit(2 * 2**30)
def empty(): cp.fft.config.get_plan_cache().clear(); cp.get_default_memory_pool().free_all_blocks()
"""
_GPT = """T.GPT2LMHeadModel(
    T.GPT2Config(vocab_size=16000, n_layer=4, n_embd=512, n_head=8, bos_token_id=0, eos_token_id=0, {})
)"""
_GPT2 = _TORCH.format(_GPT.format(""))
_EAGER = _TORCH.format(_GPT.format("n_positions=16384, attn_implementation='eager'"))
_CHECKPOINTED = _GPT2 + "model.gradient_checkpointing_enable()"
_EXPANDABLE = "import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'"
_LLAMA = _TORCH.format(
    "T.LlamaForCausalLM(T.LlamaConfig(hidden_size=512, intermediate_size=1408, num_hidden_layers=6,"
    " num_attention_heads=8))"
)
_MLP = _TORCH.format("nn.Sequential(*[layer for _ in range(6) for layer in (nn.Linear(4096, 4096), nn.GELU())])")
# Each value starts as a trial does, and the user's run after it: with an empty cache, and without what the cell has
# kept. An optimiser's state that was made beforehand would leave the cache in fewer pieces.
_LARGEST = """
import gc
def fits(n, cell):
    variables = globals()
    variables.update(n=n, x=None, out=None)
    gc.collect(); empty()
    try:
        for _ in range(3): exec(cell, variables)
    except (MemoryError, RuntimeError) as error:
        if "OutOfMemory" not in type(error).__name__: raise
        return False
    return True
def largest_from(n, cell):
    largest = 0
    while fits(n, cell): largest, n = n, max(n + 1, int(n * 1.02))
    return largest
"""


class Case(NamedTuple):
    """A cell that reads `n`, and keeps only `x` and `out`."""

    setup: str
    cell: str


CASES = {
    "GPT-2, batch": Case(_GPT2, "update(loss_on(ids(n, 512)))"),
    "GPT-2, batch of short texts": Case(_GPT2, "update(loss_on(ids(n, 32)))"),
    "GPT-2, sequence length": Case(_EAGER, "update(loss_on(ids(2, n)))"),
    "GPT-2, checkpointed": Case(_CHECKPOINTED, "update(loss_on(ids(n, 512)))"),
    "GPT-2, checkpointed, expandable segments": Case(_EXPANDABLE + _CHECKPOINTED, "update(loss_on(ids(n, 512)))"),
    "GPT-2, generating": Case(
        _GPT2 + "model.eval();",
        "out = model.generate(ids(n, 128), min_new_tokens=8, max_new_tokens=8, do_sample=False, pad_token_id=0)",
    ),
    "Llama, autocast": Case(_LLAMA, "with torch.autocast('cuda', torch.bfloat16): x = loss_on(ids(n, 256))\nupdate(x)"),
    "Llama, output kept": Case(_LLAMA, "x = ids(n, 256); out = model(x, labels=x); update(out.loss)"),
    "BERT": Case(
        _TORCH.format("T.BertForSequenceClassification(T.BertConfig(num_hidden_layers=4))"),
        "update(model(ids(n, 128)).logits.sum())",
    ),
    "ResNet-50": Case(
        _TORCH.format("T.ResNetForImageClassification(T.ResNetConfig())"),
        "update(model(noise(n, 3, 224, 224)).logits.mean())",
    ),
    "ViT": Case(
        _TORCH.format("T.ViTForImageClassification(T.ViTConfig(num_hidden_layers=4))"),
        "update(model(noise(n, 3, 224, 224)).logits.mean())",
    ),
    "LSTM": Case(_TORCH.format("nn.LSTM(256, 512, 2)"), "update(model(noise(50, n, 256))[0].mean())"),
    "MLP": Case(_MLP, "update(model(noise(n, 4096)).square().mean())"),
    "MLP, output kept": Case(_MLP, "x = noise(n, 4096); out = model(x); update(out.square().mean())"),
    "MLP, inference": Case(_MLP, "with torch.no_grad(): out = model(noise(n, 4096))"),
    "CuPy, matrix product": Case(_CUPY, "x = cp.ones((n, n)); out = x @ x + x"),
    "CuPy, FFT": Case(_CUPY, "float(cp.abs(cp.fft.fft(cp.ones((n, 4096), 'complex64'))).sum())"),
    "CuPy, sorting": Case(_CUPY, "float(cp.sort(cp.random.rand(n, 1000).astype('f').cumsum(1) * 2, axis=1).sum())"),
    "CuPy, distances": Case(_CUPY, "x = cp.random.rand(n, 16); out = ((x[:, None] - x[None]) ** 2).sum(-1)"),
    "CuPy, a cube": Case(_CUPY, "x = cp.ones((n, n, n), 'f'); out = cp.diff(x, axis=0) ** 2"),
}
_LIGHTNING = """
import lightning as L
from lightning.pytorch.tuner import Tuner
class Task(L.LightningModule):
    def __init__(self): super().__init__(); self.model, self.batch_size = model, 8
    def training_step(self, tokens): return loss_on(tokens)
    def train_dataloader(self): return torch.utils.data.DataLoader(ids(20000, 32).cpu(), self.batch_size)
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
def trainer(): return L.Trainer(barebones=True, max_epochs=1, default_root_dir=folder)
task = Task()
"""
_FINDERS = {
    "`--fit`": "%%gpumem --fit task.batch_size -o fit\ntrainer().fit(task)",
    "Lightning's finder": "Tuner(trainer()).scale_batch_size(task, mode='binsearch', init_val=8)",
}


def _row(name: str, is_limited: bool) -> str:
    setup, cell = CASES[name]
    first = f"%load_ext gpumagic\nn = 8\nis_limited = {is_limited}"
    # Kernels that start together would race for TCP ports.
    with TemporaryDirectory() as folder, kernel(first, setup, _LARGEST, sockets=folder) as client:
        try:
            seconds(client, f"%%gpumem --fit n -o fit\n{cell}")
        except RuntimeError as error:
            return f"| {name} | failed: {str(error)[-200:]!r} |"
        answer, runs = value(client, "fit.value, fit.runs")
        largest = value(client, f"largest_from(fit.value, {cell!r})")
    closeness = f"{largest:,} | {answer / largest:.0%}" if largest else "less | too large"
    return f"| {name} | {runs} | {answer:,} | {closeness} |"


def _finders_row(name: str) -> str:
    with TemporaryDirectory() as folder:
        first = f"%load_ext gpumagic\nis_limited, folder, fit = True, {folder!r}, None"
        with kernel(first, _GPT2, _LIGHTNING, sockets=folder) as client:
            duration = seconds(client, _FINDERS[name])
            answer = value(client, "fit.value if fit else task.batch_size")
    return f"| {name} | {answer:,} | {duration:.1f} s |"


def main(*names: str) -> None:
    print(describe_machine())
    print("| cell | trials | answer | largest | share |\n| --- | --- | --- | --- | --- |")
    with ProcessPoolExecutor(1 if names else 14) as pool:
        for row in pool.map(partial(_row, is_limited=not names), names or CASES):
            print(row, flush=True)
    if not names:
        print("\n| finder | answer | time |\n| --- | --- | --- |")
        print(*map(_finders_row, _FINDERS), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
