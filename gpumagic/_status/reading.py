"""One pass over the GPUs and the processes that hold them."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from gpumagic._device.parked_registry import Sizes, idle_processes, parked_processes
from gpumagic._device.processes import ProcessFacts
from gpumagic._device.protocols import NO_ANSWER, GpuMonitor, Problem, Unavailable
from gpumagic._records.devices import DeviceMemory, Gpu, GpuStats
from gpumagic._records.idle import IdleStatus
from gpumagic._status.identities import Identities

_RETRY_SECONDS = 5
Value = TypeVar("Value")
# Without persistence mode, waking eight cards takes several seconds.
_TIMEOUT_SECONDS = 15


class GpuReading(NamedTuple):
    """What NVML says of one GPU."""

    gpu: Gpu
    memory: DeviceMemory | None
    vitals: GpuStats
    sizes: Mapping[int, int | None] | None  # by PID
    parked: Mapping[int, int]  # likewise
    error: str = ""


@dataclass(frozen=True)
class Reading:
    """What NVML says of all GPUs."""

    taken_at: float  # on the monotonic clock
    problem: Problem | None = None  # why there are no GPUs
    driver_version: str | None = None
    gpus: Sequence[GpuReading] = ()
    processes: Mapping[int, ProcessFacts] = field(default_factory=dict)
    idle: Mapping[int, IdleStatus] = field(default_factory=dict)

    @classmethod
    def failed(cls, error: Exception) -> "Reading":
        finding = f"NVML's bindings failed ({type(error).__name__}: {error})"
        return cls(time.monotonic(), Problem(finding, "`gpumagic doctor` checks them"))

    @property
    def no_gpu_reason(self) -> str:
        return str(self.problem or "")


class Reader:
    """The maker of readings. Any of its calls into the driver can hang, so read on a daemon thread."""

    def __init__(self, gpu_monitor: GpuMonitor) -> None:
        self._gpu_monitor = gpu_monitor
        self._identities = Identities()
        self._parked_identities = Identities()
        self._driver_version: str | None = None
        self._problem: Problem | None = None
        self._retry_at = 0.0

    def read(self) -> Reading:
        gpu_monitor = self._gpu_monitor
        now = time.monotonic()
        cards = self._cards(now)
        if not cards:
            return Reading(now, self._problem)
        if not self._driver_version:
            self._driver_version = gpu_monitor.driver_version()
        parked = parked_processes()
        gpus = [self._read_gpu(gpu, parked) for gpu in cards]
        pids = {pid for gpu in gpus for pid in gpu.sizes or ()}
        processes = self._identities.of(pids, known_local=gpu_monitor.lists_local_pids)
        processes |= self._parked_identities.of(parked, known_local=True)
        idle = {pid: status for pid, status in idle_processes().items() if pid in processes}
        return Reading(now, None, self._driver_version, gpus, processes, idle)

    def _read_gpu(self, gpu: Gpu, parked: Mapping[int, Sizes]) -> GpuReading:
        gpu_monitor = self._gpu_monitor
        sizes = gpu_monitor.processes(gpu)
        held = sizes or {}
        away = {pid: by_gpu[gpu.uuid] for pid, by_gpu in parked.items() if gpu.uuid in by_gpu and not held.get(pid)}
        memory = gpu_monitor.memory(gpu)
        vitals = gpu_monitor.vitals(gpu)
        return GpuReading(gpu, memory, vitals, sizes, away, gpu_monitor.last_error(gpu))

    def _cards(self, now: float) -> Sequence[Gpu]:
        # A start that fails is slow: NVML first tries to load the kernel module.
        if now >= self._retry_at:
            try:
                return self._gpu_monitor.gpus()
            except Unavailable as error:
                self._problem = error.problem
                self._retry_at = now + _RETRY_SECONDS
        return ()


def in_background(call: Callable[[], Value]) -> Future[Value]:
    """Runs the call on a daemon thread, since Python waits at exit for the threads of an executor."""
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="gpumagic background", daemon=True).start()
    return future


def read_once(open_monitor: Callable[[], GpuMonitor]) -> Reading:
    """Takes one reading with a timeout, for a command that must end even if the driver hangs."""
    started = time.monotonic()
    try:
        return in_background(lambda: Reader(open_monitor()).read()).result(_TIMEOUT_SECONDS)
    except TimeoutError:
        return Reading(started, NO_ANSWER)
    except Exception as error:
        return Reading.failed(error)
