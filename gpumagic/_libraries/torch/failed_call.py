"""Reads the frames of a call in which PyTorch ran out of memory: where it was, and what it asked for."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpumagic._core.introspection import class_name, mro_of
from gpumagic._libraries.describing import CallFrame, Position
from gpumagic._libraries.torch.models import ModelReader, is_sequence_first
from gpumagic._libraries.torch.modules import attributes_of, depth_first, named_modules, values_of
from gpumagic._libraries.torch.saved import is_square
from gpumagic._records.facts import LARGE_VOCABULARY, ArrayInfo, Use

_CACHE_NAMES = ("past_key_values", "past_key_value", "kv_cache", "kv_caches", "past_kv")
_MULTIPLYING = ("baddbmm", "bmm", "einsum", "matmul", "mt", "permute", "t", "transpose")
_FRAMES_WITH_SCORES = 7


class CallReader(ModelReader):
    """A reader of a failed call's frames, which are given outermost first."""

    def _arrays_in(self, values: Sequence[Any]) -> list[ArrayInfo]:
        tensors = (value for value in values if issubclass(type(value), self._torch.Tensor))
        return list(filter(None, map(self._reader.array_info, tensors)))

    def _calls(self, frames: Sequence[CallFrame]) -> Iterator[tuple[Any, list[ArrayInfo]]]:
        """Gives each module that is being called, with its inputs."""
        for frame in frames:
            module = frame.variables.get("self")
            if frame.code.co_name == "_wrapped_call_impl" and issubclass(type(module), self._torch.nn.Module):
                arguments = [*frame.variables.get("args", ()), *values_of(frame.variables.get("kwargs"))]
                yield module, self._arrays_in(arguments)

    def running_model(self, frames: Sequence[CallFrame]) -> Any:
        # A loss is a module too, but has no weights.
        return next((module for module, _ in self._calls(frames) if self.weights_of(module)), None)

    def moving_model(self, frames: Sequence[CallFrame]) -> Any:
        modules = (frame.variables.get("self") for frame in frames if frame.code.co_name == "_apply")
        return next((module for module in modules if issubclass(type(module), self._torch.nn.Module)), None)

    def position(self, frames: Sequence[CallFrame], model: Any) -> Position:
        if self.running_model(frames) is None:
            return Position()
        calls = list(self._calls(frames))
        position = self._among_layers(calls, model)
        # `generate` repeats each prompt for its beams.
        given = (frame.variables.get("batch_size") for frame in frames if frame.code.co_name == "generate")
        rows = position.inputs.shape[0] if position.inputs else None
        if any(is_sequence_first(module) for _, module in named_modules(model)):
            rows = next(self._batches_in_second_place(calls), None)
        return position._replace(batch_size=next((size for size in given if type(size) is int), rows))

    def _batches_in_second_place(self, calls: Sequence[tuple[Any, list[ArrayInfo]]]) -> Iterator[int]:
        """Gives the batch size of each call of one of PyTorch's own layers that takes the sequence first."""
        for module, arrays in calls:
            is_own = type(module).__module__.startswith("torch.nn.") and type(module) is not self._torch.nn.Sequential
            is_such = is_own and any(is_sequence_first(inner) for _, inner in named_modules(module))
            if is_such and arrays and len(arrays[0].shape) == 3:
                yield arrays[0].shape[1]

    def _among_layers(self, calls: Sequence[tuple[Any, list[ArrayInfo]]], model: Any) -> Position:
        inputs = next((inputs[0] for _, inputs in calls if inputs and len(inputs[0].shape) > 1), None)
        found = self.blocks_of(model)
        layers = found[1] if found else []
        numbers = {id(layer): number for number, layer in enumerate(layers, 1)}
        for module, arrays in calls:
            if id(module) in numbers:
                number = numbers[id(module)]
                return Position(inputs, number, (number - 0.5) / len(layers), arrays[0] if arrays else None)
        # Outside the blocks, the order in which the modules were defined is usually that in which they run.
        order = [id(module) for module in depth_first(model)]
        innermost = id(calls[-1][0])
        place = order.index(innermost) if innermost in order[1:] else len(order)
        if layers:
            return Position(inputs, None, 1.0 if place > order.index(id(layers[0])) else 0.0)
        return Position(inputs, None, place / len(order))

    def request_shapes(self, frame: CallFrame) -> Iterator[ArrayInfo]:
        """Gives the arrays that only this library's own layers may have been about to make."""
        module = frame.variables.get("self")
        fields = attributes_of(module) if issubclass(type(module), self._torch.nn.Module) else {}
        for array in self._arrays_in([frame.variables.get("input")]):
            if type(fields.get("out_features")) is int:
                yield array._replace(shape=(*array.shape[:-1], fields["out_features"]))
            if type(fields.get("out_channels")) is int and type(fields.get("stride")) is tuple:
                sides = (-(-side // step) for side, step in zip(array.shape[2:], fields["stride"], strict=False))
                yield array._replace(shape=(*array.shape[:1], fields["out_channels"], *sides))

    def use_of(self, frames: Sequence[CallFrame], array: ArrayInfo) -> Use:
        """Says what an array of the innermost frames is for."""
        names = {name.lower() for frame in frames[-_FRAMES_WITH_SCORES:] for name in frame.code.co_names}
        has_softmax = any("softmax" in name for name in names)
        if is_square(array) and has_softmax and not names.isdisjoint(_MULTIPLYING):
            return Use.SCORES
        if len(array.shape) < 2 or array.shape[-1] < LARGE_VOCABULARY:
            return Use.NONE
        names.update(name.lower() for frame in frames[-_FRAMES_WITH_SCORES:] for name in frame.variables)
        is_output_layer = attributes_of(frames[-1].variables.get("self")).get("out_features") == array.shape[-1]
        is_named = any(word in name for name in names for word in ("logit", "cross_entropy", "softmax"))
        return Use.LOGITS if is_output_layer or is_named else Use.NONE

    def caches(self, frames: Sequence[CallFrame]) -> list[Any]:
        """Lists the KV caches."""
        return [value for frame in frames for name, value in frame.variables.items() if _is_cache(name, value)]


def _is_cache(name: str, value: object) -> bool:
    classes = mro_of(type(value))
    is_transformers = any(class_name(cls) == "Cache" and "cache_utils" in cls.__module__ for cls in classes)
    return is_transformers or (name in _CACHE_NAMES and value is not None)
