"""All that CuPy has in a context apart from memory: what it can make again, and what it cannot."""

import gc
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

Finder = Callable[[Sequence[type]], list[Any]]  # gives all instances of these classes

# The classes whose instances die with the context, as "module:class", and what the user would call one.
_BOUND = {
    "cupy.cuda.stream:_BaseStream": "a stream",
    "cupy.cuda.stream:Event": "an event",
    "cupy.cuda.graph:Graph": "a CUDA graph",
    "cupy.cuda.texture:CUDAarray": "a CUDA array",
    "cupy.cuda.texture:TextureObject": "a texture",
    "cupy.cuda.texture:SurfaceObject": "a surface",
    "cupy.cuda.texture:ResourceDescriptor": "a texture's resource",
    "cupy.cuda.cufft:Plan1d": "an FFT plan",
    "cupy.cuda.cufft:PlanNd": "an FFT plan",
    "cupy.cuda.cufft:XtPlanNd": "an FFT plan",
    "cupy.random._generator:RandomState": "a random generator",
    "cupy.cuda.pinned_memory:PinnedMemory": "pinned host memory",
    "cupy.cuda.pinned_memory:PinnedMemoryPointer": "pinned host memory",
    "cupy.cuda.function:Function": "a compiled kernel",
    "cupy.cuda.function:Module": "a loaded module",
    "cupy.cuda.device:Handle": "a library's handle",
    "cupy_backends.cuda.libs.nccl:NcclCommunicator": "an NCCL communicator",
}
# The classes whose instances keep compiled kernels in a dict, and its name.
_MEMOS = {
    "cupy._core._kernel:ufunc": "_kernel_memo",
    "cupy._core._kernel:ElementwiseKernel": "_elementwise_kernel_memo",
    "cupy._core.fusion:Fusion": "_memo",
    "cupy._core.new_fusion:Fusion": "_cache",
    "cupyx.jit._interface:_JitRawKernel": "_cache",
}
_PLAN_CACHE, _WATCHER = "cupy.fft._cache:PlanCache", "cupy.cuda.pinned_memory:_EventWatcher"
_THREAD_STATE, _RUNTIME_STATE = "cupy_backends.cuda.stream:_ThreadLocal", "cupy_backends.cuda.api.runtime:_ThreadLocal"
_TUNABLE = ("max_dynamic_shared_size_bytes", "preferred_shared_memory_carveout")
_USUAL_SHARED_BYTES = 48 * 2**10
_DEFAULT_STREAMS = (0, 1, 2)

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ATTRIBUTE = re.compile(r"\b(?:__align__|alignas)\s*\([^)]*\)")
_VARIABLE = re.compile(r"[^;{}()#\n]*\b__(?:device|constant|managed)__\b[^;{}()=\[]*[;=\[]")


class Tuning(NamedTuple):
    """An attribute that the user set on a kernel, which lives in the context."""

    kernel: Any
    ordinal: int
    name: str
    value: int


def _class(place: str) -> type | None:
    """None where its module has not been imported. Raises `AttributeError` where the module lacks it."""
    module, _, name = place.partition(":")
    return getattr(sys.modules[module], name) if module in sys.modules else None


def _classes(*places: str) -> list[type]:
    return list(filter(None, map(_class, places)))


def _lists_in(*owners: object) -> list[list[Any]]:
    """Cython hides some fields from Python, but not from the collector."""
    return [field for field in gc.get_referents(*owners) if type(field) is list]


def has_variables(code: str) -> bool:
    """Whether CUDA source declares a variable that keeps a value from one launch to the next."""
    declarations = _VARIABLE.findall(_ATTRIBUTE.sub("", _COMMENT.sub("", code)))
    return any(not re.search(r"\b(const|constexpr)\b[^*]*$|\boperator\b|__shared__", one) for one in declarations)


class State:
    """Its methods raise `AttributeError`, `LookupError` or `ValueError` on a CuPy that is built differently."""

    def __init__(self, cupy: Any) -> None:
        self._cupy, self._cuda = cupy, cupy.cuda
        self._kinds = {cls: kind for place, kind in _BOUND.items() if (cls := _class(place))}
        self._memos = {cls: name for place, name in _MEMOS.items() if (cls := _class(place))}
        self._sources = [cupy.RawKernel, cupy.RawModule, cupy.ElementwiseKernel, cupy.ReductionKernel]
        others = _classes(_PLAN_CACHE, _WATCHER, _THREAD_STATE, _RUNTIME_STATE)
        self.classes = [*self._kinds, *self._memos, *self._sources, *others, threading.local]
        self.classes.append(self._cuda.PinnedMemoryPool)
        # This gives the thread its state if it had none, so that any more belongs to other threads.
        self._cuda.get_current_stream().use()

    def sees_all(self, find: Finder) -> bool:
        """False after `gc.freeze()`, which hides objects from the collector."""
        return any(one is self._cupy.add for one in find([self._cupy.ufunc]))

    def random_states(self) -> dict[int, Any]:
        states: dict[int, Any] = self._cupy.random._generator._random_states
        return states

    def streams(self, find: Finder) -> list[Any]:
        streams = find(_classes("cupy.cuda.stream:_BaseStream"))
        return [stream for stream in streams if vars(stream).get("ptr", 0) not in _DEFAULT_STREAMS]

    def default_stream(self) -> Any:
        return self._cuda.Stream.null

    def has_chosen_stream(self, ordinal: int) -> bool:
        return self._cuda.get_current_stream(ordinal).ptr not in _DEFAULT_STREAMS

    def bound_objects(self, find: Finder) -> Iterator[tuple[Any, str]]:
        for cls, kind in self._kinds.items():
            objects = self.streams(find) if cls.__name__ == "_BaseStream" else find([cls])
            yield from ((one, kind) for one in objects)

    def address_holders(self, find: Finder) -> list[Any]:
        """The arrays whose raw address a texture has."""
        return [resource.arr for resource in find(_classes("cupy.cuda.texture:ResourceDescriptor"))]

    def is_used_by_other_threads(self, find: Finder) -> bool:
        return len(find(_classes(_THREAD_STATE))) > 1 or len(find(_classes(_RUNTIME_STATE))) > 1

    def extensions_in_use(self, find: Finder) -> Iterator[str]:
        """Those that keep handles where they cannot be reached."""
        if any(vars(local).get("cutensor_handles") for local in self._locals(find)):
            yield "cuTENSOR"
        if "cupyx.cudnn" in sys.modules:
            yield "cuDNN"

    def _locals(self, find: Finder) -> list[Any]:
        return [local for local in find([threading.local]) if type(local) is threading.local]

    def _handles(self, find: Finder) -> list[dict[int, Any]]:
        entries = (entry for local in self._locals(find) for entry in vars(local).values() if type(entry) is dict)
        return [one for one in entries if any(type(handle) is self._cuda.device.Handle for handle in one.values())]

    def _memo_of_raw_modules(self) -> dict[Any, Any]:
        scopes = gc.get_referents(self._cupy._core.raw._get_raw_module)
        (scope,) = (one for one in scopes if "scope" in type(one).__name__)
        (memo,) = (one for one in gc.get_referents(scope) if type(one) is dict)
        return memo

    def _memoized(self) -> list[dict[Any, Any]]:
        """The dicts that `clear_memo` clears."""
        (memos,) = (one for one in gc.get_referrers(self._memo_of_raw_modules()) if type(one) is list)
        return list(memos)

    def _containers(self, find: Finder) -> list[Any]:
        memos = [getattr(owner, name) for cls, name in self._memos.items() for owner in find([cls])]
        return [*memos, *_lists_in(*find([self._cupy.RawKernel])), *self._handles(find)]

    def caches(self, find: Finder) -> list[Any]:
        """The objects whose contents `forget` lets go of."""
        others = find([*_classes(_PLAN_CACHE), self._cuda.PinnedMemoryPool])
        return [*self._containers(find), *self._memoized(), *others, *_lists_in(*find(_classes(_WATCHER)))]

    def stateful_code(self, find: Finder) -> list[Any]:
        """The user's loaded kernels and modules that have device globals."""
        loaded = {(arguments[0], arguments[1]) for _, arguments, *_ in self._memo_of_raw_modules()}
        found = []
        for one in find(self._sources):
            if not issubclass(type(one), self._cupy.RawKernel | self._cupy.RawModule):
                # Nothing can write to the constants of these.
                is_stateful = "__device__" in one.preamble and has_variables(
                    one.preamble.replace("__constant__", "const")
                )
            else:
                is_stateful = (one.code, one.file_path) in loaded and self._has_globals(one)
            found += [one] * is_stateful
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("cupy")] if found else []
        cupys_own = {
            id(value) for names in gc.get_referents(*modules) if type(names) is dict for value in names.values()
        }
        return [one for one in found if id(one) not in cupys_own]

    def _has_globals(self, source: Any) -> bool:
        if source.code is not None:
            return has_variables(source.code)
        with open(source.file_path, "rb") as file:  # noqa: PTH123
            return bool(re.search(rb"\.nv\.global|\.nv\.constant3|(?m:^(\.visible )?\.(global|const) )", file.read()))

    def tunings(self, find: Finder, ordinal: int) -> list[Tuning]:
        """The device must be current."""
        tunings = []
        for kernel in find([self._cupy.RawKernel]):
            if any(len(functions) > ordinal and functions[ordinal] for functions in _lists_in(kernel)):
                usual = (_USUAL_SHARED_BYTES - kernel.shared_size_bytes, -1)
                settings = zip(_TUNABLE, (getattr(kernel, name) for name in _TUNABLE), usual, strict=True)
                tunings += [
                    Tuning(kernel, ordinal, name, value) for name, value, default in settings if value != default
                ]
        return tunings

    def forget(self, find: Finder) -> None:
        """CuPy makes all of this again when it is next needed, the kernels from its cache on disk."""
        for container in (*self._containers(find), *find(_classes(_PLAN_CACHE))):
            container.clear()
        self._cupy.clear_memo()
        for pool in (self._cupy.get_default_pinned_memory_pool(), *find([self._cuda.PinnedMemoryPool])):
            pool.free_all_blocks()

    def forget_context(self, find: Finder, ordinal: int) -> None:
        """CuPy notes that it has made a context, and would load its next kernel without making another."""
        for made in _lists_in(*find(_classes(_RUNTIME_STATE))):
            made[ordinal] = False

    def make_context(self) -> None:
        """Through the runtime, which then keeps it alive. The device must be current."""
        self._cuda.runtime.memGetInfo()

    def passes_self_test(self) -> bool:
        """The device must be current."""
        numbers = self._cupy.arange(100)
        return bool((numbers + numbers).get().tolist() == list(range(0, 200, 2)))
