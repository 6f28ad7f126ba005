"""Keeps a few numbers about each measured cell."""

from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

from gpumagic._records.history import CellRecord, History

if TYPE_CHECKING:
    from gpumagic._records.report import Report

_LONGEST_SOURCE = 60


def _first_line(source: str) -> str:
    lines = (line.strip() for line in source[:2000].splitlines())
    line = next((line for line in lines if line and not line.startswith(("%%", "#"))), "")
    return line if len(line) <= _LONGEST_SOURCE else line[: _LONGEST_SOURCE - 1] + "…"


class Log:
    """The history of the measured cells."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Hashable, CellRecord]] = deque()

    def add(self, report: "Report", source: str, execution_count: int | None, length: int) -> None:
        run = (execution_count, _first_line(source), report.seconds, report.host_after.resident_bytes)
        records = [
            CellRecord(
                *run,
                gpu=gpu.gpu.label,
                process_bytes=gpu.after.process_bytes,
                delta_bytes=gpu.delta_bytes,
                live_bytes=gpu.after.live_bytes,
                growth_bytes=sum(change.delta_bytes for change in gpu.changes if change.part != "cache"),
                peak_live_bytes=gpu.peak_live_bytes,
                peak_live_method=gpu.peak_live_method,
                spilled_bytes=gpu.after.spilled_bytes,
            )
            for gpu in report.gpus
        ]
        if not records:
            records = [CellRecord(*run)]
        # A cell is known by its code: an edited cell starts afresh, and a terminal has no cell ids.
        self._entries.extend((hash(source), record) for record in records)
        while len(self._entries) > length:
            self._entries.popleft()

    def read(self) -> History:
        streaks: dict[Hashable, int] = {}
        cells = []
        entries = list(self._entries)
        latest = {(code, record.gpu): record for code, record in entries}
        for code, record in entries:
            key = code, record.gpu
            has_grown = (record.growth_bytes or 0) > 0
            streaks[key] = streaks.get(key, 0) + 1 if has_grown else 0
            cells.append(replace(record, growing_runs=streaks[key], is_latest_run=latest[key] is record))
        return History(tuple(cells))
