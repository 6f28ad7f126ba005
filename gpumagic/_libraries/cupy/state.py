"""All that CuPy has in a context apart from memory: what it can make again, and what it cannot."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gpumagic._libraries.cuda_classes import Binding, binding_of, ids_of_constants, library_classes

Finder = Callable[[Sequence[type]], list[Any]]  # gives all instances of these classes

# The classes whose instances keep compiled kernels in a dict, and its name.
_MEMOS = {
    "cupy._core._kernel:ufunc": "_kernel_memo",
    "cupy._core._kernel:ElementwiseKernel": "_elementwise_kernel_memo",
    "cupy._core.fusion:Fusion": "_memo",
    "cupy._core.new_fusion:Fusion": "_cache",
    "cupyx.jit._interface:_JitRawKernel": "_cache",
}
_PLAN_CACHE = "cupy.fft._cache:PlanCache"
_WATCHER = "cupy.cuda.pinned_memory:_EventWatcher"
_THREAD_STATE = "cupy_backends.cuda.stream:_ThreadLocal"
_RUNTIME_STATE = "cupy_backends.cuda.api.runtime:_ThreadLocal"
_TUNABLE = ("max_dynamic_shared_size_bytes", "preferred_shared_memory_carveout")
_USUAL_SHARED_BYTES = 48 * 2**10
_DEFAULT_STREAMS = (0, 1, 2)


class KernelSetting(NamedTuple):
    """An attribute that the user set on a kernel, which lives in the context."""

    kernel: Any
    ordinal: int
    name: str
    value: int


def _class(place: str) -> type | None:
    """Gives the class at `module:name`, or None where its module has not been imported.

    Raises `AttributeError` where the module lacks it.
    """
    module, _, name = place.partition(":")
    return getattr(sys.modules[module], name) if module in sys.modules else None


def _classes(*places: str) -> list[type]:
    return list(filter(None, map(_class, places)))


def lists_in(*owners: object) -> list[list[Any]]:
    """Gives the lists that these objects refer to. Cython hides some fields from Python, but not from the collector."""
    return [field for field in gc.get_referents(*owners) if type(field) is list]


def _are_dicts(items: list[Any]) -> bool:
    return all(type(item) is dict for item in items)


class State:
    """What CuPy keeps in a context, apart from memory.

    Its methods raise `AttributeError`, `LookupError` or `ValueError` on a CuPy that is built differently.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._cuda = cupy.cuda
        self._bindings: dict[type, Binding] = {}
        for cls in library_classes():
            binding = binding_of(cls)
            if binding:
                self._bindings[cls] = binding
        self._memos: dict[type, str] = {}
        for place, name in _MEMOS.items():
            memo_class = _class(place)
            if memo_class:
                self._memos[memo_class] = name
        sources = [cupy.RawKernel, cupy.RawModule, cupy.ElementwiseKernel, cupy.ReductionKernel]
        others = _classes(_PLAN_CACHE, _WATCHER, _THREAD_STATE, _RUNTIME_STATE)
        self.classes = [*self._bindings, *self._memos, *sources, *others, threading.local]
        self.classes += [self._cuda.PinnedMemoryPool, type(self._scope_of_raw_modules())]
        # This gives the thread its state if it had none, so that any more belongs to other threads.
        self._cuda.get_current_stream().use()

    def random_states(self) -> dict[int, Any]:
        states: dict[int, Any] = self._cupy.random._generator._random_states
        return states

    def streams(self, find: Finder) -> list[Any]:
        streams = find(_classes("cupy.cuda.stream:_BaseStream"))
        return [stream for stream in streams if vars(stream).get("ptr", 0) not in _DEFAULT_STREAMS]

    def has_chosen_stream(self, ordinal: int) -> bool:
        return self._cuda.get_current_stream(ordinal).ptr not in _DEFAULT_STREAMS

    def bound_objects(self, find: Finder) -> Iterator[tuple[Any, Binding]]:
        """Gives each object that would not survive the context, or is not known to, with its binding."""
        default_ids = set(map(id, find(_classes("cupy.cuda.stream:_BaseStream"))))
        default_ids -= set(map(id, self.streams(find)))
        default_ids |= ids_of_constants()
        for instance in find(list(self._bindings)):
            if id(instance) in default_ids:
                continue
            binding = self._bindings.get(type(instance)) or binding_of(type(instance))
            if binding:
                yield instance, binding

    def address_holders(self, find: Finder) -> list[Any]:
        """Lists the arrays whose raw address a texture has."""
        return [resource.arr for resource in find(_classes("cupy.cuda.texture:ResourceDescriptor"))]

    def pinned_addresses(self, find: Finder) -> set[int]:
        return {memory.ptr for memory in find([self._cuda.PinnedMemory])}

    def is_used_by_other_threads(self, find: Finder) -> bool:
        return len(find(_classes(_THREAD_STATE))) > 1 or len(find(_classes(_RUNTIME_STATE))) > 1

    def extensions_in_use(self, find: Finder) -> Iterator[str]:
        """Names the extensions in use that keep handles where they cannot be reached."""
        if any(vars(local).get("cutensor_handles") for local in self._locals(find)):
            yield "cuTENSOR"
        if "cupyx.cudnn" in sys.modules:
            yield "cuDNN"

    def _locals(self, find: Finder) -> list[Any]:
        return [local for local in find([threading.local]) if type(local) is threading.local]

    def _handles(self, find: Finder) -> list[dict[int, Any]]:
        values = (value for local in self._locals(find) for value in vars(local).values())
        tables = (value for value in values if type(value) is dict)
        return [table for table in tables if any(type(value) is self._cuda.device.Handle for value in table.values())]

    def _scope_of_raw_modules(self) -> Any:
        """Gives the closure of a function that `cupy.memoize` has wrapped."""
        fields = gc.get_referents(self._cupy._core.raw._get_raw_module)
        (scope,) = (field for field in fields if "scope" in type(field).__name__)
        return scope

    def memos(self, find: Finder) -> list[tuple[Any, dict[Any, Any]]]:
        """Lists each function that `cupy.memoize` has wrapped, with its results."""
        found = []
        for fields in map(gc.get_referents, find([type(self._scope_of_raw_modules())])):
            (function,) = filter(callable, fields)
            (memo,) = (field for field in fields if type(field) is dict)
            found.append((function, memo))
        return found

    def _memoized(self) -> list[dict[Any, Any]]:
        """Lists the dicts that `clear_memo` clears, some of which have outlived their function."""
        (memo,) = (field for field in gc.get_referents(self._scope_of_raw_modules()) if type(field) is dict)
        (memos,) = (holder for holder in gc.get_referrers(memo) if type(holder) is list and _are_dicts(holder))
        return list(memos)

    def _containers(self, find: Finder) -> list[Any]:
        memos = [getattr(owner, name) for cls, name in self._memos.items() for owner in find([cls])]
        return [*memos, *lists_in(*find([self._cupy.RawKernel])), *self._handles(find)]

    def caches(self, find: Finder) -> list[Any]:
        """Lists the objects whose contents `forget` lets go of."""
        others = find([*_classes(_PLAN_CACHE), self._cuda.PinnedMemoryPool])
        return [*self._containers(find), *self._memoized(), *others, *lists_in(*find(_classes(_WATCHER)))]

    def kernel_settings(self, find: Finder, ordinal: int) -> list[KernelSetting]:
        """Lists the attributes that the user has set on raw kernels. The device must be current."""
        kernel_settings = []
        for kernel in find([self._cupy.RawKernel]):
            if any(len(functions) > ordinal and functions[ordinal] for functions in lists_in(kernel)):
                usual = (_USUAL_SHARED_BYTES - kernel.shared_size_bytes, -1)
                settings = zip(_TUNABLE, (getattr(kernel, name) for name in _TUNABLE), usual, strict=True)
                kernel_settings += [
                    KernelSetting(kernel, ordinal, name, value) for name, value, default in settings if value != default
                ]
        return kernel_settings

    def forget(self, find: Finder) -> None:
        """Empties CuPy's caches of kernels, handles, plans and pinned memory.

        CuPy makes all of this again when it is next needed, the kernels from its cache on disk.
        """
        for container in (*self._containers(find), *find(_classes(_PLAN_CACHE))):
            container.clear()
        self._cupy.clear_memo()
        for pool in (self._cupy.get_default_pinned_memory_pool(), *find([self._cuda.PinnedMemoryPool])):
            pool.free_all_blocks()

    def forget_context(self, find: Finder, ordinal: int) -> None:
        """Clears CuPy's note that it has made a context, or it would load its next kernel without making another."""
        for made in lists_in(*find(_classes(_RUNTIME_STATE))):
            made[ordinal] = False

    def make_context(self) -> None:
        """Makes a context through the runtime, which then keeps it alive. The device must be current."""
        self._cuda.runtime.memGetInfo()

    def passes_self_test(self) -> bool:
        """Says whether a small sum comes out right on the GPU. The device must be current."""
        # Outside the pools, which may be at a limit that the user set.
        with self._cuda.using_allocator(None):
            numbers = self._cupy.arange(100)
            return bool((numbers + numbers).get().tolist() == list(range(0, 200, 2)))
