"""Follows what spills while code runs, so that it is never silent."""

import contextvars
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.interrupts import holds_interrupts
from gpumagic._libraries.spilling import Spiller, Spilling, Usage
from gpumagic._process.runtime import Runtime
from gpumagic._records.spill import SpillReport

_SECONDS_BETWEEN_READINGS = 0.01
_SECONDS_BETWEEN_STEP_READINGS = 0.002  # a reading takes some microseconds, which the shortest steps would notice
_SECONDS_BETWEEN_UPDATES = 0.5
_SECONDS_UNTIL_OVER = 1.5  # without a sign of spilling
_STEADY_STEPS = 3
_STEADY_SECONDS = 5
_LEAST_LEFTOVER = 16 * 2**20  # less than that, of what spilled earlier, slows nothing


class SpillWatch:
    """A thread that reads the libraries' use of host RAM, and keeps their headroom. It starts when it is made."""

    @holds_interrupts
    def __init__(self, runtime: Runtime, spilling: Spilling, tell: Callable[[SpillReport], None]) -> None:
        """`tell` is called now and then, on the watch's thread, once something has spilled."""
        self._runtime = runtime
        self._spilling = spilling
        self._tell = tell
        self._pid = os.getpid()
        self._started = time.monotonic()
        self._report: SpillReport | None = None
        self._seen_at = self._spilling_since = self._told_at = 0.0
        self._optimiser_id: int | None = None
        self._steps = 0
        self._step_read_at = self._started
        self._step_bytes = 0  # the most that the present step has had in host RAM
        self._run: list[float] = []  # when each of the latest steps ended, as long as all of them spilled
        self._lock = threading.RLock()
        with runtime.exclusive:
            for spiller in self._spillers():
                spiller.restart_peak()
                spiller.usage()
        spilling.is_watched = True
        spilling.step_listeners.append(self._note_step)
        # Not an Event, whose own lock a forked child may inherit as held.
        self._done: SimpleQueue[None] = SimpleQueue()
        # In the cell's context, by which Jupyter places its output.
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=[self._keep_up], name="gpumagic spill", daemon=True)
        self._thread.start()

    def _spillers(self) -> list[Spiller]:
        if self._runtime.tracing_natively or self._spilling.is_paused:
            return []
        return [library.spiller for library in self._runtime.libraries()]

    def _keep_up(self) -> None:
        while True:
            with suppress(Empty):
                return self._done.get(timeout=_SECONDS_BETWEEN_READINGS)
            # A reading can fail while the cell changes what is being read. The next one may not.
            with suppress(Exception):
                self._read_beside_cell()
                self._update()

    def _read_beside_cell(self) -> None:
        # While data moves, nothing of the user's runs.
        if self._runtime.exclusive.acquire(timeout=_SECONDS_BETWEEN_READINGS):
            try:
                with self._runtime.sparing_captures():
                    self._read()
                    for spiller in self._spillers():
                        spiller.keep_room()
            finally:
                self._runtime.exclusive.release()

    def _read(self) -> None:
        with self._lock:
            for spiller in self._spillers():
                for usage in spiller.usage():
                    if usage.is_new or usage.spilled_bytes >= _LEAST_LEFTOVER:
                        self._note(usage)

    def _note(self, usage: Usage) -> None:
        now = time.monotonic()
        if now - self._seen_at > _SECONDS_UNTIL_OVER:
            self._spilling_since = now
        self._seen_at = now
        self._step_bytes = max(self._step_bytes, usage.spilled_bytes)
        report = self._report
        if report is None or (usage.is_new and not report.is_new):
            report = SpillReport(0, 0, 0, now - self._started, self._steps + 1, is_new=usage.is_new)
        if usage.needed_bytes >= report.needed_bytes:
            report = replace(report, needed_bytes=usage.needed_bytes, room_bytes=usage.room_bytes)
        self._report = replace(report, spilled_bytes=max(report.spilled_bytes, usage.spilled_bytes))

    def _note_step(self, optimiser: object) -> None:
        # Of several optimisers, the first counts the steps.
        self._optimiser_id = self._optimiser_id or id(optimiser)
        if id(optimiser) != self._optimiser_id or os.getpid() != self._pid:
            return
        now = time.monotonic()
        if self._step_bytes or self._run or now - self._step_read_at >= _SECONDS_BETWEEN_STEP_READINGS:
            self._step_read_at = now
            with warn_on_fault("follow the spilling"), self._lock:
                self._read()
                self._end_step(now)
        self._steps += 1

    @holds_interrupts
    def _end_step(self, now: float) -> None:
        report = self._report
        if report is None:
            return
        step_bytes, self._step_bytes = self._step_bytes, 0
        if step_bytes:
            self._run = [*self._run[-_STEADY_STEPS * 3 :], now]
            self._report = replace(report, spilled_steps=report.spilled_steps + 1, step_bytes=step_bytes)
            for spiller in self._spillers():
                spiller.restart_peak()
        else:
            self._run = []

    def _current(self) -> SpillReport | None:
        report = self._report
        if report is None:
            return None
        now = time.monotonic()
        run = self._run
        step_seconds = (run[-1] - run[0]) / (len(run) - 1) if len(run) >= _STEADY_STEPS else None
        is_recent = now - self._seen_at < _SECONDS_UNTIL_OVER
        has_lasted = is_recent and not self._steps and self._seen_at - self._spilling_since >= _STEADY_SECONDS
        return replace(
            report,
            first_step=report.first_step if self._steps >= (report.first_step or 0) else None,
            step_seconds=step_seconds,
            is_steady=has_lasted or step_seconds is not None,
            is_spilling=is_recent,
            seconds=now - self._started,
        )

    def _update(self) -> None:
        now = time.monotonic()
        if self._report and now - self._told_at >= _SECONDS_BETWEEN_UPDATES:
            self._told_at = now
            report = self._current()
            if report and report.is_worth_telling:
                self._tell(report)

    @holds_interrupts
    def finish(self) -> SpillReport | None:
        """Ends the watch, and gives its report if anything was in host RAM."""
        self._spilling.step_listeners.remove(self._note_step)
        self._spilling.is_watched = False
        if os.getpid() != self._pid:
            return None
        self._done.put(None)
        self._thread.join()
        # After a fatal error, the driver does not say what is free.
        with suppress(Exception):
            self._read_beside_cell()
        report = self._current()
        return replace(report, is_spilling=False, is_over=True) if report else None
