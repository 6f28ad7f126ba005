"""What a parked process needs in order to exit as it would from the GPU."""

import atexit
import gc
import signal
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import filterfalse
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from gpumagic._core.introspection import (
    all_subclasses,
    class_name,
    dict_of,
    globals_of,
    is_heap_type,
    is_within,
    mro_of,
    package_of,
)
from gpumagic._device.mappings import may_use_cuda
from gpumagic._heap.objects import all_instances, all_objects, keep_for_good
from gpumagic._libraries.cuda_classes import BINDINGS
from gpumagic._libraries.protocol import Library
from gpumagic._process.threads import is_kernels, is_users, library_reached_by

_CACHED_FUNCTION: type = type(cache(abs))


class _Collector:
    """Equals nothing, and notes all that it is compared with."""

    def __init__(self) -> None:
        self.seen: list[Any] = []

    def __eq__(self, other: object) -> bool:
        self.seen.append(other)
        return False

    def __call__(self) -> None:
        return


def _atexit_handlers() -> list[Any]:
    """Lists the exit handlers. Python does not show them, but compares each with what it is asked to unregister."""
    collector = _Collector()
    atexit.unregister(collector)
    return collector.seen


def _function_in(handler: Any) -> FunctionType | None:
    while type(handler) in (partial, MethodType):
        handler = handler.func if type(handler) is partial else handler.__func__
    if issubclass(type(handler), type):
        handler = dict_of(handler).get("__init__")
    elif type(handler) is _CACHED_FUNCTION:
        handler = vars(handler).get("__wrapped__")
    elif type(handler) is not FunctionType:
        handler = dict_of(type(handler)).get("__call__")
    return handler if type(handler) is FunctionType else None


def _has_hidden_arguments(handler: Any, function: FunctionType) -> bool:
    """Says whether the handler needs further arguments, since `atexit` does not show those that it will pass."""
    is_bound = type(handler) not in (FunctionType, _CACHED_FUNCTION)
    given = is_bound + len(function.__defaults__ or ())
    return type(handler) is not partial and function.__code__.co_argcount > given


def _is_users_exit_handler(handler: Any, function: FunctionType) -> bool:
    """Says whether the handler does the user's work.

    A package's function counts only if it is public and was given something to work on, as `torch.save` is.
    """
    has_object = type(handler) is MethodType and not issubclass(type(handler.__self__), type)
    is_given_work = has_object or type(handler) is partial or _has_hidden_arguments(handler, function)
    is_public = not function.__name__.startswith("_") or function.__name__.endswith("__")
    return is_users(function.__globals__) or (is_given_work and is_public and not is_kernels(function.__globals__))


def finalisers_on_gpu(libraries: Sequence[Library], limit: int) -> Iterator[str]:
    """Names each of the user's finalisers that is still to run, and may use the GPU."""
    reaches = partial(library_reached_by, libraries, limit)
    for entry in list(vars(weakref.finalize)["_registry"].values()):
        function = _function_in(entry.func)
        if function and is_users(function.__globals__) and reaches(entry.func, entry.args, entry.kwargs):
            yield f"the finaliser `{function.__name__}`"
    finalisers = ((cls, dict_of(cls).get("__del__")) for cls in all_subclasses([object]))
    classes = [cls for cls, method in finalisers if type(method) is FunctionType and is_users(method.__globals__)]
    for instance in all_instances(classes):
        if reaches(instance):
            yield f"the finaliser `{class_name(type(instance))}.__del__`"


def exit_code_on_gpu(libraries: Sequence[Library], limit: int) -> Iterator[str]:
    """Names each piece of the user's code that runs when the process ends, and may use the GPU."""
    reaches = partial(library_reached_by, libraries, limit)
    for handler in _atexit_handlers():
        function = _function_in(handler)
        if function and _is_users_exit_handler(handler, function):
            may_be_given_arrays = is_users(function.__globals__) and _has_hidden_arguments(handler, function)
            if may_be_given_arrays or reaches(handler):
                yield f"the exit handler `{function.__qualname__}`"
    yield from finalisers_on_gpu(libraries, limit)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if callable(signal.getsignal(number)) and reaches(signal.getsignal(number)):
            yield f"the handler of {number.name}"


def _finalises_on_gpu(cls: type, packages: tuple[str, ...]) -> bool:
    """Says whether freeing an instance runs code of this very class that may call CUDA."""
    module = sys.modules.get(package_of(cls))
    file = str(globals_of(module).get("__file__")) if issubclass(type(module), ModuleType) else ""
    if is_within(package_of(cls), packages):
        return "__del__" in dict_of(cls) or not (is_heap_type(cls) and file.endswith(".py"))
    return file.endswith(".so") and may_use_cuda(Path(file))


class KeepAlive:
    """A reference to every object, since a finaliser that frees GPU memory would block a parked process.

    Turning the collector off would stop neither `gc.collect()` nor a `del`.
    """

    def __init__(self, libraries: Sequence[Library]) -> None:
        self._packages = (*BINDINGS, *(package for library in libraries for package in library.packages))
        self._objects = all_objects()
        self._objects += filterfalse(gc.is_tracked, gc.get_referents(*self._objects))

    def end(self) -> None:
        self._objects = []

    def end_without_gpu(self, freeable_types: Sequence[type]) -> None:
        """Lets all be finalised at exit, such as open files, but for the objects whose finalisers may call CUDA."""
        classes = dict(zip(map(id, map(type, self._objects)), map(type, self._objects), strict=True))
        freeable = set(map(id, all_subclasses(freeable_types)))
        may_call_cuda: Callable[[type], bool] = partial(_finalises_on_gpu, packages=self._packages)
        kept = {key for key, cls in classes.items() if key not in freeable and any(map(may_call_cuda, mro_of(cls)))}
        keep_for_good([found for found in self._objects if id(type(found)) in kept])
        # Those may lead to a script's globals. Python clears them all the same if their module outlives it.
        keep_for_good(sys.modules["__main__"])
        self.end()
