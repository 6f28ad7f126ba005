"""Reads what autograd graphs keep, without running their unpack hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from types import FunctionType
from typing import Any

from gpumagic._core.introspection import class_name
from gpumagic._libraries.readings import Link
from gpumagic._records.kinds import Role

_RAW = "_raw_saved_"
_first = itemgetter(0)
_Reader = Callable[[Any], list[Any]]
_Layout = tuple[Callable[[Any], Any], list[tuple[str, _Reader]]]  # for a node's successors, and for what it keeps


class GraphReader:
    """A reader of the tensors that autograd graphs keep."""

    def __init__(self, torch: Any) -> None:
        self._tensor = torch.Tensor.__base__
        # Without these, what only they lead to stays unnamed.
        self._custom: Any = getattr(torch._C, "_FunctionBase", ())
        saved = getattr(getattr(torch._C, "_autograd", None), "SavedTensor", None)
        self.saved_types: tuple[type, ...] = (saved,) if saved else ()
        self.shows_saved = hasattr(saved, "data")
        self._layouts: dict[tuple[int, str], _Layout] = {}

    def links(
        self, tensors: Sequence[Any], others: Sequence[Any], seen: dict[int, Any] | None = None
    ) -> Iterator[Link]:
        """Gives the links from each tensor to all that its graph keeps. Each node is read once, and noted in `seen`."""
        # Activation checkpointing keeps its inputs as saved tensors of its own.
        if len(others) > len(tensors):
            for saved in others:
                if issubclass(type(saved), self.saved_types):
                    yield from (Link(saved, ".data", kept, Role.AUTOGRAD_GRAPH) for kept in _packed_in(saved))
        # The nodes are kept, since PyTorch makes their Python objects on demand and ids would be reused.
        seen = {} if seen is None else seen
        for tensor in tensors:
            whole = self._tensor._base.__get__(tensor)
            if whole is not None:
                yield Link(tensor, "._base", whole, Role.BASE)
            pending = []
            # PyTorch refuses to give the node of a view whose base was changed in place.
            with suppress(RuntimeError):
                pending.append(self._tensor.grad_fn.__get__(tensor))
            while pending:
                node = pending.pop()
                if node is None or id(node) in seen:
                    continue
                seen[id(node)] = node
                try:
                    following, steps = self._layout_of(type(node))
                    pending += map(_first, following(node))
                    for step, read in steps:
                        for kept in read(node):
                            yield Link(tensor, step, kept, Role.AUTOGRAD_GRAPH)
                except (RuntimeError, AttributeError):
                    continue

    def _layout_of(self, cls: type) -> _Layout:
        """Says how to read a class of nodes. A graph has thousands of nodes, of few classes."""
        base: Any = self._custom if issubclass(cls, self._custom) else cls
        name = class_name(cls)
        key = (id(base), name)
        if key not in self._layouts:
            readers: list[tuple[str, _Reader]] = [
                (f".{field.removeprefix('_raw_')}", partial(_saved_in, descriptor.__get__))
                for field, descriptor in vars(base).items()
                if field.startswith(_RAW)
            ]
            if base is self._custom:
                readers.insert(0, ("", lambda node: [node]))
            elif name == "AccumulateGrad":
                readers.insert(0, (".variable", lambda node: [node.variable]))
            steps = [(f".grad_fn.<{name}>{step}", read) for step, read in readers]
            self._layouts[key] = base.next_functions.__get__, steps
        return self._layouts[key]


def references_to_pack_hooks(objects: Sequence[Any], links: Mapping[int, int]) -> dict[int, int]:
    """Counts the references that saved tensors have to each pack hook, by the hook's id.

    A saved tensor holds both its hooks, but shows only the unpack hook. The pair is known by a shared variable.
    """
    closures = [function for function in objects if type(function) is FunctionType and function.__closure__]
    counts_by_cell = {}
    for function in closures:
        if id(function) in links:
            for cell in function.__closure__ or ():
                counts_by_cell[id(cell)] = links[id(function)]
    counts_by_hook = {}
    for function in closures:
        for cell in function.__closure__ or ():
            if id(cell) in counts_by_cell and id(function) not in links:
                counts_by_hook[id(function)] = counts_by_cell[id(cell)]
    return counts_by_hook


def _saved_in(field: Callable[[Any], Any], node: Any) -> list[Any]:
    value = field(node)
    if type(value) is tuple:
        return [kept for saved in value for kept in _packed_in(saved)]
    return _packed_in(value)


def _packed_in(saved: Any) -> list[Any]:
    # Older releases show a saved tensor only by unpacking it, so there it stays unnamed.
    parts = getattr(saved, "data", None), getattr(saved, "unpack_hook", None)
    return [part for part in parts if part is not None]
