"""Says what kind of holder a chain of references passes through, and what to do about it."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from dataclasses import replace
from types import CellType, FrameType, FunctionType
from typing import Any

from gpumagic._heap.roots import Root
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import Link
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.messages import Message
from gpumagic._snapshot.paths import FRAME_ATTRIBUTES, format_path, frame_of, local_name, tidy
from gpumagic._wording import row_advice, row_details

GARBAGE = Root("garbage", (), Kind.GARBAGE, row_details.IN_A_CYCLE, row_advice.RESET_FREES)
NATIVE = Root("native references", (), Kind.NATIVE, row_details.HELD_BY_COMPILED_CODE, row_advice.DELETE_DERIVED)
_LRU_CACHE = type(functools.lru_cache(len))


def local_in(chain: Sequence[Any]) -> str | None:
    """Names the last local variable on a chain, as "acts in train"."""
    for index in range(len(chain) - 2, -1, -1):
        frame = frame_of(chain[index])
        if frame is None:
            continue
        # Before Python 3.13 the way may lead through the frame's dict of locals.
        for child in chain[index + 1 : index + 3]:
            name = local_name(frame, child)
            if name:
                return f"{name} in {frame.f_code.co_name}"
    return None


def _in_function(function: FunctionType, rest: Sequence[Any]) -> tuple[Kind, Message] | None:
    name = function.__name__
    if rest[0] is function.__closure__ and type(rest[1]) is CellType:
        index = list(map(id, function.__closure__ or ())).index(id(rest[1]))
        return Kind.CLOSURE, row_details.in_a_closure(variable=function.__code__.co_freevars[index], function=name)
    if rest[0] is function.__defaults__ or rest[0] is function.__kwdefaults__:
        return Kind.DEFAULT_ARGUMENT, row_details.default_argument(function=name)
    return None


def _recognise(name: str, chain: Sequence[Any], path_to: Callable[[int], str]) -> tuple[Kind, Message, Message] | None:
    """Gives the kind, detail and advice for the first hidden holder on the chain."""
    for index, holder in enumerate(chain[:-1]):
        cls = type(holder)
        rest = chain[index + 1 :]
        if issubclass(cls, dict) and path_to(index).endswith("_hooks"):
            return Kind.HOOK, row_details.hook(path=path_to(index)), row_advice.REMOVE_HOOK
        if cls is _LRU_CACHE:
            advice = row_advice.clear_function_cache(path=path_to(index))
            return Kind.FUNCTION_CACHE, row_details.FUNCTION_CACHE, advice
        if cls is FunctionType:
            found = _in_function(holder, rest)
            if found:
                return *found, row_advice.freed_with(path=name)
        if issubclass(cls, BaseException):
            detail = row_details.stored_exception(local=local_in(chain))
            return Kind.EXCEPTION, detail, row_advice.keep_error_text(path=path_to(index))
        if cls is not FrameType and frame_of(holder) is not None:
            detail = row_details.suspended_frame(local=local_in(chain), cls=cls.__name__)
            return Kind.GENERATOR, detail, row_advice.close_generator(path=path_to(index))
        if issubclass(cls, type) and len(rest) > 1:
            advice = row_advice.clear_attribute(path=path_to(index + 2))
            return Kind.CLASS_ATTRIBUTE, row_details.CLASS_ATTRIBUTE, advice
        if issubclass(cls, threading.local | threading.Thread):
            return Kind.THREAD, row_details.KEPT_FOR_A_THREAD, row_advice.FREED_WITH_THREAD
    return None


def is_hidden_holder(value: object) -> bool:
    """Says whether a variable is itself one of the holders that people do not think of."""
    cls = type(value)
    return cls is _LRU_CACHE or issubclass(cls, (BaseException, *FRAME_ATTRIBUTES))


def name_holder(root: Root, chain: Sequence[Any], links: Mapping[int, Link], libraries: Sequence[Library]) -> Root:
    """Gives the root as its row should show it, judging by the chain to the largest thing that it keeps."""
    # The way to a context leads through the kernel's own tasks, which mean nothing to the user.
    if any(type(step) is Context for step in chain):
        detail = row_details.CONTEXT_VARIABLE
        advice = row_advice.SET_CONTEXT_VARIABLE
        return Root("context variables", chain[-1:], Kind.THREAD, detail, advice)
    if root.kind == Kind.MODULE:
        name = format_path(root.name, chain[:2], links)
        chain = chain[1:]
        root = Root(
            name, chain[:1], Kind.MODULE, row_details.MODULE_GLOBAL, row_advice.clear_global(tidy(name, libraries))
        )
    elif root.kind == Kind.THREAD:
        return replace(root, advice=row_advice.FREED_ON_RETURN)
    elif root.kind != Kind.VARIABLE:
        return root
    # All that lies beyond a graph is charged to the tensor that keeps the graph.
    for index, child in enumerate(chain):
        link = links.get(id(child))
        if link and link.role == Role.AUTOGRAD_GRAPH:
            chain = chain[:index]
            break

    def path_to(index: int) -> str:
        return tidy(format_path(root.name, chain[: index + 1], links), libraries)

    found = _recognise(tidy(root.name, libraries), chain[:40], path_to)
    return Root(root.name, root.values, *found) if found else root
