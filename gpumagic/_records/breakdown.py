"""What was alive at the highest moment of a cell."""

from dataclasses import dataclass

from gpumagic._records.kinds import PeakRole, Phase
from gpumagic._records.messages import Message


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
    advice: tuple[Message, ...] = ()
