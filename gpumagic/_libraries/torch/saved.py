"""Says what an autograd graph keeps for its backward pass: each tensor's shape, and what it is for."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from gpumagic._core.introspection import class_name
from gpumagic._libraries.describing import SavedArray, SavedGraph
from gpumagic._libraries.torch.tensors import TensorReader
from gpumagic._records.facts import ArrayInfo, Use

# By the names of their nodes, the operations that autocast runs in a narrow type, and those that it runs in float32.
_NARROW = re.compile(r"Mm|Addmm|Bmm|Baddbmm|Mv|Linear|Convolution|ScaledDotProduct|CudnnRnn|Prelu")
_WIDE = re.compile(r"(Log)?Softmax|Native(Layer|Group)Norm|Pow|Exp|Log|Sum|Cumsum|Rsqrt|Softplus|\w*Loss|Upsample")
# Their results have the type of their first input, whatever that of their weights.
_LIKE_FIRST = re.compile(r"\w*BatchNorm")
_LEAST_LENGTH = 32


def is_square(array: ArrayInfo) -> bool:
    """Says whether an array has the shape of attention's scores."""
    return len(array.shape) >= 3 and array.shape[-1] == array.shape[-2] >= _LEAST_LENGTH


def _matrices(array: ArrayInfo) -> tuple[int, ...]:
    """Gives an array's shape with all but its last two dimensions joined."""
    return math.prod(array.shape[:-2]), *array.shape[-2:]


def _use_of(node: Any, name: str, array: ArrayInfo) -> Use:
    if name.startswith(("Softmax", "SafeSoftmax")) and is_square(array):
        # PyTorch gives a negative dimension as an unsigned number.
        is_over_last = node._saved_dim in (len(array.shape) - 1, -1, 2**64 - 1)
        return Use.SCORES if is_over_last else Use.NONE
    if name.startswith("LogSoftmax"):
        return Use.LOGITS
    return Use.NORM if name.startswith("Pow") else Use.NONE


def _in_order(reader: TensorReader, tensors: Iterable[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Gives each node with the nodes of its inputs, and after those."""
    seen: dict[int, Any] = {}  # PyTorch makes a node's Python object on demand, so its id would be reused
    pending: list[tuple[Any, list[Any] | None]] = [(reader.node_of(tensor), None) for tensor in tensors]
    while pending:
        node, inputs = pending.pop()
        if inputs is not None:
            yield node, inputs
        elif node is not None and id(node) not in seen:
            seen[id(node)] = node
            inputs = reader.graphs.inputs_of(node)
            pending.append((node, inputs))
            pending += ((earlier, None) for earlier in reversed(inputs))


class _Reading:
    """One pass over a graph, from its leaves to its end."""

    def __init__(self, reader: TensorReader, trained: Collection[int]) -> None:
        self._reader = reader
        self._trained = trained
        self._narrow: set[int] = set()  # the nodes whose results autocast would make narrow
        self._needed: set[int] = set()  # those that lead to a weight that is trained
        self._copies: dict[int, int] = {}  # by address, how many narrow copies autocast would keep
        self.arrays: dict[int, SavedArray] = {}
        self.weights: list[Any] = []

    def add(self, node: Any, inputs: Sequence[Any]) -> None:
        name = class_name(type(node))
        if name == "AccumulateGrad":
            self.weights.append(node.variable)
            if not self._trained or id(node.variable) in self._trained:
                self._needed.add(id(node))
            return
        if any(id(earlier) in self._needed for earlier in inputs):
            self._needed.add(id(node))
        casts = bool(_NARROW.match(name))
        deciding = inputs[:1] if _LIKE_FIRST.match(name) else inputs
        follows = bool(deciding) and all(id(earlier) in self._narrow for earlier in deciding)
        if casts or (follows and not _WIDE.match(name)):
            self._narrow.add(id(node))
        for tensor in self._reader.graphs.saved_by(node):
            self._add_tensor(node, name, tensor, casts=casts)

    def _add_tensor(self, node: Any, name: str, tensor: Any, *, casts: bool) -> None:
        spans = self._reader.spans_of(tensor)
        array = self._reader.array_info(tensor)
        if not (spans and array):
            return
        address, size = spans[0].address, spans[0].size
        old = self.arrays.get(address)
        saved = old or SavedArray(size, array, Use.NONE, 0.0, is_needless=True)
        share = saved.autocast_share
        if casts:
            self._copies[address] = self._copies.get(address, 0) + 1
        else:
            share = max(share, 0.5 if id(node) in self._narrow else 1.0)
        self.arrays[address] = saved._replace(
            use=_use_of(node, name, array) if saved.use is Use.NONE else saved.use,
            autocast_share=share,
            is_needless=saved.is_needless and id(node) not in self._needed,
        )

    def finish(self) -> dict[int, SavedArray]:
        scores = {_matrices(saved.array) for saved in self.arrays.values() if saved.use is Use.SCORES}
        weights = [array for array in map(self._reader.array_info, self.weights) if array]
        weight_shapes = {tuple(sorted(array.shape)) for array in weights}
        weight_types = {array.dtype for array in weights}
        arrays = {}
        for address, saved in self.arrays.items():
            share = saved.autocast_share
            if saved.array.dtype != "float32":
                share = 1.0
            elif share != 0.5:
                share += 0.5 * self._copies.get(address, 0)
            use = saved.use
            if _matrices(saved.array) in scores:
                use = Use.SCORES
            elif saved.array.dtype not in weight_types and tuple(sorted(saved.array.shape)) in weight_shapes:
                use = Use.WEIGHT_COPY
            arrays[address] = saved._replace(use=use, autocast_share=share)
        for weight in self.weights:
            for span in self._reader.spans_of(weight):
                arrays.pop(span.address, None)
        return arrays


def read_graph(reader: TensorReader, tensors: Sequence[Any], trained: Collection[int]) -> SavedGraph:
    """Reads the graph behind some tensors. `trained` has the ids of all optimisers' weights, if there are any."""
    reading = _Reading(reader, trained)
    with reader.plainly():
        for node, inputs in _in_order(reader, tensors):
            reading.add(node, inputs)
        return SavedGraph(reading.finish(), frozenset(map(id, reading.weights)))
