"""Makes calls that may never return on a thread of their own, so that the caller can give up."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from gpumagic._core.interrupts import is_interrupt_held

Value = TypeVar("Value")

# A timeout is counted in short waits, so that time in which the process was stopped, or some other code
# kept the GIL, is not taken for a hang.
_WAIT_SECONDS = 0.05
_IDLE_SECONDS = 10


class _Job:
    """A call. A `Future` would take longer to hand its answer over than most calls do."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self.is_awaited = True
        self.answer: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

    def run(self) -> None:
        try:
            self.answer.put((self._function(), None))
        except Exception as error:
            self.answer.put((None, error))


class _Worker(threading.Thread):
    """A daemon, since Python waits at exit for the threads of an executor. It ends when it is idle."""

    def __init__(self) -> None:
        super().__init__(name="gpumagic NVML", daemon=True)
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._has_ended = False
        self.is_stuck = False
        self.start()

    @property
    def is_serving(self) -> bool:
        """Says whether the thread still takes jobs. A forked child has the object, but not the thread."""
        return self._pid == os.getpid() and not self._has_ended

    def take(self, job: _Job | None) -> bool:
        """Queues a job, and gives False if the thread has just ended. None ends it unless other jobs are waiting."""
        with self._lock:
            self._jobs.put(job)
            return not self._has_ended

    def run(self) -> None:
        while not self._has_ended:
            job = None
            with suppress(Empty):
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            self.is_stuck = False
            if job is None:
                with self._lock:
                    self._has_ended = self._jobs.empty()
            elif job.is_awaited:
                job.run()


class TimeoutThread:
    """A thread that makes calls for a caller who may give up.

    Its thread starts no call that a caller is not waiting for.
    """

    def __init__(self) -> None:
        self._worker: _Worker | None = None

    def call(self, function: Callable[[], Value], timeout: float) -> Value:
        """Calls a function on the thread, and gives its result.

        It raises `TimeoutError` after `timeout` seconds, and from then on at once, until that call returns.
        """
        job = _Job(function)
        worker = self._hand_over(job)
        for _ in range(round(timeout / _WAIT_SECONDS)):
            with suppress(Empty):
                value, error = job.answer.get(timeout=_WAIT_SECONDS)
                if error:
                    raise error
                return cast(Value, value)
            if worker.is_stuck or is_interrupt_held():
                break
        else:
            worker.is_stuck = True
            # Getting to this takes the mark off again.
            worker.take(None)
        job.is_awaited = False
        raise TimeoutError

    def _hand_over(self, job: _Job) -> _Worker:
        worker = self._worker
        if worker and worker.is_serving and worker.is_stuck:
            raise TimeoutError
        while not (worker and worker.is_serving and worker.take(job)):
            worker = self._worker = _Worker()
        return worker

    def close(self) -> None:
        """Ends the thread, if the driver lets go of it. A later call starts another."""
        worker = self._worker
        if worker and worker.is_serving and not worker.is_stuck:
            worker.take(None)
            worker.join(1)
