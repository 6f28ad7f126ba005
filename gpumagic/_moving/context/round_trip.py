"""The arrays' way past a restart of the context. At each moment their values are whole in host RAM or on the GPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from traceback import clear_frames

from gpumagic._core.errors import GpuMagicError
from gpumagic._core.interrupts import allow_interrupt, uninterrupted
from gpumagic._core.units import format_size
from gpumagic._device.protocols import Extent
from gpumagic._freeing.checks import release_pools
from gpumagic._libraries.moving import Block, HostBlock, Mover
from gpumagic._moving.transfer import cause_of, copies_in_host_ram, copy_to_gpu, counting
from gpumagic._process.runtime import Progress, Runtime, Suspension
from gpumagic._process.suspension import begin_suspension

_REASON = "this kernel's arrays are in host RAM, and `%gpuresume` brings them back"


class RoundTrip(Suspension):
    """The copy of one device's blocks in host RAM. If they cannot come back, they wait in it as a `Suspension`."""

    note = "The arrays are still in host RAM, and `%gpuresume` brings them back."

    def __init__(
        self,
        runtime: Runtime,
        mover: Mover,
        ordinal: int,
        blocks: Sequence[Block],
        prepare: Callable[[], None],
    ) -> None:
        """Takes a `prepare` that makes the device ready for the blocks' return, and may be called again."""
        self._runtime = runtime
        self._real = replace(runtime)  # a copy keeps its GPU during the suspension
        self._mover = mover
        self._ordinal = ordinal
        self._blocks = blocks
        self._prepare = prepare
        self.size = sum(block.size for block in blocks)
        self.copy_seconds = 0.0
        self._hosts: Sequence[HostBlock] = ()
        self._end_suspension: Callable[[], None] | None = None

    @contextmanager
    def away(self, progress: Progress) -> Iterator[None]:
        """Copies the values out. In the block, which no interrupt ends, the memory can be detached."""
        with self._runtime.exclusive:
            try:
                self._copy_out(progress)
            except Exception as error:
                raise GpuMagicError(
                    f"Copying to host RAM failed ({cause_of(error)}). The arrays are untouched."
                ) from None
            allow_interrupt()
            with uninterrupted():
                self._end_suspension = begin_suspension(self._runtime, self, _REASON)
                try:
                    yield
                except Exception as error:
                    self.end(progress)
                    raise GpuMagicError(
                        f"It stopped halfway ({cause_of(error)}). The arrays are back on the GPU."
                    ) from None
                except BaseException:
                    self.end(progress)
                    raise
                self.end(progress)

    def finish_if_restored(self) -> bool:
        return False

    def end(self, progress: Progress) -> None:
        with uninterrupted():
            try:
                self._copy_back(progress)
                problem = ""
            except BaseException as error:
                problem = cause_of(error)
                clear_frames(error.__traceback__)
            if problem:
                # What was allocated for them may be what another process needs in order to finish.
                with suppress(Exception):
                    release_pools(self._real, self._ordinal)
                raise GpuMagicError(
                    f"The arrays ({format_size(self.size)}) are safe in host RAM, but could not go back to the GPU "
                    f"({problem}). Do not use them until `%gpuresume` or `gpumagic.resume()` has succeeded."
                )
            self._hosts = ()
            if self._end_suspension:
                self._end_suspension()

    def _copy_out(self, progress: Progress) -> None:
        if self._blocks:
            started = time.perf_counter()
            count = counting(progress, "Copying to host RAM", self.size)
            extents = [Extent(block.address, block.size) for block in self._blocks]
            self._hosts = copies_in_host_ram(self._real.driver, self._ordinal, extents, count)
            self.copy_seconds = time.perf_counter() - started

    def _copy_back(self, progress: Progress) -> None:
        with self._real.driver.use_device(self._ordinal):
            self._prepare()
            if not self._hosts:
                return
            # A block that was never detached is replaced too, which is simpler than telling them apart.
            self._detach_all()
            # The pages outlive the old context, but their addresses on the GPU do not.
            addresses = (host.pages.host_address + host.offset for host in self._hosts)
            sources = dict(zip(self._blocks, addresses, strict=True))
            waiting = set(self._blocks)

            def note_return(block: Block, address: int) -> None:
                waiting.remove(block)

            started = time.perf_counter()
            try:
                copy_to_gpu(
                    self._real.driver, self._mover, self._ordinal, sources, progress, note_return, past_limit=True
                )
            finally:
                # The copies stay the only values until all are back.
                if waiting:
                    self._detach_all()
            if waiting:
                raise GpuMagicError("there is no room")
            self.copy_seconds += time.perf_counter() - started

    def _detach_all(self) -> None:
        for block in self._blocks:
            self._mover.detach(block)
