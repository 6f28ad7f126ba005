"""Who holds each GPU, seen from outside: one pass over the GPUs and their processes, joined with what Jupyter knows."""

import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from gpumagic._device import processes
from gpumagic._device.parked_registry import Sizes, idle_processes, parked_processes
from gpumagic._device.processes import ProcessFacts, end_command
from gpumagic._device.protocols import NO_ANSWER, GpuMonitor, Problem, Unavailable
from gpumagic._records.devices import DeviceMemory, Gpu, GpuStats
from gpumagic._records.idle import IdleStatus
from gpumagic._records.status import GpuStatus, KernelStatus, ProcessStatus, Status

_CHECK_SECONDS = 2
# For what the stamp misses: a new title, or the end of a distant ancestor.
_KEEP_SECONDS = 30
_RETRY_SECONDS = 5
Value = TypeVar("Value")
# Without persistence mode, waking eight cards takes several seconds.
_TIMEOUT_SECONDS = 15


class _Entry(NamedTuple):
    read_at: float
    checked_at: float
    stamp: object
    facts: ProcessFacts | None
    has_loaded_cuda: bool | None


class Identities:
    """The local processes behind the driver's PIDs.

    In a container the driver may list the host's PIDs, which mean other processes here, or none.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._on_host = processes.sees_host_pids()

    def of(self, pids: Collection[int], *, known_local: bool) -> dict[int, ProcessFacts]:
        """Gives the facts of each PID's process, but leaves out a PID that may mean another process to the driver."""
        self._entries = {pid: self._entry(pid) for pid in pids}
        numbering_agrees = self._on_host or any(entry.has_loaded_cuda for entry in self._entries.values())
        found = {}
        for pid, entry in self._entries.items():
            is_same_process = numbering_agrees if entry.has_loaded_cuda is None else entry.has_loaded_cuda
            if entry.facts and (known_local or is_same_process):
                found[pid] = entry.facts
        return found

    def _entry(self, pid: int) -> _Entry:
        now = time.monotonic()
        old = self._entries.get(pid)
        if old and now - old.checked_at < _CHECK_SECONDS:
            return old
        stamp = processes.stamp_of(pid)
        if old and old.stamp == stamp and now - old.read_at < _KEEP_SECONDS:
            return old._replace(checked_at=now)
        # A large process has thousands of mappings, and never unloads the driver.
        proven = old and old.stamp == stamp and old.has_loaded_cuda
        facts = processes.facts_of(pid)
        has_loaded_cuda = True if proven else processes.has_loaded_cuda(pid)
        return _Entry(now, now, stamp, facts, has_loaded_cuda)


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


class Kernels(NamedTuple):
    """What Jupyter knows of its kernels."""

    statuses: Sequence[KernelStatus]
    ids_by_pid: Mapping[int, str]  # the PID may be that of a wrapper around the kernel


def idle_seconds(execution_state: str, last_activity: datetime | None) -> float | None:
    if execution_state == "busy" or last_activity is None:
        return None
    return round(max(0.0, (datetime.now(UTC) - last_activity).total_seconds()), 1)


def assemble(reading: Reading, kernels: Kernels) -> Status:
    def processes(gpu: GpuReading) -> tuple[ProcessStatus, ...] | None:
        if gpu.sizes is None:
            return None
        sizes = {**gpu.sizes, **dict.fromkeys(gpu.parked, 0)}
        listed = []
        for pid in sorted(sizes, key=lambda pid: (-(sizes[pid] or 0), pid)):
            process = _process(pid, sizes[pid], reading.processes.get(pid), kernels)
            listed.append(replace(process, parked_bytes=gpu.parked.get(pid), idle=reading.idle.get(pid)))
        return tuple(listed)

    def status_of(card: GpuReading) -> GpuStatus:
        return GpuStatus(card.gpu, card.gpu.label, card.memory, card.vitals, processes(card), card.error)

    return Status(
        hostname=socket.gethostname(),
        age_seconds=round(time.monotonic() - reading.taken_at, 3),
        driver_version=reading.driver_version,
        no_gpu_reason=reading.no_gpu_reason,
        gpus=tuple(map(status_of, reading.gpus)),
        kernels=tuple(kernels.statuses),
    )


def _process(pid: int, size: int | None, facts: ProcessFacts | None, kernels: Kernels) -> ProcessStatus:
    if facts is None:
        return ProcessStatus(pid, size, None, None, None, None, stopped=False, orphaned=False, end_command=None)
    is_stray = facts.is_ours and (facts.stopped or facts.orphaned)
    kernel_ids = filter(None, map(kernels.ids_by_pid.get, facts.lineage))
    return ProcessStatus(
        pid=pid,
        size_bytes=size,
        name=facts.name,
        user=facts.user,
        command=facts.command,
        kernel_id=next(kernel_ids, None),
        stopped=facts.stopped,
        orphaned=facts.orphaned,
        end_command=end_command(pid, facts.stopped) if is_stray else None,
    )
