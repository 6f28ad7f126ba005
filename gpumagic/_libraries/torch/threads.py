"""PyTorch's own threads, and the hook that sees an operation before it makes any CUDA call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from gpumagic._libraries.protocol import Finder, Threads
from gpumagic._libraries.torch.allocator import has_started


class TorchThreads(Threads):
    host_modules = (
        "torch._inductor.compile_worker",
        "torch.utils.data._utils.pin_memory",
        "torch.utils.data._utils.signal_handling",
    )
    # PyTorch replaces gradients and frees a graph's saved tensors without the GIL. Reading one meanwhile is a crash.
    is_safe_to_read = False

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def unfinished_work(self, find: Finder) -> str:
        iterators = find([self._torch.utils.data.dataloader._MultiProcessingDataLoaderIter])
        count = sum(map(_batches_to_pin, iterators))
        return f"a DataLoader has yet to pin {count} of the batches that it is loading" if count else ""

    def before_gpu_use(self, callback: Callable[[], None]) -> AbstractContextManager[None]:
        return before_gpu_use(self._torch, callback) if has_started(self._torch) else nullcontext()


def _batches_to_pin(iterator: Any) -> int:
    """Counts the batches that a DataLoader's iterator has asked its workers for, and not yet pinned.

    It pins each on a thread of its own, which takes CUDA.
    """
    fields = vars(iterator)
    if "_pin_memory_thread" not in fields or fields["_shutdown"]:
        return 0
    pinned = list(fields["_data_queue"].queue)
    # A worker that has come to the end of an iterable dataset answers no further request.
    ended = {batch.worker_id for _, batch in pinned if type(batch).__name__ == "_IterableDatasetStopIteration"}
    arrived = {index for index, _ in pinned if type(index) is int}
    count = 0
    for index, (worker, *batch) in list(fields["_task_info"].items()):
        if batch or index in arrived or worker in ended:
            continue
        if fields["_workers_status"][worker]:
            count += 1
    return count


def before_gpu_use(torch: Any, callback: Callable[[], None]) -> AbstractContextManager[None]:
    """Makes a mode that calls back before each operation on a GPU or on pinned memory."""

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
