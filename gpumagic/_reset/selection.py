"""Finds the GPU that the user means."""

import re
from collections.abc import Sequence
from contextlib import suppress

from gpumagic._device.protocols import Unavailable
from gpumagic._errors import BadArgument
from gpumagic._records.devices import Gpu
from gpumagic._snapshot.counters import read_counters
from gpumagic._snapshot.machine import Machine


def _matching(gpus: Sequence[Gpu], text: str) -> list[Gpu]:
    if number := re.fullmatch(r"(gpu|cuda)?[ :]?(\d{1,4})", text):
        by_cuda = number[1] == "cuda"
        return [gpu for gpu in gpus if (gpu.cuda_index if by_cuda else gpu.index) == int(number[2])]
    found = [gpu for gpu in gpus if text and any(gpu.uuid.lower()[at:].startswith(text) for at in (0, 4))]
    if len(found) > 1:
        raise BadArgument(f"{text!r} begins the UUID of {len(found)} GPUs; give more of it")
    return found


def select_gpus(machine: Machine, device: int | str) -> set[str]:
    """The UUIDs for nvidia-smi's number, cuda:N, or the start of a UUID."""
    gpus = {gpu_counters.gpu.uuid: gpu_counters.gpu for gpu_counters in read_counters(machine).gpus}
    with suppress(Unavailable):
        gpus = {gpu.uuid: gpu for gpu in machine.sensors.gpus()} | gpus
    if found := _matching(list(gpus.values()), str(device).strip().lower()):
        return {gpu.uuid for gpu in found}
    known = ", ".join(gpu.label for gpu in gpus.values()) or "no GPU"
    in_use = " that this process uses" if str(device).lower().startswith("cuda") else ""
    raise BadArgument(f"{str(device)!r} is not a GPU{in_use}; this machine has {known}")
