"""The driver's checkpoint calls."""

import platform
import sys
from collections.abc import Callable

from gpumagic._device.bindings import bindings, checked
from gpumagic._device.mappings import read_mappings
from gpumagic._device.protocols import CudaError

_FIRST_CUDA_VERSION = 12080  # which came with driver 570
_SHARED_WITH_OTHERS = ("/dev/shm/cuda.shm.", "/dev/shm/nccl-")
_LOCK_TIMEOUT_MS = 10_000


class ProcessCheckpoint:
    """`Checkpoint` for real cards. Another process than the target can restore it, after cuInit."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cuda = bindings()

    def obstacle(self) -> str:
        if sys.platform != "linux" or "microsoft" in platform.release().lower():
            return "the driver can only do this on Linux, and not under WSL2"
        if checked(self._cuda.cuDriverGetVersion()) < _FIRST_CUDA_VERSION:
            return "it needs NVIDIA driver 570 or later"
        try:
            self._state()
        except (CudaError, RuntimeError, AttributeError) as error:
            if "NOT_SUPPORTED" in str(error):
                return f"the driver answers {error}, as it does once a profiler or `%%gpumem --native` has run here"
            return f"the driver or cuda-bindings cannot checkpoint here ({error})"
        mappings = read_mappings()
        if any(mapping.path.startswith(_SHARED_WITH_OTHERS) for mapping in mappings):
            return "it shares GPU memory with other processes (CUDA IPC or NCCL), which the driver cannot save"
        if any(self._is_managed(mapping.start) for mapping in mappings if mapping.path == "/dev/nvidia-uvm"):
            return "it has managed memory, which the driver cannot save"
        return ""

    def _is_managed(self, address: int) -> bool:
        attribute = self._cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED
        return bool(self._cuda.cuPointerGetAttribute(attribute, address)[-1])

    def _state(self) -> str:
        state = checked(self._cuda.cuCheckpointProcessGetState(self._pid))
        return str(state.name).removeprefix("CU_PROCESS_STATE_")

    def take(self) -> None:
        arguments = self._cuda.CUcheckpointLockArgs()
        arguments.timeoutMs = _LOCK_TIMEOUT_MS
        checked(self._cuda.cuCheckpointProcessLock(self._pid, arguments))
        try:
            checked(self._cuda.cuCheckpointProcessCheckpoint(self._pid, None))
        except CudaError:
            self._cuda.cuCheckpointProcessUnlock(self._pid, None)
            raise

    def is_taken(self) -> bool:
        return not self._is_in("RUNNING")

    def is_only_locked(self) -> bool:
        return self._is_in("LOCKED")

    def _is_in(self, state: str) -> bool:
        try:
            return self._state() == state
        except CudaError:
            return False

    def restore(self, before_unlocking: Callable[[], None] = lambda: None) -> None:
        if self._state() not in ("LOCKED", "RUNNING"):
            checked(self._cuda.cuCheckpointProcessRestore(self._pid, None))
        before_unlocking()
        if self.is_taken():
            checked(self._cuda.cuCheckpointProcessUnlock(self._pid, None))
