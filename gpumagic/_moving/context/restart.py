"""Restarts the CUDA context of a device, once the checks have allowed it.

At each moment the arrays' values are whole in host RAM or on the GPU.
"""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from traceback import clear_frames

from gpumagic._core.errors import GpuMagicError
from gpumagic._core.interrupts import allow_interrupt, uninterrupted
from gpumagic._core.units import format_size
from gpumagic._device import context
from gpumagic._device.protocols import Extent
from gpumagic._freeing.checks import release_pools
from gpumagic._heap.objects import collector_paused
from gpumagic._libraries.moving import Block, HostBlock, Mover
from gpumagic._moving.transfer import cause_of, copies_in_host_ram, copy_to_gpu, counting
from gpumagic._process.runtime import Progress, Runtime, Suspension, begin_suspension
from gpumagic._records.reset import Restart
from gpumagic._snapshot.counters import read_pools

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
        driver = self._real.driver
        with driver.use_device(self._ordinal):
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
                    driver,
                    self._mover,
                    self._ordinal,
                    sources,
                    progress,
                    note_return,
                    past_limit=True,
                    all_or_none=True,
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


def restart_context(runtime: Runtime, mover: Mover, ordinal: int, progress: Progress) -> Restart:
    with runtime.exclusive, collector_paused():
        try:
            return _restart(runtime, mover, ordinal, progress)
        finally:
            # CUDA kernels are forgotten on all devices at once, and whether or not the restart follows.
            for device in runtime.driver.contexts():
                with uninterrupted(), suppress(RuntimeError), runtime.driver.use_device(device):
                    mover.restore_settings(device)


def _restart(runtime: Runtime, mover: Mover, ordinal: int, progress: Progress) -> Restart:
    real = replace(runtime)  # a copy keeps its GPU during the suspension
    driver = runtime.driver
    with driver.use_device(ordinal):
        settings = context.read_settings(ordinal)
    with uninterrupted():
        for device in driver.contexts():
            with driver.use_device(device):
                mover.note_settings(device)
        mover.forget()
    blocks = _blocks_and_nothing_else(mover, ordinal)
    is_needed = bool(blocks)

    def prepare() -> None:
        nonlocal is_needed
        mover.make_context()
        is_needed |= context.apply_settings(ordinal, settings)
        is_needed |= mover.restore_settings(ordinal)

    trip = RoundTrip(runtime, mover, ordinal, blocks, prepare)
    had_random_state = mover.has_random_state(ordinal)
    with trip.away(progress):
        with driver.use_device(ordinal):
            mover.drop_random_state(ordinal)
            for block in blocks:
                mover.detach(block)
            _empty_pools(real, ordinal)
            native = context.plain_allocations(ordinal)
        context.destroy(ordinal)
    runtime.stack_limits.pop(ordinal, None)
    runtime.refused_modules.clear()
    # Where nothing has made a new context, entering the device would.
    if ordinal in driver.contexts():
        _test(real, mover, ordinal)
    if not is_needed:
        with uninterrupted():
            mover.forget()
            if ordinal in driver.contexts():
                _empty_pools(real, ordinal)
            mover.forget_context(ordinal)
            context.destroy(ordinal)
    native_bytes = sum(size for _, size in native)
    return Restart(trip.size, native_bytes, len(native), had_random_state, trip.copy_seconds)


def _blocks_and_nothing_else(mover: Mover, ordinal: int) -> list[Block]:
    """Lists the blocks, after proving that only memory is left in the context. The checks made only a forecast."""
    for _ in range(2):
        with mover.inventory() as inventory:
            left = {blocker.description for blocker in inventory.context_blockers([ordinal], has_forgotten=True)}
            if not left:
                return inventory.blocks(ordinal)
        del inventory
        gc.collect()
    raise GpuMagicError(
        f"The context was not restarted, since compiled code holds {' and '.join(sorted(left))}. "
        "The arrays are untouched."
    )


def _empty_pools(runtime: Runtime, ordinal: int) -> None:
    release_pools(runtime, ordinal)
    if any(pool.live_bytes or (pool.splits and pool.reserved_bytes) for pool in read_pools(runtime, ordinal)):
        raise GpuMagicError("a pool is still in use")


def _test(runtime: Runtime, mover: Mover, ordinal: int) -> None:
    with runtime.driver.use_device(ordinal):
        try:
            problem = "" if mover.passes_self_test() else "a wrong result"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    if problem:
        raise GpuMagicError(
            f"The context was restarted and the arrays are back, but the self-test gave {problem}. "
            "Save them, then restart the Jupyter kernel."
        )
    release_pools(runtime, ordinal)
