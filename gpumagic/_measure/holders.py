"""Says what kind of holder a chain of references passes through, and what to do about it."""

import functools
import threading
from collections.abc import Mapping, Sequence
from contextvars import Context
from dataclasses import replace
from types import CellType, FrameType, FunctionType
from typing import Any

from gpumagic._libraries.protocol import AUTOGRAD_GRAPH, Link
from gpumagic._measure.heap import MODULE, THREAD
from gpumagic._measure.paths import FRAME_ATTRIBUTES, frame_of, local_name, spell
from gpumagic._measure.roots import VARIABLE, Root

GIVES_BACK = "`%gpureset` gives this back"
GARBAGE = Root("garbage", (), "garbage", "unreachable, but in a reference cycle", GIVES_BACK)
NATIVE = Root(
    "native references",
    (),
    "native",
    "kept by compiled code, such as a DLPack export or a hook",
    "delete what was made from it",
)
_LRU_CACHE = type(functools.lru_cache(len))


def local_in(chain: Sequence[Any]) -> str | None:
    """The last local variable on a chain, as "acts in train"."""
    for index in range(len(chain) - 2, -1, -1):
        if (frame := frame_of(chain[index])) is not None:
            # Before Python 3.13 the way may lead through the frame's dict of locals.
            names = (local_name(frame, child) for child in chain[index + 1 : index + 3])
            if name := next(filter(None, names), None):
                return f"{name} in {frame.f_code.co_name}"
    return None


def _in_function(function: FunctionType, rest: Sequence[Any]) -> tuple[str, str] | None:
    name = function.__name__
    if rest[0] is function.__closure__ and type(rest[1]) is CellType:
        index = list(map(id, function.__closure__ or ())).index(id(rest[1]))
        return "closure", f"{function.__code__.co_freevars[index]} in the closure of {name}"
    if rest[0] is function.__defaults__ or rest[0] is function.__kwdefaults__:
        return "default_argument", f"a default argument of {name}"
    return None


def _recognise(name: str, chain: Sequence[Any], path_to: Any) -> tuple[str, str, str] | None:
    """The kind, description and advice for the first telling link on the chain."""
    for index, holder in enumerate(chain[:-1]):
        cls, rest = type(holder), chain[index + 1 :]
        if issubclass(cls, dict) and path_to(index).endswith("_hooks"):
            return "hook", f"a hook in {path_to(index)}", "call `.remove()` on the hook's handle"
        if cls is _LRU_CACHE:
            return "function_cache", "results kept by lru_cache", f"`{path_to(index)}.cache_clear()`"
        if cls is FunctionType and (found := _in_function(holder, rest)):
            return *found, f"freed when {name} goes"
        if issubclass(cls, BaseException):
            detail = f"{local} of a stored exception" if (local := local_in(chain)) else "a stored exception"
            return "exception", detail, f"keep `str({path_to(index)})` instead"
        if cls is not FrameType and frame_of(holder) is not None:
            detail = f"{local_in(chain) or 'a value'}, a suspended {cls.__name__}"
            return "generator", detail, f"`{path_to(index)}.close()`"
        if issubclass(cls, type) and len(rest) > 1:
            return "class_attribute", "a class attribute", f"clear `{path_to(index + 2)}`"
        if issubclass(cls, threading.local | threading.Thread):
            return THREAD, "kept for a thread", "freed when the thread ends"
    return None


def is_telling(value: object) -> bool:
    """Whether a variable is itself one of the holders that people do not think of."""
    cls = type(value)
    return cls is _LRU_CACHE or issubclass(cls, (BaseException, *FRAME_ATTRIBUTES))


def name_holder(root: Root, chain: Sequence[Any], links: Mapping[int, Link]) -> Root:
    """The root as its row should show it, given the chain to the largest thing that it keeps."""
    # The way to a context leads through the kernel's own tasks, which mean nothing to the user.
    if any(type(link) is Context for link in chain):
        return Root("context variables", chain[-1:], THREAD, "a ContextVar's value", "set it to something else")
    if root.kind == MODULE:
        name = spell(root.name, chain[:2], links)
        chain = chain[1:]
        root = Root(name, chain[:1], MODULE, "a module's global", f"clear `{name}` if its module can do without")
    elif root.kind == THREAD:
        return replace(root, advice="freed when that function returns")
    elif root.kind != VARIABLE:
        return root
    # All that lies beyond a graph is charged to the tensor that keeps the graph.
    for index, child in enumerate(chain):
        if (link := links.get(id(child))) and link.role == AUTOGRAD_GRAPH:
            chain = chain[:index]
            break
    found = _recognise(root.name, chain[:40], lambda index: spell(root.name, chain[: index + 1], links))
    return Root(root.name, root.values, *found) if found else root
