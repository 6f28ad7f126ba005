"""Turns PyTorch's GPU tensors into CPU tensors, in a process that has lost the GPU for good."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpumagic._heap.objects import keep_for_good
from gpumagic._libraries.moving import Reader
from gpumagic._libraries.protocol import Span


def rescue(torch: Any, spans: Sequence[Span], read: Reader) -> None:
    base = torch.Tensor.__base__
    # Freeing one could call CUDA.
    keep_for_good([base.untyped_storage(span.array) for span in spans])
    storages: dict[tuple[int, int], Any] = {}
    for tensor, _, address, size, *_ in spans:
        if (address, size) not in storages and (values := read(address, size)):
            storages[address, size] = torch.frombuffer(values, dtype=torch.uint8).untyped_storage()
        # Quantised and nested tensors cannot be rebuilt this way.
        with suppress(KeyError, RuntimeError), torch.inference_mode(base.is_inference(tensor)), torch.no_grad():
            copy = torch.empty(0, dtype=base.dtype.__get__(tensor), device="cpu")
            copy.set_(storages[address, size], base.storage_offset(tensor), base.size(tensor), base.stride(tensor))
            torch._C._set_conj(copy, base.is_conj(tensor))
            torch._C._set_neg(copy, base.is_neg(tensor))
            base.data.__set__(tensor, copy)
