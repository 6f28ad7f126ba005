"""What the diagnosis asks of a library that has models: what they are, what their graphs keep, and where a call was."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, NamedTuple, Protocol

from gpumagic._libraries.tracing import Stack
from gpumagic._records.facts import ArrayInfo, Loop, Model, Optimiser, Use


class SavedArray(NamedTuple):
    """An allocation that an autograd graph keeps."""

    size: int
    array: ArrayInfo
    use: Use
    autocast_share: float  # what mixed precision would make of its size
    is_needless: bool  # it only serves the gradients of weights that no optimiser has


class SavedGraph(NamedTuple):
    """What a graph keeps. It refers to none of the user's objects."""

    arrays: Mapping[int, SavedArray] = {}  # by address, about in the order in which they were made
    weight_ids: frozenset[int] = frozenset()

    @property
    def batch_size(self) -> int | None:
        """Gives the most common first dimension of the arrays, of those with most dimensions."""
        shapes = [saved.array.shape for saved in self.arrays.values() if saved.use is not Use.WEIGHT_COPY]
        for least_dimensions in (3, 2):
            firsts = [shape[0] for shape in shapes if len(shape) >= least_dimensions]
            if firsts:
                return max(set(firsts), key=firsts.count)
        return None


class CallFrame(NamedTuple):
    """One frame of a failed call."""

    code: CodeType
    line: int
    variables: Mapping[str, Any]


class Position(NamedTuple):
    """How far a forward pass had come."""

    inputs: ArrayInfo | None = None  # the model's
    layer: int | None = None  # of the repeated blocks, counted from 1
    progress: float = 1.0  # from 0 to 1
    layer_inputs: ArrayInfo | None = None
    batch_size: int | None = None  # as the user gave it


class Describer(Protocol):
    """The part that describes a library's models. It runs none of the user's code. Frames come outermost first."""

    def describe(self, model: Any, name: str) -> Model: ...

    def describe_optimiser(self, optimiser: Any, name: str) -> Optimiser: ...

    def weights_of(self, model: Any) -> list[Any]: ...

    def untrained_modules(self, models: Mapping[str, Any], ids: frozenset[int]) -> str:
        """Names the modules that have the weights with these ids and no others to train, with commas between them."""

    def buffers_in_graphs(self, model: Any) -> list[str]:
        """Gives the paths of a model's buffers that have become part of an autograd graph."""

    def line_in_block(self, model: Any) -> Callable[[Stack], int | None] | None:
        """Makes a function that gives a stack's line in a repeated block's own code, if the blocks have any."""

    def read_graph(self, values: Iterable[Any], trained: Collection[int]) -> SavedGraph:
        """Reads the graph behind the arrays among some values. `trained` has the ids of all optimisers' weights."""

    def watching_graphs(
        self, trained: Collection[int], read: Callable[[SavedGraph], None]
    ) -> AbstractContextManager[None]:
        """Reads a graph as its backward pass begins, whenever more memory is in use than at any earlier one."""

    def node_count(self) -> int:
        """Counts the nodes that autograd has made on this thread."""

    def loop_of(self, stack: Stack, values: Iterable[Any]) -> Loop:
        """Says what runs the model, as far as a stack shows. A framework's trainer may be among the values."""

    def running_model(self, frames: Sequence[CallFrame]) -> Any:
        """Gives the outermost module that was being called, or None."""

    def moving_model(self, frames: Sequence[CallFrame]) -> Any:
        """Gives the outermost module that was being moved or converted, or None."""

    def position(self, frames: Sequence[CallFrame], model: Any) -> Position: ...

    def request_shapes(self, frame: CallFrame) -> Iterable[ArrayInfo]:
        """Gives the arrays that one of this library's own layers may have been about to make."""

    def use_of(self, frames: Sequence[CallFrame], array: ArrayInfo) -> Use:
        """Says what an array of the innermost frames is for."""

    def caches(self, frames: Sequence[CallFrame]) -> list[Any]:
        """Lists the KV caches in the frames."""
