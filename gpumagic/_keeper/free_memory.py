"""Makes sure that a parked process fits on its GPUs again, since a restore that does not fit is final."""

import time
from collections.abc import Iterator, Sequence

from gpumagic._device import processes
from gpumagic._device.parked_registry import Sizes
from gpumagic._device.protocols import Sensors
from gpumagic._records.devices import DeviceMemory, Gpu
from gpumagic._units import format_list, format_size

_LEAST_MARGIN, _MARGIN_SHARE = 256 * 2**20, 0.05
_READINGS, _SECONDS_APART = 11, 0.05
# Free memory that moved by some amount while it was watched may move this many times as far during the restore.
_SWING_FACTOR = 4


def free_memory_problem(sensors: Sensors, sizes: Sizes) -> str:
    """What is wrong, or nothing."""
    gpus = [gpu for gpu in sensors.gpus() if gpu.uuid in sizes]
    if len(gpus) < len(sizes):
        return "The driver no longer lists a GPU that this kernel used."
    by_gpu = zip(gpus, zip(*_readings(sensors, gpus), strict=True), strict=True)
    return "\n".join(filter(None, (_verdict(sensors, gpu, sizes[gpu.uuid], readings) for gpu, readings in by_gpu)))


def _readings(sensors: Sensors, gpus: Sequence[Gpu]) -> Iterator[list[DeviceMemory | None]]:
    for number in range(_READINGS):
        time.sleep(_SECONDS_APART if number else 0)
        yield [sensors.memory(gpu) for gpu in gpus]


def _verdict(sensors: Sensors, gpu: Gpu, size: int, readings: Sequence[DeviceMemory | None]) -> str:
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
    return f"It needs {format_size(needed)} on {gpu.label} with a margin, and {state}.{_holders(sensors, gpu)}"


def _holders(sensors: Sensors, gpu: Gpu) -> str:
    largest_first = sorted((sensors.processes(gpu) or {}).items(), key=lambda entry: -(entry[1] or 0))
    names = [f"{processes.name_of(pid) or 'unknown'} (PID {pid}, {format_size(size)})" for pid, size in largest_first]
    return f"\nThe GPU is held by {format_list(names)}; `gpumagic ps` in a terminal says more." if names else ""
