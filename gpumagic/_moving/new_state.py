"""Offloads an optimiser's state piece by piece, as its first step makes it."""

from functools import partial
from typing import Any

from gpumagic._core.errors import warn_on_fault
from gpumagic._freeing.checks import lack_of_host_ram
from gpumagic._libraries.protocol import Library
from gpumagic._moving.transfer import move_batch_to_host
from gpumagic._process.runtime import Runtime

_WORTH_MOVING = 2**16


def offload_when_made(runtime: Runtime, library: Library, optimiser: Any, *, dry_run: bool) -> bool:
    """Has the state that an optimiser lacks offloaded when it is made. Says whether it lacks any."""
    assert library.training
    cancel = library.training.on_new_state(optimiser, partial(_offload, runtime, library))
    if cancel is None:
        return False
    if dry_run:
        cancel()
    else:
        call_off(runtime, optimiser)
        runtime.awaited_states[optimiser] = cancel
    return True


def call_off(runtime: Runtime, optimiser: Any) -> None:
    cancel = runtime.awaited_states.pop(optimiser, None)
    if cancel:
        cancel()


def _offload(runtime: Runtime, library: Library, array: Any) -> None:
    """Moves one new array. No other thread can know of it yet, so they may go on working."""
    with warn_on_fault("offload an optimiser's state"):
        mover = library.mover(runtime.offloaded)
        block = mover.block_of_new(array) if mover else None
        if mover and block and block.size >= _WORTH_MOVING and not lack_of_host_ram(block.size):
            with runtime.exclusive:
                move_batch_to_host(runtime, mover, block.ordinal, [block], lambda _: None)
