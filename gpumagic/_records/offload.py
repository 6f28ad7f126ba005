"""What an offload moved to host RAM or back, or would."""

from dataclasses import dataclass

from gpumagic._records.base import Result
from gpumagic._records.devices import Gpu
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
