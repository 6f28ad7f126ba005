"""What an idle kernel is set to do, and what it has done."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IdleSettings:
    reclaim_seconds: float  # 0 for never
    park_seconds: float  # likewise
    offload: bool
    above_percent: int  # 0 for any
    source: str = ""  # the configuration file that turned parking on; empty if the user did so in this kernel
    own_file: str = ""  # the user's file that overrides that one


@dataclass(frozen=True)
class IdleReport:
    """All that was done since the last cell."""

    at: float  # the time of the last step, in seconds since the epoch
    idle_seconds: float
    freed_bytes: int
    parked: bool = False
    offloaded: bool = False
    refusal: str = ""  # why the last step could not be taken


@dataclass(frozen=True)
class IdleStatus:
    """An idle kernel's state, as other processes see it."""

    parks_in_seconds: float | None  # 0 while it waits for a fuller GPU or its turn; None if it will not park
    above_percent: int
    has_freed: bool  # since its last cell
    refusal: str
    busy_with: str  # what keeps the count from starting, such as a thread
    park_seconds: float = 0  # the idle time after which it parks; 0 for never
    last_park_seconds: float = 0  # the same, but it stays when parking is turned off
