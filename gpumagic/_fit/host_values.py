"""Saves the arrays in host RAM that no adapter saves itself, and the random states of Python and NumPy."""

import random
import sys
from array import ArrayType
from collections.abc import Callable, Iterator
from functools import partial
from mmap import mmap
from typing import Any

from gpumagic._core.introspection import attribute_dict
from gpumagic._heap.objects import numpys_array_type, tracked_instances
from gpumagic._libraries.fitting import Saved, do_all

_BUFFERS = (bytearray, ArrayType)


def host_types() -> list[type]:
    """Lists the classes that `SavedHostValues` saves."""
    numpys = sys.modules.get("numpy.random")
    generators = [numpys.BitGenerator, numpys.Generator, numpys.RandomState] if numpys else []
    return [random.Random, *_BUFFERS, *generators, *filter(None, [numpys_array_type()])]


def _random_states(objects: list[Any]) -> Iterator[Callable[[], None]]:
    """Gives a function for each generator, which puts its present state back."""
    generators: list[Any] = [random, *tracked_instances([random.Random], objects)]
    for generator in generators:
        if not isinstance(generator, random.SystemRandom):
            yield partial(generator.setstate, generator.getstate())
    numpys = sys.modules.get("numpy.random")
    if numpys is None:
        return
    for generator in (numpys, *tracked_instances([numpys.RandomState], objects)):
        yield partial(generator.set_state, generator.get_state(legacy=False))
    sources = [generator.bit_generator for generator in tracked_instances([numpys.Generator], objects)]
    for source in (*sources, *tracked_instances([numpys.BitGenerator], objects)):
        yield partial(setattr, source, "state", source.state)


def _plain(array: Any) -> Any:
    """Gives a view of a NumPy array that runs no code of a subclass."""
    ndarray = numpys_array_type()
    return ndarray.view(array, ndarray)


def _whole_of(array: Any) -> Any:
    """Gives the NumPy array that owns an array's memory, or None if that is a file's or cannot be written."""
    ndarray = numpys_array_type()
    array = _plain(array)
    while issubclass(type(array.base), ndarray) and ndarray.flags.__get__(array.base).writeable:
        array = array.base
    is_mapped = issubclass(type(array.base), mmap)
    return array if array.flags.writeable and not is_mapped else None


def objects_in(value: Any) -> Iterator[object]:
    """Gives the objects that a NumPy array leads to: its attributes, such as a mask, and any Python items."""
    if issubclass(type(value), numpys_array_type()):
        yield attribute_dict(value)
        array = _plain(value)
        if array.dtype.kind == "O":
            yield from array.flat


class _NumpyLayout:
    """An array's type and shape, which a cell can change in place."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._dtype = _plain(array).dtype
        self._shape = _plain(array).shape

    def put_back(self) -> None:
        ndarray = numpys_array_type()
        if _plain(self._array).dtype != self._dtype:
            ndarray.dtype.__set__(self._array, self._dtype)
        if _plain(self._array).shape != self._shape:
            ndarray.resize(self._array, self._shape, refcheck=False)


class _NumpyValues:
    """The values of an array that owns its memory. It keeps no view, which `resize` would leave on freed memory."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._layout = _NumpyLayout(array)
        self.size_bytes: int = _plain(array).nbytes

    def take(self) -> None:
        self._copy = _plain(self._array).copy("K")

    def put_back(self) -> None:
        self._layout.put_back()
        _plain(self._array)[...] = self._copy


class _BufferValues:
    """The values of a `bytearray` or an `array.array`."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._base: Any = next(base for base in _BUFFERS if issubclass(type(buffer), base))
        self.size_bytes = memoryview(buffer).nbytes

    def take(self) -> None:
        self._copy = self._base.__getitem__(self._buffer, slice(None))

    def put_back(self) -> None:
        # An empty one refuses even an empty assignment while it has a view.
        if self._copy or self._base.__len__(self._buffer):
            self._base.__setitem__(self._buffer, slice(None), self._copy)


class SavedHostValues(Saved):
    """The NumPy arrays and Python's own among some objects, and the random states of Python and NumPy."""

    def __init__(self, objects: list[Any]) -> None:
        ndarray = numpys_array_type()
        arrays = [value for value in objects if issubclass(type(value), ndarray)]
        wholes = {id(whole): whole for whole in map(_whole_of, arrays) if whole is not None}
        buffers = [value for value in objects if issubclass(type(value), _BUFFERS)]
        self._values: list[_NumpyValues | _BufferValues] = list(map(_NumpyValues, wholes.values()))
        self._values += map(_BufferValues, buffers)
        self._layouts = [_NumpyLayout(array) for array in arrays if id(array) not in wholes]
        self.size_bytes = sum(values.size_bytes for values in self._values)
        self._restorers = list(_random_states(objects))

    def take(self, count: Callable[[int], None]) -> None:
        for values in self._values:
            values.take()
            count(values.size_bytes)

    def put_back(self, *, has_gpu: bool = True) -> None:
        do_all([*(part.put_back for part in (*self._values, *self._layouts)), *self._restorers])
