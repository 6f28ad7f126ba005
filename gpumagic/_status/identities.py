"""Finds the local processes behind the PIDs that the driver lists."""

import time
from collections.abc import Collection
from typing import NamedTuple

from gpumagic._device import processes
from gpumagic._device.processes import ProcessFacts

_CHECK_SECONDS = 2
# For what the stamp misses: a new title, or the end of a distant ancestor.
_KEEP_SECONDS = 30


class _Entry(NamedTuple):
    read_at: float
    checked_at: float
    stamp: object
    facts: ProcessFacts | None
    has_loaded_cuda: bool | None


class Identities:
    """The local processes behind the driver's PIDs.

    In a container the driver may list the host's PIDs, which mean other processes here, or none.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._on_host = processes.sees_host_pids()

    def of(self, pids: Collection[int], *, known_local: bool) -> dict[int, ProcessFacts]:
        """Gives the facts of each PID's process, but leaves out a PID that may mean another process to the driver."""
        self._entries = {pid: self._entry(pid) for pid in pids}
        numbering_agrees = self._on_host or any(entry.has_loaded_cuda for entry in self._entries.values())
        found = {}
        for pid, entry in self._entries.items():
            is_same_process = numbering_agrees if entry.has_loaded_cuda is None else entry.has_loaded_cuda
            if entry.facts and (known_local or is_same_process):
                found[pid] = entry.facts
        return found

    def _entry(self, pid: int) -> _Entry:
        now = time.monotonic()
        old = self._entries.get(pid)
        if old and now - old.checked_at < _CHECK_SECONDS:
            return old
        stamp = processes.stamp_of(pid)
        if old and old.stamp == stamp and now - old.read_at < _KEEP_SECONDS:
            return old._replace(checked_at=now)
        # A large process has thousands of mappings, and never unloads the driver.
        proven = old and old.stamp == stamp and old.has_loaded_cuda
        facts = processes.facts_of(pid)
        has_loaded_cuda = True if proven else processes.has_loaded_cuda(pid)
        return _Entry(now, now, stamp, facts, has_loaded_cuda)
