"""The same answers for the workers of a Dask cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Self, TypeVar

from gpumagic._records.base import Result
from gpumagic._records.devices import DeviceMemory, Gpu, OtherProcess
from gpumagic._records.ledger import Row, Snapshot
from gpumagic._records.messages import Message
from gpumagic._records.report import BudgetCheck, Change, Report
from gpumagic._records.reset import ResetReport, Skipped, Step

State = Literal["ok", "joined", "shared", "left", "timed_out", "no_gpumagic", "refused", "failed"]
COUNTED: tuple[State, ...] = ("ok", "joined", "shared")
Outcome = TypeVar("Outcome", Snapshot, Report, ResetReport)


@dataclass(frozen=True)
class Worker(Generic[Outcome]):
    """One worker and its result. One that is "shared" runs in the process of another, whose result covers both."""

    name: str
    address: str
    host: str
    state: State
    reason: str = ""
    pid: int | None = None
    running_tasks: int = 0
    result: Outcome | None = None


def _sum(sizes: Sequence[int | None]) -> int | None:
    if None in sizes or not sizes:
        return None
    return sum(filter(None, sizes))


@dataclass(frozen=True)
class Usage:
    """The memory of one worker on one GPU, or the sum over several. Only a report has a change and a peak."""

    process_bytes: int | None
    live_bytes: int
    cache_bytes: int
    delta_bytes: int | None = None
    peak_live_bytes: int | None = None
    # Peaks need not fall together, so their sum is no peak that was seen.
    peak_live_method: Literal["exact", "sampled", "sum"] | None = None
    freed_bytes: int | None = None

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        peak = _sum([part.peak_live_bytes for part in parts])
        return cls(
            process_bytes=_sum([part.process_bytes for part in parts]),
            live_bytes=sum(part.live_bytes for part in parts),
            cache_bytes=sum(part.cache_bytes for part in parts),
            delta_bytes=_sum([part.delta_bytes for part in parts]),
            peak_live_bytes=peak,
            peak_live_method=None if peak is None else "sum",
            freed_bytes=_sum([part.freed_bytes for part in parts]),
        )


@dataclass(frozen=True)
class Share:
    worker: str  # its name
    usage: Usage


@dataclass(frozen=True)
class ClusterGpu:
    gpu: Gpu
    usage: Usage
    shares: tuple[Share, ...]
    memory: DeviceMemory | None
    other_processes: tuple[OtherProcess, ...] | None  # all that have no share, such as the notebook's kernel


@dataclass(frozen=True)
class ClusterHost:
    host: str
    usage: Usage
    gpus: tuple[ClusterGpu, ...]


@dataclass(frozen=True)
class ClusterRow(Row):
    """The rows of one name on all workers. Its items are the workers' parts."""

    prefixes: tuple[str, ...] = ()  # of the keys, where it is task results


@dataclass(frozen=True)
class ClusterChange(Change):
    prefixes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Standout:
    """A worker well above the others: by its peak in a report, and by its process's figure in a snapshot."""

    worker: str
    size_bytes: int
    median_bytes: int  # of the others
    holder: str = ""  # the row that explains most of the difference, if one does


@dataclass(frozen=True, repr=False)
class ClusterSnapshot(Result):
    workers: tuple[Worker[Snapshot], ...]
    hosts: tuple[ClusterHost, ...]
    usage: Usage
    rows: tuple[ClusterRow, ...]
    standout: Standout | None = None
    notes: tuple[Message, ...] = ()
    top: int = 10  # how many holders and workers the text and HTML forms list


@dataclass(frozen=True, repr=False)
class ClusterReport(Result):
    workers: tuple[Worker[Report], ...]
    hosts: tuple[ClusterHost, ...]
    usage: Usage
    changes: tuple[ClusterChange, ...]
    seconds: float
    standout: Standout | None = None
    budget: BudgetCheck | None = None
    notes: tuple[Message, ...] = ()
    top: int = 10


@dataclass(frozen=True)
class ClusterSkipped(Skipped):
    workers: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class ClusterReset(Result):
    """A reset of all workers. With `dry_run`, the figures are forecasts and nothing was touched."""

    dry_run: bool
    workers: tuple[Worker[ResetReport], ...]
    hosts: tuple[ClusterHost, ...]
    usage: Usage
    freed_bytes: int
    steps: tuple[Step, ...]
    skipped: tuple[ClusterSkipped, ...]
    still_held: tuple[ClusterRow, ...]
    seconds: float
    top: int = 10
