"""Adds up the readings of host RAM during some code, step by step, into a report."""

import time
from dataclasses import replace

from gpumagic._libraries.spilling import Usage
from gpumagic._records.spill import SpillReport

_SECONDS_UNTIL_OVER = 1.5  # without a sign of spilling
_STEADY_STEPS = 3
_STEPS_TIMED = 10
_STEADY_SECONDS = 5
_LEAST_LEFTOVER = 16 * 2**20  # less than that, of what spilled earlier, slows nothing


class Tally:
    """What has spilled since it was made."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._report: SpillReport | None = None
        self._seen_at = self._spilling_since = self._stepped_at = float("-inf")
        self._steps = 0
        self._step_bytes = 0  # the most that the present step has had in host RAM
        self._run: list[float] = []  # when each of the latest steps ended, as long as all of them spilled

    @property
    def is_step_spilling(self) -> bool:
        """Says whether this step or the last has spilled."""
        return bool(self._step_bytes or self._run)

    def note(self, usage: Usage) -> None:
        if not (usage.is_new or usage.spilled_bytes >= _LEAST_LEFTOVER):
            return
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

    def end_step(self, now: float) -> None:
        self._steps += 1
        self._stepped_at = now
        step_bytes, self._step_bytes = self._step_bytes, 0
        if step_bytes and self._report:
            self._run = [*self._run[-_STEPS_TIMED:], now]
            self._report = replace(self._report, spilled_steps=self._report.spilled_steps + 1, step_bytes=step_bytes)
        elif self._run:
            self._run = []

    def report(self) -> SpillReport | None:
        report = self._report
        if report is None:
            return None
        now = time.monotonic()
        run = self._run
        step_seconds = (run[-1] - run[0]) / (len(run) - 1) if len(run) >= _STEADY_STEPS else None
        is_recent = now - self._seen_at < _SECONDS_UNTIL_OVER
        seconds_without_steps = self._seen_at - max(self._spilling_since, self._stepped_at)
        return replace(
            report,
            first_step=report.first_step if self._steps >= (report.first_step or 0) else None,
            step_seconds=step_seconds,
            is_steady=step_seconds is not None or (is_recent and seconds_without_steps >= _STEADY_SECONDS),
            is_spilling=is_recent,
            seconds=now - self._started,
        )

    def last_report(self) -> SpillReport | None:
        report = self.report()
        return replace(report, is_spilling=False, is_over=True) if report else None
