"""The view from outside, for code that must never load the CUDA driver or an array library."""

from gpumagic import _simulator
from gpumagic._device.nvml import Nvml
from gpumagic._device.protocols import GpuMonitor
from gpumagic._device.timeouts import TimeoutThread


def open_monitor(*, bounded: bool = False) -> GpuMonitor:
    """Opens the real or the simulated monitor.

    `bounded` is for a caller that has no thread of its own to lose to a hanging driver.
    """
    folder = _simulator.folder()
    if folder:
        from gpumagic._simulator.gpu_monitor import SimulatedMonitor

        return SimulatedMonitor(folder)
    return Nvml(TimeoutThread() if bounded else None)
