"""The figures that the widget shows while a cell runs."""

from dataclasses import dataclass

from gpumagic._records.devices import DeviceMemory, Gpu


@dataclass(frozen=True)
class Level:
    gpu: Gpu
    memory: DeviceMemory | None
    process_bytes: int | None
    live_bytes: int
    cache_bytes: int


@dataclass(frozen=True)
class Levels:
    gpus: tuple[Level, ...]
    no_gpu_reason: str = ""
