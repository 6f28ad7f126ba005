"""Reads PyTorch's models, optimisers and call stacks.

No module gets a hook, since `torch.compile` would trace it.
The stack says which phase and module an allocation is in.
"""

import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any

from gpumagic._heap.objects import tracked_instances
from gpumagic._libraries.torch.allocator import has_started
from gpumagic._libraries.torch.modules import Path, attributes_of, forward_lines, named_modules, values_of
from gpumagic._libraries.torch.new_state import NewStateHooks
from gpumagic._libraries.tracing import Frame, ModuleName, Purpose, Stack, Training
from gpumagic._records.kinds import Phase, Role

_WORD = re.compile(r"\w+")
_ATTENTION = re.compile(r"att(en|n)", re.IGNORECASE)
_FRAMES_OF_AN_OPERATION = 4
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


@dataclass(eq=False)
class _Node:
    path: Path
    lines: frozenset[tuple[str, int]]  # empty for a container, such as a ModuleList
    children: list["_Node"] = field(default_factory=list)

    def running(self, line: tuple[str, int], is_direct: bool = True) -> Iterator[tuple["_Node", bool]]:
        """Gives the nearest modules below that have this line, each with whether only containers lie between."""
        for child in self.children:
            if line in child.lines:
                yield child, is_direct
            elif child.children:
                yield from child.running(line, is_direct and not child.lines)


class ModuleNamer:
    """Finds the module that a call stack is in. It keeps the models' trees as plain data.

    A frame shows whose `forward` is running, and the calling line shows which attribute was called. Where that leaves
    several modules, they are named together: by `*` for numbered ones, and otherwise by their parent.
    """

    def __init__(self, models: Mapping[str, object]) -> None:
        self._root = _Node((), frozenset())
        self._called: dict[tuple[_Node, Stack], list[_Node]] = {}
        lines: dict[int, frozenset[tuple[str, int]]] = {}
        for name, model in models.items():
            nodes: dict[Path, _Node] = {(): self._root}
            for inner, module in named_modules(model):
                cls = type(module)
                if id(cls) not in lines:
                    lines[id(cls)] = frozenset(forward_lines(cls))
                path = (name, *inner)
                nodes[path] = _Node(path, lines[id(cls)])
                nodes[path[:-1]].children.append(nodes[path])

    def name(self, stack: Stack) -> ModuleName | None:
        nodes = [self._root]
        end = len(stack)
        for index in reversed(range(len(stack))):
            if stack[index][2] == "forward":
                call = stack[index:end]
                for node in nodes:
                    if (node, call) not in self._called:
                        self._called[node, call] = _called_by(node, call[0], call[1:])
                callees = [called for node in nodes for called in self._called[node, call]]
                if callees:
                    nodes = callees
                end = index + 1
        return _folded([node.path for node in nodes])


def _called_by(parent: _Node, forward: Frame, callers: Stack) -> list[_Node]:
    if forward[:2] in parent.lines and not any(function == "_call_impl" for *_, function in callers):
        return [parent]  # by `super().forward`
    found = list(parent.running(forward[:2]))
    words = {word for filename, line, _ in callers for word in _WORD.findall(linecache.getline(filename, line))}

    def is_named(node: _Node) -> bool:
        # A model's own name may be a path, such as `trainer.model`.
        names = [step.rpartition(".")[2] for step in node.path[len(parent.path) :] if not step.isdigit()]
        return bool(names) and words.issuperset(names)

    named = [node for node, _ in found if is_named(node)]
    direct = [node for node, is_direct in found if is_direct]
    return named or direct or [node for node, _ in found]


def _folded(paths: Sequence[Path]) -> ModuleName | None:
    steps: list[str] = []
    for names in map(set, zip(*paths, strict=False)):
        if len(names) > 1 and not all(name.isdigit() for name in names):
            break
        steps.append("*" if len(names) > 1 else names.pop())
        # `layers.*.mlp` is as deep as a reader can act on.
        if "*" in steps[:-1] and steps[-1] != "*":
            break
    if not steps:
        return None
    count = len({path[: len(steps)] for path in paths})
    return ModuleName(".".join(steps), count)


@lru_cache(maxsize=1024)
def _within_torch(filename: str) -> str:
    _, found, path = filename.replace("\\", "/").rpartition("/torch/")
    return path if found else ""


def _calls_closure(frame: Frame) -> bool:
    return "closure(" in linecache.getline(*frame[:2])


def _with_operation(purpose: Purpose, stack: Stack) -> Purpose:
    """Adds what the innermost frames of a forward pass show."""
    frames = stack[:_FRAMES_OF_AN_OPERATION]
    texts = [f"{function} {linecache.getline(filename, line)}" for filename, line, function in frames]
    forward = next((filename for filename, _, function in stack if function == "forward"), "")
    return purpose._replace(
        is_in_layer=_within_torch(forward).startswith("nn/modules/"),
        is_attention=any(map(_ATTENTION.search, texts)),
        is_softmax=any("softmax" in text for text in texts[:1]),
    )


@contextmanager
def after_each_step(torch: Any, listeners: Sequence[Callable[[Any], None]]) -> Iterator[None]:
    """Calls each listener with the optimiser, after any optimiser's step that is not compiled or captured."""

    def after_step(optimiser: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if not (has_started(torch) and torch.cuda.is_current_stream_capturing()):
            for listener in list(listeners):
                listener(optimiser)

    with import_module("torch.optim.optimizer").register_optimizer_step_post_hook(after_step):
        yield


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
            is_for_cache=any(filename.endswith("cache_utils.py") for filename, _, _ in stack[:_FRAMES_OF_AN_OPERATION]),
            may_be_workspace=self._may_be_workspace(phase, stack),
        )
        if phase is Phase.FORWARD:
            purpose = _with_operation(purpose, stack)
        if compiled:
            return purpose, stack[compiled[-1] :]
        return purpose, stack

    def _may_be_workspace(self, phase: Phase, stack: Stack) -> bool:
        # Autograd's thread has no frames to go by.
        if phase is Phase.BACKWARD:
            return bool(self._torch.backends.cudnn.benchmark)
        return bool(stack) and _within_torch(stack[0][0]) == "nn/modules/conv.py"

    def state_of(self, optimiser: Any) -> list[Any]:
        state = attributes_of(optimiser).get("state")
        values = [value for entry in values_of(state) for value in values_of(entry)]
        # L-BFGS keeps lists of them.
        lists = [dict(enumerate(value)) for value in values if type(value) is list]
        return self._tensors_in([*values_of(state), *lists])

    def on_new_state(self, optimiser: Any, made: Callable[[Any], None]) -> Callable[[], None] | None:
        fields = attributes_of(optimiser)
        # A wrapper, such as accelerate's, has no hooks of its own.
        if "_optimizer_step_pre_hooks" not in fields:
            return None
        with self._without_overrides():
            weights = [weight for weight in self.weights_in([optimiser]) if weight.requires_grad]
        if all(fields["state"].get(weight) for weight in weights):
            return None
        return NewStateHooks(self._torch, optimiser, made).cancel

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
