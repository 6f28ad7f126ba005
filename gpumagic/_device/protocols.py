"""The two views of a device: from outside any process, and from inside this one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from threading import Event
from typing import NamedTuple, Protocol

from gpumagic._core.errors import GpuMagicError
from gpumagic._records.devices import DeviceMemory, Gpu, GpuStats

DEFAULT_STACK_LIMIT = 1024
_FATAL_ERRORS = {
    *("ASSERT", "CONTAINED", "ECC_UNCORRECTABLE", "EXTERNAL_DEVICE", "HARDWARE_STACK_ERROR", "ILLEGAL_ADDRESS"),
    *("ILLEGAL_INSTRUCTION", "INVALID_ADDRESS_SPACE", "INVALID_PC", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"),
    *("MISALIGNED_ADDRESS", "MPS_CLIENT_TERMINATED", "NVLINK_UNCORRECTABLE", "TENSOR_MEMORY_LEAK"),
}


class Problem(NamedTuple):
    """Why the driver gives no figure, and what to do about it."""

    finding: str
    remedy: str = ""

    def __str__(self) -> str:
        return "; ".join(filter(None, self))


NO_ANSWER = Problem("the NVIDIA driver does not answer", "see whether `nvidia-smi` does")


class Unavailable(GpuMagicError):
    """There are no GPU figures here."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        self.problem = Problem(finding, remedy)
        super().__init__(str(self.problem))


class CudaError(GpuMagicError):
    """A driver call failed. The message is the error's name."""

    @property
    def is_fatal(self) -> bool:
        """Says whether CUDA documents this error as one after which the process can never use it again."""
        return str(self).removeprefix("CUDA_ERROR_") in _FATAL_ERRORS


class GpuMonitor(Protocol):
    """What nvidia-smi shows. Reading it never initialises CUDA, and each figure can be missing alone."""

    lists_local_pids: bool  # False where the PIDs may be those of a container's host

    def gpus(self) -> Sequence[Gpu]:
        """Lists every card, with MIG instances in place of their parent. Raises `Unavailable`."""

    def memory(self, gpu: Gpu) -> DeviceMemory | None: ...

    def processes(self, gpu: Gpu) -> Mapping[int, int | None] | None:
        """Gives the bytes by PID, for the processes that compute on this GPU."""

    def vitals(self, gpu: Gpu) -> GpuStats: ...

    def driver_version(self) -> str | None: ...

    def last_error(self, gpu: Gpu) -> str:
        """Says why the last reading of memory or processes failed, unless the platform simply has no such figure."""
        return ""

    def close(self) -> None:
        """Ends any thread. A later question starts it again."""
        return


class Extent(NamedTuple):
    """A range of device memory."""

    address: int
    size: int


class HostPages(Protocol):
    """Host RAM that the GPU can use. It goes back to the system when this is dropped."""

    address: int  # for the GPU
    host_address: int

    def contents(self) -> memoryview: ...

    def keep_only(self, extents: Sequence[Extent]) -> list["HostPages"]:
        """Returns all but some whole pages to the system, and gives what now stands for each of those ranges.

        They keep their addresses, but for a moment the GPU cannot use them.
        """
        return [self] * len(extents)


class Stack(NamedTuple):
    """The driver reserves the limit once for every thread that can be resident."""

    limit: int
    threads: int

    def reserved_above(self, limit: int = DEFAULT_STACK_LIMIT) -> int:
        return max(0, self.limit - limit) * self.threads


class Checkpoint(Protocol):
    """Moves all of a process's GPU state to host RAM and back. Meanwhile its CUDA and NVML calls block."""

    def obstacle(self) -> str:
        """Says why it cannot be done here, or nothing."""

    def take(self) -> None:
        """Moves the state to host RAM. Raises `CudaError`, after which the process can be in any state."""

    def is_taken(self) -> bool:
        """Says whether the checkpoint may have been taken. It is False only if the process is known to be running."""

    def is_only_locked(self) -> bool:
        """Says whether the data is on the GPU, but calls still block."""

    def restore(self) -> None:
        """Moves the state back to the GPU.

        It raises `CudaError`. For want of room that is final, so make sure of room first.
        """


class Driver(Protocol):
    """This process's CUDA contexts, by CUDA's own device numbers. It never creates one."""

    def contexts(self) -> Mapping[int, Gpu]:
        """Gives the devices that have a context, without nvidia-smi's numbers."""

    def use_device(self, ordinal: int) -> AbstractContextManager[None]:
        """Makes a device's context current for this thread, for a moment. Calls made meanwhile spoil no capture."""

    def sparing_captures(self) -> AbstractContextManager[None]:
        """Keeps this thread's calls from spoiling a graph capture, for the length of a block.

        That includes the freeing of another thread's array.
        """

    def free_bytes(self, ordinal: int) -> int:
        """Says how much is free on the whole device. It is quicker to read than any figure of `GpuMonitor`."""

    def stack(self, ordinal: int) -> Stack:
        """Reads the context's stack limit. Raises `CudaError` once the context has had a sticky error."""

    def set_stack_limit(self, ordinal: int, limit: int) -> None: ...

    def stack_needs(self, ordinal: int, modules: Iterable[int]) -> set[int]:
        """Gives the stack limits that launching the loaded kernels of these modules would set."""

    def synchronize(self, ordinal: int) -> None:
        """Waits for the device's work. It spoils any graph capture that is open, and then raises `CudaError`."""

    def is_capturing(self, ordinal: int, streams: Iterable[int]) -> bool:
        """Says whether a graph is being captured on one of these streams, or on any that blocks the default one."""

    def extents(self, ordinal: int, addresses: Iterable[int]) -> list[Extent]:
        """Lists the driver's allocations that contain these addresses, in order."""

    def map_host(self, ordinal: int, sizes: Sequence[int], meanwhile: Callable[[], None]) -> list[HostPages]:
        """Maps host RAM of each size for the GPU to use. `meanwhile` is called now and then, and may raise."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Copies between any two kinds of memory, with a device current. It may return before the copy is done."""

    def tracing(
        self, allocated: Callable[[int, int], None], freed: Callable[[int], None]
    ) -> AbstractContextManager[None]:
        """Calls back for each allocation (address, size) and free within the block. Raises `Unavailable`."""

    def checkpoint(self) -> Checkpoint: ...

    def sync_calls_blocked(self, may_end: Event) -> AbstractContextManager[None]:
        """Makes the calls that wait for the GPU fail, until the block ends or `may_end` is set.

        They would crash a checkpointed process.
        """
