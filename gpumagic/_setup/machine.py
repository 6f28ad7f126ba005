"""The one `Machine` of this process."""

from functools import cache

from gpumagic import _simulator
from gpumagic._device.driver import CudaDriver
from gpumagic._libraries.imported import ImportedLibraries
from gpumagic._setup.sensors import open_sensors
from gpumagic._snapshot.machine import Machine


@cache
def this_machine() -> Machine:
    if _simulator.folder():
        from gpumagic._simulator.driver import this_driver
        from gpumagic._simulator.library import SimulatedLibraries

        return Machine(open_sensors(), this_driver(), SimulatedLibraries())
    return Machine(open_sensors(bounded=True), CudaDriver(), ImportedLibraries())
