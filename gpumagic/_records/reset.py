"""What a reset gave back, or would."""

from dataclasses import dataclass

from gpumagic._records.base import Result
from gpumagic._records.devices import Child, Gpu
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Item, Ledger, Row
from gpumagic._records.messages import NOTHING, Message


@dataclass(frozen=True)
class Step:
    kind: Kind  # the kind of the ledger rows that it acts on
    name: str
    freed_bytes: int  # negative for a cache that kept some of what other steps freed
    detail: Message = NOTHING


@dataclass(frozen=True)
class Skipped:
    kind: Kind
    name: str
    reason: Message


@dataclass(frozen=True)
class Restart:
    """What a restart of the context carried over, and what it did not."""

    kept_bytes: int
    native_bytes: int  # allocations outside every pool, which are gone
    native_count: int
    lost_random_state: bool
    copy_seconds: float = 0.0
    forced_libraries: tuple[str, ...] = ()  # those that may have dangling handles now
    cuda_lost: bool = False  # after a sticky error nothing is kept, and CUDA cannot be used again


@dataclass(frozen=True)
class GpuReset:
    """One GPU. The steps add up to `freed_bytes`."""

    gpu: Gpu
    before_bytes: int | None
    after_bytes: int | None
    freed_bytes: int
    steps: tuple[Step, ...]
    skipped: tuple[Skipped, ...]
    still_held: Ledger
    moved: tuple[Item, ...] = ()  # by the holder's name
    restart: Restart | None = None

    @property
    def kept_cache(self) -> tuple[Row, ...]:
        return tuple(row for row in self.still_held.rows if row.part == "cache")


@dataclass(frozen=True, repr=False)
class ResetReport(Result):
    """A reset of this process. With `dry_run`, the figures are forecasts and nothing was touched."""

    dry_run: bool
    gpus: tuple[GpuReset, ...]
    deleted_names: tuple[str, ...]
    dropped_outputs: tuple[str, ...]
    dropped_traceback: bool
    pinned_freed_bytes: int | None
    seconds: float
    no_gpu_reason: str = ""
    suggests_parking: bool = False
    offloaded_freed_bytes: int = 0  # of host RAM
    children: tuple[Child, ...] = ()  # on a GPU afterwards
    children_of_deleted: tuple[Child, ...] = ()  # as they were before. A pool ends its workers when it goes
