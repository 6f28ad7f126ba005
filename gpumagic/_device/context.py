"""Destroys a primary context, and carries its settings over to the next."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpumagic._device.bindings import bindings, checked
from gpumagic._device.mappings import read_mappings
from gpumagic._device.protocols import Extent

_PAGE = 2 * 2**20
_ALIGNMENT = 512
_LIMITS = (
    "STACK_SIZE",
    "PRINTF_FIFO_SIZE",
    "MALLOC_HEAP_SIZE",
    "DEV_RUNTIME_SYNC_DEPTH",
    "DEV_RUNTIME_PENDING_LAUNCH_COUNT",
    "MAX_L2_FETCH_GRANULARITY",
    "PERSISTING_L2_CACHE_SIZE",
)


class ContextSettings(NamedTuple):
    """The settings of a context that the next one is given."""

    flags: int
    limits: Mapping[str, int]


def read_settings(ordinal: int) -> ContextSettings:
    """Reads the flags and limits of a device's context, which must be current."""
    cuda = bindings()
    answers = {name: cuda.cuCtxGetLimit(getattr(cuda.CUlimit, f"CU_LIMIT_{name}")) for name in _LIMITS}
    limits = {name: limit for name, (status, limit) in answers.items() if not status}
    return ContextSettings(cuda.cuDevicePrimaryCtxGetState(ordinal)[1], limits)


def apply_settings(ordinal: int, settings: ContextSettings) -> bool:
    """Applies settings to a device's context, which must be current. Says whether any setting was different."""
    cuda = bindings()
    now = read_settings(ordinal)
    if now.flags != settings.flags:
        checked(cuda.cuDevicePrimaryCtxSetFlags(ordinal, settings.flags))
    for name, limit in settings.limits.items() - now.limits.items():
        checked(cuda.cuCtxSetLimit(getattr(cuda.CUlimit, f"CU_LIMIT_{name}"), limit))
    return now != settings


def destroy(ordinal: int) -> None:
    """Destroys this process's context on a device, and no other's. Whatever still has a handle into it will crash."""
    checked(bindings().cuDevicePrimaryCtxReset(ordinal))


def plain_allocations(ordinal: int) -> list[Extent]:
    """Lists what cudaMalloc has handed out on a device, whose context must be current."""
    cuda = bindings()
    names = cuda.CUpointer_attribute

    def read(name: object, extent: Extent) -> object:
        return cuda.cuPointerGetAttribute(name, extent.address)[-1]

    # A module's globals are allocations too, but cannot be shared with other processes.
    return [
        extent
        for extent in _all_allocations()
        if read(names.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, extent) == ordinal
        and read(names.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, extent)
    ]


def _all_allocations() -> Iterator[Extent]:
    """Finds the driver's allocations.

    The driver has no list. But it reserves their addresses in the process, and answers for each address.
    Small allocations share a page, and those behind a freed one are missed.
    """
    ask = bindings().cuMemGetAddressRange
    for address, end, permissions, _ in read_mappings():
        address += -address % _PAGE
        while permissions == "---p" and address < end:
            status, base, size = ask(address)
            if status:
                address += _PAGE - address % _PAGE
            else:
                yield Extent(int(base), size)
                address = int(base) + size + -size % _ALIGNMENT
