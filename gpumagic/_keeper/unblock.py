"""Frees a parked process whose user ran GPU code by mistake. No interrupt ends a blocked CUDA call."""

import os
import select
import signal
import sys
from typing import NamedTuple

from gpumagic._device.bindings import bindings, checked
from gpumagic._device.checkpoint import ProcessCheckpoint
from gpumagic._device.parked_registry import Sizes, resume_lock
from gpumagic._device.processes import main_thread_seconds
from gpumagic._device.protocols import Sensors
from gpumagic._keeper.free_memory import free_memory_problem

_TIMEOUT_SECONDS = 3


class _Answer(NamedTuple):
    has_come: bool
    is_computing: bool


def watch(sensors: Sensors, sizes: Sizes, parent: int) -> None:
    """Jupyter and terminals interrupt a whole process group, so this process hears of it too."""
    interrupts: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    print("ready", flush=True)
    while os.getppid() == parent:
        if not interrupts:
            _hears(0.25)
            continue
        interrupts.clear()
        while not (answer := _ask(parent)).has_come:
            # Long host code gives no answer either. It is left to end, unless the user interrupts again.
            if answer.is_computing and not interrupts:
                continue
            with resume_lock():
                if not free_memory_problem(sensors, sizes):
                    checked(bindings().cuInit(0))
                    ProcessCheckpoint(parent).restore()
                    return


def _ask(parent: int) -> _Answer:
    """The parent answers this signal from Python, which only a main thread that is running can do."""
    before = main_thread_seconds(parent)
    os.kill(parent, signal.SIGURG)
    has_come = _hears(_TIMEOUT_SECONDS)
    return _Answer(has_come, main_thread_seconds(parent) - before > _TIMEOUT_SECONDS / 10)


def _hears(seconds: float) -> bool:
    if not select.select([sys.stdin], [], [], seconds)[0]:
        return False
    if not os.read(sys.stdin.fileno(), 1024):
        sys.exit()
    return True
