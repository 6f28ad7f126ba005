"""Whether allocations may go to host RAM, and what went there."""

from dataclasses import dataclass

from gpumagic._records.base import Result
from gpumagic._records.moving import OffloadReport

_NOTICEABLE_SECONDS = 1


@dataclass(frozen=True)
class Obstacle:
    """Why a library cannot spill."""

    library: str
    reason: str


@dataclass(frozen=True, repr=False)
class SpillState(Result):
    reserve_bytes: int  # 0 while spilling is off
    held_bytes: int  # of host RAM, in use or not
    spilled_bytes: int
    obstacles: tuple[Obstacle, ...] = ()
    no_gpu_reason: str = ""


@dataclass(frozen=True, repr=False)
class SpillReport(Result):
    """What spilled while some code ran."""

    spilled_bytes: int  # the most that was seen in host RAM at once
    needed_bytes: int  # the library's peak, there and on the GPU together
    room_bytes: int  # what the library could have of the GPU
    first_seconds: float  # from the start of the code until it spilled
    first_step: int | None  # the optimiser's step in which it did
    is_new: bool = True  # False if the code only worked beside what had spilled before
    spilled_steps: int = 0
    step_bytes: int = 0  # what the last of those steps spilled
    step_seconds: float | None = None  # the time of a step, while one after the other spills
    is_steady: bool = False
    is_spilling: bool = False  # just now
    is_over: bool = False  # the code has ended
    seconds: float = 0.0
    moved: OffloadReport | None = None  # what came back afterwards
    left_bytes: int = 0  # what stays in host RAM
    is_cut_short: bool = False  # an error or an interrupt ended the code, so it may need more

    @property
    def is_worth_telling(self) -> bool:
        return self.is_new or self.is_steady or self.seconds >= _NOTICEABLE_SECONDS
