"""Raises `IndexError` for an index that is out of range, before it reaches the GPU.

There it would end in an assertion, which no CUDA context survives. The checks stand in PyTorch's dispatcher, just above
the backends. So they see every thread and TorchScript, and unlike a dispatch mode they change no other operation.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from gpumagic._libraries.fitting import OUT_OF_RANGE


class _Lookup(NamedTuple):
    """A tensor of indices into something of a certain size."""

    indices: Any
    size: int
    counts_from_end: bool = False  # negative indices are allowed
    ignored: int | None = None


Arguments = Mapping[str, Any]  # of an operation, by name


def _in_each_dimension(arguments: Arguments) -> Iterator[_Lookup]:
    sizes = iter(arguments["self"].shape)
    for indices in arguments["indices"]:
        is_mask = indices is not None and indices.element_size() == 1
        if is_mask:
            for _ in indices.shape:
                next(sizes, None)
            continue
        size = next(sizes, None)
        if indices is not None and size is not None:
            yield _Lookup(indices, size, counts_from_end=True)


def _in_one_dimension(arguments: Arguments, counts_from_end: bool = False) -> Iterator[_Lookup]:
    shape = arguments["self"].shape
    dimension = arguments["dim"]
    if -len(shape) <= dimension < len(shape):
        yield _Lookup(arguments["index"], shape[dimension], counts_from_end)


def _in_all_elements(arguments: Arguments) -> Iterator[_Lookup]:
    yield _Lookup(arguments["index"], arguments["self"].numel(), counts_from_end=True)


def _in_rows(arguments: Arguments) -> Iterator[_Lookup]:
    table, *_ = arguments.values()
    for size in table.shape[:1]:
        yield _Lookup(arguments["indices"], size)


def _in_classes(arguments: Arguments) -> Iterator[_Lookup]:
    for size in arguments["self"].shape[:2][-1:]:
        yield _Lookup(arguments["target"], size, ignored=arguments["ignore_index"])


# The operations that take indices. All ordinary indexing ends in one of them.
_OPERATIONS: dict[Callable[[Arguments], Iterator[_Lookup]], tuple[str, ...]] = {
    _in_each_dimension: ("index", "_index_put_impl_"),
    _in_one_dimension: (
        *("gather", "index_select", "index_add", "index_add_", "index_copy", "index_copy_", "index_reduce"),
        *("index_reduce_", "scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"),
    ),
    partial(_in_one_dimension, counts_from_end=True): ("index_fill_",),
    _in_all_elements: ("take", "put_"),
    _in_rows: ("embedding", "embedding_renorm_", "_embedding_bag", "_embedding_bag_forward_only"),
    _in_classes: ("nll_loss_forward", "nll_loss2d_forward"),
}


class _Checker:
    """Makes the function that checks an operation's indices, and then passes the operation on."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def checking(self, operation: Any, lookups: Callable[[Arguments], Iterator[_Lookup]]) -> Callable[..., Any]:
        names = [argument.name for argument in operation._schema.arguments]

        def run(keys: Any, *arguments: Any, **keywords: Any) -> Any:
            with self._torch._C.DisableTorchFunction():
                if self._has_plain_shape(arguments[0]):
                    for lookup in lookups(dict(zip(names, arguments, strict=False), **keywords)):
                        self._check(lookup)
            return operation.redispatch(keys & self._below, *arguments, **keywords)

        return run

    def _has_plain_shape(self, tensor: Any) -> bool:
        is_plain = type(tensor) in (self._torch.Tensor, self._torch.nn.Parameter)
        # The compiler's tensors have no values, and their sizes may be symbols.
        return not (tensor.is_nested or tensor.is_meta) and (is_plain or not self._torch.compiler.is_compiling())

    def _can_read(self, indices: Any) -> bool:
        if not (self._has_plain_shape(indices) and indices.numel()) or indices.is_floating_point():
            return False
        return not (indices.is_cuda and self._torch.cuda.is_current_stream_capturing())

    def _check(self, lookup: _Lookup) -> None:
        indices = lookup.indices
        if not self._can_read(indices):
            return
        # Without the repeats of an expanded tensor, which PyTorch would copy in order to reduce it.
        shape = [length if stride else 1 for length, stride in zip(indices.shape, indices.stride(), strict=True)]
        indices = indices.as_strided(shape, indices.stride())
        if lookup.ignored is not None:
            indices = indices.masked_fill(indices == lookup.ignored, 0)
        lowest = -lookup.size if lookup.counts_from_end else 0
        for index in map(int, indices.aminmax()):
            if not lowest <= index < lookup.size:
                raise IndexError(f"index {index:,} {OUT_OF_RANGE} of size {lookup.size:,}")


@contextmanager
def checking_indices(torch: Any) -> Iterator[None]:
    checker = _Checker(torch)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for lookups, names in _OPERATIONS.items():
            for name in names:
                packet = getattr(torch.ops.aten, name)
                for overload in packet.overloads():
                    operation = getattr(packet, overload)
                    if _reaches_a_backend(torch, operation):
                        run = checker.checking(operation, lookups)
                        library.impl(operation, run, "BackendSelect", with_keyset=True)
        yield


def _reaches_a_backend(torch: Any, operation: Any) -> bool:
    """Says whether an overload is neither TorchScript's own, nor written in terms of another."""
    name = operation.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    return not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
