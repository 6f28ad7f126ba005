"""The simulated GPU as any process sees it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from gpumagic._device.protocols import GpuMonitor
from gpumagic._records.devices import DeviceMemory, Gpu, GpuStats

GPU = Gpu(0, "GPU-00000000-0000-0000-0000-000000000000", "Demo card", simulated=True)
TOTAL_BYTES = 4 * 2**30
_IDLE_AFTER_SECONDS = 2


class SimulatedMonitor(GpuMonitor):
    lists_local_pids = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def gpus(self) -> Sequence[Gpu]:
        return [GPU]

    def processes(self, gpu: Gpu) -> Mapping[int, int]:
        sizes = {}
        for file in self._folder.glob("*.bytes"):
            with suppress(OSError, ValueError, psutil.Error):
                if psutil.Process(int(file.stem)).status() != psutil.STATUS_ZOMBIE:
                    sizes[int(file.stem)] = int(file.read_text())
        return {pid: size for pid, size in sizes.items() if size}

    def memory(self, gpu: Gpu) -> DeviceMemory:
        used = sum(self.processes(gpu).values())
        return DeviceMemory(TOTAL_BYTES, used, TOTAL_BYTES - used)

    def vitals(self, gpu: Gpu) -> GpuStats:
        """Makes up the card's figures. It counts as busy just after any process has allocated or freed."""
        load = 0.0
        with suppress(OSError):
            idle_seconds = time.time() - self._folder.stat().st_mtime
            load = min(1.0, max(0.0, 1 - idle_seconds / _IDLE_AFTER_SECONDS))
        return GpuStats(round(100 * load), round(35 + 25 * load), 20 + 130 * load, 150)

    def driver_version(self) -> str:
        return "simulated"
