"""Numba: its device arrays, and the frees that it queues. It has no pool, but is read as one."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from traceback import walk_tb
from typing import Any

from gpumagic._core.patching import around_calls
from gpumagic._device.driver import device_of_address
from gpumagic._device.protocols import Extent
from gpumagic._heap.objects import all_instances
from gpumagic._libraries.moving import Reader, Rescuer, strided_extent, values_of
from gpumagic._libraries.protocol import CudaObjects, Finder, Library, Naming
from gpumagic._libraries.readings import UNPOOLED_MANAGED, FailedAllocation, Findings, Layout, Pool, Span
from gpumagic._libraries.watching import Activity, CounterPeakWatch, Counters, Detail, Locator, Watch

_OUT_OF_MEMORY = 2


def _number(pointer: Any) -> int:
    """Gives an address as an integer. Numba has kept addresses as ctypes values and as the bindings' own."""
    return int(getattr(pointer, "value", pointer) or 0)


def _live_pointers(driver: Any, manager: Any) -> list[Any]:
    return [pointer for pointer in list(manager.allocations.values()) if type(pointer) is driver.AutoFreePointer]


class _AllocationWatch(Watch):
    """Follows Numba's live bytes by adding them up after each allocation that could make a new peak."""

    def __init__(self, driver: Any, manager_of: Callable[[int], Any], ordinals: Collection[int]) -> None:
        self._driver = driver
        self._manager_of = manager_of
        # All by the id of a device's memory manager.
        managers = filter(None, map(manager_of, ordinals))
        self._starts = Counter({id(manager): self._level(manager) for manager in managers})
        self._most_levels = self._starts.copy()
        self._peaks = Counter[int]()
        self._hooks = ExitStack()
        self._hooks.enter_context(around_calls(driver.NumbaCUDAMemoryManager, "memalloc", self._note))

    def _level(self, manager: Any) -> int:
        return sum(pointer.size for pointer in _live_pointers(self._driver, manager))

    @contextmanager
    def _note(self, manager: Any, size: int) -> Iterator[None]:
        yield
        key = id(manager)
        self._most_levels[key] += size
        if self._most_levels[key] > self._peaks[key]:
            self._most_levels[key] = self._level(manager)
            self._peaks[key] = max(self._peaks[key], self._most_levels[key])

    def stop(self, ordinals: Collection[int]) -> Mapping[int, Activity]:
        self._hooks.close()
        activities = {}
        for ordinal in ordinals:
            manager = self._manager_of(ordinal)
            key = id(manager)
            if manager and (key in self._peaks or self._level(manager) != self._starts[key]):
                rise = max(0, self._peaks[key] - self._starts[key])
                activities[ordinal] = Activity(rise, exact=True, allocated=key in self._peaks)
        return activities


class _NumbaRescuer(Rescuer):
    """Lets `copy_to_host` give an array's values from its copy."""

    def __init__(self, arrays: Any) -> None:
        self._array_type = arrays.DeviceNDArrayBase

    def arrays(self) -> list[Any]:
        return all_instances([self._array_type])

    def extent_of(self, span: Span) -> Extent:
        fields = object.__getattribute__(span.array, "__dict__")
        return strided_extent(span.address, fields["shape"], fields["strides"], fields["dtype"].itemsize)

    def rescue(self, read: Reader) -> None:
        def copy_to_host(array: Any, ary: Any = None, stream: object = 0) -> Any:
            address = _number(array.device_ctypes_pointer)
            values = values_of(sys.modules["numpy"], read, address, array.shape, array.strides, array.dtype)
            if ary is None:
                return values.copy("K")
            ary[...] = values
            return ary

        self._array_type.copy_to_host = copy_to_host


class _Naming(Naming):
    copy_method = ".copy_to_device()"


class _CudaObjects(CudaObjects):
    def captured_arrays(self, find: Finder) -> list[Any]:
        codegen = sys.modules.get("numba.cuda.codegen")
        libraries = find([codegen.CUDACodeLibrary]) if codegen else ()
        return [array for library in libraries for array in vars(library).get("referenced_objects", {}).values()]


class Adapter(Library):
    """The `Library` for Numba."""

    name = "Numba"
    packages = ("numba", "numba_cuda", "llvmlite")
    pool_packages = ("numba",)
    naming = _Naming()
    cuda_objects = _CudaObjects()

    def __init__(self, cuda: Any) -> None:
        self._driver = cuda.cudadrv.driver
        self._arrays = cuda.cudadrv.devicearray
        # Numba's simulator has no such class, and no GPU memory.
        self.array_types = (self._arrays.DeviceNDArrayBase,) if hasattr(self._arrays, "DeviceNDArrayBase") else ()

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        spans = []
        for array in arrays:
            fields = object.__getattribute__(array, "__dict__")
            # One whose allocation failed has a size, but no memory.
            size = fields.get("alloc_size") if "gpu_data" in fields else 0
            if issubclass(type(array), self._arrays.MappedNDArray) or not size:
                continue
            # After cuda.close() the pointer is a dead proxy.
            with suppress(ReferenceError):
                address = _number(fields["gpu_data"].device_ctypes_pointer)
                ordinal = device_of_address(address)
                if ordinal is not None:
                    pool = UNPOOLED_MANAGED if issubclass(type(array), self._arrays.ManagedNDArray) else None
                    spans.append(Span(array, ordinal, address, size, size, pool))
        return Findings(spans, [])

    def describe(self, array: Any) -> str:
        fields = object.__getattribute__(array, "__dict__")
        return f"numba {fields['dtype']} {fields['shape']}"

    def _manager(self, ordinal: int) -> Any:
        """Gives Numba's own memory manager for a device.

        It is None before Numba has used the device, or where a plugin such as RMM allocates for it.
        """
        if not self.array_types:
            return None
        # Reading an attribute that the driver object lacks would initialise CUDA.
        device = vars(self._driver.driver).get("devices", {}).get(ordinal)
        context = device.primary_context if device else None
        manager = getattr(context, "memory_manager", None)
        return manager if type(manager).__name__ == "NumbaCUDAMemoryManager" else None

    def pools(self, ordinal: int) -> Sequence[Pool]:
        manager = self._manager(ordinal)
        if manager is None:
            return ()
        live = _live_pointers(self._driver, manager)
        live_bytes = sum(pointer.size for pointer in live)
        queue = manager.deallocations
        queued = sum(int(size) for free, _, size in list(queue._cons) if "Host" not in free.__name__)
        addresses = [_number(pointer.device_pointer) for pointer in live]
        sizes = [pointer.size for pointer in live]
        layout = Layout(addresses, sizes, ())
        return [Pool(self.name, self.name, ordinal, live_bytes + queued, live_bytes, queue.clear, lambda: layout)]

    def has_used_gpu(self) -> bool:
        devices = vars(self._driver.driver).get("devices", {}) if self.array_types else {}
        return any(device.primary_context for device in devices.values())

    def _counters(self, ordinal: int) -> Counters:
        return Counters(allocations=0 if self._manager(ordinal) is None else None)

    def watch(self, ordinals: Collection[int], detail: Detail, locate: Locator | None) -> Watch:
        if detail is Detail.CHEAP or not self.array_types:
            return CounterPeakWatch(self._counters, ordinals)
        return _AllocationWatch(self._driver, self._manager, ordinals)

    def rescuer(self) -> Rescuer | None:
        return _NumbaRescuer(self._arrays) if self.has_used_gpu() else None

    def failed_allocation(self, error: BaseException) -> FailedAllocation | None:
        if type(error).__name__ != "CudaAPIError" or vars(error).get("code") != _OUT_OF_MEMORY:
            return None
        # The message gives no size.
        frames = [frame for frame, _ in walk_tb(error.__traceback__) if frame.f_code.co_name == "memalloc"]
        size = frames[-1].f_locals.get("size") if frames else None
        return FailedAllocation(self.name, size)
