"""What a cell cost: the difference of two ledgers, the peaks between them, and what each flag adds."""

from dataclasses import dataclass
from typing import Literal

from gpumagic._records.base import Result
from gpumagic._records.devices import Child, Gpu, Host
from gpumagic._records.diagnosis import Need, Remedy
from gpumagic._records.kinds import Kind, Method, Part, PeakRole, Phase
from gpumagic._records.ledger import Item, Ledger
from gpumagic._records.messages import NOTHING, Message

Status = Literal["new", "grown", "shrunk", "replaced", "freed", "moved", "parked", "offloaded", "brought back"]


@dataclass(frozen=True)
class Share:
    """The bytes of one variable, module or source line."""

    name: str
    size_bytes: int
    count: int = 1  # how many modules a name such as `layers.*.mlp` stands for


@dataclass(frozen=True)
class PeakPart:
    """The bytes that have one role."""

    role: PeakRole
    size_bytes: int
    shares: tuple[Share, ...]  # the largest first


@dataclass(frozen=True)
class PeakLine:
    """A source line, with what it had allocated that was alive at the peak."""

    place: str
    source: str
    size_bytes: int
    library_lines: tuple["PeakLine", ...] = ()  # the same bytes, by the line of a library that this line called
    called_from: str = ""  # the line of the cell, where this one is in a function


@dataclass(frozen=True)
class Series:
    """One role over the cell. Each figure is from the highest moment of an equal run of allocations."""

    role: PeakRole
    sizes_bytes: tuple[int, ...]


@dataclass(frozen=True)
class Accumulation:
    """Memory that piles up while the cell runs."""

    holder: str  # empty if it was freed by the end of the cell
    place: str  # the line that makes most of it
    bytes_per_step: int
    steps_until_full: int | None
    is_training: bool  # if not, a step is each time that the line runs


@dataclass(frozen=True)
class Breakdown:
    """One GPU's peak. Its parts add up to its size."""

    size_bytes: int
    parts: tuple[PeakPart, ...]
    phase: Phase
    step: int | None
    steps: int
    place: str  # the line whose allocation reached the peak; empty if the cell started there
    modules: tuple[Share, ...]
    lines: tuple[PeakLine, ...]
    timeline: tuple[Series, ...]
    growth: tuple[Accumulation, ...]
    advice: tuple[Message, ...] = ()  # what is amiss, beside the remedies
    timeline_steps: tuple[int, ...] = ()  # the step of each figure of a series; 0 outside any
    arrays: tuple[Item, ...] = ()  # the largest things at the peak whose type and shape are known, alike ones together
    remedies: tuple[Remedy, ...] = ()  # all that apply, the best first
    need: Need | None = None  # set where the peak is above a budget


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
    one_off_bytes: int = 0  # a rise that too few of the runs had to call it a leak


@dataclass(frozen=True)
class Repetition:
    runs: int  # those that were completed
    warm_up_runs: int
    growth: tuple[Growth, ...]  # empty if too few runs were completed to tell


@dataclass(frozen=True)
class BudgetCheck:
    budget_bytes: int
    exceeded: bool
    exact: bool  # False where the peak is sampled, so that a pass rests on an upper bound
    checked: bool = True  # False where it has neither passed nor failed
    unchecked_reason: str = ""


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
    breakdown: Breakdown | None = None
    failed_allocations: int = 0  # out-of-memory errors, whether caught or not
    peak_bound_bytes: int | None = None  # what `peak_live_bytes` is proven not to exceed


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
    children: tuple[Child, ...] = ()
    children_peak_bytes: int = 0  # the most that they were seen to hold together, on any one GPU
