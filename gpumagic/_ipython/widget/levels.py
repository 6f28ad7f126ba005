"""The widget's thread. It reads only NVML and the pool counters, since a cell may be changing everything else."""

import threading
from collections.abc import Callable
from contextlib import suppress

from gpumagic._process.runtime import Runtime
from gpumagic._records.levels import Level, Levels
from gpumagic._snapshot.counters import read_counters_in_background


def read_levels(runtime: Runtime) -> Levels:
    """Reads the levels of the GPUs that this process uses, or of all of them while it uses none."""
    with runtime.exclusive:
        return _read_levels(runtime)


def _read_levels(runtime: Runtime) -> Levels:
    counters = read_counters_in_background(runtime)
    gpu_monitor = runtime.gpu_monitor
    if counters.no_gpu_reason:
        return Levels((), counters.no_gpu_reason)
    levels = tuple(
        Level(
            gpu_counters.gpu,
            gpu_monitor.memory(gpu_counters.gpu),
            gpu_counters.process_bytes,
            gpu_counters.live_bytes,
            sum(pool.reserved_bytes - pool.live_bytes for pool in gpu_counters.pools),
        )
        for gpu_counters in counters.gpus
    )
    if not levels:
        levels = tuple(Level(gpu, gpu_monitor.memory(gpu), 0, 0, 0) for gpu in gpu_monitor.gpus())
    return Levels(levels)


class Ticker(threading.Thread):
    """The thread that updates the widget."""

    def __init__(self, tick: Callable[[], None], interval: float) -> None:
        super().__init__(name="gpumagic widget", daemon=True)
        self._tick = tick
        self._interval = interval
        self._done = threading.Event()

    def run(self) -> None:
        while not self._done.wait(self._interval):
            # A reading can fail while a cell changes what is being read. The next one may not.
            with suppress(Exception):
                self._tick()

    def finish(self) -> None:
        self._done.set()
        if self.is_alive() and self is not threading.current_thread():
            self.join(timeout=2)
