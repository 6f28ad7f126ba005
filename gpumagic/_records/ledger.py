"""What holds this process's GPU memory at one moment."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gpumagic._records.base import Result
from gpumagic._records.devices import DeviceMemory, Gpu, Host, OtherProcess

Part = Literal["variable", "hidden", "unnamed", "cache", "outside"]
HOLDER_PARTS: tuple[Part, ...] = ("variable", "hidden")
LIVE_PARTS: tuple[Part, ...] = (*HOLDER_PARTS, "unnamed")
PARTS: tuple[Part, ...] = (*LIVE_PARTS, "cache", "outside")
MOST_ITEMS, MOST_MENTIONS = 8, 5  # in a row's `items` and `also_held_by`
COMPACT_ADVICE = "`%gpureset --compact` moves what pins it"


@dataclass(frozen=True)
class Item:
    """One allocation within a row, under its access path."""

    path: str
    size_bytes: int
    detail: str = ""


@dataclass(frozen=True)
class Row:
    part: Part
    kind: str  # finer than `part`: "output", "traceback", "stack" and so on
    name: str
    size_bytes: int | None
    detail: str = ""
    advice: str = ""  # commands stand between backticks
    estimated: bool = False
    also_held_by: tuple[str, ...] = ()
    items: tuple[Item, ...] = ()  # the largest few, then one for the rest


def size_of_rows(rows: Iterable[Row]) -> int:
    return sum(row.size_bytes or 0 for row in rows)


def place_in_ledger(row: Row) -> tuple[int, bool, int]:
    """Holders of both parts come first, by size, and the remainder last."""
    return 0 if row.part in HOLDER_PARTS else PARTS.index(row.part), row.kind == "outside", -(row.size_bytes or 0)


@dataclass(frozen=True)
class Ledger:
    """One GPU. Where the driver gives `process_bytes`, the rows add up to it."""

    gpu: Gpu
    process_bytes: int | None
    live_bytes: int
    rows: tuple[Row, ...]
    memory: DeviceMemory | None = None
    other_processes: tuple[OtherProcess, ...] | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Snapshot(Result):
    """A ledger for each GPU that this process uses."""

    gpus: tuple[Ledger, ...]
    host: Host
    no_gpu_reason: str = ""
    top: int = 10  # how many holders the text and HTML forms list
