"""What spilling costs: on but unused, for one long batch in a run, and for a steady excess beside the alternatives.

Needs a GPU and PyTorch. Run it as `python -m benchmarks.spill`.
"""

from statistics import median
from typing import Any

from benchmarks.timing import describe_machine, kernel, seconds, value

ROWS = 8192
SET_UP = f"""
%load_ext gpumagic
import contextlib, cupy, torch
from torch.utils.checkpoint import checkpoint_sequential
torch.backends.cuda.matmul.allow_tf32 = True
net = torch.nn.Sequential(*(m for _ in range(16) for m in (torch.nn.Linear(2048, 2048), torch.nn.GELU()))).cuda()
opt = torch.optim.AdamW(net.parameters(), fused=True)

def step(rows={ROWS}, forward=net, context=contextlib.nullcontext):
    with context():
        loss = forward(torch.randn(rows, 2048, device="cuda")).square().mean()
    loss.backward(); opt.step(); opt.zero_grad(); loss.item()

def peak_of(**keywords):
    torch.cuda.reset_peak_memory_stats(); step(**keywords)
    return torch.cuda.max_memory_allocated()

def limit(size):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1] if size else 1.0)

checkpointed = dict(forward=lambda x: checkpoint_sequential(net, 4, x, use_reentrant=False))
on_cpu = dict(context=lambda: torch.autograd.graph.save_on_cpu(pin_memory=True))
step(); peak = peak_of(); small = cupy.ones(1000)
"""
UNUSED = {
    "PyTorch, training": "for _ in range(80): step()",
    "PyTorch, the smallest steps": "for _ in range(600): step(8)",
    "CuPy, the smallest operations": "for _ in range(40_000): small + 1",
}
ROUNDS = 3
STEPS = 500
SHARES = (0.97, 0.9, 0.8, 0.67)


def _unused(client: Any) -> None:
    times: dict[tuple[str, str], list[float]] = {(name, switch): [] for name in UNUSED for switch in ("off", "4GiB")}
    for _ in range(ROUNDS):
        for switch in ("off", "4GiB"):
            seconds(client, f"%gpuspill {switch}\nstep(); step(8); small + 1;")
            for name, cell in UNUSED.items():
                times[name, switch].append(seconds(client, cell))
    for name in UNUSED:
        print(
            f"| on but unused: {name} | ×{median(times[name, '4GiB']) / median(times[name, 'off']):.2f} |", flush=True
        )


def _one_long_batch(client: Any) -> None:
    cell = f"for number in range({STEPS}): step({ROWS * 5 // 4} if number == {STEPS // 2} else {ROWS})"
    seconds(client, "%gpuspill off")
    with_room = seconds(client, cell)
    seconds(client, "limit(peak * 1.06)\n%gpuspill 4GiB")
    spilling = seconds(client, cell)
    print(f"| {STEPS} steps, one with a batch 25% too large | ×{spilling / with_room:.2f} |", flush=True)


def _step_seconds(client: Any, arguments: str = "") -> float:
    seconds(client, f"step({arguments})")
    return seconds(client, f"for _ in range(3): step({arguments})") / 3


def _steady_excess(client: Any) -> None:
    seconds(client, "limit(0)")
    with_room = _step_seconds(client)
    print(f"\nA step takes {with_room * 1000:.0f} ms, and peaks at {value(client, 'peak') >> 20} MiB.\n")
    print("| | GPU memory | time of a step |\n| --- | --- | --- |")
    for name, arguments in {"checkpointing": "**checkpointed", "`save_on_cpu`": "**on_cpu"}.items():
        share = value(client, f"peak_of({arguments}) / peak")
        print(f"| {name} | {share:.0%} | ×{_step_seconds(client, arguments) / with_room:.1f} |", flush=True)
    for share in SHARES:
        seconds(client, f"limit(peak * {share})")
        print(f"| spilling | {share:.0%} | ×{_step_seconds(client) / with_room:.1f} |", flush=True)


def main() -> None:
    print(describe_machine(), end="\n\n")
    print("| | time |\n| --- | --- |")
    with kernel(SET_UP) as client:
        _unused(client)
        _one_long_batch(client)
        _steady_excess(client)


if __name__ == "__main__":
    main()
