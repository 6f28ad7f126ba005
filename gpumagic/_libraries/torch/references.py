"""Counts the users of tensors and storages that Python does not know of, such as an export through DLPack."""

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from gpumagic._core.errors import UnknownVersion
from gpumagic._heap.objects import tracked_instances
from gpumagic._libraries.protocol import References
from gpumagic._libraries.readings import Link
from gpumagic._libraries.torch.tensors import TensorReader, references_to_pack_hooks


class TorchReferences(References):
    def __init__(self, torch: Any, reader: TensorReader) -> None:
        self._torch = torch
        self._reader = reader
        self._tensor = torch.Tensor.__base__
        self._without_overrides = torch._C.DisableTorchFunction

    def native_counts(self, objects: Sequence[Any]) -> Iterable[tuple[int, int]]:
        # The collector does not list the saved tensors that activation checkpointing keeps.
        saved = tracked_instances(self._reader.graphs.saved_types, gc.get_referents(*objects))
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
        counts.update(self._storage_counts(objects, arrays.values()))
        return counts.items()

    def _storage_counts(self, objects: Sequence[Any], arrays: Collection[Any]) -> dict[int, int]:
        """Counts the same for storages. Once one has been looked at, PyTorch keeps its Python object."""
        storages = tracked_instances([self._torch.UntypedStorage], objects)
        # In older releases it is kept without a reference, so there is none to explain.
        if not (storages and self._references_to_a_storage):
            return {}
        known = Counter[int]()
        with self._reader.plainly():
            for tensor in tracked_instances([self._tensor], list(arrays)):
                with suppress(RuntimeError):
                    known[self._tensor.untyped_storage(tensor)._cdata] += 1
        counts = {}
        for storage in storages:
            users = self._torch._C._storage_Use_Count(storage._cdata) - 1
            if users:
                counts[id(storage)] = self._references_to_a_storage + known[storage._cdata] - users
        return counts

    @cached_property
    def _references_to_a_storage(self) -> int:
        """Counts the references that a storage's Python object gains while a tensor uses it."""
        with self._reader.plainly():
            tensor = self._torch.empty(1, device="cpu")
            storage = tensor.untyped_storage()
            while_used = sys.getrefcount(storage)
            del tensor
            return while_used - sys.getrefcount(storage)

    @cached_property
    def _references_from_cpp(self) -> int:
        """Counts the references that a tensor's Python object gains while C++ holds it. That changed during 2.10."""
        with self._reader.plainly():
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
            links = self._reader.inspect(list(fresh.values()), thorough=True).links
            children = tracked_instances([self._tensor], [link.child for link in links])
            fresh = {id(child): child for child in children if id(child) not in arrays}
            if not fresh:
                break
            arrays.update(fresh)
        if len(arrays) == first_count:
            return links
        # Graphs share nodes, which only a single reading lists once.
        return self._reader.inspect(list(arrays.values()), thorough=True).links

    def native_cycles(self, arrays: Sequence[Any]) -> Iterable[tuple[int, Callable[[], None]]]:
        # After `backward(create_graph=True)`, a gradient has a graph, which leads back to its tensor.
        tensors = tracked_instances([self._tensor], arrays) if self._reader.reads_autograd else []
        with self._without_overrides():
            tied = [link.parent for link in self._reader.gradients(tensors) if self._reader.node_of(link.child)]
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


def unknown_users(
    torch: Any, arrays: Iterable[tuple[Any, Any]], references: Counter[int], components: Collection[int]
) -> Counter[int]:
    """Counts the unknown users of each storage, by the address of its C++ object.

    `arrays` has each tensor or bare storage with its storage. The rest is what `with_hidden_tensors` gives.
    """
    base = torch.Tensor.__base__
    users = Counter[int]()
    for array, storage in arrays:
        key = storage._cdata
        if key not in users:
            # The storage's Python object is one user.
            users[key] = torch._C._storage_Use_Count(key) - 1
        if array is not storage:
            # One use of a tensor is its Python object's, and each tensor is one use of its storage.
            users[key] += max(0, base._use_count(array) - 1 - references[id(array)])
            users[key] -= 1 + (id(array) in components)
    return users


def require_known_counts(torch: Any, reader: TensorReader) -> None:
    """Proves on small CPU tensors that this PyTorch's counts show each kind of export, and nothing else."""

    def count(tensor: Any) -> int:
        tensors, references, components = reader.with_hidden_tensors([tensor])
        arrays = [(found, found.untyped_storage()) for found in tensors]
        return unknown_users(torch, arrays, references, components)[tensor.untyped_storage()._cdata]

    with torch.inference_mode(False):
        plain, exported, aliased = (torch.empty(2, device="cpu")[1:] for _ in range(3))
        exports = [torch._C._to_dlpack(exported), torch._C._to_dlpack(aliased.detach())]
        is_as_expected = count(plain) == 0 and count(exported) > 0 and count(aliased) > 0
    del exports
    if not is_as_expected:
        raise UnknownVersion(f"PyTorch {torch.__version__} does not count the users of a tensor as expected")
