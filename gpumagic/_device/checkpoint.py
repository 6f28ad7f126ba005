"""The driver's checkpoint calls, and the guard against calls that would crash a checkpointed process."""

import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Event, Thread
from typing import Any

from gpumagic._device.bindings import bindings, checked
from gpumagic._device.mappings import read_mappings
from gpumagic._device.protocols import CudaError

_FIRST_CUDA_VERSION = 12080  # which came with driver 570
_SHARED_WITH_OTHERS = ("/dev/shm/cuda.shm.", "/dev/shm/nccl-")
_LOCK_TIMEOUT_MS = 10_000


def has_checkpoints() -> bool:
    """Says whether the driver can checkpoint a process on this operating system."""
    return sys.platform == "linux" and "microsoft" not in platform.release().lower()


class ProcessCheckpoint:
    """`Checkpoint` for real cards. Another process than the target can restore it, after cuInit."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cuda = bindings()

    def obstacle(self) -> str:
        if not has_checkpoints():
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


def _end_capture(cuda: Any, stream: Any, afterwards: ExitStack) -> None:
    # A forbidden call spoils the capture, and there is then no graph.
    status, graph = cuda.cuStreamEndCapture(stream)
    if not status:
        afterwards.callback(cuda.cuGraphDestroy, graph)


@contextmanager
def sync_calls_blocked(contexts: Iterable[AbstractContextManager[None]], may_end: Event) -> Iterator[None]:
    """Keeps an empty capture open in each context until the block ends or `may_end` is set. Raises `CudaError`.

    The checkpoint's lock holds back other calls, but not those that query or synchronise a stream, an event or a
    device. The driver forbids just those, on every thread, while a graph is being captured.

    It has a thread of its own, since a capture must end on the one where it began.
    """
    begun: Future[None] = Future()
    cuda = bindings()

    def hold() -> None:
        try:
            # Ending a capture is all that the checkpoint's lock lets through, so those come first.
            with ExitStack() as afterwards, ExitStack() as captures:
                for context in contexts:
                    afterwards.enter_context(context)
                    stream = checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
                    afterwards.callback(cuda.cuStreamDestroy, stream)
                    checked(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
                    captures.callback(_end_capture, cuda, stream, afterwards)
                begun.set_result(None)
                may_end.wait()
        except Exception as error:
            begun.set_exception(error)

    thread = Thread(target=hold, name="gpumagic capture", daemon=True)
    thread.start()
    try:
        begun.result()
        yield
    finally:
        may_end.set()
        thread.join()
