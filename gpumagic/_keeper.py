"""The helper process of a parked kernel. It takes a task, and the bytes that the kernel needs on each GPU.

It makes sure that the kernel fits again, since a restore that does not fit is final. It also restores a kernel whose
user ran GPU code by mistake, since that call would block for good.
"""

import json
import os
import select
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil

from gpumagic._core.units import format_list, format_size
from gpumagic._device import processes
from gpumagic._device.bindings import initialise
from gpumagic._device.checkpoint import ProcessCheckpoint
from gpumagic._device.parked_registry import ALIVE, ANSWER, STUCK, Sizes, resume_lock
from gpumagic._device.processes import main_thread_seconds
from gpumagic._device.protocols import CudaError, GpuMonitor
from gpumagic._records.devices import DeviceMemory, Gpu
from gpumagic._setup.gpu_monitor import open_monitor

_LEAST_MARGIN = 256 * 2**20
_MARGIN_SHARE = 0.05
_READINGS = 11
_SECONDS_APART = 0.05
# Free memory that moved by some amount while it was watched may move this many times as far during the restore.
_SWING_FACTOR = 4
_SILENT_SECONDS = 1.5
_SECONDS_TO_ANSWER = 1.5
_SECONDS_TO_PREPARE = 0.3


def free_memory_problem(gpu_monitor: GpuMonitor, sizes: Sizes) -> str:
    """Says why the kernel would not fit on its GPUs, or gives nothing if it would."""
    gpus = [gpu for gpu in gpu_monitor.gpus() if gpu.uuid in sizes]
    if len(gpus) < len(sizes):
        return "The driver no longer lists a GPU that this kernel used."
    readings_by_gpu = zip(*_readings(gpu_monitor, gpus), strict=True)
    problems = []
    for gpu, readings in zip(gpus, readings_by_gpu, strict=True):
        problem = _verdict(gpu_monitor, gpu, sizes[gpu.uuid], readings)
        if problem:
            problems.append(problem)
    return "\n".join(problems)


def _readings(gpu_monitor: GpuMonitor, gpus: Sequence[Gpu]) -> Iterator[list[DeviceMemory | None]]:
    for number in range(_READINGS):
        time.sleep(_SECONDS_APART if number else 0)
        yield [gpu_monitor.memory(gpu) for gpu in gpus]


def _verdict(gpu_monitor: GpuMonitor, gpu: Gpu, size: int, readings: Sequence[DeviceMemory | None]) -> str:
    last = readings[-1]
    if last is None or None in readings:
        return f"The driver does not say how much of {gpu.label} is free."
    # A process that filled the GPU must still be let back onto an empty one.
    spare = max(0, last.used_bytes + last.free_bytes - size)
    margin = max(_LEAST_MARGIN, int(size * _MARGIN_SHARE))
    needed = size + min(margin, spare // 2)
    free = [reading.free_bytes for reading in readings if reading]
    swing = max(free) - min(free)
    if min(free) - _SWING_FACTOR * swing >= needed:
        return ""
    if last.free_bytes < needed:
        state = f"only {format_size(last.free_bytes)} is free"
    else:
        state = f"what is free is not steady ({format_size(min(free))} to {format_size(max(free))})"
    return f"It needs {format_size(needed)} on {gpu.label} with a margin, and {state}.{_holders(gpu_monitor, gpu)}"


def _holders(gpu_monitor: GpuMonitor, gpu: Gpu) -> str:
    sizes_by_pid = gpu_monitor.processes(gpu) or {}
    largest_first = sorted(sizes_by_pid.items(), key=lambda entry: -(entry[1] or 0))
    names = []
    for pid, size in largest_first:
        name = processes.notebook_of(pid) or processes.name_of(pid) or "unknown"
        names.append(f"{name} (PID {pid}, {format_size(size)})")
    return f"\nThe GPU is held by {format_list(names)}; `gpumagic ps` in a terminal says more." if names else ""


class _Watch:
    """Listens to the parked process, and restores it once its main thread proves to be stuck."""

    def __init__(self, gpu_monitor: GpuMonitor, sizes: Sizes, stderr: int) -> None:
        self._gpu_monitor = gpu_monitor
        self._sizes = sizes
        self._stderr = stderr
        self._parent = os.getppid()
        self._interrupts: list[int] = []
        # Jupyter and terminals interrupt a whole process group, so this process hears of it too.
        signal.signal(signal.SIGINT, lambda number, _: self._interrupts.append(number))

    def run(self) -> None:
        print("ready", flush=True)
        while os.getppid() == self._parent:
            # With no sign at all, something holds the GIL.
            signs = self._listen(_SILENT_SECONDS, until=STUCK + ALIVE)
            if self._interrupts or ALIVE not in signs:
                has_tried_restoring = self._wait_and_restore()
                if has_tried_restoring:
                    return

    def _wait_and_restore(self) -> bool:
        is_interrupted = bool(self._interrupts)
        has_told = False
        self._interrupts.clear()
        while True:
            before = main_thread_seconds(self._parent)
            # The parent answers this signal from Python, which only a main thread that is running can do.
            os.kill(self._parent, signal.SIGURG)
            if ANSWER in self._listen(_SECONDS_TO_ANSWER, until=ANSWER):
                return False
            # Long host code gives no answer either. It is left to end, unless the user interrupts it twice.
            is_computing = main_thread_seconds(self._parent) - before > _SECONDS_TO_ANSWER / 10
            if is_computing and is_interrupted and not self._interrupts:
                continue
            if is_computing and not is_interrupted:
                return False
            if psutil.Process(self._parent).status() == psutil.STATUS_STOPPED:
                return False
            with resume_lock():
                problem = free_memory_problem(self._gpu_monitor, self._sizes)
                if not problem:
                    self._say("This code uses the GPU, so the parked kernel resumes.")
                    initialise()
                    try:
                        ProcessCheckpoint(self._parent).restore(_announce_restore)
                    except CudaError as error:
                        self._say(f"The driver could not resume it ({error}), so this code stays blocked.")
                    return True
            if not has_told:
                self._say(f"This code uses the GPU, and waits until the parked kernel has room to resume.\n{problem}")
                has_told = True

    def _listen(self, seconds: float, until: bytes) -> bytes:
        """Gives the signs that come within `seconds`, or until one of `until` does. Exits if the pipe is closed."""
        signs = b""
        deadline = time.monotonic() + seconds
        while set(signs).isdisjoint(until):
            seconds_left = max(0, deadline - time.monotonic())
            readable, _, _ = select.select([sys.stdin], [], [], seconds_left)
            if not readable:
                break
            received = os.read(sys.stdin.fileno(), 1024)
            if not received:
                sys.exit()
            signs += received
        return signs

    def _say(self, text: str) -> None:
        with suppress(OSError):
            os.write(self._stderr, f"{text}\n".replace("`", "").encode())


def _announce_restore() -> None:
    """Tells the parent of the restore, and waits a moment.

    The parent needs that to allow calls that wait for the GPU again, as the stuck one may be about to make.
    """
    print("restored", flush=True)
    time.sleep(_SECONDS_TO_PREPARE)


def main(task: str, needs: str, stderr: str = "2") -> None:
    gpu_monitor = open_monitor()
    sizes = json.loads(needs)
    if task == "room":
        print(free_memory_problem(gpu_monitor, sizes))
    elif not sizes.keys() <= {gpu.uuid for gpu in gpu_monitor.gpus() if gpu_monitor.memory(gpu)}:
        sys.exit("it cannot see how full the GPUs are")
    elif task == "watch":
        _Watch(gpu_monitor, sizes, int(stderr)).run()
    else:
        print("ready")


if __name__ == "__main__":
    main(*sys.argv[1:])
