"""What some work needs, what it has, and which changes close the gap."""

from dataclasses import dataclass

from gpumagic._records.messages import Message

BUDGET = "budget"  # as the limit of a `Need`


@dataclass(frozen=True)
class Remedy:
    kind: str  # two that go together are joined by "+"
    text: Message
    code: str  # Python that applies it from outside, or empty
    peak_bytes: int | None  # predicted
    changes_results: bool
    is_enough: bool | None = None  # None where that is not known
    is_advised: bool = False  # it is one of the few that are shown
    shows_code: bool = False  # its text has nothing to paste


@dataclass(frozen=True)
class Need:
    """The work's need beside its room."""

    size_bytes: int
    room_bytes: int | None
    is_lower_bound: bool = False
    limit: str = ""  # the setting that made the room, if one did
    gap_bytes: int = 0  # of the room, what was free but in partly used blocks


@dataclass(frozen=True)
class Conclusion:
    need: Need
    causes: tuple[Message, ...]
    remedies: tuple[Remedy, ...]  # the best first
    missing_bytes: int = 0  # a generous guess of what the room lacks
