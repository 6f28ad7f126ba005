"""Looks at an operation before it makes any CUDA call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from gpumagic._core.patching import around_calls


def before_gpu_use(torch: Any, callback: Callable[[], None]) -> AbstractContextManager[None]:
    class Mode(import_module("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Otherwise the first operation would import the compiler, which asks CUDA about the device.
            return False

        def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            keywords = keywords or {}
            values: list[Any] = []
            for argument in arguments:
                values += argument if type(argument) in (list, tuple) else [argument]
            devices = [value.device for value in values if isinstance(value, torch.Tensor)]
            devices.append(keywords.get("device"))
            if keywords.get("pin_memory") or any(device and device.type == "cuda" for device in devices):
                callback()
            return operation(*arguments, **keywords)

    return Mode()


def checking_embeddings(torch: Any) -> AbstractContextManager[None]:
    """Raises `IndexError` meanwhile for an index beyond an embedding's last row.

    On a GPU, such an index ends in an assertion, which no CUDA context survives.
    """

    def check(weight: Any = None, indices: Any = None, *_: object, **__: object) -> AbstractContextManager[None]:
        # The values of the compiler's tensors, of those under `vmap` and of those in a capture cannot be read.
        is_plain = type(indices) is torch.Tensor and not torch._C._functorch.is_functorch_wrapped_tensor(indices)
        is_readable = is_plain and indices.is_cuda and indices.numel() and not _is_being_recorded(torch)
        if not is_readable:
            return nullcontext()
        highest = int(indices.max())
        if highest >= len(weight):
            raise IndexError(
                f"index {highest:,} is beyond an embedding of {len(weight):,} rows, so --fit has stopped this run. "
                "The value may be longer than the model's longest sequence"
            )
        return nullcontext()

    return around_calls(torch, "embedding", check)


def _is_being_recorded(torch: Any) -> bool:
    return bool(torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing())
