"""The machine as seen from outside: who holds each GPU, for the status route and `ps`, and what the doctor found."""

from dataclasses import dataclass
from typing import Literal

from gpumagic._records.base import Result
from gpumagic._records.devices import DeviceMemory, Gpu, GpuStats
from gpumagic._records.idle import IdleStatus


@dataclass(frozen=True)
class KernelStatus:
    id: str
    notebooks: tuple[str, ...]  # paths below the server's root; empty for a kernel with no document
    execution_state: str
    idle_seconds: float | None  # None while it is busy
    is_local: bool  # False where it runs on another machine, whose GPUs are not the ones listed


@dataclass(frozen=True)
class ProcessStatus:
    pid: int
    size_bytes: int | None
    name: str | None  # None where the process cannot be seen from here
    user: str | None
    command: str | None  # never given for another user's process
    kernel_id: str | None  # set for a kernel's children too
    stopped: bool
    orphaned: bool
    end_command: str | None  # for a stopped or orphaned process of this user's
    parked_bytes: int | None = None  # what a parked process of this user's will take back; it holds nothing now
    idle: IdleStatus | None = None  # of an idle kernel of this user's that is set to give memory back


@dataclass(frozen=True)
class GpuStatus:
    gpu: Gpu
    label: str
    memory: DeviceMemory | None
    vitals: GpuStats
    processes: tuple[ProcessStatus, ...] | None  # the largest first
    error: str = ""  # why figures are missing, where that is a fault; commands stand between backticks


@dataclass(frozen=True, repr=False)
class Status(Result):
    hostname: str
    age_seconds: float  # since the GPUs were read; it grows while NVML does not answer
    driver_version: str | None
    no_gpu_reason: str  # empty where there are GPUs; commands stand between backticks
    gpus: tuple[GpuStatus, ...]
    kernels: tuple[KernelStatus, ...]


@dataclass(frozen=True)
class Check:
    subject: str
    verdict: Literal["ok", "note", "fault"]  # a note is a limit, or an optional part that is absent
    finding: str
    remedy: str = ""  # commands stand between backticks


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    version: str
    python: str  # the interpreter's path, since the findings hold for its environment only
    checks: tuple[Check, ...]

    @property
    def faults(self) -> int:
        return sum(check.verdict == "fault" for check in self.checks)
