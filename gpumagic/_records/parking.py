"""What parking or resuming moved."""

from dataclasses import dataclass

from gpumagic._records.base import Result
from gpumagic._records.devices import Gpu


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
