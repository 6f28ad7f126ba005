"""The widget's thread. It reads only sensors and pool counters, since a cell may be changing everything else."""

import threading
from collections.abc import Callable
from contextlib import suppress

from gpumagic._measure.gauges import read_gauges_aside
from gpumagic._measure.machine import Machine
from gpumagic._records.levels import Level, Levels


def read_levels(machine: Machine) -> Levels:
    """The GPUs that this process uses, or all of them while it uses none."""
    with machine.exclusive:
        return _read_levels(machine)


def _read_levels(machine: Machine) -> Levels:
    gauges, sensors = read_gauges_aside(machine), machine.sensors
    if gauges.no_gpu_reason:
        return Levels((), gauges.no_gpu_reason)
    levels = tuple(
        Level(
            gauge.gpu,
            sensors.memory(gauge.gpu),
            gauge.process_bytes,
            gauge.live_bytes,
            sum(pool.reserved_bytes - pool.live_bytes for pool in gauge.pools),
        )
        for gauge in gauges.gpus
    )
    return Levels(levels or tuple(Level(gpu, sensors.memory(gpu), 0, 0, 0) for gpu in sensors.gpus()))


class Ticker(threading.Thread):
    def __init__(self, tick: Callable[[], None], interval: float) -> None:
        super().__init__(name="gpumagic widget", daemon=True)
        self._tick, self._interval, self._done = tick, interval, threading.Event()

    def run(self) -> None:
        while not self._done.wait(self._interval):
            # A reading can fail while a cell changes what is being read. The next one may not.
            with suppress(Exception):
                self._tick()

    def finish(self) -> None:
        self._done.set()
        if self.is_alive() and self is not threading.current_thread():
            self.join(timeout=2)
