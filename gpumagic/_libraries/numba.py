"""Numba: its device arrays, and the frees that it queues. It has no pool, but is read as one."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from traceback import walk_tb
from typing import Any

from gpumagic._device.driver import device_of_address
from gpumagic._libraries.counters import CounterPeakWatch, Counters
from gpumagic._libraries.protocol import (
    UNPOOLED_MANAGED,
    Detail,
    FailedAllocation,
    Findings,
    Layout,
    Library,
    Locator,
    Pool,
    Span,
    Watch,
)

_OUT_OF_MEMORY = 2


def _number(pointer: Any) -> int:
    """Numba has kept addresses as ctypes values and as the bindings' own."""
    return int(getattr(pointer, "value", pointer) or 0)


class Adapter(Library):
    """The `Library` for Numba."""

    name = "Numba"
    copy_method = ".copy_to_device()"
    packages = ("numba", "numba_cuda", "llvmlite")

    def __init__(self, cuda: Any) -> None:
        self._driver, self._arrays = cuda.cudadrv.driver, cuda.cudadrv.devicearray
        # Numba's simulator has no such class, and no GPU memory.
        self.array_types = (self._arrays.DeviceNDArrayBase,) if hasattr(self._arrays, "DeviceNDArrayBase") else ()

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        spans = []
        for array in arrays:
            fields = object.__getattribute__(array, "__dict__")
            if issubclass(type(array), self._arrays.MappedNDArray) or not (size := fields.get("alloc_size")):
                continue
            # After cuda.close() the pointer is a dead proxy.
            with suppress(ReferenceError):
                address = _number(fields["gpu_data"].device_ctypes_pointer)
                if (ordinal := device_of_address(address)) is not None:
                    pool = UNPOOLED_MANAGED if issubclass(type(array), self._arrays.ManagedNDArray) else None
                    spans.append(Span(array, ordinal, address, size, size, pool))
        return Findings(spans, [])

    def describe(self, array: Any) -> str:
        fields = object.__getattribute__(array, "__dict__")
        return f"numba {fields['dtype']} {fields['shape']}"

    def _manager(self, ordinal: int) -> Any:
        """None before Numba has used the device, or where a plugin such as RMM allocates for it."""
        # Reading an attribute that the driver object lacks would initialise CUDA.
        device = vars(self._driver.driver).get("devices", {}).get(ordinal) if self.array_types else None
        manager = getattr(device and device.primary_context, "memory_manager", None)
        return manager if type(manager).__name__ == "NumbaCUDAMemoryManager" else None

    def pools(self, ordinal: int) -> Sequence[Pool]:
        if (manager := self._manager(ordinal)) is None:
            return ()
        live = [one for one in list(manager.allocations.values()) if type(one) is self._driver.AutoFreePointer]
        size, queue = sum(one.size for one in live), manager.deallocations
        queued = sum(int(size) for free, _, size in list(queue._cons) if "Host" not in free.__name__)
        layout = Layout([_number(one.device_pointer) for one in live], [one.size for one in live], ())
        return [Pool(self.name, self.name, ordinal, size + queued, size, queue.clear, lambda: layout)]

    def has_used_gpu(self) -> bool:
        devices = vars(self._driver.driver).get("devices", {}) if self.array_types else {}
        return any(device.primary_context for device in devices.values())

    def _counters(self, ordinal: int) -> Counters:
        return Counters(allocations=0 if self._manager(ordinal) is None else None)

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch:
        return CounterPeakWatch(self._counters, ordinals)

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        if type(error).__name__ != "CudaAPIError" or vars(error).get("code") != _OUT_OF_MEMORY:
            return None
        # The message gives no size.
        frames = [frame for frame, _ in walk_tb(error.__traceback__) if frame.f_code.co_name == "memalloc"]
        return FailedAllocation(self.name, frames[-1].f_locals.get("size") if frames else None)
