"""What parking or resuming moved."""

from dataclasses import dataclass

from gpumagic._records.base import Result
from gpumagic._records.devices import Gpu
from gpumagic._records.offload import OffloadReport


@dataclass(frozen=True)
class GpuParking:
    gpu: Gpu
    before_bytes: int | None  # as the driver counts this process
    after_bytes: int | None


@dataclass(frozen=True, repr=False)
class ParkReport(Result):
    parked: bool  # now
    gpus: tuple[GpuParking, ...]  # empty where there was nothing to do
    host_bytes: int  # what waits in host RAM, and needs room to come back
    seconds: float
    no_gpu_reason: str = ""
    is_safe: bool = False  # the arrays' values would survive a restore that fails
    copy_bytes: int = 0  # the safety copy, which takes host RAM too
    offload: OffloadReport | None = None  # what was offloaded first, or brought back afterwards
    offloaded_bytes: int = 0  # what stays in host RAM after resuming
    why_context_stays: str = ""  # where the driver cannot checkpoint
