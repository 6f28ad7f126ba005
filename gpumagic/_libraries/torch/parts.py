"""The smaller of the optional parts of PyTorch's adapter."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from gpumagic._libraries.protocol import Allocator, Caches, CudaObjects, Finder, Naming
from gpumagic._libraries.readings import Cache
from gpumagic._libraries.torch.allocator import has_started, limit_bytes, limited
from gpumagic._libraries.torch.history import AllocatorHistory, HistoryTracer
from gpumagic._libraries.torch.streams import is_external
from gpumagic._libraries.torch.tensors import GraphReader, TensorReader
from gpumagic._libraries.tracing import Tracer
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.messages import NOTHING, Message
from gpumagic._wording import report_notes

_MODULE_ENTRY = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")


class TorchNaming(Naming):
    copy_method = ".clone()"
    arrays_have_attributes = True

    def __init__(self, torch: Any, graphs: GraphReader) -> None:
        self._torch = torch
        self._graphs = graphs
        self.handle_types = (torch.UntypedStorage,)

    def holder_role(self, holder: type) -> tuple[bool, Role] | None:
        if issubclass(holder, self._torch.nn.Module):
            return True, Role.OTHER
        if issubclass(holder, self._torch.optim.Optimizer):
            return False, Role.STATE
        return None

    def tidy_path(self, path: str) -> str:
        return _MODULE_ENTRY.sub(lambda entry: f"[{entry[1]}]" if entry[1].isdigit() else f".{entry[1]}", path)

    def why_unnamed(self) -> Message:
        if self._graphs.shows_saved:
            return NOTHING
        return report_notes.graphs_unread(version=str(self._torch.__version__))


class TorchAllocator(Allocator):
    def __init__(self, torch: Any, history: AllocatorHistory) -> None:
        self._torch = torch
        self._history = history

    def limit_bytes(self, ordinal: int, total_bytes: int) -> int | None:
        return limit_bytes(self._torch, ordinal, total_bytes)

    def limited(self, ordinal: int, size: int, total_bytes: int) -> AbstractContextManager[None]:
        return limited(self._torch, ordinal, size / total_bytes)

    def trace(self) -> Tracer:
        return HistoryTracer(self._torch, self._history)


class TorchCaches(Caches):
    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def on_device(self, ordinal: int) -> Sequence[Cache]:
        if not has_started(self._torch):
            return ()
        return [
            Cache(Kind.WORKSPACES, "cuBLAS workspaces", self._torch._C._cuda_clearCublasWorkspaces),
            Cache(Kind.GARBAGE, "tensors that other processes have released", self._torch.cuda.ipc_collect),
        ]

    def pinned_bytes(self) -> int | None:
        if not has_started(self._torch):
            return 0
        if not hasattr(self._torch.cuda, "host_memory_stats_as_nested_dict"):
            return None
        statistics = self._torch.cuda.host_memory_stats_as_nested_dict()
        # The counter that includes the cache was renamed in PyTorch 2.10.
        counter = statistics.get("reserved_bytes") or statistics["allocated_bytes"]
        return int(counter["current"])

    def release_pinned(self) -> None:
        if has_started(self._torch) and hasattr(self._torch._C, "_host_emptyCache"):
            self._torch._C._host_emptyCache()


class TorchObjects(CudaObjects):
    def __init__(self, torch: Any, reader: TensorReader) -> None:
        self._torch = torch
        self._reader = reader
        self._tensor = torch.Tensor.__base__

    def graph_types(self) -> Sequence[type]:
        generic = getattr(getattr(self._torch, "accelerator", None), "Graph", None)  # in newer releases
        return (self._torch.cuda.CUDAGraph, generic) if generic else (self._torch.cuda.CUDAGraph,)

    def stream_types(self) -> Sequence[type]:
        return (self._torch.cuda.Stream,)

    def streams(self, find: Finder) -> Iterable[int]:
        if not has_started(self._torch):
            return ()
        owned = [stream for stream in find(self.stream_types()) if not is_external(stream)]
        return [stream.cuda_stream for stream in (self._torch.cuda.current_stream(), *owned)]

    def pinned_objects(self, find: Finder, is_pinned: Callable[[int], bool]) -> list[Any]:
        # Freeing what was copied without blocking records an event, and PyTorch cannot handle that failing.
        storages = []
        with self._reader.plainly():
            for tensor in filter(self._tensor.is_cpu.__get__, find([self._torch.Tensor])):
                with suppress(RuntimeError):
                    storage = self._tensor.untyped_storage(tensor)
                    if is_pinned(storage.data_ptr()):
                        storages.append(storage)
        return storages
