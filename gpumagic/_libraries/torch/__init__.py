"""PyTorch: its tensors, modules, optimisers and cuBLAS workspaces."""

import copy
import gc
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import compress, repeat
from typing import Any

from gpumagic._core.introspection import class_key
from gpumagic._core.units import parse_size
from gpumagic._heap.objects import tracked_instances
from gpumagic._libraries.moving import HostBlock, Mover
from gpumagic._libraries.oom import failed_allocation_in, message_of
from gpumagic._libraries.protocol import (
    Cache,
    Detail,
    FailedAllocation,
    Findings,
    Library,
    Link,
    Locator,
    Pool,
    PoolRules,
    Span,
    Watch,
)
from gpumagic._libraries.rescuing import Rescuer
from gpumagic._libraries.torch.allocator import (
    NAME,
    POOL_RULES,
    has_counters,
    has_expandable_segments,
    is_native,
    read_pool,
    why_uncounted,
)
from gpumagic._libraries.torch.autograd import GraphReader, references_to_pack_hooks
from gpumagic._libraries.torch.history import AllocatorHistory
from gpumagic._libraries.torch.loaders import batches_to_pin
from gpumagic._libraries.torch.operations import before_gpu_use, checking_embeddings
from gpumagic._libraries.torch.peak_counters import PeakCounters
from gpumagic._libraries.torch.streams import is_external
from gpumagic._libraries.torch.trace import HistoryTracer
from gpumagic._libraries.torch.training import TorchTraining
from gpumagic._libraries.torch.watch import CounterWatch
from gpumagic._libraries.tracing import Tracer
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.messages import NOTHING, Message
from gpumagic._wording import report_notes

_COMPONENTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_NO_MEMORY = ("CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
_SIZE = r"(\d{1,9}(?:\.\d\d [KMG]iB| bytes))"
_FIGURES = {
    "limit_bytes": " allowed",
    "live_bytes": " is allocated by PyTorch",
    "cached_bytes": " is reserved by PyTorch",
}
_ROLES = (Role.NONE, Role.WEIGHTS)
_MODULE_ENTRY = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")


class Adapter(Library):
    """The `Library` for PyTorch."""

    name = NAME
    copy_method = ".clone()"
    arrays_have_attributes = True
    packages = ("torch", "triton", "torchvision", "torchaudio")
    host_threads = (
        "torch._inductor.compile_worker",
        "torch.utils.data._utils.pin_memory",
        "torch.utils.data._utils.signal_handling",
    )
    # PyTorch replaces gradients and frees a graph's saved tensors without the GIL. Reading one meanwhile is a crash.
    is_thread_safe = False
    _reads_autograd = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        # Every tensor is read through its C base class, which runs no override.
        self._tensor = torch.Tensor.__base__
        self._plain_types = {class_key(torch.Tensor), class_key(torch.nn.Parameter)}
        self._graphs = GraphReader(torch)
        self._peaks = PeakCounters(torch)
        self._history = AllocatorHistory(torch)
        self.training = TorchTraining(torch)
        self._without_overrides = torch._C.DisableTorchFunction
        self._without_modes = getattr(torch._C, "_DisableTorchDispatch", nullcontext)
        self.array_types = (torch.Tensor, torch.UntypedStorage, *self._graphs.saved_types)
        self.handle_types = (torch.UntypedStorage,)

    def beside_threads(self) -> Library:
        adapter = copy.copy(self)
        adapter._reads_autograd = False
        return adapter

    def unfinished_work(self, find: Callable[[Sequence[type]], list[Any]]) -> str:
        iterators = find([self._torch.utils.data.dataloader._MultiProcessingDataLoaderIter])
        count = sum(map(batches_to_pin, iterators))
        return f"a DataLoader has yet to pin {count} of the batches that it is loading" if count else ""

    def pinned_objects(
        self, find: Callable[[Sequence[type]], list[Any]], is_pinned: Callable[[int], bool]
    ) -> list[Any]:
        # Freeing what was copied without blocking records an event, and PyTorch cannot handle that failing.
        storages = []
        with self._without_overrides(), self._without_modes():
            for tensor in filter(self._tensor.is_cpu.__get__, find([self._torch.Tensor])):
                with suppress(RuntimeError):
                    storage = self._tensor.untyped_storage(tensor)
                    if is_pinned(storage.data_ptr()):
                        storages.append(storage)
        return storages

    @contextmanager
    def plainly(self) -> Iterator[None]:
        """Hides what is done with tensors meanwhile from the user's subclasses and modes."""
        with self._without_overrides(), self._without_modes():
            yield

    def mover(self, offloaded: Mapping[int, HostBlock]) -> Mover | None:
        from gpumagic._libraries.torch.mover import TorchMover

        return TorchMover(self._torch, self, offloaded) if self.has_used_gpu() else None

    def rescuer(self) -> Rescuer | None:
        from gpumagic._libraries.torch.rescue import TorchRescuer

        return TorchRescuer(self._torch, self) if self.has_used_gpu() else None

    def why_unsupported(self) -> str:
        return "this PyTorch is built for ROCm, and only NVIDIA GPUs are supported" if self._torch.version.hip else ""

    def before_gpu_use(self, callback: Callable[[], None]) -> AbstractContextManager[None]:
        return before_gpu_use(self._torch, callback) if self.has_used_gpu() else nullcontext()

    def checking_indices(self) -> AbstractContextManager[None]:
        return checking_embeddings(self._torch)

    def with_hidden_tensors(self, arrays: list[Any]) -> tuple[list[Any], Counter[int], set[int]]:
        """Gives the arrays together with the tensors that only C++ had.

        Also gives, by id, how often C++ is known to refer to each, and which are the parts of sparse tensors.
        """
        found: dict[int, Any] = {}
        references = Counter[int]()
        components = set[int]()
        nodes: dict[int, Any] = {}
        fresh = {id(array): array for array in arrays}
        while fresh:
            found |= fresh
            tensors = [array for array in fresh.values() if issubclass(type(array), self._tensor)]
            links = [*self._graphs.links(tensors, list(fresh.values()), nodes), *self._gradients(tensors)]
            links = [link for link in links if issubclass(type(link.child), self._tensor)]
            references.update(id(link.child) for link in links)
            # A view that reads its base as other numbers, such as `.conj()` or `.real`, refers to it twice.
            views = (link for link in links if link.role == Role.BASE)
            references.update(id(base) for view, _, base, _ in views if self._reading(view) != self._reading(base))
            parts = [link.child for tensor in tensors for link in self._components(tensor)]
            components.update(map(id, parts))
            arrays = [*(link.child for link in links), *parts]
            fresh = {id(array): array for array in arrays if id(array) not in found}
        return list(found.values()), references, components

    def _reading(self, tensor: Any) -> tuple[bool, ...]:
        return self._tensor.is_complex(tensor), self._tensor.is_conj(tensor), self._tensor.is_neg(tensor)

    def devices_of(self, tensors: Sequence[Any]) -> list[int]:
        """Gives CUDA's number for each tensor's device, or -1."""
        # Tensors of other accelerators have device numbers too.
        return list(map(self._tensor.get_device, tensors)) if self.has_used_gpu() else [-1] * len(tensors)

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        # A model has thousands of tensors, so each step is one loop in C.
        base = self._tensor
        tensors = list(compress(arrays, map(issubclass, map(type, arrays), repeat(base))))
        spans = list(self._storage_spans(arrays)) if len(tensors) < len(arrays) else []
        with self._without_overrides(), self._without_modes():
            links = list(self._graphs.links(tensors, arrays)) if thorough and self._reads_autograd else []
            ordinals = self.devices_of(tensors)
            if min(ordinals, default=0) < 0:
                tensors = [tensor for tensor, ordinal in zip(tensors, ordinals, strict=True) if ordinal >= 0]
                ordinals = [ordinal for ordinal in ordinals if ordinal >= 0]
            try:
                spans += self._spans(tensors, ordinals)
            except RuntimeError:
                # Sparse tensors and wrapper subclasses have no memory of their own.
                for tensor, ordinal in zip(tensors, ordinals, strict=True):
                    try:
                        spans += self._spans([tensor], [ordinal])
                    except RuntimeError:
                        links += self._components(tensor)
            if self._reads_autograd:
                links += self._gradients(tensors)
        return Findings(spans, links)

    def _spans(self, tensors: Sequence[Any], ordinals: Sequence[int]) -> list[Span]:
        storage_type = self._torch.UntypedStorage
        storages = list(map(self._tensor.untyped_storage, tensors))
        class_keys = map(class_key, map(type, tensors))
        if all(map(self._plain_types.__contains__, class_keys)):
            addresses = list(map(storage_type.data_ptr, storages))
        else:
            # The compiler's fake tensors claim to be on the GPU, and warn if asked for their address.
            addresses = [0 if storage.device.type == "meta" else storage.data_ptr() for storage in storages]
        sizes = map(storage_type.nbytes, storages)
        visible_sizes = map(self._tensor.nbytes.__get__, tensors)
        are_weights = map(issubclass, map(type, tensors), repeat(self._torch.nn.Parameter))
        roles = map(_ROLES.__getitem__, are_weights)
        fields = zip(tensors, ordinals, addresses, sizes, visible_sizes, repeat(None), roles)
        spans = map(tuple.__new__, repeat(Span), fields)
        return list(compress(spans, addresses))

    def _gradients(self, tensors: Sequence[Any]) -> list[Link]:
        base = self._tensor
        # Asking any other tensor for its gradient makes PyTorch warn.
        if not all(map(base.is_leaf.__get__, tensors)):
            tensors = [
                tensor for tensor in tensors if base.is_leaf.__get__(tensor) or base.retains_grad.__get__(tensor)
            ]
        gradients = zip(tensors, map(base.grad.__get__, tensors), strict=True)
        return [
            Link(tensor, ".grad", gradient, Role.GRADIENTS) for tensor, gradient in gradients if gradient is not None
        ]

    def _components(self, tensor: Any) -> Iterator[Link]:
        for name in _COMPONENTS.get(str(self._tensor.layout.__get__(tensor)), ()):
            with self._torch.no_grad():
                component = getattr(self._tensor, name)(tensor)
            yield Link(tensor, f".{name}()", component)

    def _storage_spans(self, arrays: Sequence[Any]) -> Iterator[Span]:
        for storage in arrays:
            if type(storage) is not self._torch.UntypedStorage or not storage.is_cuda:
                continue
            size = storage.nbytes()
            if not size:
                continue
            # The storage of a wrapper subclass, such as a DTensor, has a size but no address.
            with suppress(RuntimeError):
                address = storage.data_ptr()
                if address:
                    yield Span(storage, storage.device.index, address, size, size)

    def describe(self, array: Any) -> str:
        if not issubclass(type(array), self._tensor):
            return "torch storage"
        with self._without_overrides():
            dtype = str(self._tensor.dtype.__get__(array)).removeprefix("torch.")
            if self._tensor.is_nested.__get__(array):
                return f"torch {dtype} nested"
            return f"torch {dtype} {tuple(self._tensor.shape.__get__(array))}"

    def holder_role(self, holder: type) -> tuple[bool, Role] | None:
        if issubclass(holder, self._torch.nn.Module):
            return True, Role.OTHER
        if issubclass(holder, self._torch.optim.Optimizer):
            return False, Role.STATE
        return None

    def tidy_path(self, path: str) -> str:
        return _MODULE_ENTRY.sub(lambda entry: f"[{entry[1]}]" if entry[1].isdigit() else f".{entry[1]}", path)

    def native_references(self, objects: Sequence[Any]) -> Iterable[tuple[int, int]]:
        # The collector does not list the saved tensors that activation checkpointing keeps.
        saved = tracked_instances(self._graphs.saved_types, gc.get_referents(*objects))
        arrays = {id(array): array for array in (*tracked_instances([self._tensor], objects), *saved)}
        counts = Counter(id(link.child) for link in self._close_over_links(arrays))
        counts.update(references_to_pack_hooks(objects, counts))
        extra = self._references_from_cpp
        with self._without_overrides():
            for key, array in arrays.items():
                if not issubclass(type(array), self._tensor):
                    continue
                users = self._tensor._use_count(array) - 1
                if users:
                    counts[key] += extra - users
        return counts.items()

    @cached_property
    def _references_from_cpp(self) -> int:
        """Counts the references that a tensor's Python object gains while C++ holds it. That changed during 2.10."""
        with self.plainly():
            tensor = self._torch.empty(1, device="cpu")
            holder = self._torch.empty(1, device="cpu")
            before = sys.getrefcount(tensor)
            holder.grad = tensor
            return sys.getrefcount(tensor) - before

    def _close_over_links(self, arrays: dict[int, Any]) -> list[Link]:
        """Adds the tensors that their links lead to, and returns each link once."""
        fresh = arrays
        first_count = len(arrays)
        while True:
            links = self.inspect(list(fresh.values()), thorough=True).links
            children = tracked_instances([self._tensor], [link.child for link in links])
            fresh = {id(child): child for child in children if id(child) not in arrays}
            if not fresh:
                break
            arrays.update(fresh)
        if len(arrays) == first_count:
            return links
        # Graphs share nodes, which only a single reading lists once.
        return self.inspect(list(arrays.values()), thorough=True).links

    def native_cycles(self, arrays: Sequence[Any]) -> Iterable[tuple[int, Callable[[], None]]]:
        # After `backward(create_graph=True)`, a gradient has a graph, which leads back to its tensor.
        tensors = tracked_instances([self._tensor], arrays) if self._reads_autograd else []
        with self._without_overrides():
            tied = [link.parent for link in self._gradients(tensors) if self._tensor.grad_fn.__get__(link.child)]
        return [(id(tensor), partial(self._clear_gradient, weakref.ref(tensor))) for tensor in tied]

    def _clear_gradient(self, reference: weakref.ref[Any]) -> None:
        tensor = reference()
        if tensor is not None:
            with self._without_overrides():
                self._tensor.grad.__set__(tensor, None)

    def are_all_users(self, arrays: Sequence[Any]) -> bool:
        if not all(issubclass(type(array), self._tensor) for array in arrays):
            return False
        with self._without_overrides():
            storages = list(map(self._tensor.untyped_storage, arrays))
        # The storage's Python object is one more user.
        users = Counter(storage._cdata for storage in storages)
        return all(self._torch._C._storage_Use_Count(handle) == count + 1 for handle, count in users.items())

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        message = message_of(error)
        if not issubclass(type(error), RuntimeError):
            return None
        if not (issubclass(type(error), self._torch.cuda.OutOfMemoryError) or message.startswith(_NO_MEMORY)):
            return None
        found = {field: re.search(_SIZE + words, message) for field, words in _FIGURES.items()}
        figures: dict[str, Any] = {field: parse_size(size[1]) for field, size in found.items() if size}
        return failed_allocation_in(NAME, message)._replace(
            limit_name="set_per_process_memory_fraction", can_expand=self.pool_rules() is not None, **figures
        )

    def has_used_gpu(self) -> bool:
        # Some of the allocator's functions crash the process until this is true.
        return bool(self._torch.cuda.is_initialized())

    def pools(self, ordinal: int) -> Sequence[Pool]:
        return [read_pool(self._torch, ordinal)] if self.has_used_gpu() and has_counters(self._torch) else ()

    def caches(self, ordinal: int) -> Sequence[Cache]:
        if not self.has_used_gpu():
            return ()
        return [
            Cache(Kind.WORKSPACES, "cuBLAS workspaces", self._torch._C._cuda_clearCublasWorkspaces),
            Cache(Kind.GARBAGE, "tensors that other processes have released", self._torch.cuda.ipc_collect),
        ]

    def pinned_bytes(self) -> int | None:
        if not self.has_used_gpu():
            return 0
        if not hasattr(self._torch.cuda, "host_memory_stats_as_nested_dict"):
            return None
        statistics = self._torch.cuda.host_memory_stats_as_nested_dict()
        # The counter that includes the cache was renamed in PyTorch 2.10.
        counter = statistics.get("reserved_bytes") or statistics["allocated_bytes"]
        return int(counter["current"])

    def release_pinned(self) -> None:
        if self.has_used_gpu() and hasattr(self._torch._C, "_host_emptyCache"):
            self._torch._C._host_emptyCache()

    def graph_types(self) -> Sequence[type]:
        generic = getattr(getattr(self._torch, "accelerator", None), "Graph", None)  # in newer releases
        return (self._torch.cuda.CUDAGraph, generic) if generic else (self._torch.cuda.CUDAGraph,)

    def why_unnamed(self) -> Message:
        if self._graphs.shows_saved:
            return NOTHING
        return report_notes.graphs_unread(version=str(self._torch.__version__))

    def stream_types(self) -> Sequence[type]:
        return (self._torch.cuda.Stream,)

    def streams(self, find: Callable[[Sequence[type]], list[Any]]) -> Iterable[int]:
        if not self.has_used_gpu():
            return ()
        owned = [stream for stream in find(self.stream_types()) if not is_external(stream)]
        return [stream.cuda_stream for stream in (self._torch.cuda.current_stream(), *owned)]

    def why_uncounted(self, cells: Sequence[str]) -> str:
        return why_uncounted(self._torch, cells) if self.has_used_gpu() else ""

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch:
        return CounterWatch(self._torch, self._peaks, self._history, ordinals, detail, locate)

    def trace(self) -> Tracer:
        return HistoryTracer(self._torch, self._history)

    def limit_bytes(self, ordinal: int, total_bytes: int) -> int | None:
        if not (self.has_used_gpu() and has_counters(self._torch)):
            return None
        fraction = self._torch.cuda.get_per_process_memory_fraction(ordinal)
        return int(fraction * total_bytes) if fraction < 1 else None

    def pool_rules(self) -> PoolRules | None:
        has_fixed_segments = self.has_used_gpu() and is_native(self._torch) and not has_expandable_segments(self._torch)
        return POOL_RULES if has_fixed_segments else None
