"""Reads the tree of a PyTorch model, without running any of its code."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from gpumagic._core.introspection import attribute_dict, dict_of, mro_of

Path = tuple[str, ...]
_MOST_DECORATORS = 10


def expression_of(path: Path) -> str:
    """Writes a path as it follows a model's name in Python."""
    return "".join(f"[{step}]" if step.isdigit() else f".{step}" for step in path)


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


def depth_first(model: object) -> list[object]:
    """Lists the modules in the order in which they were defined."""
    paths = dict(named_modules(model))
    ranks = {path: rank for rank, path in enumerate(paths)}
    return [paths[path] for path in sorted(paths, key=lambda path: [ranks[path[:end]] for end in range(len(path) + 1)])]


def forward_lines(cls: type) -> Iterator[tuple[str, int]]:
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
