"""While a process's data is away from the GPU, its `Runtime` has no GPU, so nothing of ours can touch one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from gpumagic._device.protocols import Driver, GpuMonitor, Unavailable
from gpumagic._libraries.protocol import Libraries, Library
from gpumagic._process.runtime import Runtime, Suspension
from gpumagic._records.devices import Gpu


class _Nothing(Libraries):
    """Stands for the GPU monitor, the driver and the libraries. What else they have needs a GPU or a context."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def gpus(self) -> Sequence[Gpu]:
        raise Unavailable(self._reason)

    def memory(self, gpu: Gpu) -> None:
        return None

    def close(self) -> None:
        return

    def contexts(self) -> Mapping[int, Gpu]:
        return {}

    def __call__(self) -> Sequence[Library]:
        return ()


def begin_suspension(runtime: Runtime, suspension: Suspension, reason: str) -> Callable[[], None]:
    """Takes the GPU away from the runtime, and returns the function that gives it back."""
    real = replace(runtime)
    nothing = _Nothing(reason)
    with runtime.tracer_lock:
        runtime.suspension = suspension
    runtime.gpu_monitor, runtime.driver, runtime.libraries = cast(GpuMonitor, nothing), cast(Driver, nothing), nothing

    def end() -> None:
        runtime.gpu_monitor, runtime.driver, runtime.libraries = real.gpu_monitor, real.driver, real.libraries
        runtime.suspension = None

    return end
