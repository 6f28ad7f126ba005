"""What measuring adds to a cell, beside a plain kernel and PyTorch's own memory history.

Needs a GPU, CuPy, PyTorch and transformers. Run it as `python -m benchmarks.per_cell [ROUNDS [WORD]]`. With a word, it
times only the cells that have it in their names.
"""

import statistics
import sys
from collections.abc import Sequence
from operator import truediv
from typing import Any

from benchmarks.timing import describe_machine, kernel, seconds

MODEL = """
%load_ext gpumagic
import cupy as cp, torch, transformers
config = transformers.GPT2Config(n_layer=6, n_embd=512, n_head=8, vocab_size=16000, bos_token_id=0, eos_token_id=0)
model = transformers.GPT2LMHeadModel(config).cuda()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(1, 16000, (8, 512), device="cuda")
t = torch.ones(4, device="cuda")
c = cp.ones(4)
def train(steps):
    for _ in range(steps):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
def generate(count):
    model.generate(tokens[:1, :8], min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0)
train(2); generate(2); t + 1; c + 1;
"""
# The source of each cell, and how often it runs in a round.
CELLS = {
    "15 training steps": ("train(15)", 1),
    "generating 60 tokens": ("generate(60)", 1),
    "50,000 tiny PyTorch operations": ("for step in range(50_000): t + 1\npass", 1),
    "50,000 tiny CuPy operations": ("for step in range(50_000): c + 1\npass", 1),
    "idle cell": ("pass", 7),
}
_HISTORY = """torch.cuda.memory._record_memory_history(stacks="python")
{}
torch.cuda.memory._snapshot()
torch.cuda.memory._record_memory_history(None)"""
# The cell under each tool, and the cells that run before and after it.
TOOLS = {
    "%gpumem on": ("{}", ["%gpumem on", "pass"], ["%gpumem off"]),
    "%%gpumem": ("%%gpumem\n{}", [], []),
    "--lines": ("%%gpumem --lines\n{}", [], []),
    "--peak": ("%%gpumem --peak\n{}", [], []),
    "PyTorch's history": (_HISTORY, [], []),
}


def timed(client: Any, source: str, runs: int, before: Sequence[str] = (), after: Sequence[str] = ()) -> float:
    times = [[seconds(client, cell) for cell in (*before, source, *after)][len(before)] for _ in range(runs)]
    return statistics.median(times)


def main(rounds: str = "7", word: str = "") -> None:
    print(describe_machine(), end="\n\n")
    print("| cell | plain |", " | ".join(TOOLS), "|\n|" + " --- |" * (len(TOOLS) + 2))
    # Two kernels differ in speed by more than what is measured here, so one kernel takes each tool in turn.
    with kernel(MODEL, "%%gpumem --peak\ntrain(1)") as client:
        for name in (name for name in CELLS if word in name):
            source, runs = CELLS[name]
            plain: list[float] = []
            times: dict[str, list[float]] = {tool: [] for tool in TOOLS}
            for _ in range(int(rounds)):
                plain.append(timed(client, source, runs))
                for tool, (template, before, after) in TOOLS.items():
                    times[tool].append(timed(client, template.format(source), runs, before, after))
            # Within each round, since a shared host's speed drifts.
            ratios = [f"×{statistics.median(map(truediv, with_tool, plain)):.2f}" for with_tool in times.values()]
            print(f"| {name} | {statistics.median(plain) * 1000:.0f} ms |", " | ".join(ratios), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
