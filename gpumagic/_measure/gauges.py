"""The counters of the driver and the pools. Reading them is cheap enough for every cell."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpumagic._device.protocols import CudaError, Stack, Unavailable
from gpumagic._interrupts import holds_interrupts
from gpumagic._libraries.protocol import Pool
from gpumagic._measure.machine import Machine
from gpumagic._records.devices import Gpu


@dataclass
class Gauge:
    """One GPU. Two readings are equal when this process's memory looks the same."""

    gpu: Gpu
    process_bytes: int | None
    pools: Sequence[Pool] = ()
    stack: Stack | None = None
    fault: str = ""  # the name of a sticky CUDA error
    processes: Mapping[int, int | None] | None = field(default=None, compare=False)
    trouble: str = field(default="", compare=False)  # why NVML gave no figure, where that is a fault

    def note_error(self, error: CudaError) -> None:
        if error.is_fatal:
            self.fault = str(error)
        else:
            self.trouble = self.trouble or f"CUDA answered {error}"

    @property
    def live_bytes(self) -> int:
        return sum(pool.live_bytes for pool in self.pools)

    @property
    def pooled_bytes(self) -> int:
        """What the pools hold of the driver's figure, which leaves out managed memory."""
        return sum(pool.reserved_bytes for pool in self.pools if not pool.managed)


@dataclass
class Gauges:
    gpus: Sequence[Gauge]
    no_gpu_reason: str = ""

    @property
    def turnover(self) -> int:
        return sum(pool.turnover or 0 for gauge in self.gpus for pool in gauge.pools)

    def of(self, gpu: Gpu) -> Gauge | None:
        return next((gauge for gauge in self.gpus if gauge.gpu.uuid == gpu.uuid), None)


def read_pools(machine: Machine, ordinal: int) -> list[Pool]:
    with machine.driver.entered(ordinal):
        return [pool for library in machine.libraries() for pool in library.pools(ordinal)]


@holds_interrupts
def read_gauges(machine: Machine, *, with_stack: bool = True) -> Gauges:
    """A gauge for each GPU that this process uses."""
    cards: Sequence[Gpu] = ()
    reason = ""
    try:
        cards = machine.sensors.gpus()
    except Unavailable as error:
        reason = str(error)
    # With no cards and no library there is nothing to find, and loading the driver's bindings takes time.
    contexts = machine.driver.contexts() if cards or machine.libraries() else {}
    if not contexts:
        # Code that makes contexts of its own, as PyCUDA does, shows only in the process list.
        gauges = [_from_outside(machine, gpu) for gpu in cards]
        gauges = [gauge for gauge in gauges if os.getpid() in (gauge.processes or ())]
        return Gauges(gauges, "" if gauges else reason)
    gauges = []
    for ordinal, identity in contexts.items():
        # CUDA spells a MIG instance's UUID with the prefix of a whole card's.
        card = next((gpu for gpu in cards if gpu.uuid[4:] == identity.uuid[4:]), identity)
        gauge = _from_outside(machine, replace(card, cuda_index=ordinal))
        gauge.trouble = gauge.trouble or reason
        if with_stack:
            try:
                gauge.stack = machine.driver.stack(ordinal)
                machine.note_stack_limit(ordinal, gauge.stack.limit)
            except CudaError as error:
                gauge.note_error(error)
        try:
            gauge.pools = read_pools(machine, ordinal)
        except CudaError as error:
            gauge.note_error(error)
        except RuntimeError:
            # An async pool is the driver's, and stops answering after a sticky error.
            if not gauge.fault:
                raise
        gauges.append(gauge)
    return Gauges(sorted(gauges, key=lambda gauge: (gauge.gpu.index or 0, gauge.gpu.mig_index or 0)))


def read_gauges_aside(machine: Machine) -> Gauges:
    """For a thread that runs beside the cell. Raises `Unavailable` while that is not safe."""
    if machine.tracing_natively:
        raise Unavailable("native allocations are being traced")
    with machine.exclusive:
        return read_gauges(machine, with_stack=False)


def _from_outside(machine: Machine, gpu: Gpu) -> Gauge:
    processes = machine.sensors.processes(gpu)
    return Gauge(gpu, (processes or {}).get(os.getpid()), processes=processes, trouble=machine.sensors.trouble(gpu))
