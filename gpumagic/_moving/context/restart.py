"""Restarts the CUDA context of a device, once the checks have allowed it."""

import gc
from contextlib import suppress
from dataclasses import replace

from gpumagic._core.errors import GpuMagicError
from gpumagic._core.interrupts import uninterrupted
from gpumagic._device import context
from gpumagic._freeing.checks import release_pools
from gpumagic._heap.objects import collector_paused
from gpumagic._libraries.moving import Block, Mover
from gpumagic._moving.context.round_trip import RoundTrip
from gpumagic._process.runtime import Progress, Runtime
from gpumagic._records.reset import Restart
from gpumagic._snapshot.counters import read_pools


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
