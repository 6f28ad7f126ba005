"""Saves the values that no adapter saves itself: arrays on the host, random states, and GPU memory."""

import ctypes
import random
import sys
from array import ArrayType
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from mmap import mmap
from typing import Any

from gpumagic._device.protocols import Extent
from gpumagic._heap.objects import all_instances, numpys_array_type, tracked_instances
from gpumagic._libraries.fitting import Saved
from gpumagic._libraries.protocol import Library
from gpumagic._moving.ranges import Ranges, merged
from gpumagic._moving.transfer import copy
from gpumagic._process.runtime import Runtime
from gpumagic._snapshot.counters import read_pools
from gpumagic._snapshot.walk import inspect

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


def _whole_of(array: Any) -> Any:
    """Gives the NumPy array that owns an array's memory, or None if that is a file's or cannot be written."""
    ndarray = numpys_array_type()
    array = ndarray.view(array, ndarray)
    while issubclass(type(array.base), ndarray) and ndarray.flags.__get__(array.base).writeable:
        array = array.base
    is_mapped = issubclass(type(array.base), mmap)
    return array if array.flags.writeable and not is_mapped else None


class SavedHostValues(Saved):
    """The NumPy arrays and Python's own among some objects, and the random states of Python and NumPy."""

    def __init__(self, objects: list[Any]) -> None:
        ndarray = numpys_array_type()
        wholes = (_whole_of(value) for value in objects if issubclass(type(value), ndarray))
        distinct = {id(whole): whole for whole in wholes if whole is not None}
        self._arrays = [ndarray.view(whole, ndarray) for whole in distinct.values()]
        self._copies: list[Any] = []
        self._buffers = [value for value in objects if type(value) in _BUFFERS]
        self._buffer_copies: list[Any] = []
        self.size_bytes = sum(array.nbytes for array in self._arrays)
        self.size_bytes += sum(memoryview(buffer).nbytes for buffer in self._buffers)
        self._restorers = list(_random_states(objects))

    def take(self, count: Callable[[int], None]) -> None:
        for array in self._arrays:
            self._copies.append(array.copy("K"))
            count(array.nbytes)
        for buffer in self._buffers:
            self._buffer_copies.append(buffer[:])
            count(memoryview(buffer).nbytes)

    def put_back(self, *, has_gpu: bool = True) -> None:
        for array, values in zip(self._arrays, self._copies, strict=True):
            array[...] = values
        for buffer, values in zip(self._buffers, self._buffer_copies, strict=True):
            buffer[:] = values
        for restore in self._restorers:
            restore()


class Copies:
    """Copies in host RAM, by the addresses that their values have on the GPU."""

    def __init__(self, contents: Mapping[int, memoryview]) -> None:
        self._contents = contents
        self._starts = sorted(contents)

    def read(self, extent: Extent) -> memoryview | None:
        """Gives the values of an extent, or None unless one copy has them all."""
        index = bisect_right(self._starts, extent.address) - 1
        if index < 0:
            return None
        contents = self._contents[self._starts[index]]
        offset = extent.address - self._starts[index]
        if offset + extent.size > len(contents):
            return None
        return contents[offset : offset + extent.size]


def _address_of(contents: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(contents))


class SavedGpuMemory(Saved):
    """The memory of one library's arrays on one device, copied through the driver."""

    def __init__(self, runtime: Runtime, library: Library, ordinal: int) -> None:
        self._runtime = runtime
        self._library = library
        self._ordinal = ordinal
        self._rescuer = library.rescuer()
        self._arrays = self._rescuer.arrays() if self._rescuer else all_instances(library.array_types)
        self._extents, self.unsaved_count = self._find_extents()
        self._wholes = merged(self._extents.values())
        self._contents: dict[int, memoryview] = {}
        self.size_bytes = sum(extent.size for extent in self._wholes)

    def _find_extents(self) -> tuple[dict[int, Extent], int]:
        """Gives each array's memory, by the array's id. Also counts the arrays whose memory nothing vouches for.

        An array that borrows its memory can outlive it, and writing there would then spoil something else.
        """
        owned: dict[int, Extent] = {}
        borrowed: dict[int, Extent] = {}
        for span in inspect(self._library, self._arrays, thorough=False, strict=True).spans:
            extent = self._rescuer.extent_of(span) if self._rescuer else Extent(span.address, span.size)
            if span.ordinal == self._ordinal and extent.size:
                (owned if span.pool else borrowed)[id(span.array)] = extent
        if not borrowed:
            return owned, 0
        lent = self._in_other_pools()
        borrowed = {key: extent for key, extent in borrowed.items() if not lent.around(extent.address)}
        offloaded = (Extent(*block) for block in self._runtime.offloaded_from(self._ordinal).items())
        allocated = self._runtime.driver.extents(self._ordinal, [extent.address for extent in borrowed.values()])
        valid = Ranges([*offloaded, *allocated])
        vouched = {key: extent for key, extent in borrowed.items() if valid.contain(extent)}
        return owned | vouched, len(borrowed) - len(vouched)

    def _in_other_pools(self) -> Ranges:
        """Gives the segments of the other libraries' pools. What is live in them is saved with its owner."""
        pools = [pool for pool in read_pools(self._runtime, self._ordinal) if pool.library != self._library.name]
        layouts = filter(None, (pool.layout() for pool in pools if pool.layout))
        return Ranges(Extent(segment.address, segment.size) for layout in layouts for segment in layout.segments)

    def take(self, count: Callable[[int], None]) -> None:
        self._contents = {extent.address: memoryview(bytearray(extent.size)) for extent in self._wholes}
        pairs = [(_address_of(contents), address, len(contents)) for address, contents in self._contents.items()]
        copy(self._runtime.driver, self._ordinal, pairs, count)

    def put_back(self, *, has_gpu: bool = True) -> None:
        if not (has_gpu and self._extents):
            return
        copies = Copies(self._contents)
        # The cell may have moved some, as by offloading.
        extents_now, _ = self._find_extents()
        pairs = set()
        for key, now in extents_now.items():
            contents = copies.read(self._extents[key]) if key in self._extents else None
            if contents:
                pairs.add((now.address, _address_of(contents), min(now.size, len(contents))))
        copy(self._runtime.driver, self._ordinal, pairs, lambda _: None)

    def copies(self) -> Iterator[tuple[int, memoryview]]:
        yield from self._contents.items()
