"""What a cell cost: the difference of two ledgers, and the peaks between them."""

from dataclasses import dataclass
from typing import Literal

from gpumagic._records.base import Result
from gpumagic._records.devices import Gpu, Host
from gpumagic._records.ledger import Item, Kind, Ledger, Part
from gpumagic._records.messages import NOTHING, Message
from gpumagic._records.traces import BudgetCheck, NativeSite, Repetition, SourceLine

Status = Literal["new", "grown", "shrunk", "replaced", "freed", "moved"]
Method = Literal["exact", "sampled"]


@dataclass(frozen=True)
class Change:
    part: Part
    kind: Kind
    name: str
    status: Status
    before_bytes: int
    after_bytes: int
    delta_bytes: int
    detail: Message = NOTHING
    advice: Message = NOTHING
    estimated: bool = False
    also_held_by: tuple[str, ...] = ()
    items: tuple[Item, ...] = ()


@dataclass(frozen=True)
class GpuReport:
    """One GPU. Where the driver gives `delta_bytes`, the changes add up to it."""

    gpu: Gpu
    before: Ledger
    after: Ledger
    delta_bytes: int | None
    changes: tuple[Change, ...]
    peak_live_bytes: int  # what arrays needed at once
    peak_live_method: Method
    peak_process_bytes: int | None  # what the driver counted
    peak_process_method: Method
    lines: tuple[SourceLine, ...] | None = None


@dataclass(frozen=True, repr=False)
class Report(Result):
    gpus: tuple[GpuReport, ...]
    host_before: Host
    host_after: Host
    seconds: float
    no_gpu_reason: str = ""
    top: int = 10  # how many holders the text and HTML forms list
    native: tuple[NativeSite, ...] | None = None
    repetition: Repetition | None = None
    budget: BudgetCheck | None = None
    notes: tuple[Message, ...] = ()
