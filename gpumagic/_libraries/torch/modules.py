"""Finds the module that a call stack is in.

A frame shows whose `forward` is running, and the calling line shows which attribute was called. Where that leaves
several modules, they are named together: by `*` for numbered ones, and otherwise by their parent.
"""

import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from gpumagic._core.introspection import attribute_dict, dict_of, mro_of
from gpumagic._libraries.tracing import Frame, ModuleName, Stack

Path = tuple[str, ...]
_WORD = re.compile(r"\w+")
_MOST_DECORATORS = 10


def attributes_of(value: object) -> dict[str, Any]:
    attributes = attribute_dict(value)
    return attributes if type(attributes) is dict else {}


def values_of(table: Any) -> list[Any]:
    return list(dict.values(table)) if issubclass(type(table), dict) else []


def named_modules(model: object) -> Iterator[tuple[Path, object]]:
    """Gives each module once, with its path, after its parent."""
    found: list[tuple[Path, object]] = [((), model)]
    seen = {id(model)}
    for path, module in found:
        yield path, module
        children: Any = attributes_of(module).get("_modules")
        if not issubclass(type(children), dict):
            continue
        for name, child in list(dict.items(children)):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(((*path, name), child))


def _forward_lines(cls: type) -> Iterator[tuple[str, int]]:
    """Gives the lines of a class's `forward` and of those that it overrides."""
    for base in mro_of(cls):
        function = dict_of(base).get("forward")
        if type(function) is not FunctionType:
            continue
        for _ in range(_MOST_DECORATORS):
            wrapped = vars(function).get("__wrapped__")
            if type(wrapped) is FunctionType:
                function = wrapped
        code = function.__code__
        if code.co_name == "forward":
            yield from ((code.co_filename, line) for *_, line in code.co_lines() if line)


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
    """The trees of some models, as plain data."""

    def __init__(self, models: Mapping[str, object]) -> None:
        self._root = _Node((), frozenset())
        self._called: dict[tuple[_Node, Stack], list[_Node]] = {}
        lines: dict[int, frozenset[tuple[str, int]]] = {}
        for name, model in models.items():
            nodes: dict[Path, _Node] = {(): self._root}
            for inner, module in named_modules(model):
                cls = type(module)
                if id(cls) not in lines:
                    lines[id(cls)] = frozenset(_forward_lines(cls))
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
