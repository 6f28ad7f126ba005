"""The threads that run beside a measured cell.

One samples what no library counts. The other reads the libraries' records of allocations before they overflow.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Protocol

from gpumagic._device.processes import has_children
from gpumagic._device.protocols import CudaError, Unavailable
from gpumagic._process.runtime import Runtime
from gpumagic._records.devices import Child
from gpumagic._snapshot.children import read_children
from gpumagic._snapshot.counters import ProcessCounters, read_counters_in_background

_FULL_READING_EVERY = 25  # samples, in case the cell has begun to use another allocator
_SECONDS_BETWEEN_CHECKS = 0.02


class ChildSamples:
    """The descendants that were seen on a GPU during one measurement. Making it takes the first sample."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._used_bytes: list[int | None] | None = None
        self._seen: dict[tuple[str, int], Child] = {}
        self.peak_bytes = 0  # of all together, on any one GPU
        self.has_changed = False  # in any child's size
        self.take()
        # What the first sample found was there before.
        self.has_changed = False

    def take(self) -> None:
        is_any_on_gpu = any(child.size_bytes != 0 for child in self._seen.values())
        if not (is_any_on_gpu or has_children()):
            return
        with self._runtime.exclusive, suppress(Unavailable):
            monitor = self._runtime.gpu_monitor
            used_bytes = [memory.used_bytes if memory else None for memory in map(monitor.memory, monitor.gpus())]
            # Listing the processes holds back CUDA calls.
            if used_bytes != self._used_bytes or None in used_bytes:
                self._used_bytes = used_bytes
                self._note(read_children(monitor))

    def _note(self, children: list[Child]) -> None:
        seen = {key: replace(child, size_bytes=0) for key, child in self._seen.items()}
        totals = Counter[str]()
        for child in children:
            key = child.gpu.uuid, child.pid
            earlier = seen.get(key, child)
            peak = None if child.size_bytes is None else max(child.size_bytes, earlier.peak_bytes or 0)
            # A process that is ending has no command any more.
            seen[key] = replace(earlier, size_bytes=child.size_bytes, peak_bytes=peak)
            totals[child.gpu.uuid] += child.size_bytes or 0
        self.has_changed |= seen != self._seen
        self._seen = seen
        self.peak_bytes = max([self.peak_bytes, *totals.values()])

    def children(self) -> list[Child]:
        return sorted(self._seen.values(), key=lambda child: -(child.peak_bytes or 0))


class Samples:
    """The highest readings of one measurement, by the GPU's UUID."""

    def __init__(self, runtime: Runtime, counters: ProcessCounters, free_bytes: list[int]) -> None:
        """Starts from the given readings, which spare it a first one of its own."""
        self._runtime = runtime
        self._last = counters
        self._free_bytes = free_bytes
        self._count = 0
        self.children: ChildSamples | None = None  # sampled too, once it is set
        self.process_bytes: Counter[str] = Counter()
        self.live_bytes: Counter[str] = Counter()

    def take(self) -> None:
        """Takes one sample.

        It lists the processes only if a GPU's total has moved, since the driver holds back CUDA calls meanwhile.
        """
        runtime = self._runtime
        free_bytes = []
        self._count += 1
        if self.children:
            self.children.take()
        with runtime.exclusive:
            with suppress(CudaError):
                free_bytes = list(map(runtime.driver.free_bytes, runtime.driver.contexts()))
            is_full_reading_due = self._count % _FULL_READING_EVERY == 0
            if not free_bytes or free_bytes != self._free_bytes or is_full_reading_due:
                self._last = read_counters_in_background(runtime)
                self._free_bytes = free_bytes
            elif not all(pool.has_exact_peak for gpu_counters in self._last.gpus for pool in gpu_counters.pools):
                self._last = read_counters_in_background(runtime, self._last)
        for gpu_counters in self._last.gpus:
            uuid = gpu_counters.gpu.uuid
            self.process_bytes[uuid] = max(self.process_bytes[uuid], gpu_counters.process_bytes or 0)
            self.live_bytes[uuid] = max(self.live_bytes[uuid], gpu_counters.needed_bytes)


class Sampled(Protocol):
    """What a `Sampler` works for."""

    def take(self) -> None: ...


class Sampler(threading.Thread):
    """A thread that adds to its `samples` while it has any. It starts when it is made."""

    def __init__(self, runtime: Runtime, slowness: int = 1) -> None:
        super().__init__(name="gpumagic sampler", daemon=True)
        self._runtime = runtime
        self._slowness = slowness
        self.samples: Sampled | None = None
        # Not an Event, whose own lock a forked child may inherit as held.
        self._done: SimpleQueue[None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        while not self._is_done(self._runtime.settings.sample_interval * self._slowness):
            # A reading can fail while the cell changes what is being read. The next one may not.
            with suppress(Exception):
                samples = self.samples
                if samples:
                    samples.take()

    def _is_done(self, seconds: float) -> bool:
        try:
            self._done.get(timeout=seconds)
        except Empty:
            return False
        return True

    def finish(self) -> None:
        self._done.put(None)
        self.join(timeout=1)


@contextmanager
def draining(runtime: Runtime, drain: Callable[[], None]) -> Iterator[None]:
    """Calls `drain` now and then on a thread of its own, whenever the pools may be read."""
    done: SimpleQueue[None] = SimpleQueue()

    def keep_up() -> None:
        while True:
            with suppress(Empty):
                return done.get(timeout=_SECONDS_BETWEEN_CHECKS)
            with runtime.tracer_lock:
                if not (runtime.tracing_natively or runtime.suspension):
                    drain()

    thread = threading.Thread(target=keep_up, name="gpumagic tracer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.put(None)
        thread.join()
