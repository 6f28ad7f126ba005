"""The cells that were measured."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpumagic._records.base import Result
from gpumagic._records.kinds import Method


@dataclass(frozen=True)
class CellRecord:
    """One run of a cell on one GPU. The GPU's fields are None for a run that used none."""

    execution_count: int | None
    source: str  # its first line of code
    seconds: float
    host_bytes: int
    gpu: str | None = None
    process_bytes: int | None = None
    delta_bytes: int | None = None
    live_bytes: int | None = None
    growth_bytes: int | None = None  # the change in all that is not cache
    peak_live_bytes: int | None = None
    peak_live_method: Method | None = None
    growing_runs: int = 0  # how many runs of this cell in a row have grown, with this one
    is_latest_run: bool = True
    spilled_bytes: int = 0  # in host RAM after it, which the peak counts and `live_bytes` does not


@dataclass(frozen=True, repr=False)
class History(Result):
    """A sequence of its cells, so `pandas.DataFrame(history)` works."""

    cells: tuple[CellRecord, ...]
    top: int = 20  # how many of the latest the text and HTML forms list

    def __iter__(self) -> Iterator[CellRecord]:
        return iter(self.cells)

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: int) -> CellRecord:
        return self.cells[index]
