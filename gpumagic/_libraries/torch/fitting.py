"""Saves PyTorch's tensors, gradients and random states before the trials of `--fit`, and puts them back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from gpumagic._core.introspection import attribute_dict
from gpumagic._heap.objects import tracked_instances
from gpumagic._libraries.fitting import Fitting, Saved, do_all
from gpumagic._libraries.torch.allocator import has_started
from gpumagic._libraries.torch.indices import checking_indices
from gpumagic._libraries.torch.rescue import TorchRescuer, torchscript_modules
from gpumagic._libraries.torch.tensors import TensorReader, are_leaves
from gpumagic._libraries.torch.training import after_each_step

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def _has_memory(storage: Any) -> bool:
    """Says whether a storage has memory of its own. A compiled CUDA graph takes its outputs' away at its next call."""
    with suppress(RuntimeError):
        return storage.device.type in ("cpu", "cuda") and bool(storage.data_ptr() or not storage.nbytes())
    return False


def _storage_of(torch: Any, tensor: Any) -> Any:
    """Gives a tensor's storage, or None for one that has no memory of its own, such as a sparse one or a DTensor."""
    with suppress(RuntimeError):
        storage = torch.Tensor.__base__.untyped_storage(tensor)
        return storage if _has_memory(storage) else None
    return None


class _Values:
    """The bytes of one storage."""

    def __init__(self, torch: Any, storage: Any) -> None:
        self._torch = torch
        self.storage = storage
        self.address: int = storage.data_ptr()
        self.size: int = storage.nbytes()
        self.contents = bytearray()

    def _own_bytes(self) -> Any:
        empty = self._torch.empty(0, dtype=self._torch.uint8, device=self.storage.device)
        return empty.set_(self.storage)[: self.size]

    def _copied_bytes(self) -> Any:
        return self._torch.frombuffer(self.contents, dtype=self._torch.uint8)

    def take(self) -> None:
        self.contents = bytearray(self.size)
        self._copied_bytes().copy_(self._own_bytes())

    def put_back(self) -> None:
        if not _has_memory(self.storage):
            return
        if self.storage.nbytes() < self.size:
            self.storage.resize_(self.size)
        # A CPU tensor may lie in a file that is mapped only for reading.
        if self.storage.is_cuda or not self._own_bytes().equal(self._copied_bytes()):
            self._own_bytes().copy_(self._copied_bytes())


class _SparseValues:
    """The contents of a sparse tensor, whose storages change with its number of elements."""

    def __init__(self, tensor: Any, components: Sequence[Any]) -> None:
        self._tensor = tensor
        self._copy: Any = None
        self.size: int = sum(component.nbytes for component in components)

    def take(self) -> None:
        self._copy = self._tensor.detach().to("cpu", copy=True)

    def put_back(self, has_gpu: bool) -> None:
        if has_gpu or self._tensor.is_cpu:
            self._tensor.copy_(self._copy)


class _Tensor:
    """A tensor's memory, gradient, hooks and attributes. It goes through the base class, so no override runs.

    Keeping the gradient on the GPU would take room that the cell frees. So it is kept only if it `shares_gradient`
    with something else, and is otherwise made again from a copy.
    """

    def __init__(self, torch: Any, tensor: Any, gradient: Any, shares_gradient: bool) -> None:
        base = torch.Tensor.__base__
        self._torch = torch
        self._base = base
        self._tensor = tensor
        self._class = type(tensor)
        self._data = base.data.__get__(tensor)
        self._requires_grad = base.requires_grad.__get__(tensor)
        self._is_leaf = are_leaves(base, [tensor])
        self._hooks = {name: dict(getattr(base, name).__get__(tensor) or {}) for name in _HOOKS}
        self._attributes = dict(attribute_dict(tensor) or {})
        # By this count, a graph that was built before the trials would notice them, and refuse its backward pass.
        self._version = None if base.is_inference(tensor) else torch.autograd._unsafe_preserve_version_counter(tensor)
        self._gradient = gradient
        self._is_gradient_copied = gradient is not None and not shares_gradient
        is_dense = self._is_gradient_copied and gradient.layout == torch.strided
        self.size: int = gradient.nbytes if is_dense else 0

    def take(self) -> None:
        if self._is_gradient_copied:
            self._gradient = self._gradient.detach().to("cpu", copy=True)

    def _place_of(self, tensor: Any) -> tuple[object, ...]:
        base = self._base
        layout = base.storage_offset(tensor), base.size(tensor), base.stride(tensor), base.dtype.__get__(tensor)
        return base.untyped_storage(tensor)._cdata, layout

    def put_back_data(self) -> None:
        tensor = self._tensor
        base = self._base
        if _storage_of(self._torch, self._data) is None or _storage_of(self._torch, tensor) is None:
            return
        if self._place_of(tensor) != self._place_of(self._data):
            base.data.__set__(tensor, self._data)
        # A lazy module's weights change their class at the first pass.
        if type(tensor) is not self._class:
            tensor.__class__ = self._class
        attributes = attribute_dict(tensor)
        if attributes is not None:
            attributes.clear()
            attributes.update(self._attributes)
        for name, hooks in self._hooks.items():
            now = getattr(base, name).__get__(tensor)
            if now:
                now.clear()
                now.update(hooks)
        if self._version:
            self._version.__exit__()
        if self._is_leaf:
            self._put_back_leaf()

    def _put_back_leaf(self) -> None:
        tensor = self._tensor
        base = self._base
        # A running sum such as `total += loss` has become part of a graph.
        if not are_leaves(base, [tensor]):
            if base._is_view(tensor):
                self._torch._C._swap_tensor_impl(tensor, self._data.detach())
            else:
                base.detach_(tensor)
        if base.requires_grad.__get__(tensor) != self._requires_grad:
            base.requires_grad.__set__(tensor, self._requires_grad)
        if not (self._is_gradient_copied and self._has_room_for_gradient()):
            base.grad.__set__(tensor, None)

    def _has_room_for_gradient(self) -> bool:
        current = self._base.grad.__get__(self._tensor)
        kind = (self._data.device, self._gradient.layout, self._gradient.dtype, self._gradient.shape)
        return current is not None and (current.device, current.layout, current.dtype, current.shape) == kind

    def put_back_gradient(self) -> None:
        if not (self._is_leaf and self._gradient is not None):
            return
        gradient = self._base.grad
        if not self._is_gradient_copied:
            gradient.__set__(self._tensor, self._gradient)
        elif self._has_room_for_gradient():
            # In place, since a CUDA graph may know its address.
            gradient.__get__(self._tensor).copy_(self._gradient)
        else:
            gradient.__set__(self._tensor, self._gradient.to(self._data.device, copy=True))


class _RandomStates:
    """The states of PyTorch's own generators, and of the user's."""

    def __init__(self, torch: Any, generators: Sequence[Any]) -> None:
        self._torch = torch
        everything = [torch.default_generator, *torch.cuda.default_generators, *generators]
        self._states = [(generator, generator.get_state()) for generator in everything]
        # Until CUDA starts, its generators do not exist, and the calls that would seed them wait in this list.
        waiting = () if has_started(torch) else torch.cuda._lazy_seed_tracker.get_calls()
        self._seedings = [call for call, _ in filter(None, waiting)]

    def put_back(self, has_gpu: bool) -> None:
        for generator, state in self._states:
            if has_gpu or generator.device.type == "cpu":
                generator.set_state(state)
        if has_gpu and has_started(self._torch):
            for seed in self._seedings:
                seed()


class _Modes:
    """The modes that a cell can switch outside any Python object: autograd's, and each TorchScript module's."""

    def __init__(self, torch: Any, scripts: Sequence[Any]) -> None:
        self._torch = torch
        self._is_grad_enabled = torch.is_grad_enabled()
        self._scripts = [(script, script.getattr("training")) for script in scripts if script.hasattr("training")]

    def put_back(self) -> None:
        self._torch.set_grad_enabled(self._is_grad_enabled)
        for script, is_training in self._scripts:
            script.setattr("training", is_training)


class _SavedTorch(Saved):
    """The tensors that the variables lead to, all tensors on a GPU, the modes and the random states."""

    def __init__(self, torch: Any, reader: TensorReader, objects: Sequence[Any]) -> None:
        self._torch = torch
        self._reader = reader
        self._modes = _Modes(torch, torchscript_modules(torch))
        self._random_states = _RandomStates(torch, tracked_instances([torch.Generator], objects))
        with self._plainly():
            tensors, gradients = self._tensors_and_gradients(tracked_instances([torch.Tensor], objects))
            storages = {id(tensor): _storage_of(torch, tensor) for tensor in tensors}
            distinct = {storage._cdata: storage for storage in storages.values() if storage is not None}
            self._values = [_Values(torch, storage) for storage in distinct.values() if storage.nbytes()]
            self._sparse = []
            for tensor in tensors:
                components = [link.child for link in reader.components(tensor)]
                if components:
                    self._sparse.append(_SparseValues(tensor, components))
            self._tensors = []
            for tensor in tensors:
                if storages[id(tensor)] is None or tensor.is_nested or tensor.is_quantized:
                    continue
                gradient = gradients.get(id(tensor))
                storage = None if gradient is None else _storage_of(torch, gradient)
                is_shared = storage is not None and storage._cdata in distinct
                self._tensors.append(_Tensor(torch, tensor, gradient, is_shared))
        self._parts: list[_Values | _SparseValues | _Tensor] = [*self._values, *self._sparse, *self._tensors]
        self.size_bytes = sum(part.size for part in self._parts)

    @contextmanager
    def _plainly(self) -> Iterator[None]:
        with self._reader.plainly(), self._torch.no_grad():
            yield

    def _tensors_and_gradients(self, reached: list[Any]) -> tuple[list[Any], dict[int, Any]]:
        """Lists the tensors, without those that are only gradients. Also gives the gradients, by their tensors' ids."""
        rescuer = TorchRescuer(self._torch, self._reader)
        everything = rescuer.arrays()
        ordinals = self._reader.devices_of(everything)
        on_gpu = [tensor for tensor, ordinal in zip(everything, ordinals, strict=True) if ordinal >= 0]
        named = {id(tensor): tensor for tensor in (*reached, *rescuer.weights_of_torchscript())}
        links = self._reader.gradients([*named.values(), *on_gpu])
        gradients = {id(link.parent): link.child for link in links}
        gradient_ids = set(map(id, gradients.values()))
        others = {id(tensor): tensor for tensor in on_gpu if id(tensor) not in gradient_ids}
        return list((named | others).values()), gradients

    def take(self, count: Callable[[int], None]) -> None:
        with self._plainly():
            for part in self._parts:
                part.take()
                count(part.size)

    def put_back(self, *, has_gpu: bool = True) -> None:
        # Apart, since the block in which the values go back restores autograd's mode as it found it.
        do_all([self._modes.put_back, partial(self._put_back_values, has_gpu)])

    def _put_back_values(self, has_gpu: bool) -> None:
        steps: list[Callable[[], None]] = [partial(self._random_states.put_back, has_gpu)]
        steps += (values.put_back for values in self._values if has_gpu or not values.storage.is_cuda)
        steps += (tensor.put_back_data for tensor in self._tensors)
        # Last, since these allocate, and the others free.
        steps += (partial(values.put_back, has_gpu) for values in self._sparse)
        steps += (tensor.put_back_gradient for tensor in self._tensors)
        with self._plainly():
            do_all(steps)

    def copies(self) -> Iterator[tuple[int, memoryview]]:
        for values in self._values:
            if values.storage.is_cuda:
                yield values.address, memoryview(values.contents)


class TorchFitting(Fitting):
    """The `Fitting` for PyTorch."""

    copies_own_arrays = True

    def __init__(self, torch: Any, reader: TensorReader) -> None:
        self._torch = torch
        self._reader = reader
        self.random_types = (torch.Generator,)
        schedulers = torch.optim.lr_scheduler
        self.stateful_types = (torch.nn.Module, torch.optim.Optimizer, schedulers.LRScheduler, torch.amp.GradScaler)

    def save(self, objects: Sequence[Any]) -> Saved:
        return _SavedTorch(self._torch, self._reader, objects)

    @contextmanager
    def guard(self, stepped: Callable[[Any], None]) -> Iterator[None]:
        with checking_indices(self._torch), after_each_step(self._torch, [stepped]):
            yield
