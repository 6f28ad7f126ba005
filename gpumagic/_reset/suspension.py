"""While a process's data is away from the GPU, its `Machine` has no GPU, so nothing of ours can touch one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from gpumagic._device.protocols import Driver, Sensors, Unavailable
from gpumagic._libraries.protocol import Libraries, Library
from gpumagic._records.devices import Gpu
from gpumagic._snapshot.machine import Machine, Suspension


class _Nothing(Libraries):
    """Stands for the sensors, the driver and the libraries. What else they have needs a GPU or a context."""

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


def begin_suspension(machine: Machine, suspension: Suspension, reason: str) -> Callable[[], None]:
    """Returns what ends it."""
    real, nothing = replace(machine), _Nothing(reason)
    machine.sensors, machine.driver, machine.libraries = cast(Sensors, nothing), cast(Driver, nothing), nothing
    machine.suspension = suspension

    def end() -> None:
        machine.sensors, machine.driver, machine.libraries = real.sensors, real.driver, real.libraries
        machine.suspension = None

    return end
