"""What holds this process's GPU memory at one moment."""

from dataclasses import dataclass
from typing import Literal

from gpumagic._records.base import Result
from gpumagic._records.devices import DeviceMemory, Gpu, Host, OtherProcess

Part = Literal["variable", "hidden", "unnamed", "cache", "outside"]
LIVE_PARTS: tuple[Part, ...] = ("variable", "hidden", "unnamed")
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
