"""Finds the memory behind PyTorch's tensors and autograd graphs. It runs no code of a subclass, a mode or a hook."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import compress, repeat
from operator import itemgetter
from types import FunctionType
from typing import Any

from gpumagic._core.introspection import class_key, class_name
from gpumagic._libraries.readings import Findings, Link, Span
from gpumagic._libraries.torch.allocator import has_started
from gpumagic._records.facts import ArrayInfo
from gpumagic._records.kinds import Role

_RAW = "_raw_saved_"
_first = itemgetter(0)
_Reader = Callable[[Any], list[Any]]
_Layout = tuple[Callable[[Any], Any], list[tuple[str, _Reader]]]  # for a node's successors, and for what it keeps
_COMPONENTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_ROLES = (Role.NONE, Role.WEIGHTS)


def are_leaves(base: Any, tensors: Sequence[Any]) -> bool:
    # PyTorch refuses to say for a view that was made without gradients, once its base has changed in place.
    with suppress(RuntimeError):
        return all(map(base.is_leaf.__get__, tensors))
    return False


class GraphReader:
    """A reader of the tensors that autograd graphs keep."""

    def __init__(self, torch: Any) -> None:
        self._tensor = torch.Tensor.__base__
        # Without these, what only they lead to stays unnamed.
        self._custom: Any = getattr(torch._C, "_FunctionBase", ())
        saved = getattr(getattr(torch._C, "_autograd", None), "SavedTensor", None)
        self.saved_types: tuple[type, ...] = (saved,) if saved else ()
        self.shows_saved = hasattr(saved, "data")
        self._layouts: dict[tuple[int, str], _Layout] = {}

    def links(
        self, tensors: Sequence[Any], others: Sequence[Any], seen: dict[int, Any] | None = None
    ) -> Iterator[Link]:
        """Gives the links from each tensor to all that its graph keeps. Each node is read once, and noted in `seen`."""
        # Activation checkpointing keeps its inputs as saved tensors of its own.
        if len(others) > len(tensors):
            for saved in others:
                if issubclass(type(saved), self.saved_types):
                    yield from (Link(saved, ".data", kept, Role.AUTOGRAD_GRAPH) for kept in _packed_in(saved))
        # The nodes are kept, since PyTorch makes their Python objects on demand and ids would be reused.
        seen = {} if seen is None else seen
        for tensor in tensors:
            whole = self._tensor._base.__get__(tensor)
            if whole is not None:
                yield Link(tensor, "._base", whole, Role.BASE)
            pending = []
            # PyTorch refuses to give the node of a view whose base was changed in place.
            with suppress(RuntimeError):
                pending.append(self._tensor.grad_fn.__get__(tensor))
            while pending:
                node = pending.pop()
                if node is None or id(node) in seen:
                    continue
                seen[id(node)] = node
                try:
                    following, steps = self._layout_of(type(node))
                    pending += map(_first, following(node))
                    for step, read in steps:
                        for kept in read(node):
                            yield Link(tensor, step, kept, Role.AUTOGRAD_GRAPH)
                except (RuntimeError, AttributeError):
                    continue

    def inputs_of(self, node: Any) -> list[Any]:
        following, _ = self._layout_of(type(node))
        return [earlier for earlier, _ in following(node) if earlier is not None]

    def saved_by(self, node: Any) -> list[Any]:
        """Lists the tensors that a node keeps."""
        kept = []
        for _, read in self._layout_of(type(node))[1]:
            with suppress(RuntimeError, AttributeError):
                kept += read(node)
        return [value for value in kept if issubclass(type(value), self._tensor)]

    def _layout_of(self, cls: type) -> _Layout:
        """Says how to read a class of nodes. A graph has thousands of nodes, of few classes."""
        base: Any = self._custom if issubclass(cls, self._custom) else cls
        name = class_name(cls)
        key = (id(base), name)
        if key not in self._layouts:
            readers: list[tuple[str, _Reader]] = [
                (f".{field.removeprefix('_raw_')}", partial(_saved_in, descriptor.__get__))
                for field, descriptor in vars(base).items()
                if field.startswith(_RAW)
            ]
            if base is self._custom:
                readers.insert(0, ("", lambda node: [node]))
            elif name == "AccumulateGrad":
                readers.insert(0, (".variable", lambda node: [node.variable]))
            steps = [(f".grad_fn.<{name}>{step}", read) for step, read in readers]
            self._layouts[key] = base.next_functions.__get__, steps
        return self._layouts[key]


def references_to_pack_hooks(objects: Sequence[Any], links: Mapping[int, int]) -> dict[int, int]:
    """Counts the references that saved tensors have to each pack hook, by the hook's id.

    A saved tensor holds both its hooks, but shows only the unpack hook. The pair is known by a shared variable.
    """
    closures = [function for function in objects if type(function) is FunctionType and function.__closure__]
    counts_by_cell = {}
    for function in closures:
        if id(function) in links:
            for cell in function.__closure__ or ():
                counts_by_cell[id(cell)] = links[id(function)]
    counts_by_hook = {}
    for function in closures:
        for cell in function.__closure__ or ():
            if id(cell) in counts_by_cell and id(function) not in links:
                counts_by_hook[id(function)] = counts_by_cell[id(cell)]
    return counts_by_hook


def _saved_in(field: Callable[[Any], Any], node: Any) -> list[Any]:
    value = field(node)
    if type(value) is tuple:
        return [kept for saved in value for kept in _packed_in(saved)]
    return _packed_in(value)


def _packed_in(saved: Any) -> list[Any]:
    # Older releases show a saved tensor only by unpacking it, so there it stays unnamed.
    parts = getattr(saved, "data", None), getattr(saved, "unpack_hook", None)
    return [part for part in parts if part is not None]


class TensorReader:
    """A reader of tensors, their gradients and their autograd graphs."""

    reads_autograd = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        # Every tensor is read through its C base class, which runs no override.
        self._tensor = torch.Tensor.__base__
        self._plain_types = {class_key(torch.Tensor), class_key(torch.nn.Parameter)}
        self.graphs = GraphReader(torch)
        self._without_overrides = torch._C.DisableTorchFunction
        self._without_modes = getattr(torch._C, "_DisableTorchDispatch", nullcontext)
        self.array_types: tuple[type, ...] = (torch.Tensor, torch.UntypedStorage, *self.graphs.saved_types)

    def has_used_gpu(self) -> bool:
        return has_started(self._torch)

    @contextmanager
    def plainly(self) -> Iterator[None]:
        """Hides what is done with tensors meanwhile from the user's subclasses and modes."""
        with self._without_overrides(), self._without_modes():
            yield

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
            links = [*self.graphs.links(tensors, list(fresh.values()), nodes), *self.gradients(tensors)]
            links = [link for link in links if issubclass(type(link.child), self._tensor)]
            references.update(id(link.child) for link in links)
            # A view that reads its base as other numbers, such as `.conj()` or `.real`, refers to it twice.
            views = (link for link in links if link.role == Role.BASE)
            references.update(id(base) for view, _, base, _ in views if self._reading(view) != self._reading(base))
            parts = [link.child for tensor in tensors for link in self.components(tensor)]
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
            links = list(self.graphs.links(tensors, arrays)) if thorough and self.reads_autograd else []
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
                        links += self.components(tensor)
            if self.reads_autograd:
                links += self.gradients(tensors)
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

    def gradients(self, tensors: Sequence[Any]) -> list[Link]:
        base = self._tensor
        # Asking any other tensor for its gradient makes PyTorch warn.
        if not are_leaves(base, tensors):
            tensors = [tensor for tensor in tensors if are_leaves(base, [tensor]) or base.retains_grad.__get__(tensor)]
        gradients = zip(tensors, map(base.grad.__get__, tensors), strict=True)
        return [
            Link(tensor, ".grad", gradient, Role.GRADIENTS) for tensor, gradient in gradients if gradient is not None
        ]

    def components(self, tensor: Any) -> Iterator[Link]:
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

    def node_of(self, tensor: Any) -> Any:
        # PyTorch refuses to give the node of a view whose base was changed in place.
        with suppress(RuntimeError):
            return self._tensor.grad_fn.__get__(tensor)
        return None

    def spans_of(self, tensor: Any) -> list[Span]:
        """Gives the span of a tensor on a GPU. Call it inside `plainly`."""
        ordinals = self.devices_of([tensor])
        with suppress(RuntimeError):
            return self._spans([tensor], ordinals) if ordinals[0] >= 0 else []
        return []

    def array_info(self, array: Any) -> ArrayInfo | None:
        if not issubclass(type(array), self._tensor):
            return None
        with self._without_overrides():
            if self._tensor.is_nested.__get__(array):
                return None
            dtype = self._tensor.dtype.__get__(array)
            return ArrayInfo(
                str(dtype).removeprefix("torch."), tuple(self._tensor.shape.__get__(array)), dtype.itemsize
            )

    def describe(self, array: Any) -> str:
        if not issubclass(type(array), self._tensor):
            return "torch storage"
        with self._without_overrides():
            dtype = str(self._tensor.dtype.__get__(array)).removeprefix("torch.")
            if self._tensor.is_nested.__get__(array):
                return f"torch {dtype} nested"
            return f"torch {dtype} {tuple(self._tensor.shape.__get__(array))}"
