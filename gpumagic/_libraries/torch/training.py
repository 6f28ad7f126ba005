"""Reads PyTorch's models, optimisers and call stacks.

No hook is installed, since `torch.compile` would trace it. The stack says which phase and module an allocation is in.
"""

import linecache
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

from gpumagic._core.patching import around_calls
from gpumagic._heap.objects import tracked_instances
from gpumagic._libraries.torch.modules import ModuleNamer, attributes_of, named_modules, values_of
from gpumagic._libraries.tracing import Frame, ModuleName, Purpose, Stack, Training
from gpumagic._records.kinds import Phase, Role

_COMPILED = ("_dynamo/eval_frame.py", "compile_wrapper")
_RUNTIME = "_functorch/_aot_autograd/"
_PHASES = {
    ("nn/modules/module.py", "_call_impl"): Phase.FORWARD,
    ("autograd/__init__.py", "backward"): Phase.BACKWARD,
    ("autograd/__init__.py", "grad"): Phase.BACKWARD,
    ("_tensor.py", "backward"): Phase.BACKWARD,
    ("optim/optimizer.py", "wrapper"): Phase.OPTIMISER,
}
_MAKING_WEIGHTS = ("__init__", "_apply", "__deepcopy__")
# One of these is in every stack but those of autograd's own threads, which Python did not start.
_THREAD_STARTS = {"<module>", "_bootstrap"}


@lru_cache(maxsize=1024)
def _within_torch(filename: str) -> str:
    _, found, path = filename.replace("\\", "/").rpartition("/torch/")
    return path if found else ""


def _calls_closure(frame: Frame) -> bool:
    return "closure(" in linecache.getline(*frame[:2])


class TorchTraining(Training):
    """The `Training` for PyTorch."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._tensor = torch.Tensor.__base__
        self._without_overrides = torch._C.DisableTorchFunction
        self.module_type = torch.nn.Module
        self.optimiser_type = torch.optim.Optimizer

    def purpose_of(self, stack: Stack) -> tuple[Purpose, Stack]:
        places = [(_within_torch(filename), function) for filename, _, function in stack]
        phases = list(map(_PHASES.get, places))
        if _THREAD_STARTS.isdisjoint(function for _, function in places):
            phases.append(Phase.BACKWARD)
        phase = next(filter(None, phases), Phase.NONE)
        # Lightning and L-BFGS run the whole step inside the optimiser's call.
        if phase is Phase.OPTIMISER and any(map(_calls_closure, stack[: phases.index(phase)])):
            phase = Phase.NONE
        is_recomputed = Phase.BACKWARD in phases and (
            phase is Phase.FORWARD or ("utils/checkpoint.py", "recompute_fn") in places
        )
        compiled = [index for index, place in enumerate(places) if place == _COMPILED or place[0].startswith(_RUNTIME)]
        purpose = Purpose(
            Phase.BACKWARD if is_recomputed else phase,
            starts_backward=("autograd/__init__.py", "_make_grads") in places,
            is_recomputed=is_recomputed,
            is_compiled=bool(compiled),
            is_for_weights=any(path.startswith("nn/") and name in _MAKING_WEIGHTS for path, name in places),
            is_for_all_weights=any(function.startswith("_multi_tensor_") for _, function in places),
        )
        if compiled:
            return purpose, stack[compiled[-1] :]
        return purpose, stack

    def state_of(self, optimiser: Any) -> list[Any]:
        state = attributes_of(optimiser).get("state")
        values = [value for entry in values_of(state) for value in values_of(entry)]
        # L-BFGS keeps lists of them.
        lists = [dict(enumerate(value)) for value in values if type(value) is list]
        return self._tensors_in([*values_of(state), *lists])

    def weights_in(self, objects: list[Any]) -> list[Any]:
        groups = []
        for optimiser in tracked_instances([self.optimiser_type], objects):
            param_groups = attributes_of(optimiser).get("param_groups")
            if type(param_groups) is list:
                groups += [group for group in param_groups if type(group) is dict]
        weight_lists = (group.get("params") for group in groups)
        return self._tensors_in(dict(enumerate(weights)) for weights in weight_lists if type(weights) is list)

    def contents_of(self, model: Any) -> Mapping[Role, list[Any]]:
        modules = [attributes_of(module) for _, module in named_modules(model)]
        weights = self._tensors_in(module.get("_parameters") for module in modules)
        buffers = self._tensors_in(module.get("_buffers") for module in modules)
        contents: dict[Role, list[Any]] = {Role.WEIGHTS: [], Role.FROZEN_WEIGHTS: [], Role.BUFFERS: buffers}
        with self._without_overrides():
            for weight in weights:
                role = Role.WEIGHTS if self._tensor.requires_grad.__get__(weight) else Role.FROZEN_WEIGHTS
                contents[role].append(weight)
        return contents

    def _tensors_in(self, tables: Iterable[object]) -> list[Any]:
        values = [value for table in tables for value in values_of(table)]
        return [value for value in values if issubclass(type(value), self._tensor)]

    def models_among(self, modules: Iterable[Any]) -> list[Any]:
        unique = {id(module): module for module in modules}
        inner: set[int] = set()
        for key, model in unique.items():
            if key not in inner:
                inner.update(id(module) for path, module in named_modules(model) if path)
        return [model for key, model in unique.items() if key not in inner]

    def module_namer(self, models: Mapping[str, Any]) -> Callable[[Stack], ModuleName | None]:
        return ModuleNamer(models).name

    def path_to(self, model: Any, module: Any) -> str | None:
        for path, candidate in named_modules(model):
            if candidate is module:
                return "".join(f".{step}" for step in path)
        return None

    def checking_indices(self) -> AbstractContextManager[None]:
        return _checking_embeddings(self._torch)


def _checking_embeddings(torch: Any) -> AbstractContextManager[None]:
    """Raises `IndexError` meanwhile for an index beyond an embedding's last row.

    On a GPU, such an index ends in an assertion, which no CUDA context survives.
    """

    def check(weight: Any = None, indices: Any = None, *_: object, **__: object) -> AbstractContextManager[None]:
        # The values of the compiler's tensors, of those under `vmap` and of those in a capture cannot be read.
        is_plain = type(indices) is torch.Tensor and not torch._C._functorch.is_functorch_wrapped_tensor(indices)
        is_readable = is_plain and indices.is_cuda and indices.numel() and not _is_being_recorded(torch)
        if not is_readable:
            return nullcontext()
        highest = int(indices.max())
        if highest >= len(weight):
            raise IndexError(
                f"index {highest:,} is beyond an embedding of {len(weight):,} rows, so --fit has stopped this run. "
                "The value may be longer than the model's longest sequence"
            )
        return nullcontext()

    return around_calls(torch, "embedding", check)


def _is_being_recorded(torch: Any) -> bool:
    return bool(torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing())
