"""The largest value of a variable with which a cell fits."""

from dataclasses import dataclass
from enum import StrEnum, auto

from gpumagic._records.base import Result
from gpumagic._records.devices import Gpu
from gpumagic._records.explanations import OutOfMemory
from gpumagic._records.messages import Message


class Verdict(StrEnum):
    """How a search ended."""

    FOUND = auto()  # a value that is a little larger was tried, and did not fit
    AT_LEAST = auto()  # the search ended before that, and a larger value may fit
    INDEPENDENT = auto()  # the peak did not grow with the values that were tried
    FALLS = auto()  # the peak fell as the value rose
    PILES_UP = auto()  # each run added to what the one before had kept
    NOTHING_FITS = auto()
    NO_GPU = auto()  # there is none, or the cell used none
    IN_A_CHILD = auto()  # only a child process took GPU memory
    UNKNOWN = auto()

    __repr__ = str.__repr__


@dataclass(frozen=True)
class Trial:
    """Three runs of the cell with one value, or one run that was ended after three of an optimiser's steps."""

    value: int
    fits: bool
    start_bytes: int  # what was in use before it
    peak_bytes: int | None = None  # after the first run or step; None if it did not finish
    kept_bytes: int = 0  # how much more was in use after it
    seconds: float | None = None  # of the last run or step; None if it did not finish
    is_exact: bool = True
    peak_bound_bytes: int | None = None  # what the peak is proven not to exceed
    growth_bytes: int = 0  # the least that a run added to what the one before had kept
    was_cut_short: bool = False  # after three steps
    ran_out: bool = False  # of memory, even if the cell caught the error
    error: str = ""  # any other error, with its class
    is_out_of_range: bool = False  # that error was an index's
    children_peak_bytes: int = 0  # the most that child processes were seen to hold together


@dataclass(frozen=True, repr=False)
class Fit(Result):
    name: str
    original_value: int
    verdict: Verdict
    runs: int  # how many trials began
    trials: tuple[Trial, ...] = ()
    gpu: Gpu | None = None
    value: int | None = None  # the largest that a trial has shown to fit
    needed_bytes: int | None = None  # the peak of that trial, or of the smallest value's if nothing fits
    limit_bytes: int | None = None
    is_budget: bool = False  # False where the limit is what this process can have
    margin_bytes: int = 0  # what a trial had to leave of that limit
    # In bytes: the constant, and the factors of the value and of its square. Empty if no such curve fits the trials.
    formula: tuple[float, ...] = ()
    no_gpu_reason: str = ""
    unfinished_value: int | None = None  # that of a trial whose error or interrupt ended the search
    notes: tuple[Message, ...] = ()
    diagnosis: OutOfMemory | None = None  # of the smallest value that ran out of memory, if nothing fits
