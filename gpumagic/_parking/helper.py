"""Runs `gpumagic._keeper`, which does for a parked process what it cannot do itself: its NVML calls would hang."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from threading import Thread
from typing import Any

from gpumagic._device.parked_registry import Sizes
from gpumagic._interrupts import gets_signals

_TIMEOUT_SECONDS = 30


def _launch(task: str, sizes: Sizes) -> "subprocess.Popen[str]":
    # The notebook's folder is left out, since a file there may have a standard module's name.
    path = os.pathsep.join(entry for entry in sys.path if entry)
    command = [sys.executable, "-P", "-m", "gpumagic._keeper", task, json.dumps(sizes)]
    pipe = subprocess.PIPE
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=environment)


def _last_line(errors: str) -> str:
    return errors.strip().rpartition("\n")[2] or "no message"


def free_memory_problem(sizes: Sizes) -> str:
    """What is wrong, or nothing."""
    with _launch("room", sizes) as process:
        try:
            answer, errors = process.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return "The NVIDIA driver does not say how much room there is; see whether `nvidia-smi` answers."
        finally:
            process.kill()
    return f"The check for room failed ({_last_line(errors)})." if process.returncode else answer.strip()


class HelperProcess:
    """A process that restores this one if an interrupt finds its main thread stuck in a CUDA call."""

    def __init__(self, sizes: Sizes) -> None:
        """Raises `OSError` if the helper cannot read the GPUs here, in which case the process could never resume."""
        self._process = _launch("watch" if gets_signals() else "check", sizes)
        # At shutdown ipykernel ends its children and waits for them to go, which a zombie never does.
        self._reaper = Thread(target=self._process.wait, name="gpumagic reaper", daemon=True)
        self._reaper.start()
        self._handler: Any = None
        try:
            assert self._process.stdout
            if not self._process.stdout.readline():
                raise OSError(_last_line(self._process.communicate()[1]))
            if gets_signals():
                self._handler = signal.signal(signal.SIGURG, self._answer)
        except BaseException:
            self.close()
            raise

    def _answer(self, *_: object) -> None:
        with suppress(OSError, ValueError):
            assert self._process.stdin
            os.write(self._process.stdin.fileno(), b".")

    def close(self) -> None:
        with self._process:
            self._process.kill()
        self._reaper.join()
        if self._handler is not None and gets_signals():
            signal.signal(signal.SIGURG, self._handler)
