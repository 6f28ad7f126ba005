"""Stands where a notebook would import CuPy: NumPy does the work, and the simulated pool counts the bytes."""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpumagic._simulator.driver import PoolBlock, this_pool


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, values: Any, block: PoolBlock) -> None:
        self._values = values
        self._block = block

    def get(self) -> Any:
        return self._values.copy()

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        return _call(getattr(ufunc, method), arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._values, name)
        if not callable(attribute):
            return _to_device(attribute, [self])
        return lambda *arguments, **keywords: _call(getattr(numpy.ndarray, name), (self, *arguments), keywords)

    def __getitem__(self, index: Any) -> Any:
        return _to_device(self._values[_to_host(index)], [self])

    def __setitem__(self, index: Any, value: Any) -> None:
        self._values[_to_host(index)] = _to_host(value)

    def __len__(self) -> int:
        return len(self._values)

    def __float__(self) -> float:
        return float(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def _to_host(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_to_host, value))
    return value._values if isinstance(value, ndarray) else value


def _arrays_in(values: Any) -> Iterator[ndarray]:
    for value in values:
        if type(value) in (tuple, list):
            yield from _arrays_in(value)
        elif isinstance(value, ndarray):
            yield value


def _to_device(result: Any, inputs: list[ndarray]) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_to_device(part, inputs) for part in result)
    if not isinstance(result, numpy.ndarray):
        return result
    for array in inputs:
        if result is array._values:
            return array
        if numpy.may_share_memory(result, array._values):
            return ndarray(result, array._block)
    return ndarray(result, this_pool().allocate(result.nbytes))


def _call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    result = function(*_to_host(arguments), **{name: _to_host(value) for name, value in keywords.items()})
    return _to_device(result, list(_arrays_in([*arguments, *keywords.values()])))


def zeros(shape: Any, dtype: Any = float) -> ndarray:
    # The pool is asked first, so that an impossible size never reaches the laptop's own memory.
    count = math.prod(shape) if isinstance(shape, tuple | list) else shape
    block = this_pool().allocate(count * numpy.dtype(dtype).itemsize)
    return ndarray(numpy.zeros(shape, dtype), block)


empty = zeros
get_default_memory_pool = this_pool


def ones(shape: Any, dtype: Any = float) -> ndarray:
    array = zeros(shape, dtype)
    array[...] = 1
    return array


class _Submodule:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._module, name)
        if isinstance(value, ModuleType):
            return _Submodule(value)
        if isinstance(value, type) or not callable(value):
            return value
        return lambda *arguments, **keywords: _call(value, arguments, keywords)


__getattr__ = _Submodule(numpy).__getattr__
