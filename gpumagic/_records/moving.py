"""What offloading, parking or resuming moved, or would."""

from dataclasses import dataclass

from gpumagic._records.base import Result
from gpumagic._records.devices import Child, Gpu
from gpumagic._records.ledger import Item
from gpumagic._records.messages import Message


@dataclass(frozen=True)
class Stayed:
    """Arrays that were asked for, and did not move."""

    name: str
    size_bytes: int
    reason: Message


@dataclass(frozen=True)
class GpuOffload:
    gpu: Gpu
    before_bytes: int | None  # as the driver counts this process
    after_bytes: int | None
    moved: tuple[Item, ...]  # by name
    stayed: tuple[Stayed, ...]
    stuck_bytes: int = 0  # of what moved, what its pool could not give back to the driver

    @property
    def moved_bytes(self) -> int:
        return sum(item.size_bytes for item in self.moved)


@dataclass(frozen=True, repr=False)
class OffloadReport(Result):
    undo: bool
    dry_run: bool
    gpus: tuple[GpuOffload, ...]  # empty where all was already in place
    seconds: float
    no_gpu_reason: str = ""
    awaited: tuple[str, ...] = ()  # the optimisers whose state is offloaded when their next step makes it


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
    children: tuple[Child, ...] = ()  # which stay on the GPU
