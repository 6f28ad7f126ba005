"""Turns PyTorch's GPU tensors into CPU tensors, in a process that will not use the GPU again."""

import warnings
from contextlib import suppress
from typing import Any

from gpumagic._device.protocols import Extent
from gpumagic._heap.objects import all_instances, keep_for_good
from gpumagic._libraries.moving import Reader, Rescuer, refuse_the_gpu
from gpumagic._libraries.readings import Span
from gpumagic._libraries.torch.modules import attributes_of
from gpumagic._libraries.torch.parts import TorchObjects
from gpumagic._libraries.torch.tensors import TensorReader
from gpumagic._libraries.torch.threads import before_gpu_use
from gpumagic._records.kinds import Role


def torchscript_modules(torch: Any) -> list[Any]:
    """Lists the compiled objects behind all TorchScript modules."""
    modules = (attributes_of(module).get("_c") for module in all_instances([torch.jit.ScriptModule]))
    return [module for module in modules if type(module) is torch._C.ScriptModule]


class TorchRescuer(Rescuer):
    """The `Rescuer` for PyTorch."""

    def __init__(self, torch: Any, reader: TensorReader) -> None:
        self._torch = torch
        self._reader = reader
        self._tensor = torch.Tensor.__base__
        self.freeable_types = (torch.Tensor,)

    def arrays(self) -> list[Any]:
        tensors = [*self.weights_of_torchscript(), *all_instances([self._torch.Tensor])]
        links = self._reader.inspect(tensors, False).links
        gradients = [link.child for link in links if link.role == Role.GRADIENTS]
        return list({id(tensor): tensor for tensor in (*tensors, *gradients)}.values())

    def weights_of_torchscript(self) -> list[Any]:
        """Lists the weights and buffers of TorchScript modules. They have no Python object until they are asked for."""
        core = self._torch._C
        compiled = torchscript_modules(self._torch)
        tables = [table(module) for module in compiled for table in (core.ParameterDict, core.BufferDict)]
        tensors = [tensor for table in tables for _, tensor in table.items()]
        return [tensor for tensor in tensors if tensor is not None]

    def can_rescue(self, array: Any) -> bool:
        base = self._tensor
        with self._reader.plainly():
            # A jagged tensor has its values in a plain one.
            is_packed = base.is_nested.__get__(array) and base.layout.__get__(array) == self._torch.strided
            if is_packed or base.is_quantized.__get__(array):
                return self._reader.devices_of([array])[0] < 0
            return True

    def rescue(self, read: Reader) -> None:
        with self._reader.plainly():
            tensors = self.arrays()
            self._keep_storages(tensors)
            spans, links = self._reader.inspect(tensors, False)
            parts = [link for link in links if link.role != Role.GRADIENTS]
            storages: dict[Extent, Any] = {}
            for span in (*spans, *self._reader.inspect([link.child for link in parts], False).spans):
                self._rescue_dense(span, read, storages)
            sparse: dict[int, tuple[Any, list[Any]]] = {}
            for link in parts:
                _, components = sparse.setdefault(id(link.parent), (link.parent, []))
                components.append(link.child)
            for tensor, components in sparse.values():
                self._rescue_sparse(tensor, components)
        before_gpu_use(self._torch, refuse_the_gpu).__enter__()

    def _keep_storages(self, tensors: list[Any]) -> None:
        """Keeps the tensors' storages for good. Freeing one could call CUDA, also if it is in pinned host memory."""
        everything, _, _ = self._reader.with_hidden_tensors(tensors)
        spans = self._reader.inspect(everything, False).spans
        keep_for_good([self._tensor.untyped_storage(span.array) for span in spans])
        cuda_objects = TorchObjects(self._torch, self._reader)
        keep_for_good(cuda_objects.pinned_objects(lambda _: everything, lambda _: True))

    def _rescue_dense(self, span: Span, read: Reader, storages: dict[Extent, Any]) -> None:
        torch = self._torch
        base = self._tensor
        tensor = span.array
        extent = self.extent_of(span)
        if extent not in storages:
            values = read(extent)
            if values is None:
                return
            storages[extent] = torch.frombuffer(values, dtype=torch.uint8).untyped_storage()
        # Quantised and nested tensors cannot be rebuilt this way.
        with suppress(RuntimeError), torch.inference_mode(base.is_inference(tensor)), torch.no_grad():
            copy = torch.empty(0, dtype=base.dtype.__get__(tensor), device="cpu")
            copy.set_(storages[extent], base.storage_offset(tensor), base.size(tensor), base.stride(tensor))
            torch._C._set_conj(copy, base.is_conj(tensor))
            torch._C._set_neg(copy, base.is_neg(tensor))
            base.data.__set__(tensor, copy)

    def _rescue_sparse(self, tensor: Any, components: list[Any]) -> None:
        """Rebuilds a sparse tensor from its indices and its values, which are on the CPU by now if they had a copy."""
        torch = self._torch
        base = self._tensor
        if not all(map(base.is_cpu.__get__, components)):
            return
        layout = base.layout.__get__(tensor)
        options = {"size": base.size(tensor), "device": "cpu", "check_invariants": False}
        with suppress(RuntimeError), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            if layout == torch.sparse_coo:
                copy = torch.sparse_coo_tensor(*components, is_coalesced=base.is_coalesced(tensor), **options)
                base.data.__set__(tensor, copy)
            else:
                # Setting `data` would leave its components on the GPU.
                copy = torch.sparse_compressed_tensor(*components, layout=layout, **options)
                torch._C._swap_tensor_impl(tensor, copy)
