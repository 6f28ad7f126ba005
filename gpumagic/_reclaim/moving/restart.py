"""Restarts the context of a device, once the verdict allows it."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpumagic._device import context
from gpumagic._errors import GpuMagicError
from gpumagic._interrupts import uninterrupted
from gpumagic._libraries.cupy.state import State, Tuning
from gpumagic._libraries.cupy.storage import Block, Storage
from gpumagic._measure.gauges import read_pools
from gpumagic._measure.heap import all_objects, collector_paused, tracked_instances
from gpumagic._measure.machine import Machine, Progress
from gpumagic._reclaim.moving.suspects import find_suspects
from gpumagic._reclaim.moving.trip import Trip
from gpumagic._reclaim.moving.verdict import scan_cupy
from gpumagic._reclaim.safety import release_pools
from gpumagic._records.reset import Restart


def _instances(classes: Sequence[type]) -> list[Any]:
    return tracked_instances(classes, all_objects())


class _Library:
    """What CuPy needs around a restart."""

    def __init__(self, machine: Machine, cupy: Any) -> None:
        self.storage, self.state = Storage(cupy), State(cupy)
        self._machine = machine
        self._tunings: list[Tuning] = []
        self._objects: list[Any] = []

    def _find(self, classes: Sequence[type]) -> list[Any]:
        return tracked_instances(classes, self._objects)

    def forget(self) -> None:
        self._objects = _instances(self.state.classes)
        try:
            for ordinal in self._machine.driver.contexts():
                with self._machine.driver.entered(ordinal):
                    self._tunings += self.state.tunings(self._find, ordinal)
            self.state.forget(self._find)
        finally:
            self._objects = []

    def retune(self, ordinal: int) -> bool:
        """The device must be current. Says whether any kernel needed it."""
        tunings = [one for one in self._tunings if one.ordinal == ordinal]
        for kernel, _, name, value in tunings:
            setattr(kernel, name, value)
        return bool(tunings)

    def blocks(self, ordinal: int) -> list[Block]:
        """The verdict was a forecast. This is the proof that nothing is left in the context but memory."""
        for _ in range(2):
            scan = scan_cupy(self.storage, self.state)
            left = {
                one.kind
                for one in find_suspects(scan, self.storage, self.state, [self.state.random_states()], [ordinal])
            }
            if not left:
                return [one for one in self.storage.blocks(scan.find([self.storage.pointer])) if one.ordinal == ordinal]
            del scan
            gc.collect()
        raise GpuMagicError(
            f"The context was not restarted, since compiled code holds {' and '.join(sorted(left))}. "
            "The arrays are untouched."
        )

    def forget_context(self, ordinal: int) -> None:
        self._objects = _instances(self.state.classes)
        self.state.forget_context(self._find, ordinal)
        self._objects = []


def restart_context(machine: Machine, cupy: Any, ordinal: int, progress: Progress) -> Restart:
    """`cupy` is None where it is not in use."""
    library = _Library(machine, cupy) if cupy else None
    with machine.exclusive, collector_paused():
        try:
            return _restart(machine, library, ordinal, progress)
        finally:
            # Kernels are forgotten on all devices at once, and whether or not the restart follows.
            for device in machine.driver.contexts() if library else ():
                with uninterrupted(), suppress(RuntimeError), machine.driver.entered(device):
                    assert library
                    library.retune(device)


def _restart(machine: Machine, library: _Library | None, ordinal: int, progress: Progress) -> Restart:
    real, driver = replace(machine), machine.driver
    with driver.entered(ordinal):
        settings = context.read_settings(ordinal)
    if library:
        with uninterrupted():
            library.forget()
    blocks = library.blocks(ordinal) if library else []
    is_needed = bool(blocks)

    def prepare() -> None:
        nonlocal is_needed
        if library:
            library.state.make_context()
        is_needed |= context.apply_settings(ordinal, settings)
        is_needed |= bool(library and library.retune(ordinal))

    trip = Trip(machine, library.storage if library else None, ordinal, blocks, prepare)
    with trip.away(progress):
        with driver.entered(ordinal):
            had_random_state = bool(library and library.state.random_states().pop(ordinal, None))
            for block in blocks:
                assert library
                library.storage.detach(block)
            _empty_pools(real, ordinal)
            native = context.plain_allocations(ordinal)
        context.destroy(ordinal)
    machine.stack_limits.pop(ordinal, None)
    machine.refused_modules.clear()
    if library:
        _test(real, library, ordinal)
    if not is_needed:
        with uninterrupted():
            if library:
                library.forget()
                _empty_pools(real, ordinal)
                library.forget_context(ordinal)
            context.destroy(ordinal)
    return Restart(trip.size, sum(size for _, size in native), len(native), had_random_state, trip.copy_seconds)


def _empty_pools(machine: Machine, ordinal: int) -> None:
    release_pools(machine, ordinal)
    if any(pool.live_bytes or (pool.splits and pool.reserved_bytes) for pool in read_pools(machine, ordinal)):
        raise GpuMagicError("a pool is still in use")


def _test(machine: Machine, library: _Library, ordinal: int) -> None:
    with machine.driver.entered(ordinal):
        try:
            problem = "" if library.state.passes_self_test() else "a wrong result"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    if problem:
        raise GpuMagicError(
            f"The context was restarted and the arrays are back, but the self-test gave {problem}. "
            "Save them with `cupy.save`, then restart the kernel."
        )
    release_pools(machine, ordinal)
