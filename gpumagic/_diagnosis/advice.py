"""What a rule makes of the facts."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto

from gpumagic._diagnosis.timeline import Change, peak_of
from gpumagic._records.facts import Allocation, Facts
from gpumagic._records.messages import NOTHING, Message

_MARGIN = 0.1  # of what the work makes, for the gaps in a pool and the errors of a prediction


class Cost(IntEnum):
    """What a remedy costs the user. Of those that are enough, the cheapest comes first."""

    NOTHING = auto()
    TIME = auto()
    SMALLER_BATCH = auto()
    PRECISION = auto()
    HOST_RAM = auto()
    NARROWER_TYPE = auto()
    REWRITING = auto()


@dataclass(frozen=True)
class Advice:
    """One remedy that applies."""

    kind: str
    cost: Cost
    action: Message  # the words to type
    effect: str
    change: Change | None  # None where there is no basis for a prediction
    code: str = ""
    changes_results: bool = False
    cause: Message = NOTHING  # the fault that it mends, if that is more than "too large"
    more_room_bytes: int = 0
    needs_code: bool = False  # its action has nothing to paste


Rule = Callable[[Facts], Advice | None]


def fits(allocations: list[Allocation], room_bytes: int) -> bool:
    """Says whether the allocations fit with a margin."""
    older = peak_of(allocation for allocation in allocations if not allocation.is_new)
    peak = peak_of(allocations)
    return peak + (peak - older) * _MARGIN <= room_bytes
