"""The counters of the driver and the pools. Reading them is cheap enough for every cell."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpumagic._core.interrupts import holds_interrupts
from gpumagic._device.protocols import CudaError, Stack, Unavailable
from gpumagic._libraries.readings import Pool
from gpumagic._process.runtime import Runtime
from gpumagic._records.devices import Gpu


@dataclass
class GpuCounters:
    """One GPU. Two readings are equal when this process's memory looks the same."""

    gpu: Gpu
    process_bytes: int | None
    pools: Sequence[Pool] = ()
    stack: Stack | None = None
    offloaded_count: int = 0  # of its allocations that are in host RAM
    fault: str = ""  # the name of a sticky CUDA error
    processes: Mapping[int, int | None] | None = field(default=None, compare=False)
    last_error: str = field(default="", compare=False)  # why NVML gave no figure, where that is a fault

    def note_error(self, error: CudaError) -> None:
        if error.is_fatal:
            self.fault = str(error)
        else:
            self.last_error = self.last_error or f"CUDA answered {error}"

    @property
    def live_bytes(self) -> int:
        return sum(pool.live_bytes for pool in self.pools)

    @property
    def spilled_bytes(self) -> int:
        return sum(pool.spilled_bytes for pool in self.pools)

    @property
    def needed_bytes(self) -> int:
        """Gives what counts for a peak: the live bytes on the GPU, and those that have spilled."""
        return self.live_bytes + self.spilled_bytes

    @property
    def pooled_bytes(self) -> int:
        """Gives what the pools hold of the driver's figure, which leaves out managed memory."""
        return sum(pool.reserved_bytes for pool in self.pools if not pool.managed)


@dataclass
class ProcessCounters:
    """The counters of every GPU that this process uses."""

    gpus: Sequence[GpuCounters]
    no_gpu_reason: str = ""

    @property
    def allocation_count(self) -> int:
        return sum(pool.allocation_count or 0 for gpu_counters in self.gpus for pool in gpu_counters.pools)

    def of(self, gpu: Gpu) -> GpuCounters | None:
        return next((gpu_counters for gpu_counters in self.gpus if gpu_counters.gpu.uuid == gpu.uuid), None)


def read_pools(runtime: Runtime, ordinal: int) -> list[Pool]:
    with runtime.driver.use_device(ordinal):
        return [pool for library in runtime.libraries() for pool in library.pools(ordinal)]


@holds_interrupts
def read_counters(runtime: Runtime, *, with_stack: bool = True) -> ProcessCounters:
    """Reads the counters of each GPU that this process uses."""
    cards: Sequence[Gpu] = ()
    reason = ""
    try:
        cards = runtime.gpu_monitor.gpus()
    except Unavailable as error:
        unsupported = (library.unsupported_reason for library in runtime.libraries())
        reason = next(filter(None, unsupported), str(error))
    # With no cards and no library there is nothing to find, and loading the driver's bindings takes time.
    contexts = runtime.driver.contexts() if cards or runtime.libraries() else {}
    if not contexts:
        # Code that makes contexts of its own, as PyCUDA does, shows only in the process list.
        counters = [_from_outside(runtime, gpu) for gpu in cards]
        counters = [gpu_counters for gpu_counters in counters if os.getpid() in (gpu_counters.processes or ())]
        return ProcessCounters(counters, "" if counters else reason)
    counters = []
    for ordinal, identity in contexts.items():
        # CUDA spells a MIG instance's UUID with the prefix of a whole card's.
        card = next((gpu for gpu in cards if gpu.uuid[4:] == identity.uuid[4:]), identity)
        gpu_counters = _from_outside(runtime, replace(card, cuda_index=ordinal))
        gpu_counters.last_error = gpu_counters.last_error or reason
        if with_stack:
            gpu_counters.offloaded_count = sum(host.ordinal == ordinal for host in runtime.offloaded.values())
            try:
                gpu_counters.stack = runtime.driver.stack(ordinal)
                runtime.note_stack_limit(ordinal, gpu_counters.stack.limit)
            except CudaError as error:
                gpu_counters.note_error(error)
        try:
            gpu_counters.pools = read_pools(runtime, ordinal)
        except CudaError as error:
            gpu_counters.note_error(error)
        except RuntimeError:
            # An async pool is the driver's, and stops answering after a sticky error.
            if not gpu_counters.fault:
                raise
        counters.append(gpu_counters)
    counters.sort(key=lambda gpu_counters: (gpu_counters.gpu.index or 0, gpu_counters.gpu.mig_index or 0))
    return ProcessCounters(counters)


def read_counters_in_background(runtime: Runtime, last: ProcessCounters | None = None) -> ProcessCounters:
    """Reads the counters from a thread that runs beside the cell. Raises `Unavailable` while that is not safe.

    Given a `last` reading whose figures from the driver still hold, it reads only the pools.
    """
    if runtime.tracing_natively:
        raise Unavailable("native allocations are being traced")
    with runtime.exclusive:
        if last is None:
            return read_counters(runtime, with_stack=False)
        counters = []
        for gpu_counters in last.gpus:
            ordinal = gpu_counters.gpu.cuda_index
            if ordinal is not None:
                counters.append(replace(gpu_counters, pools=read_pools(runtime, ordinal)))
        return ProcessCounters(counters)


def _from_outside(runtime: Runtime, gpu: Gpu) -> GpuCounters:
    processes = runtime.gpu_monitor.processes(gpu)
    process_bytes = (processes or {}).get(os.getpid())
    return GpuCounters(gpu, process_bytes, processes=processes, last_error=runtime.gpu_monitor.last_error(gpu))
