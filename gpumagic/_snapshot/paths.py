"""Recovers the references by which a walk reached an object, and spells them as Python.

The walk itself records none, for speed. No code of the objects on a path is run.
"""

import gc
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
from gpumagic._snapshot.walk import WalkResult

_CHUNK = 64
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


def _through_dicts(*objects: object) -> list[Any]:
    """Lists what the objects' dicts refer to. Python moves attributes into a dict when they are first read by name."""
    return gc.get_referents(*(child for child in gc.get_referents(*objects) if type(child) is dict))


def _parents_in(level: list[Any], orphans: set[int]) -> Iterator[tuple[int, Any]]:
    for children_of in (gc.get_referents, _through_dicts):
        for start in range(0, len(level), _CHUNK):
            if not orphans:
                return
            chunk = level[start : start + _CHUNK]
            if len(chunk) > 1 and orphans.isdisjoint(map(id, children_of(*chunk))):
                continue
            for parent in chunk:
                children = reversed(children_of(parent))
                adopted = filter(orphans.__contains__, map(id, children))
                for key in islice(adopted, len(orphans)):
                    orphans.remove(key)
                    yield key, parent


class Ancestry:
    """The shortest chains from a walk's start to some objects in it."""

    def __init__(self, walked: WalkResult, targets: Iterable[object]) -> None:
        self.links = walked.links
        self._parents: dict[int, Any] = {}
        wanted = set(map(id, targets))
        for depth in range(len(walked.levels) - 1, 0, -1):
            wanted_in_level = filter(wanted.__contains__, map(id, walked.levels[depth]))
            # This stops at the last of them, which for a list of equal arrays is near the start.
            here = set(islice(wanted_in_level, len(wanted)))
            found = {key: self.links[key].parent for key in here & self.links.keys()}
            found.update(_parents_in(walked.levels[depth - 1], here - found.keys()))
            self._parents.update(found)
            wanted -= here
            wanted.update(map(id, found.values()))

    def chain(self, target: object) -> list[Any]:
        """Lists the objects from the start to the target. It begins later if another thread has since cut it."""
        chain = [target]
        while id(chain[-1]) in self._parents:
            chain.append(self._parents[id(chain[-1])])
        return chain[::-1]


def _edges_into(walked: WalkResult, targets: set[int]) -> Iterator[tuple[Any, int]]:
    for level in walked.levels:
        for start in range(0, len(level), _CHUNK):
            chunk = level[start : start + _CHUNK]
            if targets.isdisjoint(map(id, gc.get_referents(*chunk))):
                continue
            for parent in chunk:
                for key in targets.intersection(map(id, gc.get_referents(parent))):
                    yield parent, key


def _new_tails(chains: list[list[Any]], known: dict[int, list[Any]]) -> dict[int, list[Any]]:
    """Gives the rest of the chain from each object after its start, by that object's id, unless that is known."""
    tails = {}
    for chain in chains:
        for index in range(1, len(chain)):
            if id(chain[index]) not in known:
                tails[id(chain[index])] = chain[index:]
    return tails


def all_chains(walked: WalkResult, targets: Sequence[object], most: int) -> list[list[Any]]:
    """Lists the shortest chain to each target, then the other ways into those chains, up to a number."""
    ancestry = Ancestry(walked, targets[:most])
    chains = fresh = [ancestry.chain(target) for target in targets[:most]]
    tails: dict[int, list[Any]] = {}
    while fresh and len(chains) < most:
        new = _new_tails(fresh, tails)
        tails |= new
        known = {(id(parent), id(child)) for chain in chains for parent, child in pairwise(chain)}
        found = ((parent, key) for parent, key in _edges_into(walked, set(new)) if (id(parent), key) not in known)
        edges = list(islice(found, most * 4))
        ancestry = Ancestry(walked, (parent for parent, _ in edges))
        ways = (ancestry.chain(parent) + tails[key] for parent, key in edges)
        # A way that passes an object twice is only a cycle on a chain that is known.
        fresh = [way for way in ways if len(set(map(id, way))) == len(way)]
        chains = chains + fresh
    return chains[:most]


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
            if not _is_literal(key):
                return f"[<{type_name(key)}>]"
            # In a message, a backtick would begin a command.
            literal = reprlib.repr(key).replace("`", r"\x60")
            return f"[{literal}]"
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
