"""Follows what spills while code runs, so that it is never silent."""

import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.interrupts import holds_interrupts
from gpumagic._libraries.spilling import Spiller, Spilling
from gpumagic._moving.spilling.tally import Tally
from gpumagic._process.runtime import Runtime
from gpumagic._records.spill import SpillReport

_SECONDS_BETWEEN_READINGS = 0.01
_SECONDS_BETWEEN_STEP_READINGS = 0.002  # a reading takes some microseconds, which the shortest steps would notice
_SECONDS_BETWEEN_UPDATES = 0.5
_MOST_STEPS_OF_OTHERS = 2


class SpillWatch:
    """A thread that reads the libraries' use of host RAM, and keeps their headroom. It starts when it is made."""

    @holds_interrupts
    def __init__(self, runtime: Runtime, spilling: Spilling, tell: Callable[[SpillReport], None]) -> None:
        """`tell` is called now and then, on the watch's thread, once something has spilled."""
        self._runtime = runtime
        self._spilling = spilling
        self._tell = tell
        self._pid = os.getpid()
        self._tallies = [Tally()]  # of all the code, and of any blocks within it
        self._told_at = self._step_read_at = 0.0
        self._optimiser_id: int | None = None
        self._steps_of_others = 0
        self._lock = threading.RLock()
        with runtime.exclusive:
            for spiller in self._spillers():
                spiller.restart_peak()
                spiller.usage()
        spilling.watch = self
        spilling.step_listeners.append(self._note_step)
        # Not an Event, whose own lock a forked child may inherit as held.
        self._done: SimpleQueue[None] = SimpleQueue()
        # In the cell's context, by which Jupyter places its output.
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=[self._keep_up], name="gpumagic spill", daemon=True)
        self._thread.start()

    def _spillers(self) -> list[Spiller]:
        if self._runtime.tracing_natively or self._runtime.is_spilling_paused:
            return []
        return [library.spiller for library in self._runtime.libraries()]

    def _keep_up(self) -> None:
        while True:
            with suppress(Empty):
                return self._done.get(timeout=_SECONDS_BETWEEN_READINGS)
            self._read_beside_cell()
            with suppress(Exception):
                self._update()

    def _read_beside_cell(self) -> None:
        # While data moves, nothing of the user's runs.
        if self._runtime.exclusive.acquire(timeout=_SECONDS_BETWEEN_READINGS):
            try:
                # A reading can fail while the cell changes what is being read, or after a fatal error.
                with suppress(Exception), self._runtime.sparing_captures():
                    self._read()
                    for spiller in self._spillers():
                        spiller.keep_room()
            finally:
                self._runtime.exclusive.release()

    def _read(self) -> None:
        with self._lock:
            for spiller in self._spillers():
                for usage in spiller.usage():
                    for tally in self._tallies:
                        tally.note(usage)

    def _counts_steps(self, optimiser: object) -> bool:
        """Says whether this optimiser counts the steps. Of several, one does until it stops stepping."""
        self._steps_of_others = 0 if id(optimiser) == self._optimiser_id else self._steps_of_others + 1
        if self._optimiser_id is None or self._steps_of_others > _MOST_STEPS_OF_OTHERS:
            self._optimiser_id = id(optimiser)
            self._steps_of_others = 0
        return id(optimiser) == self._optimiser_id

    def _note_step(self, optimiser: object) -> None:
        if not self._counts_steps(optimiser) or os.getpid() != self._pid:
            return
        now = time.monotonic()
        whole = self._tallies[0]
        with self._lock:
            if whole.is_step_spilling or now - self._step_read_at >= _SECONDS_BETWEEN_STEP_READINGS:
                self._step_read_at = now
                with warn_on_fault("follow the spilling"):
                    self._read()
                    if whole.is_step_spilling:
                        self._restart_peaks()
            for tally in self._tallies:
                tally.end_step(now)

    @holds_interrupts
    def _restart_peaks(self) -> None:
        for spiller in self._spillers():
            spiller.restart_peak()

    def _update(self) -> None:
        now = time.monotonic()
        report = self._tallies[0].report() if now - self._told_at >= _SECONDS_BETWEEN_UPDATES else None
        if report and report.is_worth_telling:
            self._told_at = now
            self._tell(report)

    @contextmanager
    def part(self, keep: Callable[[SpillReport], None]) -> Iterator[None]:
        """Also adds up what spills within a block, and gives that to `keep` if anything was in host RAM."""
        self._read_beside_cell()
        self._restart_peaks()
        tally = Tally()
        self._tallies = [*self._tallies, tally]
        try:
            yield
        finally:
            self._read_beside_cell()
            self._tallies = [other for other in self._tallies if other is not tally]
            report = tally.last_report()
            if report:
                keep(report)

    @holds_interrupts
    def finish(self) -> SpillReport | None:
        """Ends the watch, and gives its report if anything was in host RAM."""
        self._spilling.step_listeners.remove(self._note_step)
        self._spilling.watch = None
        if os.getpid() != self._pid:
            return None
        self._done.put(None)
        self._thread.join()
        self._read_beside_cell()
        return self._tallies[0].last_report()
