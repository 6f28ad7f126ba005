"""Describes PyTorch's models and optimisers for the diagnosis. It runs none of their code."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

from gpumagic._core.introspection import class_name, dict_of, mro_of
from gpumagic._libraries.torch.modules import Path, attributes_of, depth_first, expression_of, named_modules, values_of
from gpumagic._libraries.torch.tensors import TensorReader
from gpumagic._records.facts import LARGE_VOCABULARY, ArrayInfo, Blocks, Model, Optimiser

_CHECKPOINTING = frozenset({"checkpoint", "checkpoint_sequential"})
_NEARLY_ALL = 0.9
_LEAST_BLOCKS = 2
_LEAST_LAYERS = 4
_RESIZING = ("Pool", "Upsample", "ConvTranspose", "PixelShuffle", "PatchMerging")
# For each weight, how many tensors of its size the state has, and how many a step over all weights at once makes.
_OPTIMISERS = {
    "Adadelta": (2, 2),
    "Adagrad": (1, 2),
    "Adam": (2, 1),
    "AdamW": (2, 1),
    "Adamax": (2, 1),
    "NAdam": (2, 1),
    "RAdam": (2, 2),
    "RMSprop": (1, 1),
    "SGD": (0, 0),
}
_OPTIONS_WITH_STATE = ("amsgrad", "centered", "momentum")
_FUSED = ("Adam", "AdamW", "SGD")


def _names_of(value: object) -> set[str]:
    return set(map(class_name, mro_of(type(value))))


def _has_method(value: object, name: str) -> bool:
    return any(name in dict_of(cls) for cls in mro_of(type(value)))


def _class_attribute(value: object, name: str) -> object:
    return next((dict_of(cls)[name] for cls in mro_of(type(value)) if name in dict_of(cls)), None)


def children_of(module: object) -> list[Any]:
    return [child for child in values_of(attributes_of(module).get("_modules")) if child is not None]


def _has_stride(module: object) -> bool:
    stride = attributes_of(module).get("stride")
    steps = stride if type(stride) is tuple else (stride,)
    return any(type(step) is int and step > 1 for step in steps)


def _begins_in_place(block: object) -> bool:
    first = next(module for module in depth_first(block) if not children_of(module))
    return attributes_of(first).get("inplace") is True


def is_sequence_first(module: object) -> bool:
    return attributes_of(module).get("batch_first") is False


def _calls_checkpoint(module: object) -> bool:
    """Says whether the user has written checkpointing into a module, or has patched it in."""
    forward = attributes_of(module).get("forward") or _class_attribute(module, "forward")
    if type(forward) is partial:
        return type(forward.func) is FunctionType and forward.func.__name__ in _CHECKPOINTING
    if type(forward) is not FunctionType or "-packages" in forward.__code__.co_filename:
        return False
    return not _CHECKPOINTING.isdisjoint(forward.__code__.co_names)


class ModelReader:
    """A reader of models and optimisers."""

    def __init__(self, torch: Any, reader: TensorReader) -> None:
        self._torch = torch
        self._reader = reader
        self._tensor = torch.Tensor.__base__

    def _own_weights(self, module: object) -> list[Any]:
        return [weight for weight in values_of(attributes_of(module).get("_parameters")) if weight is not None]

    def weights_of(self, model: object) -> list[Any]:
        weights = (weight for _, module in named_modules(model) for weight in self._own_weights(module))
        return list({id(weight): weight for weight in weights}.values())

    def _arrays(self, tensors: Sequence[Any]) -> list[ArrayInfo]:
        return list(filter(None, map(self._reader.array_info, tensors)))

    def _size(self, tensors: Sequence[Any]) -> int:
        return sum(array.size_bytes for array in self._arrays(tensors))

    def _trainable(self, weights: Sequence[Any]) -> list[Any]:
        with self._reader.plainly():
            return list(filter(self._tensor.requires_grad.__get__, weights))

    def _containers(self, model: object) -> Iterator[tuple[Path, Any]]:
        nn = self._torch.nn
        for path, module in named_modules(model):
            if issubclass(type(module), nn.ModuleList | nn.Sequential):
                yield path, module

    def _is_uniform(self, layers: Sequence[Any]) -> bool:
        """Says whether layers keep about the same, as far as their weights and strides show."""
        modules = [module for layer in layers for _, module in named_modules(layer)]
        if any(word in class_name(type(module)) for module in modules for word in _RESIZING):
            return False
        if any(map(_has_stride, modules)):
            return False
        arrays = (self._arrays(self.weights_of(layer)) for layer in layers)
        widths = [tuple(array.shape[:1] for array in weights) for weights in arrays if weights]
        # The last layer is often a narrower output layer.
        return len(set(widths[:-1])) <= 2 and (len(widths) < 2 or widths[-1] <= max(widths[:-1]))

    def blocks_of(self, model: object) -> tuple[Blocks, list[Any]] | None:
        """Finds the repeated blocks with the most weights, and gives them in their order."""
        groups: dict[type, list[tuple[Path, Any]]] = defaultdict(list)
        for path, container in self._containers(model):
            children = children_of(container)
            is_repeated = len(set(map(type, children))) == 1 and bool(children_of(children[0]))
            if is_repeated and not any(path[: len(outer)] == outer for outer, _ in groups[type(children[0])]):
                groups[type(children[0])].append((path, container))
        candidates = []
        for cls, containers in groups.items():
            blocks = [block for _, container in containers for block in children_of(container)]
            # A `ModuleList` is never called itself.
            if len(blocks) >= _LEAST_BLOCKS and not issubclass(cls, self._torch.nn.ModuleList):
                paths = tuple(expression_of(path) for path, _ in containers)
                size = sum(self._size(self.weights_of(block)) for block in blocks)
                found = Blocks(paths, class_name(cls), len(blocks), self._is_uniform(blocks))
                candidates.append((size, replace(found, changes_input=any(map(_begins_in_place, blocks))), blocks))
        if not candidates:
            return self._plain_layers(model)
        _, found, blocks = max(candidates, key=lambda candidate: candidate[0])
        return found, blocks

    def _plain_layers(self, model: object) -> tuple[Blocks, list[Any]] | None:
        sequences = [pair for pair in self._containers(model) if type(pair[1]) is self._torch.nn.Sequential]
        if not sequences:
            return None
        path, sequence = max(sequences, key=lambda pair: len(children_of(pair[1])))
        layers = children_of(sequence)
        if len(layers) < _LEAST_LAYERS:
            return None

        def is_safe(count: int) -> bool:
            # A layer that works in place would change the input that its run has kept.
            length = len(layers) // count
            return not any(attributes_of(layers[start]).get("inplace") for start in range(0, length * count, length))

        counts = [count for count in range(2, len(layers) // 2 + 1) if is_safe(count)]
        # The last run takes what is left over.
        segments = min(counts, key=lambda count: count + len(layers) // count + len(layers) % count, default=0)
        if not segments:
            return None
        has_repeats = len(set(map(id, layers))) < len(layers)
        is_uniform = self._is_uniform(layers)
        return Blocks((expression_of(path),), "layer", len(layers), is_uniform, segments, has_repeats), layers

    def describe(self, model: object, name: str) -> Model:
        nn = self._torch.nn
        modules = [module for _, module in named_modules(model)]
        weights = self.weights_of(model)
        sizes = Counter[str]()
        for array in self._arrays(weights):
            sizes[array.dtype] += array.size_bytes
        matrices = [
            weight
            for module in modules
            if not issubclass(type(module), nn.Embedding)
            for weight in self._own_weights(module)
        ]
        widths = [
            attributes_of(module).get("out_features") for module in depth_first(model) if type(module) is nn.Linear
        ]
        pretrained = next((module for module in modules if "PreTrainedModel" in _names_of(module)), None)
        config = attributes_of(attributes_of(pretrained).get("config"))
        is_eager = config.get("_attn_implementation_internal") == "eager"
        blocks = self.blocks_of(model)
        first_layer = next((module for module in depth_first(model) if self._own_weights(module)), None)
        is_in_eval_mode = attributes_of(blocks[1][0] if blocks else model).get("training") is False
        has_checkpointing = any(attributes_of(module).get("gradient_checkpointing") is True for module in modules)
        return Model(
            "model" if name.startswith("self in ") else name.partition(" in ")[0],
            sizes.most_common(1)[0][0] if sizes else "",
            sizes.total(),
            self._size(self._trainable(weights)),
            is_global=_is_expression(name),
            blocks=blocks[0] if blocks else None,
            is_in_eval_mode=is_in_eval_mode,
            has_checkpointing=has_checkpointing,
            recomputes=(has_checkpointing and not is_in_eval_mode) or any(map(_calls_checkpoint, modules)),
            has_sequence_first=any(map(is_sequence_first, modules)),
            has_batch_norm=any("_BatchNorm" in _names_of(module) for module in modules),
            has_convolutions=any("_ConvNd" in _names_of(module) for module in modules),
            cast_bytes=self._size(matrices),
            vocabulary=widths[-1] if widths and type(widths[-1]) is int and widths[-1] >= LARGE_VOCABULARY else 0,
            takes_tokens=pretrained is not None and issubclass(type(first_layer), nn.Embedding),
            can_enable_checkpointing=self._passes_on(model, pretrained, "supports_gradient_checkpointing"),
            can_switch_attention=is_eager
            and self._passes_on(model, pretrained, "_supports_sdpa")
            and _has_method(pretrained, "set_attn_implementation"),
            is_causal_lm=pretrained is model and class_name(type(model)).endswith(("ForCausalLM", "LMHeadModel")),
        )

    @staticmethod
    def _passes_on(model: object, pretrained: object, feature: str) -> bool:
        """Says whether a model of the transformers package has a feature, and its methods are the outer model's."""
        is_reachable = model is pretrained or "PeftModel" in _names_of(model)
        return is_reachable and _class_attribute(pretrained, feature) is True

    def describe_optimiser(self, optimiser: object, name: str) -> Optimiser:
        fields = attributes_of(optimiser)
        kind = class_name(type(optimiser))
        is_known = kind in _OPTIMISERS and type(optimiser) is getattr(self._torch.optim, kind)
        states, temporaries = _OPTIMISERS.get(kind, (0, 0))
        weights_bytes = state_bytes = temporary_bytes = 0
        are_all_real = True
        for group in fields.get("param_groups", ()):
            are_all_real &= all("float" in array.dtype for array in self._arrays(group["params"]))
            size = self._size(self._trainable(group["params"]))
            weights_bytes += size
            state_bytes += size * (states + sum(bool(group.get(option)) for option in _OPTIONS_WITH_STATE))
            if is_known and not group.get("fused") and group.get("foreach") is not False:
                copies_gradients = bool(group.get("weight_decay")) and kind != "AdamW"
                temporary_bytes = max(temporary_bytes, size * (temporaries + copies_gradients))
        return Optimiser(
            name.partition(" in ")[0],
            kind,
            weights_bytes,
            state_bytes if is_known else None,
            temporary_bytes,
            is_global=_is_expression(name),
            can_fuse=is_known and kind in _FUSED and are_all_real,
            is_half_made=is_known and _is_half_made(fields["state"], states),
        )

    def buffers_in_graphs(self, model: object) -> list[str]:
        paths = []
        for path, module in named_modules(model):
            buffers = attributes_of(module).get("_buffers", {})
            with self._reader.plainly():
                names = [
                    name for name, buffer in buffers.items() if buffer is not None and self._reader.node_of(buffer)
                ]
            paths += [expression_of((*path, name)) for name in names]
        return paths

    def untrained_modules(self, models: Mapping[str, object], ids: frozenset[int]) -> str:
        sizes: dict[str, int] = {}
        wanted = 0
        for name, model in models.items():
            wanted += self._size([weight for weight in self._trainable(self.weights_of(model)) if id(weight) in ids])
            outer: list[Path] = []
            for path, module in named_modules(model) if _is_expression(name) else ():
                if len(path) > 2:
                    break
                weights = self._trainable(self.weights_of(module))
                is_inside = any(path[: len(other)] == other for other in outer)
                if weights and not is_inside and ids.issuperset(map(id, weights)):
                    outer.append(path)
                    sizes[name + expression_of(path)] = self._size(weights)
        return ", ".join(sizes) if sum(sizes.values()) >= wanted * _NEARLY_ALL else ""


def _is_expression(name: str) -> bool:
    return name.partition(".")[0].partition("[")[0].isidentifier() and not any(sign in name for sign in " <…")


def _is_half_made(state: object, least_tensors: int) -> bool:
    """Says whether some weight has only a part of its state. The step count comes first."""
    lengths = [len(entry) for entry in values_of(state) if entry]
    return bool(least_tensors) and min(lengths, default=math.inf) <= least_tensors
