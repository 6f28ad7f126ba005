"""Counts a kernel's idle time, and takes each step when it is due.

It runs on the kernel's event loop, so a cell that arrives during a step waits in the queue. It sends no message until
the next cell, since Jupyter would count one as activity.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from gpumagic._core.errors import GpuMagicError, warn_on_fault
from gpumagic._core.interrupts import gets_signals
from gpumagic._core.patching import replaced
from gpumagic._device.parked_registry import machine_lock, publish_idle
from gpumagic._ipython import idle_steps
from gpumagic._ipython.output import show
from gpumagic._ipython.session import Session
from gpumagic._records.idle import IdleReport, IdleSettings, IdleStatus
from gpumagic._records.moving import ParkReport
from gpumagic._render.idle import news
from gpumagic._render.view import view

# A thread's work is seen only at a check, so there are several in each idle time.
_CHECKS = 10
_LEAST_SECONDS_APART = 0.25
_MOST_SECONDS_APART = 30


def set_timer(session: Session, settings: IdleSettings) -> None:
    if session.idle_timer is None:
        timer = IdleTimer(session, settings)
        session.idle_timer = timer
        session.patches.enter_context(timer.installed())
    session.idle_timer.apply(settings)


class IdleTimer:
    """The timer of one kernel."""

    def __init__(self, session: Session, settings: IdleSettings) -> None:
        from tornado.ioloop import IOLoop

        self._session = session
        self._runtime = session.runtime
        self._kernel = session.shell.kernel
        self.settings = settings
        self._last_park_seconds = 0.0
        self.is_acting = False
        # A profile loads the extension before the kernel has started.
        self._loop = getattr(self._kernel, "io_loop", None) or IOLoop.current()
        self._timeout: object = None
        self._cells = session.cells
        # Held during a step, so that a subshell's request waits as the main thread's do.
        self._gate = threading.RLock()
        self._running_callbacks = 0
        self._since = time.monotonic()
        self._done_up_to = 0.0  # in seconds of idle time
        self._busy_with = ""  # at the last check
        self._news: IdleReport | None = None
        self._is_published = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        events = self._session.shell.events
        hooks = {"pre_execute": self._wait_for_step, "pre_run_cell": self._begin_cell, "post_run_cell": self.restart}
        with ExitStack() as undo:
            undo.callback(self._stop)
            at_exit = partial(self._at_exit, os.getpid())
            atexit.register(at_exit)
            undo.callback(atexit.unregister, at_exit)
            for event, hook in hooks.items():
                events.register(event, hook)
                undo.callback(events.unregister, event, hook)
            undo.enter_context(replaced(self._session.auto_resume.widgets, "around_message", self._widget_in_use))
            undo.enter_context(replaced(self._session.auto_resume, "tell_resumed", self._tell))
            yield

    def apply(self, settings: IdleSettings) -> None:
        self.settings = settings
        self._last_park_seconds = settings.park_seconds or self._last_park_seconds
        self.restart()

    def _stop(self) -> None:
        self._publish(None)
        self._last_park_seconds = 0.0
        self._news = None
        self.apply(replace(self.settings, reclaim_seconds=0, park_seconds=0))

    def _at_exit(self, pid: int) -> None:
        if pid == os.getpid():
            self._publish(None)

    def restart(self, result: object = None) -> None:
        """Counts the idle time from now. Any thread may call it, so the three values change together."""
        self._since, self._done_up_to, self._busy_with = time.monotonic(), 0.0, ""
        self._loop.add_callback(self._schedule)

    def _wait_for_step(self) -> None:
        if not gets_signals():
            with self._gate:
                self._since = time.monotonic()

    def _begin_cell(self, info: Any) -> None:
        self._publish(None)
        # What stays out of the history is a tool's request, whose output no one sees.
        if self._news and info.store_history:
            with warn_on_fault("say what was done while idle"):
                self._tell(None)

    def _tell(self, resumed: ParkReport | None) -> None:
        report, self._news = self._news, None
        show(news(report, resumed, self.settings) if report else view(resumed))

    @contextmanager
    def _widget_in_use(self) -> Iterator[None]:
        with self._gate:
            self._running_callbacks += 1
        try:
            yield
        finally:
            with self._gate:
                self._running_callbacks -= 1
            self.restart()

    def _times_ahead(self) -> list[float]:
        """Lists the idle times of the steps that are left."""
        if self._runtime.suspension:
            return []
        times = (self.settings.reclaim_seconds, self.settings.park_seconds)
        return [seconds for seconds in times if seconds > self._done_up_to]

    def _idle_seconds(self) -> float:
        return time.monotonic() - self._since

    def _schedule(self) -> None:
        if self._timeout:
            self._loop.remove_timeout(self._timeout)
            self._timeout = None
        ahead = self._times_ahead()
        if ahead:
            apart = min(max(_LEAST_SECONDS_APART, min(ahead) / _CHECKS), _MOST_SECONDS_APART)
            waits = (seconds - self._idle_seconds() for seconds in ahead)
            waits_to_come = [wait for wait in waits if wait > 0]
            self._timeout = self._loop.call_later(min([apart, *waits_to_come]), self._check)
        self._publish(self._status())

    def _status(self) -> IdleStatus | None:
        park_seconds = self.settings.park_seconds
        news = self._news if self._done_up_to else None
        if self._cells.is_any_running or not (news or (self._last_park_seconds and self._runtime.libraries())):
            return None
        will_park = park_seconds in self._times_ahead()
        seconds_left = None
        if will_park and not self._busy_with:
            seconds_left = max(0.0, park_seconds - self._idle_seconds())
        return IdleStatus(
            seconds_left,
            self.settings.above_percent,
            has_freed=news is not None and news.freed_bytes > 0,
            refusal=news.refusal if news else "",
            busy_with=self._busy_with if will_park else "",
            park_seconds=park_seconds,
            last_park_seconds=self._last_park_seconds,
        )

    def _publish(self, status: IdleStatus | None) -> None:
        if os.name == "posix" and (status or self._is_published):
            self._is_published = status is not None
            publish_idle(status)

    def _check(self) -> None:
        with self._gate:
            try:
                self._act_if_due()
            except Exception as error:
                cause = error if isinstance(error, GpuMagicError) else f"It failed with {error!r}."
                idle_seconds = self._idle_seconds()
                self._note(IdleReport(time.time(), idle_seconds, 0, refusal=str(cause)))
                self._done_up_to = max(self._times_ahead(), default=0.0)
        self._schedule()

    def _act_if_due(self) -> None:
        # Without a library, asking the driver would load it into a kernel that has no use for it.
        if not (self._times_ahead() and self._runtime.libraries() and self._runtime.driver.contexts()):
            return
        is_running = self._cells.is_any_running or self._running_callbacks
        self._busy_with = "" if is_running else next(idle_steps.work_between_cells(self._kernel, self._runtime), "")
        if is_running or self._busy_with:
            self._since = time.monotonic()
            self._done_up_to = 0.0
            return
        settings = self.settings
        idle_seconds = self._idle_seconds()
        due = [seconds for seconds in self._times_ahead() if seconds <= idle_seconds]
        if not due:
            return
        # One kernel at a time, so that each sees the host RAM that the last one took, and the room that it made.
        with machine_lock("idle") as is_our_turn:
            if not is_our_turn:
                return
            if settings.above_percent and not idle_steps.is_fuller_than(self._runtime, settings.above_percent):
                return
            self._done_up_to = max(due)
            self.is_acting = True
            try:
                if settings.park_seconds in due:
                    self._note(idle_steps.park(self._session, idle_seconds, offload=settings.offload))
                    if self._session.auto_resume.widgets:
                        self._session.auto_resume.widgets.unasked_parking = self._runtime.suspension
                else:
                    self._note(idle_steps.reclaim(self._session, idle_seconds))
                self._session.announce_reclaim()
            finally:
                self.is_acting = False

    def _note(self, report: IdleReport) -> None:
        if report.freed_bytes or report.parked or report.refusal:
            earlier = self._news.freed_bytes if self._news and not self._news.parked else 0
            self._news = replace(report, freed_bytes=report.freed_bytes + earlier)
