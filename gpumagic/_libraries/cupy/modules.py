"""The CUDA modules that CuPy has loaded and would load again after a restart, with their device globals reset.

CuPy does not keep a module's image. So the function that made the module is run again, as far as the moment at which
it would load it. That reads CuPy's cache on disk, and compiles only what has gone from there.
"""

import copy
import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from gpumagic._core.introspection import is_within
from gpumagic._core.patching import replaced
from gpumagic._core.units import format_list
from gpumagic._device.cubin import changed_variables
from gpumagic._libraries.cuda_classes import PACKAGES
from gpumagic._libraries.cupy.state import Finder, State, lists_in
from gpumagic._libraries.moving import Blocker, StatefulModule

_MEMO = "CuPy's cache of compiled CUDA kernels"
_CLEAR_MEMO = "If those values can go, call `cupy.clear_memo()`."


class _Loaded(NamedTuple):
    module: Any
    image: Callable[[], bytes]
    owners: list[Any]


class _Image(BaseException):
    """Carries an image out of CuPy's compiler."""


class _UnloadedModule:
    def _set_mapping(self, mapping: dict[str, str]) -> None:
        self.mapping = mapping

    def load(self, image: bytes) -> None:
        raise _Image(image)


def _no_image() -> bytes:
    raise ValueError("it was not made by CuPy's own functions")


class Modules:
    """The CUDA modules that CuPy has loaded."""

    def __init__(self, cupy: Any, state: State, find: Finder, ordinal: int) -> None:
        self._cupy = cupy
        self._state = state
        self._find = find
        self._ordinal = ordinal
        self._function = cupy.cuda.function
        self._raw = cupy._core.raw

    def with_state(self) -> list[StatefulModule]:
        """Lists the modules whose globals would not come back.

        The device must be current and idle, and no other thread may compile.
        """
        loaded: dict[int, _Loaded] = {}
        for entry in (*self._in_memos(), *self._in_kernels(), *self._in_users_memos()):
            merged = loaded.setdefault(entry.module.ptr, entry._replace(owners=[]))
            merged.owners.extend(entry.owners)
        python_modules = (module for name, module in list(sys.modules.items()) if is_within(name, PACKAGES))
        namespaces = [names for names in gc.get_referents(*python_modules) if type(names) is dict]
        cupy_object_ids = {id(value) for names in namespaces for value in names.values()}
        found = []
        for handle, (_, image, owners) in loaded.items():
            if not handle or not cupy_object_ids.isdisjoint(map(id, owners)):
                continue
            try:
                variables = changed_variables(handle, image())
                if not variables:
                    continue
                description = f"a module with device globals that have changed ({format_list(variables)})"
            except Exception:
                description = "a module whose image cannot be read, and which may have device globals"
            found.append(StatefulModule(handle, Blocker(description, owners, True, _MEMO, _CLEAR_MEMO)))
        return found

    def _module_in(self, value: object) -> Any:
        module = value.module if type(value) is self._function.Function else value  # type: ignore[attr-defined]
        return module if type(module) is self._function.Module else None

    def _memo_entries(self, *, of_cupy: bool) -> Iterator[tuple[Any, tuple[Any, ...], Any]]:
        """Gives the function, the key and the module, for each module of this device that `cupy.memoize` keeps."""
        for function, memo in self._state.memos(self._find):
            if is_within(str(getattr(function, "__module__", "")), PACKAGES) == of_cupy:
                for key, value in memo.items():
                    if key[0] not in (self._ordinal, -1):
                        continue
                    module = self._module_in(value)
                    if module:
                        yield function, key, module

    def _in_memos(self) -> Iterator[_Loaded]:
        cupy = self._cupy
        raw_sources = self._find([cupy.RawKernel, cupy.RawModule])
        reductions = self._find([cupy.ReductionKernel])
        for function, (_, arguments, *keywords), module in self._memo_entries(of_cupy=True):
            image = partial(self._image_from, partial(function, *arguments, **dict(*keywords)))
            if function is self._raw._get_raw_module.__wrapped__:
                code, path = arguments[:2]
                owners = [source for source in raw_sources if (source.code, source.file_path) == (code, path)]
                yield _Loaded(module, Path(path).read_bytes if code is None else image, owners)
            else:
                words = {argument for argument in arguments if type(argument) is str}
                owners = [kernel for kernel in reductions if {kernel.name, kernel.preamble} <= words]
                yield _Loaded(module, image, owners)

    def _in_kernels(self) -> Iterator[_Loaded]:
        """Gives the modules that kernels keep. A kernel keeps its functions even after `cupy.clear_memo()`."""
        for kernel in self._find([self._cupy.RawKernel]):
            for functions in lists_in(kernel):
                if len(functions) <= self._ordinal:
                    continue
                module = self._module_in(functions[self._ordinal])
                if module:
                    yield _Loaded(module, partial(self._image_of_raw_kernel, kernel), [kernel])
        for kernel in self._find([self._cupy.ElementwiseKernel]):
            make = self._cupy._core._kernel._get_elementwise_kernel.__wrapped__
            source = (kernel.params, kernel.operation, kernel.name, kernel.preamble)
            for (ordinal, *types), function in kernel._elementwise_kernel_memo.items():
                if ordinal == self._ordinal:
                    image = partial(self._image_from, partial(make, *types, *source, **kernel.kwargs))
                    yield _Loaded(function.module, image, [kernel])

    def _in_users_memos(self) -> Iterator[_Loaded]:
        return (_Loaded(module, _no_image, []) for _, _, module in self._memo_entries(of_cupy=False))

    def _image_of_raw_kernel(self, kernel: Any) -> bytes:
        if kernel.code is None:
            return Path(kernel.file_path).read_bytes()
        with replaced(self._raw, "_get_raw_module", self._raw._get_raw_module.__wrapped__):
            return self._image_from(copy.copy(kernel).compile)

    def _image_from(self, make: Callable[[], object]) -> bytes:
        classes = SimpleNamespace(Module=_UnloadedModule, LinkState=self._function.LinkState)
        try:
            with replaced(self._cupy.cuda.compiler, "function", classes):
                make()
        except _Image as image:
            return bytes(image.args[0])
        return _no_image()
