"""Copies device memory to host RAM and back."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

from gpumagic._device.bindings import bindings, checked
from gpumagic._device.protocols import Driver, Extent

_PIECE = 2 * 2**20
_MOST_THREADS = 8
_SECONDS_BETWEEN_UPDATES = 0.1


class _Piece(NamedTuple):
    device: int
    host: int
    size: int


class HostCopy:
    """The contents of some allocations on one device. Its RAM goes back to the system when it is dropped.

    The driver copies ordinary memory on one thread, and spends most of that time faulting fresh pages in.
    So several threads each pass pieces through a small pinned buffer of their own.
    """

    def __init__(self, driver: Driver, ordinal: int, size: int) -> None:
        self._driver, self._ordinal = driver, ordinal
        self._memory = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def copy_from_gpu(self, extents: Sequence[Extent], copied: Callable[[int], None]) -> None:
        self._copy(self._to_host, extents, copied)

    def copy_to_gpu(self, extents: Sequence[Extent], copied: Callable[[int], None]) -> None:
        """The extents must have the sizes, in order, that it was filled from."""
        self._copy(self._to_device, extents, copied)

    def _to_host(self, piece: _Piece, pinned: int) -> None:
        checked(bindings().cuMemcpyDtoH(pinned, piece.device, piece.size))
        ctypes.memmove(piece.host, pinned, piece.size)

    def _to_device(self, piece: _Piece, pinned: int) -> None:
        ctypes.memmove(pinned, piece.host, piece.size)
        checked(bindings().cuMemcpyHtoD(piece.device, pinned, piece.size))

    def _pieces(self, extents: Sequence[Extent]) -> Iterator[_Piece]:
        host = self._start
        for address, size in extents:
            yield from (_Piece(address + at, host + at, min(_PIECE, size - at)) for at in range(0, size, _PIECE))
            host += size

    def _copy(
        self, move: Callable[[_Piece, int], None], extents: Sequence[Extent], copied: Callable[[int], None]
    ) -> None:
        pieces, stop = list(self._pieces(extents)), threading.Event()
        count = min(_MOST_THREADS, os.cpu_count() or 1, 1 + sum(size for _, size in extents) // (8 * _PIECE))
        done = [0] * count

        def work(number: int) -> None:
            with self._driver.use_device(self._ordinal):
                pinned = int(checked(bindings().cuMemHostAlloc(_PIECE, 0)))
                try:
                    for piece in pieces[len(pieces) * number // count : len(pieces) * (number + 1) // count]:
                        if stop.is_set():
                            return
                        move(piece, pinned)
                        done[number] += piece.size
                finally:
                    bindings().cuMemFreeHost(pinned)

        with ThreadPoolExecutor(count, "gpumagic copy") as pool:
            try:
                tasks = [pool.submit(work, number) for number in range(count)]
                while wait(tasks, _SECONDS_BETWEEN_UPDATES).not_done:
                    copied(sum(done))
            finally:
                stop.set()
        for task in tasks:
            task.result()
        self._driver.synchronize(self._ordinal)
