"""The one `Runtime` of this process."""

from functools import cache

from gpumagic import _simulator
from gpumagic._device.driver import CudaDriver
from gpumagic._libraries.imported import ImportedLibraries
from gpumagic._process.runtime import Runtime
from gpumagic._setup.gpu_monitor import open_monitor


@cache
def this_runtime() -> Runtime:
    if _simulator.folder():
        from gpumagic._simulator.driver import this_driver
        from gpumagic._simulator.library import SimulatedLibraries

        return Runtime(open_monitor(), this_driver(), SimulatedLibraries())
    return Runtime(open_monitor(bounded=True), CudaDriver(), ImportedLibraries())
