"""Notices an operation that would use the GPU, before it makes any CUDA call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any


def before_gpu_use(torch: Any, callback: Callable[[], None]) -> AbstractContextManager[None]:
    class Mode(import_module("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            """Otherwise the first operation would import the compiler, which asks CUDA about the device."""
            return False

        def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            keywords = keywords or {}
            values = [one for value in arguments for one in (value if type(value) in (list, tuple) else [value])]
            devices = [one.device for one in values if isinstance(one, torch.Tensor)] + [keywords.get("device")]
            if keywords.get("pin_memory") or any(device and device.type == "cuda" for device in devices):
                callback()
            return operation(*arguments, **keywords)

    return Mode()
