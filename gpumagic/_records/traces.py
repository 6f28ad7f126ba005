"""The parts of a report that --lines, --native, --repeat and --budget add."""

from dataclasses import dataclass

from gpumagic._records.ledger import Item


@dataclass(frozen=True)
class SourceLine:
    number: int
    source: str
    allocated_bytes: int = 0  # all that the line took from the pools, temporaries too
    kept_bytes: int = 0  # of that, what was still live at the end
    peak_bytes: int | None = None  # the most that was in use on the GPU at one of its allocations
    functions: tuple[Item, ...] = ()  # the kept bytes, by the user's function that the line called


@dataclass(frozen=True)
class NativeSite:
    """The allocations that one line made outside any pool."""

    line: int | None  # None for another thread's
    source: str
    function: str
    count: int
    size_bytes: int
    unfreed_count: int
    unfreed_bytes: int


@dataclass(frozen=True)
class Growth:
    """Bytes per run. Zero means steady."""

    place: str  # a GPU's label, or "Host RAM"
    bytes_per_run: int
    holders: tuple[Item, ...] = ()


@dataclass(frozen=True)
class Repetition:
    runs: int  # those that were completed
    warm_up_runs: int
    growth: tuple[Growth, ...]  # empty if too few runs were completed to tell


@dataclass(frozen=True)
class BudgetCheck:
    budget_bytes: int
    exceeded: bool
    exact: bool  # False where a pass rests on sampling
    checked: bool = True  # False where there were no figures to check, so that it has neither passed nor failed
    unchecked_reason: str = ""
