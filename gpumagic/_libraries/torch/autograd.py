"""Reads what autograd graphs keep, without running their unpack hooks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from gpumagic._libraries.protocol import Link
from gpumagic._records.ledger import Role

_RAW = "_raw_saved_"


class GraphReader:
    """A reader of the tensors that autograd graphs keep."""

    def __init__(self, torch: Any) -> None:
        self._tensor = torch.Tensor.__base__
        # Without these, what only they lead to stays unnamed.
        self._custom: Any = getattr(torch._C, "_FunctionBase", ())
        saved = getattr(getattr(torch._C, "_autograd", None), "SavedTensor", None)
        self.saved_types: tuple[type, ...] = (saved,) if saved else ()
        self._fields: dict[type, list[str]] = {}

    def links(
        self, tensors: Sequence[Any], others: Sequence[Any], seen: dict[int, Any] | None = None
    ) -> Iterator[Link]:
        """From each tensor to all that its graph keeps. Each node is read once, and noted in `seen`."""
        # Activation checkpointing keeps its inputs as saved tensors of its own.
        for saved in others if len(others) > len(tensors) else ():
            if issubclass(type(saved), self.saved_types):
                yield from (Link(saved, ".data", kept, Role.AUTOGRAD_GRAPH) for kept in _packed_in(saved))
        # The nodes are kept, since PyTorch makes their Python objects on demand and ids would be reused.
        seen = {} if seen is None else seen
        for tensor in tensors:
            if (whole := self._tensor._base.__get__(tensor)) is not None:
                yield Link(tensor, "._base", whole, Role.BASE)
            pending = []
            # PyTorch refuses to give the node of a view whose base was changed in place.
            with suppress(RuntimeError):
                pending.append(self._tensor.grad_fn.__get__(tensor))
            while pending:
                if (node := pending.pop()) is None or id(node) in seen:
                    continue
                seen[id(node)] = node
                with suppress(RuntimeError, AttributeError):
                    base = self._custom if issubclass(type(node), self._custom) else type(node)
                    pending.extend(following for following, _ in base.next_functions.__get__(node))
                    for name, kept in self._kept_by(node, base):
                        step = f".grad_fn.<{type(node).__name__}>{name}"
                        yield Link(tensor, step, kept, Role.AUTOGRAD_GRAPH)

    def _kept_by(self, node: Any, base: type) -> Iterator[tuple[str, Any]]:
        if base is self._custom:
            yield "", node
        elif base.__name__ == "AccumulateGrad":
            yield ".variable", node.variable
        if base not in self._fields:
            self._fields[base] = [name for name in vars(base) if name.startswith(_RAW)]
        for field in self._fields[base]:
            value = vars(base)[field].__get__(node)
            for saved in value if isinstance(value, tuple) else (value,):
                yield from ((f".{field.removeprefix('_raw_')}", kept) for kept in _packed_in(saved))


def _packed_in(saved: Any) -> list[Any]:
    # Older releases show a saved tensor only by unpacking it, so there it stays unnamed.
    parts = (getattr(saved, name, None) for name in ("data", "unpack_hook"))
    return [part for part in parts if part is not None]
