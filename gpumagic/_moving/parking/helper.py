"""Runs `gpumagic._keeper`, which does for a parked process what it cannot do itself: its NVML calls would hang."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from threading import Thread, main_thread
from types import FrameType
from typing import Any, NamedTuple

from gpumagic._core.interrupts import gets_signals
from gpumagic._device.parked_registry import ALIVE, ANSWER, STUCK, Sizes

_TIMEOUT_SECONDS = 30
_SECONDS_BETWEEN_SIGNS = 0.5
_REPEATS_WORTH_TELLING = 6
_THREAD_WAITS = (
    "The thread {!r} may be waiting for the GPU, since this kernel is parked. "
    "Interrupt the cell if it waits for that thread; the next cell resumes.\n"
)


def _launch(task: str, sizes: Sizes, *descriptors: int) -> "subprocess.Popen[str]":
    # The notebook's folder is left out, since a file there may have a standard module's name.
    path = os.pathsep.join(entry for entry in sys.path if entry)
    command = [sys.executable, "-P", "-m", "gpumagic._keeper", task, json.dumps(sizes), *map(str, descriptors)]
    # A debugger makes each Python that its process starts wait for a client. It leaves a shell alone.
    command = ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
    pipe = subprocess.PIPE
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=environment, pass_fds=descriptors
    )


def _last_line(errors: str) -> str:
    return errors.strip().rpartition("\n")[2] or "no message"


def free_memory_problem(sizes: Sizes) -> str:
    """Asks a new process why this one would not fit on its GPUs. Gives nothing if it would."""
    with _launch("room", sizes) as process:
        try:
            answer, errors = process.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return f"The check for room gave no answer within {_TIMEOUT_SECONDS} s; see whether `nvidia-smi` does."
        finally:
            process.kill()
    if process.returncode:
        return f"The check for room failed ({_last_line(errors)})."
    return answer.strip()


class _Wait(NamedTuple):
    """The instruction at which a thread was last seen."""

    place: tuple[int, ...]
    repeats: int = 0
    is_on_gpu: bool = False


class HelperProcess:
    """A process that restores this one if its main thread is stuck in a CUDA call, and says so on stderr."""

    def __init__(self, sizes: Sizes, uses_gpu: Callable[[FrameType], bool], restored: Callable[[], None]) -> None:
        """Starts the helper. Raises `OSError` if it cannot read the GPUs, since the process could then never resume.

        Both functions are called on another thread, and `restored` just before the stuck call goes on.
        """
        stderr = os.dup(2)
        try:
            self._process = _launch("watch" if gets_signals() else "check", sizes, stderr)
        finally:
            os.close(stderr)
        self._uses_gpu = uses_gpu
        self._restored = restored
        self._handler: Any = None
        self._thread = Thread(target=self._keep_in_touch, name="gpumagic helper", daemon=True)
        try:
            assert self._process.stdout
            if not select.select([self._process.stdout], [], [], _TIMEOUT_SECONDS)[0]:
                raise OSError(f"it did not start within {_TIMEOUT_SECONDS} s")
            if not self._process.stdout.readline():
                raise OSError(_last_line(self._process.communicate()[1]))
            if gets_signals():
                self._handler = signal.signal(signal.SIGURG, lambda *_: self._tell(ANSWER))
            self._thread.start()
        except BaseException:
            self.close()
            raise

    def _tell(self, sign: bytes) -> None:
        with suppress(OSError, ValueError):
            assert self._process.stdin
            os.write(self._process.stdin.fileno(), sign)

    def _keep_in_touch(self) -> None:
        assert self._process.stdout
        waits: dict[int, _Wait] = {}
        while not select.select([self._process.stdout], [], [], _SECONDS_BETWEEN_SIGNS)[0]:
            waits = dict(self._waits(waits))
            main = waits.get(main_thread().ident or 0)
            self._tell(STUCK if main and main.is_on_gpu else ALIVE)
            # Only the main thread can be asked whether it is stuck, so the others may just be asleep.
            for thread in threading.enumerate():
                wait = waits.get(thread.ident or 0)
                if wait and wait is not main and wait.is_on_gpu and wait.repeats == _REPEATS_WORTH_TELLING:
                    with suppress(OSError):
                        os.write(2, _THREAD_WAITS.format(thread.name).encode())
        if self._process.stdout.readline():
            self._restored()
        # At shutdown ipykernel ends its children and waits for them to go, which a zombie never does.
        self._process.wait()

    def _waits(self, before: Mapping[int, _Wait]) -> Iterator[tuple[int, _Wait]]:
        ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("gpumagic")}
        frames = {ident: frame for ident, frame in sys._current_frames().items() if ident not in ours}
        for ident, frame in frames.items():
            place = (id(frame), id(frame.f_code), frame.f_lasti)
            wait = before.get(ident)
            if wait and wait.place == place:
                # `os.system` and the thread pools of other libraries also wait without answering a signal.
                is_on_gpu = wait.is_on_gpu if wait.repeats else self._uses_gpu(frame)
                yield ident, _Wait(place, wait.repeats + 1, is_on_gpu)
            else:
                yield ident, _Wait(place)

    def close(self) -> None:
        self._process.kill()
        if self._thread.is_alive():
            self._thread.join()
        with self._process:
            pass
        if self._handler is not None and gets_signals():
            signal.signal(signal.SIGURG, self._handler)
            self._handler = None
