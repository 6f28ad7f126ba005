"""The largest value of a variable with which a cell fits."""

from dataclasses import dataclass
from enum import StrEnum, auto

from gpumagic._records.base import Result
from gpumagic._records.devices import Gpu
from gpumagic._records.ledger import Item


class Verdict(StrEnum):
    """How a search ended."""

    FOUND = auto()
    AT_LEAST = auto()  # the runs were used up or broken off, and a larger value may fit
    INDEPENDENT = auto()  # the peak did not grow with the values that were tried
    FALLS = auto()  # the peak fell as the value rose
    PEAKS_MISSED = auto()  # the same, but it was sampled, so the samples may have missed it
    PILES_UP = auto()  # each run added to what the variables hold
    NOTHING_FITS = auto()
    NO_GPU = auto()  # there is none, or the cell used none
    UNKNOWN = auto()

    __repr__ = str.__repr__


@dataclass(frozen=True)
class Trial:
    """One run of the cell."""

    value: int
    start_bytes: int  # what was in use before it
    peak_bytes: int
    kept_bytes: int  # how much more was in use after it
    seconds: float
    is_exact: bool = True
    ran_out: bool = False  # of memory, and caught the error
    repeat_adds_bytes: int = 0  # to the peak, if the cell runs again with this value and what this run has kept
    fragmentation_bytes: int = 0  # what the pool needs for such repeats beyond their peak; an estimate
    is_repeat_estimated: bool = False  # the run has changed much of what is kept, and has no events

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + self.repeat_adds_bytes

    @property
    def end_bytes(self) -> int:
        return self.start_bytes + self.kept_bytes

    @property
    def rise_bytes(self) -> int:
        return self.peak_bytes - self.start_bytes

    @property
    def changes_what_is_held(self) -> bool:
        return abs(self.kept_bytes) * 100 > self.rise_bytes


@dataclass(frozen=True, repr=False)
class Fit(Result):
    name: str
    original_value: int
    verdict: Verdict
    runs: int  # with one that failed or was interrupted
    trials: tuple[Trial, ...] = ()
    gpu: Gpu | None = None
    value: int | None = None  # the largest that a run has shown to fit
    needed_bytes: int | None = None  # by that value, or by the smallest if nothing fits
    fragmentation_bytes: int = 0  # what the pool needs beyond that
    limit_bytes: int | None = None
    is_budget: bool = False  # False where the limit is what this process can have
    # In bytes: the constant, and the factors of the value and of its square. Empty if no such curve fits the runs.
    formula: tuple[float, ...] = ()
    no_gpu_reason: str = ""
    unfinished_value: int | None = None  # that of a run which failed or was interrupted
    left: tuple[Item, ...] = ()  # the large variables that the last whole run has changed
