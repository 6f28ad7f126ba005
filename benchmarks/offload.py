"""How long offloading 8 GiB and bringing it back take, beside `.cpu()` and `.cuda()`.

Needs a GPU and PyTorch. Run it as `python -m benchmarks.offload`.
"""

from statistics import median

from benchmarks.timing import describe_machine, kernel, seconds

ROUNDS = 3
SET_UP = """
%load_ext gpumagic
import torch
tensors = [torch.ones(2**24, device="cuda") for _ in range(128)]
"""
_COPY = "tensors = [tensor.{}() for tensor in tensors]; torch.cuda.synchronize(); torch.cuda.empty_cache()"
WAYS = {
    "`%gpuoffload`, `--undo`": ("%gpuoffload tensors", "%gpuoffload --undo"),
    "`.cpu()`, `.cuda()`": (_COPY.format("cpu"), _COPY.format("cuda")),
}


def main() -> None:
    print(describe_machine(), end="\n\n")
    print("| | out | back |\n| --- | --- | --- |")
    with kernel(SET_UP) as client:
        for name, cells in WAYS.items():
            times = zip(*([seconds(client, cell) for cell in cells] for _ in range(ROUNDS)), strict=True)
            print(f"| {name} |", " | ".join(f"{median(column):.2f} s" for column in times), "|", flush=True)


if __name__ == "__main__":
    main()
