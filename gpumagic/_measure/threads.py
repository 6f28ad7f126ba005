"""Finds the other threads, and the asyncio tasks, that can use the GPU.

CUDA does not say which threads use it. But a thread can only use what it can reach, so this follows each one's local
variables, and the globals that its code names, until it meets an array library.
"""

import asyncio
import gc
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpumagic._introspection import globals_of, is_within, mro_of, package_of
from gpumagic._libraries.protocol import Library
from gpumagic._measure.heap import collector_paused, other_stacks
from gpumagic._measure.machine import Machine
from gpumagic._measure.roots import frame_locals
from gpumagic._measure.sites import is_users_file

# These run the user's code and refer to all of it, but use no GPU themselves.
_RUNNERS = (
    *("IPython", "ipykernel", "google.colab", "distributed", "execnet", "gpumagic"),
    *("debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle"),
)
_RUNNERS_HELPERS = ("anyio", "comm", "jupyter_client", "nest_asyncio", "nest_asyncio2", "tornado", "traitlets", "zmq")
# From any one logger all others can be reached, and so every library's formatters.
_NOT_FOLLOWED = (*_RUNNERS, "logging")
_READS_ANY_GLOBAL = {"globals", "eval", "exec"}


class GpuThread(NamedTuple):
    """A thread that can reach an array library or its arrays."""

    name: str
    is_blocked: bool  # it waits with no timeout, and no other thread can wake it


class Readable(NamedTuple):
    """The adapters as they can be used just now."""

    libraries: Sequence[Library]
    threads: Sequence[str]  # the names of those because of which some adapters read less


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_users(names: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the user's own code. A kernel's packages may be installed anywhere."""
    module, file = names.get("__name__"), names.get("__file__")
    if type(module) is not str or module == "__main__":
        return True
    return type(file) is str and is_users_file(file) and not is_within(module, (*_RUNNERS, *_RUNNERS_HELPERS))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


class _Search:
    """One search from a stack, which ends at the first sign of a library."""

    def __init__(self, libraries: Sequence[Library], limit: int) -> None:
        self._packages = tuple(package for library in libraries for package in library.packages)
        self._limit = limit
        self._has_met_library = False
        self.seen: set[int] = set()

    def reaches_library(self, frames: Iterable[FrameType]) -> bool:
        """Also true if it passes its limit, since the rest is then unknown."""
        level = [value for frame in frames for value in self._from_frame(frame)]
        while level and not self._has_met_library and len(self.seen) < self._limit:
            fresh = {id(value): value for value in level if id(value) not in self.seen}
            self.seen.update(fresh)
            level = self._children(fresh.values())
        return self._has_met_library or bool(level)

    def _from_frame(self, frame: FrameType) -> Iterable[object]:
        named = () if _is_standard(_module_of(frame)) else self._named_by(frame.f_code, frame.f_globals)
        if not _is_users(frame.f_globals):
            self._check_module(frame.f_globals)
        return chain(frame_locals(frame).values(), named)

    def _named_by(self, code: CodeType, names: Mapping[str, Any]) -> list[object]:
        words = set(_names_in(code))
        # An import inside a function names its module.
        self._has_met_library |= any(is_within(word, self._packages) for word in words)
        if words & _READS_ANY_GLOBAL:
            return list(names.values())
        return [names.get(word) for word in words]

    def _check_module(self, names: Mapping[str, Any]) -> None:
        """An installed package's code is not followed. It counts if it is an array library's, or has imported one."""
        name = str(names.get("__name__"))
        self._has_met_library |= is_within(name, self._packages)
        if id(names) in self.seen or _is_standard(name) or is_within(name, _RUNNERS):
            return
        self.seen.add(id(names))
        modules = (globals_of(value) for value in list(names.values()) if issubclass(type(value), ModuleType))
        self._has_met_library |= any(is_within(str(one.get("__name__")), self._packages) for one in modules)

    def _children(self, values: Iterable[Any]) -> list[Any]:
        by_class: dict[int, list[Any]] = {}
        for value in values:
            by_class.setdefault(id(type(value)), []).append(value)
        children: list[Any] = []
        for group in by_class.values():
            cls = type(group[0])
            if is_within(package_of(cls), self._packages):
                self._has_met_library = True
            elif issubclass(cls, FunctionType | BuiltinFunctionType | ModuleType | type):
                children += chain.from_iterable(map(self._from_definition, group))
            elif not is_within(package_of(cls), _NOT_FOLLOWED):
                referents = gc.get_referents(*group)
                # The collector does not track every object, so those are judged by their class alone.
                classes = {id(type(one)): type(one) for one in referents}
                children += chain(filter(gc.is_tracked, referents), classes.values())
        return children

    def _from_definition(self, value: Any) -> Iterable[object]:
        if type(value) is FunctionType:
            held = [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if _is_users(value.__globals__):
                return held + self._named_by(value.__code__, value.__globals__)
            self._check_module(value.__globals__)
            return held
        if issubclass(type(value), BuiltinFunctionType):
            self._has_met_library |= is_within(str(value.__module__), self._packages)
            return [value.__self__]
        is_class = issubclass(type(value), type)
        module = sys.modules.get(package_of(value)) if is_class else value
        names = globals_of(module) if issubclass(type(module), ModuleType) else {}
        if names and _is_users(names):
            return [*gc.get_referents(value), *mro_of(value)] if is_class else list(names.values())
        self._check_module(names)
        return mro_of(value) if is_class else ()


@dataclass
class _Examined:
    name: str
    search: _Search
    can_use_gpu: bool
    waits_for: object  # a condition, if the thread waits for one with no timeout


def _own_frames(frames: Sequence[FrameType], libraries: Sequence[Library]) -> Sequence[FrameType]:
    """The frames of a stack, innermost first, that tell what it may do."""
    modules = list(map(_module_of, frames))
    starter = next((module for module in reversed(modules) if not _is_standard(module)), "")
    if is_within(starter, ("gpumagic", *(module for library in libraries for module in library.host_threads))):
        return ()
    if not any(is_within(module, _RUNNERS) for module in modules):
        return frames
    return [
        frame
        for frame, module in zip(frames, modules, strict=True)
        if not (_is_standard(module) or is_within(module, (*_RUNNERS, *_RUNNERS_HELPERS)))
    ]


def _awaited_condition(top: FrameType) -> object:
    if top.f_code is not threading.Condition.wait.__code__:
        return None
    variables = frame_locals(top)
    # A waiter is taken off the list when it is notified, which is before it runs again.
    is_waiting = variables["timeout"] is None and variables.get("waiter") in list(variables["self"]._waiters)
    return variables["self"] if is_waiting else None


def gpu_threads(libraries: Sequence[Library], limit: int) -> list[GpuThread]:
    """`limit` is how many objects the search from one thread may look at."""
    examined = []
    with collector_paused():
        for name, frames in other_stacks() if libraries else ():
            if own := _own_frames(frames, libraries):
                search, condition = _Search(libraries, limit), _awaited_condition(frames[0])
                examined.append(_Examined(name, search, search.reaches_library(own), condition))
    running = [one for one in examined if one.waits_for is None]

    def is_blocked(thread: _Examined) -> bool:
        # The search from a thread that can use the GPU has stopped early, so that one may reach anything.
        return thread.waits_for is not None and not any(
            one.can_use_gpu or id(thread.waits_for) in one.search.seen for one in running
        )

    return [GpuThread(one.name, is_blocked(one)) for one in examined if one.can_use_gpu]


def working_threads(machine: Machine, libraries: Sequence[Library] | None = None) -> list[str]:
    """The names of the threads that may use these libraries, or any, before the present command is done."""
    threads = gpu_threads(machine.libraries() if libraries is None else libraries, machine.settings.walk_limit)
    return [thread.name for thread in threads if not thread.is_blocked]


def readable_libraries(machine: Machine) -> Readable:
    libraries = machine.libraries()
    threads = working_threads(machine, [library for library in libraries if not library.is_thread_safe])
    return Readable([library.beside_threads() for library in libraries] if threads else libraries, threads)


def gpu_tasks(libraries: Sequence[Library], limit: int) -> list[str]:
    """The names of the asyncio tasks on this thread's event loop that can use the GPU. They run between cells."""
    try:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
    except RuntimeError:
        return []
    with collector_paused():
        stacks = {task.get_name(): _own_frames(list(_frames_of(task.get_coro()))[::-1], ()) for task in tasks}
        return sorted(name for name, frames in stacks.items() if _Search(libraries, limit).reaches_library(frames))


def _frames_of(coroutine: Any) -> Iterator[FrameType]:
    while asyncio.iscoroutine(coroutine) and (frame := getattr(coroutine, "cr_frame", None)):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)
