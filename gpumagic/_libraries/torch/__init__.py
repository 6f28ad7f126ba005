"""PyTorch: its tensors, modules, optimisers and cuBLAS workspaces."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gpumagic._core.units import parse_size
from gpumagic._libraries.moving import HostBlock, Mover, Rescuer
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import FailedAllocation, Pool, failed_allocation_in, message_of
from gpumagic._libraries.torch.allocator import NAME, can_expand, has_counters, read_pool, why_uncounted
from gpumagic._libraries.torch.describer import TorchDescriber
from gpumagic._libraries.torch.failures import FailureObserver
from gpumagic._libraries.torch.fitting import TorchFitting
from gpumagic._libraries.torch.history import AllocatorHistory
from gpumagic._libraries.torch.mover import TorchMover
from gpumagic._libraries.torch.parts import TorchAllocator, TorchCaches, TorchNaming, TorchObjects
from gpumagic._libraries.torch.references import TorchReferences
from gpumagic._libraries.torch.rescue import TorchRescuer
from gpumagic._libraries.torch.spiller import TorchSpiller
from gpumagic._libraries.torch.tensors import TensorReader
from gpumagic._libraries.torch.threads import TorchThreads
from gpumagic._libraries.torch.training import TorchTraining
from gpumagic._libraries.torch.watch import CounterWatch, PeakCounters
from gpumagic._libraries.watching import Detail, Locator, Watch

_NO_MEMORY = ("CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
_SIZE = r"(\d{1,9}(?:\.\d\d [KMG]iB| bytes))"
_FIGURES = {
    "limit_bytes": " allowed",
    "live_bytes": " is allocated by PyTorch",
    "cached_bytes": " is reserved by PyTorch",
    "private_bytes": " allocated in private pools",
}


class Adapter(TensorReader, Library):
    """The `Library` for PyTorch."""

    name = NAME
    packages = ("torch", "triton", "torchvision", "torchaudio")

    def __init__(self, torch: Any) -> None:
        super().__init__(torch)
        self._peaks = PeakCounters(torch)
        self._history = AllocatorHistory(torch)
        self._failures = FailureObserver(torch)
        self._spiller = TorchSpiller(torch, self._peaks, self._history, self._failures)
        self.spiller = self._spiller
        if torch.version.hip:
            self.unsupported_reason = "this PyTorch is built for ROCm, and only NVIDIA GPUs are supported"
        self.naming = TorchNaming(torch, self.graphs)
        self.allocator = TorchAllocator(torch, self._history)
        self.caches = TorchCaches(torch)
        self.references = TorchReferences(torch, self)
        self.cuda_objects = TorchObjects(torch, self)
        self.threads = TorchThreads(torch)
        self.fitting = TorchFitting(torch, self)
        self.training = TorchTraining(torch)
        self.describer = TorchDescriber(torch, self)

    def beside_threads(self) -> Library:
        adapter = copy.copy(self)
        adapter.reads_autograd = False
        adapter.references = TorchReferences(self._torch, adapter)
        return adapter

    def mover(self, offloaded: Mapping[int, HostBlock]) -> Mover | None:
        return TorchMover(self._torch, self, offloaded, self._spiller) if self.has_used_gpu() else None

    def rescuer(self) -> Rescuer | None:
        return TorchRescuer(self._torch, self) if self.has_used_gpu() else None

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        message = message_of(error)
        if not issubclass(type(error), RuntimeError):
            return None
        if not (issubclass(type(error), self._torch.cuda.OutOfMemoryError) or message.startswith(_NO_MEMORY)):
            return None
        found = {field: re.search(_SIZE + words, message) for field, words in _FIGURES.items()}
        figures: dict[str, Any] = {field: parse_size(size[1]) for field, size in found.items() if size}
        failed = failed_allocation_in(NAME, message)
        # The error counts what is free in a private pool as allocated, and a reserve as part of the limit.
        private_bytes = figures.pop("private_bytes", 0)
        if "live_bytes" in figures:
            figures["live_bytes"] -= private_bytes
        if self._spiller.held_bytes():
            figures["limit_bytes"] = self._spiller.users_limit(failed.ordinal or 0)
        return failed._replace(
            limit_name="set_per_process_memory_fraction", can_expand=can_expand(self._torch), **figures
        )

    def pools(self, ordinal: int) -> Sequence[Pool]:
        if not (self.has_used_gpu() and has_counters(self._torch)):
            return ()
        return [read_pool(self._torch, ordinal, self._spiller.in_host_ram(ordinal))]

    def why_uncounted(self, cells: Sequence[str]) -> str:
        return why_uncounted(self._torch, cells) if self.has_used_gpu() else ""

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch:
        return CounterWatch(self._torch, self._peaks, self._history, ordinals, detail, locate)
