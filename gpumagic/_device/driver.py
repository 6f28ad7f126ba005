"""The gateway to the CUDA driver. It never calls cuInit: until the user's code has, there are no contexts."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from threading import Event
from typing import Any
from uuid import UUID

from gpumagic._device import cupti
from gpumagic._device.bindings import bindings, checked, may_be_initialised
from gpumagic._device.checkpoint import ProcessCheckpoint, sync_calls_blocked
from gpumagic._device.host import map_host
from gpumagic._device.protocols import Checkpoint, CudaError, Extent, HostPages, Stack
from gpumagic._records.devices import Gpu

_STACK_ALIGNMENT = 16
_LEGACY_STREAM = 1


def device_of_address(address: int) -> int | None:
    """Asks the driver which device an address is on, for the libraries whose arrays do not say."""
    cuda = bindings()
    if cuda is None:
        return None
    status, ordinal = cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return None if status else int(ordinal)


def hold_memory(ordinal: int, size: int) -> Callable[[], None] | None:
    """Takes GPU memory, and gives the function that frees it, or None without room.

    It is never mapped, so freeing it does not wait for the GPU.
    """
    cuda = bindings()
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    status, handle = cuda.cuMemCreate(size, properties, 0)
    # As a number, since nothing is moved while an unknown object of the bindings is alive.
    return None if status else partial(cuda.cuMemRelease, int(handle))


class _SparingCaptures:
    """Puts this thread in CUDA's relaxed mode. Otherwise even reading a pool's counters spoils any open capture."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._mode = None

    def __enter__(self) -> None:
        cuda = self._cuda
        if cuda:
            _, self._mode = cuda.cuThreadExchangeStreamCaptureMode(
                cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            )

    def __exit__(self, *_: object) -> None:
        if self._mode is not None:
            self._cuda.cuThreadExchangeStreamCaptureMode(self._mode)


class _UseDevice(_SparingCaptures):
    """Makes a device's context current. Going back with cudaSetDevice would create a context on the old device."""

    def __init__(self, cuda: Any, ordinal: int) -> None:
        super().__init__(cuda)
        self._ordinal = ordinal

    def __enter__(self) -> None:
        context = checked(self._cuda.cuDevicePrimaryCtxRetain(self._ordinal))
        answer = self._cuda.cuCtxPushCurrent(context)
        if answer[0]:
            self._cuda.cuDevicePrimaryCtxRelease(self._ordinal)
            checked(answer)
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._cuda.cuCtxPopCurrent()
        self._cuda.cuDevicePrimaryCtxRelease(self._ordinal)


class CudaDriver:
    """`Driver` for real cards."""

    def __init__(self) -> None:
        self._identities: dict[int, Gpu] = {}
        self._threads: dict[int, int] = {}
        self._bindings: Any = None

    @property
    def _cuda(self) -> Any:
        """Gives the bindings, or None until the user's code has initialised CUDA."""
        if self._bindings is None and may_be_initialised():
            self._bindings = bindings()
        return self._bindings

    def contexts(self) -> Mapping[int, Gpu]:
        if self._cuda is None:
            return {}
        status, count = self._cuda.cuDeviceGetCount()
        ordinals = range(0 if status else count)
        contexts = {}
        for ordinal in ordinals:
            is_active = self._cuda.cuDevicePrimaryCtxGetState(ordinal)[-1]
            if is_active:
                contexts[ordinal] = self._identity(ordinal)
        return contexts

    def _identity(self, ordinal: int) -> Gpu:
        if ordinal not in self._identities:
            # Only the second version names a MIG instance. CUDA 13 dropped the first, and the suffix.
            get_uuid = getattr(self._cuda, "cuDeviceGetUuid_v2", self._cuda.cuDeviceGetUuid)
            uuid = UUID(bytes=bytes(checked(get_uuid(ordinal)).bytes))
            padded_name = checked(self._cuda.cuDeviceGetName(128, ordinal))
            name = padded_name.partition(b"\0")[0].decode()
            self._identities[ordinal] = Gpu(None, f"GPU-{uuid}", name, cuda_index=ordinal)
        return self._identities[ordinal]

    def use_device(self, ordinal: int) -> AbstractContextManager[None]:
        return _UseDevice(self._cuda, ordinal)

    def sparing_captures(self) -> AbstractContextManager[None]:
        return _SparingCaptures(self._cuda)

    def free_bytes(self, ordinal: int) -> int:
        with self.use_device(ordinal):
            status, free, _ = self._cuda.cuMemGetInfo()
        return int(checked((status, free)))

    def stack(self, ordinal: int) -> Stack:
        with self.use_device(ordinal):
            limit = checked(self._cuda.cuCtxGetLimit(self._cuda.CUlimit.CU_LIMIT_STACK_SIZE))
        if ordinal not in self._threads:
            read = self._cuda.cuDeviceGetAttribute
            names = self._cuda.CUdevice_attribute
            processors = checked(read(names.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, ordinal))
            threads_each = checked(read(names.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, ordinal))
            self._threads[ordinal] = processors * threads_each
        return Stack(limit, self._threads[ordinal])

    def set_stack_limit(self, ordinal: int, limit: int) -> None:
        with self.use_device(ordinal):
            checked(self._cuda.cuCtxSetLimit(self._cuda.CUlimit.CU_LIMIT_STACK_SIZE, limit))

    def stack_needs(self, ordinal: int, modules: Iterable[int]) -> set[int]:
        cuda = self._cuda
        needs = set()
        local_size = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        with self.use_device(ordinal):
            for module in modules:
                # Drivers before 550 cannot list a module's kernels, and the bindings then raise.
                with suppress(CudaError, RuntimeError):
                    count = checked(cuda.cuModuleGetFunctionCount(module))
                    for function in checked(cuda.cuModuleEnumerateFunctions(count, module)):
                        # Asking about a kernel that is not loaded would load it.
                        if checked(cuda.cuFuncIsLoaded(function)):
                            size = checked(cuda.cuFuncGetAttribute(local_size, function))
                            needs.add(size + -size % _STACK_ALIGNMENT)
        return needs

    def synchronize(self, ordinal: int) -> None:
        with self.use_device(ordinal):
            checked(self._cuda.cuCtxSynchronize())

    def is_capturing(self, ordinal: int, streams: Iterable[int]) -> bool:
        with self.use_device(ordinal):
            answers = [self._cuda.cuStreamIsCapturing(stream) for stream in (_LEGACY_STREAM, *streams)]
        for status, state in answers:
            shows_capture = "CAPTURE" in status.name if status else state
            if shows_capture:
                return True
        return False

    def extents(self, ordinal: int, addresses: Iterable[int]) -> list[Extent]:
        extents = []
        end = 0
        with self.use_device(ordinal):
            for address in sorted(addresses):
                if address >= end:
                    status, base, size = self._cuda.cuMemGetAddressRange(address)
                    if not status:
                        extents.append(Extent(int(base), size))
                        end = int(base) + size
        return extents

    def map_host(self, ordinal: int, sizes: Sequence[int], meanwhile: Callable[[], None]) -> list[HostPages]:
        return map_host(self, ordinal, sizes, meanwhile)

    def copy(self, target: int, source: int, size: int) -> None:
        checked(self._cuda.cuMemcpy(target, source, size))

    def tracing(
        self, allocated: Callable[[int, int], None], freed: Callable[[int], None]
    ) -> AbstractContextManager[None]:
        return cupti.tracing(allocated, freed)

    def checkpoint(self) -> Checkpoint:
        return ProcessCheckpoint(os.getpid())

    def sync_calls_blocked(self, may_end: Event) -> AbstractContextManager[None]:
        return sync_calls_blocked([self.use_device(ordinal) for ordinal in self.contexts()], may_end)
