"""Catches what no library counts: the peak of the driver's figure, and of the sum over several libraries."""

import threading
from collections import Counter
from contextlib import suppress
from queue import Empty, SimpleQueue

from gpumagic._snapshot.counters import read_counters_in_background
from gpumagic._snapshot.machine import Machine


class Sampler(threading.Thread):
    """A thread that samples memory.

    It starts when it is made, and samples while `is_wanted`. Its peaks are by the GPU's UUID.
    """

    def __init__(self, machine: Machine, slowness: int = 1) -> None:
        super().__init__(name="gpumagic sampler", daemon=True)
        self._machine, self._slowness = machine, slowness
        self.is_wanted = False
        # Not an Event, whose own lock a forked child may inherit as held.
        self._done: SimpleQueue[None] = SimpleQueue()
        self.forget()
        self.start()

    def forget(self) -> None:
        self.process_bytes: Counter[str] = Counter()
        self.live_bytes: Counter[str] = Counter()

    def run(self) -> None:
        while not self._is_done(self._machine.settings.sample_interval * self._slowness):
            # Taken first, so that a reading which straddles `forget` is forgotten too.
            process, live = self.process_bytes, self.live_bytes
            # A reading can fail while the cell changes what is being read. The next one may not.
            with suppress(Exception):
                for gpu_counters in read_counters_in_background(self._machine).gpus if self.is_wanted else ():
                    uuid = gpu_counters.gpu.uuid
                    process[uuid] = max(process[uuid], gpu_counters.process_bytes or 0)
                    live[uuid] = max(live[uuid], gpu_counters.live_bytes)

    def _is_done(self, seconds: float) -> bool:
        try:
            self._done.get(timeout=seconds)
        except Empty:
            return False
        return True

    def finish(self) -> None:
        self._done.put(None)
        self.join(timeout=1)
