"""Pinned host memory. The driver unmaps it along with the context, whichever library asked for it."""

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpumagic._core.errors import GpuMagicError
from gpumagic._device.bindings import bindings
from gpumagic._device.mappings import Mapping, read_mappings
from gpumagic._device.protocols import Extent

_PAGE = 2 * 2**20
_ALIGNMENT = 512
_MAP_FIXED_NOREPLACE = 0x100000


def _allocations_in(mapping: Mapping) -> Iterator[Extent]:
    """Finds the pinned allocations in a mapping.

    Small ones share a page, at whose start there may be none. A large one has its mapping to itself.
    """
    cuda = bindings()
    address = mapping.start
    names = cuda.CUpointer_attribute
    while address < min(mapping.end, mapping.start + _PAGE):
        status, kind = cuda.cuPointerGetAttribute(names.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
        size = 1
        if not status and int(kind) == int(cuda.CUmemorytype.CU_MEMORYTYPE_HOST):
            range_size = cuda.cuPointerGetAttribute(names.CU_POINTER_ATTRIBUTE_RANGE_SIZE, address)[-1]
            size = max(1, int(range_size or 0))
            yield Extent(address, size)
        address += size + -size % _ALIGNMENT


def _drivers_mappings() -> list[Mapping]:
    """Lists the mappings in which the driver may have allocated host memory.

    Memory that was only registered with the driver is the program's own, and outlives the context.
    """
    shared = (mapping for mapping in read_mappings() if mapping.permissions == "rw-s")
    return [
        mapping
        for mapping in shared
        if mapping.path.startswith(("/dev/zero", "/dev/nvidia")) and mapping.path != "/dev/nvidia-uvm"
    ]


def pinned_allocations() -> list[Extent]:
    return [extent for mapping in _drivers_mappings() for extent in _allocations_in(mapping)]


def pinned_mappings() -> list[Mapping]:
    """Lists the mappings that hold a pinned allocation. The driver still answers for these after a fatal error."""
    return [mapping for mapping in _drivers_mappings() if any(_allocations_in(mapping))]


@contextmanager
def contents_kept(mappings: Sequence[Mapping]) -> Iterator[None]:
    """Brings back each mapping that the block unmaps, at its address, with its contents, as ordinary memory."""
    if not mappings:
        yield
        return
    map_memory = ctypes.CDLL(None).mmap
    map_memory.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    map_memory.restype = ctypes.c_void_p
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED_NOREPLACE
    copies = [ctypes.string_at(mapping.start, mapping.end - mapping.start) for mapping in mappings]
    try:
        yield
    finally:
        # All at once, before anything else that needs memory is given these addresses.
        taken = [
            map_memory(mapping.start, mapping.end - mapping.start, access, flags, -1, 0) == mapping.start
            for mapping in mappings
        ]
        for mapping, copy, is_taken in zip(mappings, copies, taken, strict=True):
            if is_taken:
                ctypes.memmove(mapping.start, copy, len(copy))
    not_taken = {mapping for mapping, is_taken in zip(mappings, taken, strict=True) if not is_taken}
    # One that belongs to another GPU's context has stayed as it was.
    lost = not_taken - set(read_mappings())
    if lost:
        raise GpuMagicError("The context is destroyed, but some pinned host memory went with it. Do not read that.")
