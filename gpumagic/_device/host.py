"""Host RAM: how much more this process can take, the pages that it maps for the GPU, and what is pinned."""

import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from gpumagic._core.errors import GpuMagicError
from gpumagic._core.interrupts import interrupts_held
from gpumagic._device.bindings import bindings, checked
from gpumagic._device.mappings import Mapping, read_mappings
from gpumagic._device.protocols import CudaError, Driver, Extent, HostPages

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By the controllers that a line of the membership names: the folder, the limit, the use, and the file cache
# within it. The kernel reclaims the cache's active pages too before it kills anything.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}
_PIECE = 16 * 2**20
_MOST_THREADS = 16
_SECONDS_BETWEEN_UPDATES = 0.1
# By address. Pages that were unmapped while registered would make their addresses useless for good.
_registered: dict[int, mmap.mmap] = {}
_PAGE = 2 * 2**20
_ALIGNMENT = 512
_MAP_FIXED_NOREPLACE = 0x100000


def available_bytes() -> int:
    """Says how much more host RAM this process can take.

    A container or a batch job is killed at its cgroup's limit, however much the machine has free.
    """
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def return_freed_memory() -> None:
    """Asks glibc to give back the pages of many small blocks that have been freed, which it would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _room_in_cgroups() -> Iterator[int]:
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _VERSIONS:
            continue
        top, limit, use, caches = _VERSIONS[controllers]
        for group in (Path(path), *Path(path).parents):
            folder = _CGROUPS / top / group.relative_to("/")
            # A group with no limit says "max", and a container sees only some of the groups.
            with suppress(OSError, ValueError):
                statistics = (folder / "memory.stat").read_text()
                figures = dict(map(str.split, statistics.splitlines()))
                used_bytes = int((folder / use).read_text())
                cached_bytes = sum(int(figures.get(cache, 0)) for cache in caches)
                limit_bytes = int((folder / limit).read_text())
                yield limit_bytes - (used_bytes - cached_bytes)


class RegisteredPages(HostPages):
    """Anonymous memory that is registered with the driver. Unlike the driver's own, it outlives the context."""

    def __init__(self, driver: Driver, ordinal: int, memory: mmap.mmap, offset: int, size: int) -> None:
        self._driver = driver
        self._ordinal = ordinal
        self._pid = os.getpid()
        self._memory = memory
        self._offset = offset
        self._size = size
        self._is_registered = False
        self.address = 0
        self.host_address = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + offset

    def contents(self) -> memoryview:
        return memoryview(self._memory)[self._offset : self._offset + self._size]

    def touches(self) -> Iterable[Callable[[], object]]:
        """Gives tasks that each fault in a piece of the pages.

        The driver would do that on one thread, which takes most of the time.
        """
        size = self._size
        return (
            partial(ctypes.memset, self.host_address + offset, 0, min(_PIECE, size - offset))
            for offset in range(0, size, _PIECE)
        )

    def register(self) -> None:
        cuda = bindings()
        with self._driver.use_device(self._ordinal):
            flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
            checked(cuda.cuMemHostRegister(self.host_address, self._size, flags))
            self._is_registered = True
            _registered[self.host_address] = self._memory
            self.address = int(checked(cuda.cuMemHostGetDevicePointer(self.host_address, 0)))

    def keep_only(self, extents: Sequence[Extent]) -> list[HostPages]:
        start = self.address - self._offset
        parts = [
            RegisteredPages(self._driver, self._ordinal, self._memory, address - start, size)
            for address, size in extents
        ]
        with interrupts_held():
            self._unregister()
            for part in parts:
                part.register()
        gap_starts = [self._offset, *(part._offset + part._size for part in parts)]
        gap_ends = [*(part._offset for part in parts), self._offset + self._size]
        for gap_start, gap_end in zip(gap_starts, gap_ends, strict=True):
            self._discard(gap_start, gap_end - gap_start)
        return [*parts]

    def _unregister(self) -> None:
        # This waits for queued work, which may still use the pages, and spoils no graph capture.
        if self._ordinal in self._driver.contexts():
            with suppress(CudaError), self._driver.use_device(self._ordinal):
                bindings().cuMemHostUnregister(self.host_address)
        self._is_registered = False
        del _registered[self.host_address]

    def _discard(self, offset: int, size: int) -> None:
        """Returns a part of the mapping to the system."""
        if 0 < size < len(self._memory):
            self._memory.madvise(mmap.MADV_DONTNEED, offset, size)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or not self._is_registered or os.getpid() != self._pid:
            return
        with interrupts_held():
            self._unregister()
            self._discard(self._offset, self._size)


def _anonymous_memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        # A forked child, such as a DataLoader's worker, would get its own copy of every pinned page.
        memory.madvise(mmap.MADV_DONTFORK)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def map_host(driver: Driver, ordinal: int, sizes: Sequence[int], meanwhile: Callable[[], None]) -> list[HostPages]:
    regions = [RegisteredPages(driver, ordinal, _anonymous_memory(size), 0, size) for size in sizes]
    _run_all([touch for region in regions for touch in region.touches()], meanwhile)
    _run_all([region.register for region in regions], meanwhile)
    return [*regions]


def _run_all(tasks: Sequence[Callable[[], object]], meanwhile: Callable[[], None]) -> None:
    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "gpumagic copy")
    try:
        futures = list(map(pool.submit, tasks))
        while wait(futures, _SECONDS_BETWEEN_UPDATES).not_done:
            meanwhile()
    finally:
        pool.shutdown(cancel_futures=True)
    for future in futures:
        future.result()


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
