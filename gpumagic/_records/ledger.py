"""What holds this process's GPU memory at one moment."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpumagic._records.base import Result
from gpumagic._records.devices import Child, DeviceMemory, Gpu, Host, OtherProcess
from gpumagic._records.kinds import Kind, Part, Role
from gpumagic._records.messages import NOTHING, Message

HOLDER_PARTS: tuple[Part, ...] = ("variable", "hidden")
TRACEBACK_NAME = "last traceback"
LIVE_PARTS: tuple[Part, ...] = (*HOLDER_PARTS, "unnamed")
PARTS: tuple[Part, ...] = (*LIVE_PARTS, "cache", "outside")
MOST_ITEMS = 8  # in a row's `items`
MOST_MENTIONS = 5  # in a row's `also_held_by`
OUTSIDE_THE_POOLS = "outside the pools"  # the name of the last row


@dataclass(frozen=True)
class RoleBytes:
    """The part of a row that has one role."""

    role: Role
    size_bytes: int


@dataclass(frozen=True)
class Item:
    """One allocation within a row, under its access path."""

    path: str
    size_bytes: int
    detail: str = ""


@dataclass(frozen=True)
class Row:
    """One holder, cache or other share of a process's GPU memory."""

    part: Part
    kind: Kind
    name: str
    size_bytes: int | None
    detail: Message = NOTHING
    advice: Message = NOTHING
    estimated: bool = False
    also_held_by: tuple[str, ...] = ()
    items: tuple[Item, ...] = ()  # the largest few, then one for the rest
    roles: tuple[RoleBytes, ...] = ()  # they add up to its size; empty where no array has a role


def size_of_rows(rows: Iterable[Row]) -> int:
    return sum(row.size_bytes or 0 for row in rows)


def place_in_ledger(row: Row) -> tuple[int, bool, int]:
    """Gives a row's sort key. Holders of both parts come first, by size, and the remainder last."""
    group = 0 if row.part in HOLDER_PARTS else PARTS.index(row.part)
    return group, row.kind == Kind.OUTSIDE, -(row.size_bytes or 0)


@dataclass(frozen=True)
class Ledger:
    """One GPU. Where the driver gives `process_bytes`, the rows add up to it."""

    gpu: Gpu
    process_bytes: int | None
    live_bytes: int
    rows: tuple[Row, ...]
    memory: DeviceMemory | None = None
    other_processes: tuple[OtherProcess, ...] | None = None
    notes: tuple[Message, ...] = ()
    offloaded: tuple[Row, ...] = ()  # what is in host RAM, and so in none of the figures above
    spilled_bytes: int = 0  # of that, what went there because the GPU was full

    @property
    def needed_bytes(self) -> int:
        """Gives what counts for a peak."""
        return self.live_bytes + self.spilled_bytes


@dataclass(frozen=True, repr=False)
class Snapshot(Result):
    """A ledger for each GPU that this process uses."""

    gpus: tuple[Ledger, ...]
    host: Host
    no_gpu_reason: str = ""
    top: int = 10  # how many holders the text and HTML forms list
    children: tuple[Child, ...] = ()
