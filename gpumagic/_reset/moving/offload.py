"""The arrays' way to host RAM and back. At each moment their values are whole in one place or the other."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from traceback import clear_frames

from gpumagic._device.protocols import Extent
from gpumagic._device.transfer import HostCopy
from gpumagic._errors import GpuMagicError
from gpumagic._interrupts import allow_interrupt, uninterrupted
from gpumagic._libraries.moving import Block, Mover
from gpumagic._reset.checks import release_pools
from gpumagic._reset.suspension import begin_suspension
from gpumagic._snapshot.runtime import Progress, Runtime
from gpumagic._units import format_size

_REASON = "this kernel's arrays are in host RAM, and `%gpuresume` brings them back"


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, GpuMagicError) else f"{type(error).__name__}: {error}".removesuffix(": ")


class Offload:
    """The copy of one device's blocks in host RAM. If they cannot come back, they wait in it as a `Suspension`."""

    note, is_data_lost = "The arrays are still in host RAM, and `%gpuresume` brings them back.", False

    def __init__(
        self,
        runtime: Runtime,
        mover: Mover,
        ordinal: int,
        blocks: Sequence[Block],
        prepare: Callable[[], None],
    ) -> None:
        """`prepare` makes the device ready for their return, and may be called again."""
        self._runtime, self._real = runtime, replace(runtime)
        self._mover, self._ordinal, self._blocks, self._prepare = mover, ordinal, blocks, prepare
        self.size = sum(block.size for block in blocks)
        self.copy_seconds = 0.0
        self._copy: HostCopy | None = None
        self._end_suspension: Callable[[], None] | None = None

    @contextmanager
    def away(self, progress: Progress) -> Iterator[None]:
        """Copies the values out. In the block, which no interrupt ends, the memory can be detached."""
        with self._runtime.exclusive:
            try:
                self._copy_out(progress)
            except Exception as error:
                raise GpuMagicError(
                    f"Copying to host RAM failed ({_cause(error)}). The arrays are untouched."
                ) from None
            allow_interrupt()
            with uninterrupted():
                self._end_suspension = begin_suspension(self._runtime, self, _REASON)
                try:
                    yield
                except Exception as error:
                    self.end(progress)
                    raise GpuMagicError(
                        f"It stopped halfway ({_cause(error)}). The arrays are back on the GPU."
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
                problem = _cause(error)
                clear_frames(error.__traceback__)
            if problem:
                # What was allocated for them may be what another process needs in order to finish.
                with suppress(Exception):
                    release_pools(self._real, self._ordinal)
                raise GpuMagicError(
                    f"The arrays ({format_size(self.size)}) are safe in host RAM, but could not go back to the GPU "
                    f"({problem}). Do not use them until `%gpuresume` or `gpumagic.resume()` has succeeded."
                )
            self._copy = None
            if self._end_suspension:
                self._end_suspension()

    def _report(self, progress: Progress, task: str) -> Callable[[int], None]:
        def report(done: int) -> None:
            allow_interrupt()
            progress(f"{task}: {format_size(done)} of {format_size(self.size)}")

        return report

    def _copy_out(self, progress: Progress) -> None:
        if self._blocks:
            started, copy = time.perf_counter(), HostCopy(self._real.driver, self._ordinal, self.size)
            extents = [Extent(block.address, block.size) for block in self._blocks]
            copy.copy_from_gpu(extents, self._report(progress, "Copying to host RAM"))
            self._copy, self.copy_seconds = copy, time.perf_counter() - started

    def _copy_back(self, progress: Progress) -> None:
        with self._real.driver.use_device(self._ordinal):
            self._prepare()
            if not self._copy:
                return
            # A block that was never detached is replaced too, which is simpler than telling them apart.
            for block in self._blocks:
                self._mover.detach(block)
            memories = list(map(self._mover.allocate, self._blocks))
            extents = [Extent(address, block.size) for (address, _), block in zip(memories, self._blocks, strict=True)]
            started = time.perf_counter()
            self._real.driver.synchronize(self._ordinal)
            self._copy.copy_to_gpu(extents, self._report(progress, "Copying back to the GPU"))
            self.copy_seconds += time.perf_counter() - started
            for block, (_, memory) in zip(self._blocks, memories, strict=True):
                self._mover.attach(block, memory)
