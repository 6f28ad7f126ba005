"""Spells a chain of references as Python, without running any code of the objects on it."""

import itertools
import reprlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress, count, islice, pairwise, repeat
from operator import is_
from types import (
    AsyncGeneratorType,
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    TracebackType,
)
from typing import Any

from gpumagic._core.introspection import attribute_dict, class_name, dict_of, mro_of
from gpumagic._heap.roots import frame_locals
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import Link

_LONGEST_CHAIN = 40

# Computed attributes that are known to do nothing but return a reference.
_SAFE_ATTRIBUTES: Mapping[type, tuple[str, ...]] = {
    FunctionType: ("__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    TracebackType: ("tb_next", "tb_frame"),
    FrameType: ("f_back",),
    BaseException: ("args", "__traceback__", "__context__", "__cause__"),
}
FRAME_ATTRIBUTES = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
_FRAME_ATTRIBUTES_BY_ID = {id(cls): name for cls, name in FRAME_ATTRIBUTES.items()}


def type_name(value: object) -> str:
    return str(class_name(type(value)))


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return len(key) < 10 and all(type(part) is not tuple and _is_literal(part) for part in key)
    if type(key) is int:
        # Python refuses to write out a very long one.
        return key.bit_length() <= 256
    return any(type(key) is cls for cls in (str, float, bool, bytes, type(None)))


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    names = attribute_dict(value)
    if issubclass(type(names), dict):
        yield "__dict__", names
        yield from ((name, child) for name, child in list(dict.items(names)) if type(name) is str)
    for cls in mro_of(type(value)):
        safe = next((attributes for known, attributes in _SAFE_ATTRIBUTES.items() if known is cls), ())
        for name, descriptor in list(dict_of(cls).items()):
            if type(descriptor) is MemberDescriptorType or name in safe:
                with suppress(AttributeError, ValueError):
                    yield name, descriptor.__get__(value)
    yield "__class__", type(value)


def frame_of(value: Any) -> FrameType | None:
    """Gives the value itself if it is a frame, or the frame of a generator or coroutine."""
    attribute = _FRAME_ATTRIBUTES_BY_ID.get(id(type(value)))
    if attribute:
        frame: FrameType | None = getattr(value, attribute)
        return frame
    return value if type(value) is FrameType else None


def local_name(frame: FrameType, child: object) -> str | None:
    """Says what a frame calls a value that it refers to: directly, by a cell, or by its dict of locals."""
    value = child
    if type(child) is CellType:
        with suppress(ValueError):
            value = child.cell_contents
    return next((name for name, held in frame_locals(frame).items() if held is value), None)


def _read(items_of: Callable[[Any], Iterable[Any]], container: object) -> Iterator[Any]:
    """Iterates over a container. It looks at it only when first used, so no other thread can change it in between."""
    return itertools.chain.from_iterable(map(items_of, [container]))


def _where(child: object, items: Iterable[Any], places: Iterable[Any]) -> list[Any]:
    """Lists the first place that has the child, or nothing if none has."""
    is_child = map(is_, items, repeat(child))
    return list(islice(compress(places, is_child), 1))


def _fields_of(cls: type) -> tuple[str, ...]:
    fields = next((names["_fields"] for names in map(dict_of, mro_of(cls)) if "_fields" in names), None)
    return fields if type(fields) is tuple and all(type(name) is str for name in fields) else ()


def _item_step(parent: Any, child: object) -> str | None:
    cls = type(parent)
    if issubclass(cls, dict):
        for key in _where(child, _read(dict.values, parent), _read(dict.keys, parent)):
            return f"[{reprlib.repr(key)}]" if _is_literal(key) else f"[<{type_name(key)}>]"
        if _where(child, _read(dict.keys, parent), count()):
            return ".<key>"
    for base in (list, tuple, deque):
        if issubclass(cls, base):
            for index in _where(child, _read(base.__iter__, parent), count()):
                fields = _fields_of(cls) if base is tuple else ()
                return f".{fields[index]}" if index < len(fields) else f"[{index}]"
    return ".<member>" if issubclass(cls, set | frozenset) else None


def _step(parent: Any, child: object) -> str:
    frame = frame_of(parent)
    if frame is not None:
        way = "" if frame is parent else f".{FRAME_ATTRIBUTES[type(parent)]}"
        name = local_name(frame, child)
        if name:
            return f"{way}.f_locals[{name!r}]"
        if type(child) is dict:
            return f"{way}.f_locals"
    step = _item_step(parent, child)
    if not step:
        step = next((f".{name}" for name, value in _attributes(parent) if value is child), None)
    return step or f".<{type_name(child)}>"


def format_path(start: str, chain: Sequence[Any], links: Mapping[int, Link]) -> str:
    """Spells the path along a chain whose first object is called `start`."""
    if len(chain) > _LONGEST_CHAIN:
        return format_path(format_path(start, chain[:8], links) + " … ", chain[-8:], links)
    path = start
    for parent, child in pairwise(chain):
        link = links.get(id(child))
        step = link.step if link and link.parent is parent else _step(parent, child)
        name = _identifier_of(parent, child) if path.endswith(".__dict__") else None
        if name:
            path = path.removesuffix(".__dict__")
            step = f".{name}"
        elif type(parent) is CellType and path.endswith("']"):
            continue  # f_locals looks through cells
        path += step
    return path


def tidy(path: str, libraries: Sequence[Library]) -> str:
    """Rewrites a path as the libraries' users would write it."""
    for library in libraries:
        path = library.naming.tidy_path(path)
    return path


def _identifier_of(names: Any, child: object) -> str | None:
    keys = (key for key, value in list(dict.items(names)) if value is child and type(key) is str)
    return next((key for key in keys if key.isidentifier()), None)
