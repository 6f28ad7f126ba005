"""The helper process of a parked kernel. It takes a task, and the bytes that the kernel needs on each GPU.

It makes sure that the kernel fits again, since a restore that does not fit is final. It also restores a kernel whose
user ran GPU code by mistake, since no interrupt ends a blocked CUDA call.
"""

import json
import os
import select
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpumagic._device import processes
from gpumagic._device.bindings import bindings, checked
from gpumagic._device.checkpoint import ProcessCheckpoint
from gpumagic._device.parked_registry import Sizes, resume_lock
from gpumagic._device.processes import main_thread_seconds
from gpumagic._device.protocols import GpuMonitor
from gpumagic._records.devices import DeviceMemory, Gpu
from gpumagic._setup.gpu_monitor import open_monitor
from gpumagic._units import format_list, format_size

_LEAST_MARGIN, _MARGIN_SHARE = 256 * 2**20, 0.05
_READINGS, _SECONDS_APART = 11, 0.05
# Free memory that moved by some amount while it was watched may move this many times as far during the restore.
_SWING_FACTOR = 4
_TIMEOUT_SECONDS = 3


def free_memory_problem(gpu_monitor: GpuMonitor, sizes: Sizes) -> str:
    """What is wrong, or nothing."""
    gpus = [gpu for gpu in gpu_monitor.gpus() if gpu.uuid in sizes]
    if len(gpus) < len(sizes):
        return "The driver no longer lists a GPU that this kernel used."
    by_gpu = zip(gpus, zip(*_readings(gpu_monitor, gpus), strict=True), strict=True)
    return "\n".join(filter(None, (_verdict(gpu_monitor, gpu, sizes[gpu.uuid], readings) for gpu, readings in by_gpu)))


def _readings(gpu_monitor: GpuMonitor, gpus: Sequence[Gpu]) -> Iterator[list[DeviceMemory | None]]:
    for number in range(_READINGS):
        time.sleep(_SECONDS_APART if number else 0)
        yield [gpu_monitor.memory(gpu) for gpu in gpus]


def _verdict(gpu_monitor: GpuMonitor, gpu: Gpu, size: int, readings: Sequence[DeviceMemory | None]) -> str:
    if None in readings or (last := readings[-1]) is None:
        return f"The driver does not say how much of {gpu.label} is free."
    # A process that filled the GPU must still be let back onto an empty one.
    spare = max(0, last.used_bytes + last.free_bytes - size)
    needed = size + min(max(_LEAST_MARGIN, int(size * _MARGIN_SHARE)), spare // 2)
    free = [reading.free_bytes for reading in readings if reading]
    if min(free) - _SWING_FACTOR * (max(free) - min(free)) >= needed:
        return ""
    if last.free_bytes < needed:
        state = f"only {format_size(last.free_bytes)} is free"
    else:
        state = f"what is free is not steady ({format_size(min(free))} to {format_size(max(free))})"
    return f"It needs {format_size(needed)} on {gpu.label} with a margin, and {state}.{_holders(gpu_monitor, gpu)}"


def _holders(gpu_monitor: GpuMonitor, gpu: Gpu) -> str:
    largest_first = sorted((gpu_monitor.processes(gpu) or {}).items(), key=lambda entry: -(entry[1] or 0))
    names = [f"{processes.name_of(pid) or 'unknown'} (PID {pid}, {format_size(size)})" for pid, size in largest_first]
    return f"\nThe GPU is held by {format_list(names)}; `gpumagic ps` in a terminal says more." if names else ""


class _SignOfLife(NamedTuple):
    has_come: bool
    is_computing: bool


def watch(gpu_monitor: GpuMonitor, sizes: Sizes, parent: int) -> None:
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
                if not free_memory_problem(gpu_monitor, sizes):
                    checked(bindings().cuInit(0))
                    ProcessCheckpoint(parent).restore()
                    return


def _ask(parent: int) -> _SignOfLife:
    """The parent answers this signal from Python, which only a main thread that is running can do."""
    before = main_thread_seconds(parent)
    os.kill(parent, signal.SIGURG)
    has_come = _hears(_TIMEOUT_SECONDS)
    return _SignOfLife(has_come, main_thread_seconds(parent) - before > _TIMEOUT_SECONDS / 10)


def _hears(seconds: float) -> bool:
    if not select.select([sys.stdin], [], [], seconds)[0]:
        return False
    if not os.read(sys.stdin.fileno(), 1024):
        sys.exit()
    return True


def main(task: str, needs: str) -> None:
    gpu_monitor, sizes = open_monitor(), json.loads(needs)
    if task == "room":
        print(free_memory_problem(gpu_monitor, sizes))
    elif not sizes.keys() <= {gpu.uuid for gpu in gpu_monitor.gpus() if gpu_monitor.memory(gpu)}:
        sys.exit("it cannot see how full the GPUs are")
    elif task == "watch":
        watch(gpu_monitor, sizes, os.getppid())
    else:
        print("ready")


if __name__ == "__main__":
    main(*sys.argv[1:])
