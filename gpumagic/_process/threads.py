"""Finds the other threads, and the asyncio tasks, that can use the GPU.

CUDA does not say which threads use it. But a thread can only use what it can reach, so this follows each one's local
variables, and the globals that its code names, until it meets an array library.
"""

import asyncio
import dis
import gc
import logging
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse
from selectors import BaseSelector
from types import BuiltinFunctionType, CodeType, CoroutineType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpumagic._core.introspection import class_name, globals_of, is_within, mro_of, package_of
from gpumagic._heap.objects import collector_paused, frames_from, items_of, object_arrays, other_stacks
from gpumagic._heap.roots import frame_locals
from gpumagic._libraries.protocol import Library
from gpumagic._process.runtime import Runtime
from gpumagic._process.sites import is_users_file

# These run the user's code and refer to all of it, but use no GPU themselves.
_RUNNERS = (
    *("IPython", "ipykernel", "google.colab", "distributed", "execnet", "gpumagic"),
    *("debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle"),
)
_RUNNERS_HELPERS = ("anyio", "comm", "jupyter_client", "nest_asyncio", "nest_asyncio2", "tornado", "traitlets", "zmq")
_NOT_FOLLOWED = (*_RUNNERS, "_contextvars", "logging", "zmq")
_TOO_MANY = "more objects than can be checked"
_CLOSE_AT_HAND = 10_000
_READS_ANY_GLOBAL = {"eval", "exec", "get_ipython", "globals"}
_NAMING_INSTRUCTIONS = {"IMPORT_NAME", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL"}


class GpuThread(NamedTuple):
    """A thread that can reach an array library or its arrays."""

    ident: int
    name: str
    reaches: str  # the first module or object that showed it
    is_blocked: bool  # it waits with no timeout, and no other thread can wake it


class Shared(NamedTuple):
    """What the threads that cannot use the GPU can reach."""

    ids: set[int]
    names: set[str]  # of the notebook's variables


class Readable(NamedTuple):
    """The adapters as they can be used just now."""

    libraries: Sequence[Library]
    threads: Sequence[str]  # the names of those because of which some adapters read less


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def is_runners(module: str) -> bool:
    """Says whether a module runs the user's code, as the kernel, a debugger and gpumagic do."""
    return is_within(module, _RUNNERS)


def is_kernels(names: Mapping[str, Any]) -> bool:
    """Says whether these are the globals of a module that runs the user's code, or helps with that."""
    return is_within(str(names.get("__name__")), (*_RUNNERS, *_RUNNERS_HELPERS))


def is_users(names: Mapping[str, Any]) -> bool:
    """Says whether these are the globals of the user's own code. A kernel's packages may be installed anywhere."""
    module = names.get("__name__")
    file = names.get("__file__")
    if type(module) is not str or module == "__main__":
        return True
    return type(file) is str and is_users_file(file) and not is_kernels(names)


def is_called_by_user() -> bool:
    """Says whether the running call comes from the user's code, directly or through the standard library."""
    for frame in frames_from(sys._getframe()):
        module = _module_of(frame)
        if not (_is_standard(module) or is_within(module, ("gpumagic",))):
            return is_users(frame.f_globals)
    return False


def _names_in(code: CodeType) -> Iterator[tuple[str, str]]:
    """Gives the globals that the code uses and the modules that it imports, each after its instruction's name."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in _NAMING_INSTRUCTIONS:
            yield instruction.opname, instruction.argval
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


class _Search:
    """One search from a stack, which ends at the first sign of a library."""

    def __init__(self, libraries: Sequence[Library], limit: int, more_packages: tuple[str, ...] = ()) -> None:
        self._packages = tuple(package for library in libraries for package in library.packages) + more_packages
        self._limit = limit
        self._found = ""
        self.seen: set[int] = set()
        self.variables: set[str] = set()  # the globals of `__main__` that it has met by name

    def find_library(self, frames: Iterable[FrameType] = (), values: Iterable[object] = ()) -> str:
        """Names the sign of a library that it met, if any. Passing the limit counts too, since the rest is unknown."""
        level = [*values, *(value for frame in frames for value in self._from_frame(frame))]
        while level and not self._found and len(self.seen) < self._limit:
            fresh = {id(value): value for value in level if id(value) not in self.seen}
            self.seen.update(fresh)
            level = self._children(list(fresh.values()))
        if self._found:
            return self._found
        return _TOO_MANY if level else ""

    def _meet(self, *names: str) -> None:
        if not self._found:
            self._found = next((name for name in names if is_within(name, self._packages)), "")

    def _from_frame(self, frame: FrameType) -> Iterable[object]:
        named = () if _is_standard(_module_of(frame)) else self._named_by(frame.f_code, frame.f_globals)
        if not is_users(frame.f_globals):
            self._check_module(frame.f_globals)
        return chain(frame_locals(frame).values(), named)

    def _named_by(self, code: CodeType, names: Mapping[str, Any]) -> list[object]:
        found = set(_names_in(code))
        imports = [name for instruction, name in found if instruction == "IMPORT_NAME"]
        self._meet(*imports)
        words = {name for instruction, name in found if instruction != "IMPORT_NAME"}
        if names.get("__name__") == "__main__":
            self.variables |= words
        reads_any = is_users(names) and not words.isdisjoint(_READS_ANY_GLOBAL)
        modules = list(map(sys.modules.get, imports))
        if reads_any:
            return [*modules, *list(names.values())]
        return [*modules, *map(names.get, words)]

    def _check_module(self, names: Mapping[str, Any]) -> None:
        """Notes whether an installed module is an array library's, or has imported one. Its code is not followed."""
        name = str(names.get("__name__"))
        self._meet(name)
        if id(names) in self.seen or _is_standard(name) or is_within(name, _RUNNERS):
            return
        self.seen.add(id(names))
        imported = (globals_of(value) for value in list(names.values()) if issubclass(type(value), ModuleType))
        self._meet(*(str(module_globals.get("__name__")) for module_globals in imported))

    def _children(self, values: list[Any]) -> list[Any]:
        by_class: dict[int, list[Any]] = {}
        for value in values:
            by_class.setdefault(id(type(value)), []).append(value)
        children: list[Any] = [item for array in object_arrays(values) for item in items_of(array)]
        for group in by_class.values():
            cls = type(group[0])
            # What a proxy stands for cannot be read without running its code.
            if is_within(package_of(cls), self._packages) or issubclass(cls, weakref.ProxyTypes):
                self._found = f"a {package_of(cls)}.{class_name(cls)}"
            elif issubclass(cls, logging.Logger):
                # Not all that it refers to, which leads to every other logger, and so to every library's formatters.
                children += (vars(logger).get(name) for logger in group for name in ("handlers", "parent"))
            elif issubclass(cls, FunctionType | BuiltinFunctionType | ModuleType | type):
                children += chain.from_iterable(map(self._from_definition, group))
            elif issubclass(cls, weakref.ref):
                # An abstract class remembers each class that it was asked about in this way.
                children += (
                    target for target in map(weakref.ref.__call__, group) if not issubclass(type(target), type)
                )
            elif not is_within(package_of(cls), _NOT_FOLLOWED):
                children += gc.get_referents(*group)
        # What the collector does not track is judged by its class alone, unless it can hold more.
        classes = {id(type(child)): type(child) for child in children}
        untracked = filterfalse(gc.is_tracked, children)
        holders = [child for child in untracked if type(child) is tuple or type(child) is dict]
        return [*filter(gc.is_tracked, children), *holders, *object_arrays(children), *classes.values()]

    def _from_definition(self, value: Any) -> Iterable[object]:
        if type(value) is FunctionType:
            held = [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if is_users(value.__globals__):
                return held + self._named_by(value.__code__, value.__globals__)
            self._check_module(value.__globals__)
            return held
        if issubclass(type(value), BuiltinFunctionType):
            self._meet(str(value.__module__))
            return [value.__self__]
        is_class = issubclass(type(value), type)
        module = sys.modules.get(package_of(value)) if is_class else value
        names = globals_of(module) if issubclass(type(module), ModuleType) else {}
        if names and is_users(names):
            return [*gc.get_referents(value), *mro_of(value)] if is_class else list(names.values())
        self._check_module(names)
        return mro_of(value) if is_class else ()


@dataclass(eq=False)
class _Examined:
    ident: int
    name: str
    search: _Search
    reaches: str
    waits_for: object  # a condition, if the thread waits for one with no timeout


def _own_frames(frames: Sequence[FrameType], libraries: Sequence[Library]) -> Sequence[FrameType]:
    """Picks the frames of a stack, innermost first, that tell what it may do."""
    modules = list(map(_module_of, frames))
    starter = next((module for module in reversed(modules) if not _is_standard(module)), "")
    if is_within(starter, ("gpumagic", *(module for library in libraries for module in library.threads.host_modules))):
        return ()
    if not any(is_within(module, _RUNNERS) for module in modules):
        return frames
    return [
        frame
        for frame, module in zip(frames, modules, strict=True)
        if not (_is_standard(module) or is_within(module, (*_RUNNERS, *_RUNNERS_HELPERS)))
    ]


class _Wait(NamedTuple):
    """A call of `Condition.wait`, on which queues, events and timers are built."""

    condition: object
    waiter: object  # a lock that is made for this one call
    has_timeout: bool


def _wait_of(top: FrameType) -> _Wait | None:
    if top.f_code is not threading.Condition.wait.__code__:
        return None
    variables = frame_locals(top)
    condition = variables["self"]
    waiter = variables.get("waiter")
    # A waiter is taken off the list when it is notified, which is before it runs again.
    if waiter not in list(condition._waiters):
        return None
    return _Wait(condition, waiter, variables["timeout"] is not None)


def waits_by_thread() -> dict[int, object]:
    """Gives an object for each thread that is waiting, which stays the same until that wait ends."""
    waits = {ident: _wait_of(frames[0]) for ident, _, frames in other_stacks()}
    return {ident: wait.waiter for ident, wait in waits.items() if wait}


def gpu_threads(libraries: Sequence[Library], limit: int) -> list[GpuThread]:
    """Lists the other threads that can reach these libraries. The search from each may look at `limit` objects."""
    examined = []
    with collector_paused():
        for ident, name, frames in other_stacks() if libraries else ():
            own = _own_frames(frames, libraries)
            if own:
                search = _Search(libraries, limit)
                wait = _wait_of(frames[0])
                condition = wait.condition if wait and not wait.has_timeout else None
                examined.append(_Examined(ident, name, search, search.find_library(own), condition))
    blocked = [thread for thread in examined if thread.waits_for is not None]
    running = [thread for thread in examined if thread.waits_for is None]
    # A thread that can be woken can wake others in turn, so this list grows while it is read.
    for waker in running:
        # The search from a thread that can use the GPU has stopped early, so that one may reach anything.
        woken = [thread for thread in blocked if waker.reaches or id(thread.waits_for) in waker.search.seen]
        for thread in woken:
            blocked.remove(thread)
            running.append(thread)
    return [
        GpuThread(thread.ident, thread.name, thread.reaches, thread in blocked) for thread in examined if thread.reaches
    ]


def shared_with_threads(libraries: Sequence[Library], limit: int) -> Shared:
    shared = Shared(set(), set())
    with collector_paused():
        for _, _, frames in other_stacks():
            search = _Search(libraries, limit)
            if not search.find_library(_own_frames(frames, libraries)):
                shared.ids.update(search.seen)
                shared.names.update(search.variables)
    return shared


def may_call_driver(libraries: Sequence[Library], frame: FrameType) -> bool:
    """Says whether this frame is NVML's or an array library's, or has such a library or CUDA's bindings at hand."""
    module = _module_of(frame)
    if _is_standard(module):
        return False
    # Monitoring tools have their own copies of the module.
    if "nvml" in module.rpartition(".")[2]:
        return True
    with collector_paused():
        search = _Search(libraries, _CLOSE_AT_HAND, more_packages=("cuda",))
        return search.find_library([frame]) not in ("", _TOO_MANY)


def library_reached_by(libraries: Sequence[Library], limit: int, *values: object) -> str:
    """Names the first sign of an array library that these objects lead to, or gives nothing."""
    with collector_paused():
        return _Search(libraries, limit).find_library(values=values)


def working_threads(runtime: Runtime, libraries: Sequence[Library] | None = None) -> list[GpuThread]:
    """Lists the threads that may use these libraries, or any, before the present command is done."""
    if libraries is None:
        libraries = runtime.libraries()
    threads = gpu_threads(libraries, runtime.settings.walk_limit)
    return [thread for thread in threads if not thread.is_blocked]


def count_of_other_threads() -> int:
    """Counts the threads that may have used the GPU earlier, which is all but the kernel's and ours."""
    kernels = tuple(runner for runner in _RUNNERS if runner != "distributed")
    stacks = ([_module_of(frame) for frame in frames] for _, _, frames in other_stacks())
    return sum(not any(is_within(module, kernels) for module in modules) for modules in stacks)


def readable_libraries(runtime: Runtime) -> Readable:
    libraries = runtime.libraries()
    threads = working_threads(runtime, [library for library in libraries if not library.threads.is_safe_to_read])
    if threads:
        libraries = [library.beside_threads() for library in libraries]
    return Readable(libraries, [thread.name for thread in threads])


def gpu_tasks(libraries: Sequence[Library], limit: int) -> Iterator[str]:
    """Gives a phrase for each thing that this thread's event loop will run between cells, and can use the GPU."""
    try:
        loop: Any = asyncio.get_running_loop()
    except RuntimeError:
        return
    tasks = asyncio.all_tasks()

    def new_search() -> _Search:
        search = _Search(libraries, limit)
        # The kernel's own callbacks lead to the loop, and from there to the running cell.
        search.seen.update(map(id, (loop, *tasks)))
        return search

    for task in tasks - {asyncio.current_task()}:
        coroutines = dict(_awaiting_chain(task.get_coro()))
        frames = _own_frames(list(reversed(coroutines)), ())
        # What a loop goes over, such as an async generator, is on the frame's stack and in no variable.
        values = gc.get_referents(*(coroutines[frame] for frame in frames))
        if new_search().find_library(frames, values):
            outermost = next(iter(coroutines)).f_code.co_name
            yield f"the asyncio task {task.get_name()!r}, which runs {outermost},"
    callbacks = [(handle._callback, handle._args) for handle in _handles_of(loop) if handle and not handle.cancelled()]
    found = new_search().find_library(values=callbacks)
    if found:
        yield f"a timer, a server or a signal's handler on the event loop, which can reach {found},"


def _handles_of(loop: Any) -> list[Any]:
    """Lists the loop's timers, its handlers of signals, and the readers and writers of its servers."""
    selector = getattr(loop, "_selector", None)
    # Windows' proactor loop has something else under that name.
    sockets = selector.get_map().values() if isinstance(selector, BaseSelector) else ()
    return [
        *getattr(loop, "_scheduled", ()),
        *getattr(loop, "_ready", ()),
        *getattr(loop, "_signal_handlers", {}).values(),
        *(handle for key in sockets for handle in key.data),
    ]


def _awaiting_chain(coroutine: Any) -> Iterator[tuple[FrameType, Any]]:
    """Gives a coroutine and those that it awaits, the outermost first, each after its frame."""
    while type(coroutine) is CoroutineType and coroutine.cr_frame:
        yield coroutine.cr_frame, coroutine
        coroutine = coroutine.cr_await
