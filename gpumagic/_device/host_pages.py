"""Host RAM that the GPU reads and writes as if it were its own."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

from gpumagic._core.interrupts import interrupts_held
from gpumagic._device.bindings import bindings, checked
from gpumagic._device.protocols import CudaError, Driver, HostPages

_PIECE = 16 * 2**20
_MOST_THREADS = 16
_SECONDS_BETWEEN_UPDATES = 0.1
# By address. Pages that were unmapped while registered would make their addresses useless for good.
_registered: dict[int, mmap.mmap] = {}


class RegisteredPages(HostPages):
    """Anonymous memory that is registered with the driver. Unlike the driver's own, it outlives the context."""

    def __init__(self, driver: Driver, ordinal: int, size: int) -> None:
        self._driver = driver
        self._ordinal = ordinal
        self._pid = os.getpid()
        self.address = self.host_address = 0
        self._memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            # A forked child, such as a DataLoader's worker, would get its own copy of every pinned page.
            self._memory.madvise(mmap.MADV_DONTFORK)
            with suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.host_address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def contents(self) -> memoryview:
        return memoryview(self._memory)

    def touches(self) -> Iterable[Callable[[], object]]:
        """Gives tasks that each fault in a piece of the pages.

        The driver would do that on one thread, which takes most of the time.
        """
        size = len(self._memory)
        return (
            partial(ctypes.memset, self.host_address + offset, 0, min(_PIECE, size - offset))
            for offset in range(0, size, _PIECE)
        )

    def register(self) -> None:
        cuda = bindings()
        with self._driver.use_device(self._ordinal):
            flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
            checked(cuda.cuMemHostRegister(self.host_address, len(self._memory), flags))
            _registered[self.host_address] = self._memory
            self.address = int(checked(cuda.cuMemHostGetDevicePointer(self.host_address, 0)))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or self.host_address not in _registered or os.getpid() != self._pid:
            return
        with interrupts_held():
            # This waits for queued work, which may still use the pages, and spoils no graph capture.
            if self._ordinal in self._driver.contexts():
                with suppress(CudaError), self._driver.use_device(self._ordinal):
                    bindings().cuMemHostUnregister(self.host_address)
            del _registered[self.host_address]


def map_host(driver: Driver, ordinal: int, sizes: Sequence[int], meanwhile: Callable[[], None]) -> list[HostPages]:
    regions = [RegisteredPages(driver, ordinal, size) for size in sizes]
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
