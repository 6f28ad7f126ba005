"""A parked process, from the checkpoint to the restore."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial

from gpumagic._core.errors import GpuMagicError, Refused, warn_on_fault
from gpumagic._core.interrupts import uninterrupted
from gpumagic._core.units import format_size
from gpumagic._device import parked_registry
from gpumagic._device.processes import resident_bytes
from gpumagic._device.protocols import CudaError
from gpumagic._moving.parking.exiting import KeepAlive, exit_code_on_gpu
from gpumagic._moving.parking.helper import HelperProcess, free_memory_problem
from gpumagic._moving.parking.safety_copy import SafetyCopy
from gpumagic._moving.parking.signals import SignalGuard
from gpumagic._process.runtime import Progress, Runtime, Suspension, begin_suspension, no_progress
from gpumagic._process.threads import may_call_driver
from gpumagic._records.devices import Child
from gpumagic._records.ledger import Ledger

_REASON = "this kernel is parked, and `%gpuresume` or `gpumagic.resume()` brings it back"
_NO_ROOM = "Another process took the room during the restore, and the driver cannot try twice."
_LOST = "This kernel's GPU data is lost; save what is in host RAM from a `%%gpupark` cell, then restart it."
_RESCUED = (
    "This kernel cannot use the GPU again, but {}: PyTorch's tensors are now CPU tensors, "
    "and a CuPy array's `.get()` gives its values. Save them in the next cell, then restart the kernel."
)
_SOME_VALUES = "some values survive, and only arrays with no safety copy are lost. Of the others"
_NOTHING_LEFT = "The GPU data is lost. Restart the kernel once you have saved the rest."
_ONLY_VALUES = "This kernel cannot use the GPU again. Restart it once you have saved the arrays."
_SECONDS_BETWEEN_UPDATES = 0.1
_SECONDS_BETWEEN_TRIES = 0.5
# Jupyter kills a kernel five seconds after asking it to shut down. Restoring this much takes about half of that.
_MOST_BYTES_AT_SHUTDOWN = 3 * 2**30


def _in_background(call: Callable[[], None], meanwhile: Callable[[], None]) -> None:
    """Runs `call` on a thread and `meanwhile` at intervals, since the driver says nothing until its call ends."""
    with ThreadPoolExecutor(1, "gpumagic checkpoint") as pool:
        done = pool.submit(call)
        while not wait([done], _SECONDS_BETWEEN_UPDATES).done:
            meanwhile()
        done.result()


class OnlyOffloaded(Suspension):
    """A `Suspension` in which the context stays, since the driver cannot checkpoint. Making it begins it."""

    note = "Still parked."

    def __init__(self, runtime: Runtime, size: int, ledgers: Sequence[Ledger], children: Sequence[Child]) -> None:
        self.size = size
        self.ledgers = ledgers
        self.children = children
        self._end = begin_suspension(runtime, self, _REASON)

    def end(self, progress: Progress) -> None:
        self._end()

    def finish_if_restored(self) -> bool:
        return False


@cache
def _watch_exit(runtime: Runtime) -> None:
    """Registers a hook that Python calls before it waits for threads, and so before every handler of `atexit`."""

    def before_exit() -> None:
        parked = runtime.suspension
        if isinstance(parked, Parked):
            with warn_on_fault("prepare this parked process for its exit"):
                parked.prepare_exit()

    vars(threading)["_register_atexit"](before_exit)


class Parked(Suspension):
    """A `Suspension` in which the driver keeps the data."""

    def __init__(
        self,
        runtime: Runtime,
        sizes: parked_registry.Sizes,
        ledgers: Sequence[Ledger],
        children: Sequence[Child],
        copy: SafetyCopy,
    ) -> None:
        self.ledgers = ledgers
        self.children = children
        self._copy = copy
        self._libraries = runtime.libraries()
        self._runtime = runtime
        self._driver = runtime.driver
        self._pid = os.getpid()
        self._checkpoint = runtime.driver.checkpoint()
        self._sizes = sizes
        self.size = sum(sizes.values())
        self._guards = ExitStack()
        self._sync_guard = ExitStack()
        self._signals = SignalGuard(self._libraries, runtime.settings.walk_limit, self._resume_for_signal)
        self.note = "Still parked."
        self.problem = ""  # why there was no room at the last try
        self._failure = ""  # of the checkpoint, after which the GPU's data is in doubt
        self._has_failed_to_unlock = False
        self._is_moving = False
        self._is_exiting = False

    @contextmanager
    def _moving(self) -> Iterator[None]:
        self._is_moving = True
        try:
            yield
        finally:
            self._is_moving = False

    def begin(self, progress: Progress) -> None:
        with self._runtime.exclusive, self._moving():
            try:
                self._take_checkpoint(progress)
            except OSError as error:
                raise Refused(f"Cannot park: the process that checks for room on resuming failed ({error}).") from None
            except CudaError as error:
                self._failure = f"The driver could not park this kernel ({error})."
                self._come_back(progress)
                checked = "the arrays that have a safety copy are" if self._copy.gaps else "every array is"
                raise GpuMagicError(f"{self._failure} The GPU still works, and {checked} unchanged.") from None
            finally:
                self.finish_if_restored()

    def _take_checkpoint(self, progress: Progress) -> None:
        resident_before = resident_bytes()
        may_sync = threading.Event()

        def show() -> None:
            copied = min(self.size, max(0, resident_bytes() - resident_before))
            progress(f"Parking: {format_size(copied)} of {format_size(self.size)} is in host RAM")

        self._guards.callback(self._copy.drop)
        self._helper = HelperProcess(self._sizes, partial(may_call_driver, self._libraries), may_sync.set)
        self._guards.callback(self._helper.close)
        self._guards.callback(parked_registry.unregister)
        parked_registry.register(self._sizes)
        self._guards.callback(self._signals.end)
        self._signals.cover_handlers()
        _watch_exit(self._runtime)
        with uninterrupted():
            self._keep_alive = KeepAlive(self._libraries)
            self._guards.callback(self._keep_alive.end)
            self._guards.callback(begin_suspension(self._runtime, self, _REASON))
            self._sync_guard.enter_context(self._driver.sync_calls_blocked(may_sync))
            _in_background(self._checkpoint.take, show)

    def before_gpu_use(self, callback: Callable[[], None]) -> ExitStack:
        with ExitStack() as stack:
            if not self.is_data_lost:
                for library in self._libraries:
                    stack.enter_context(library.threads.before_gpu_use(callback))
            return stack.pop_all()

    def cover_new_handlers(self) -> None:
        self._signals.cover_handlers()

    def _resume_for_signal(self) -> None:
        if self._is_moving:
            raise Refused("This kernel is leaving the GPU, or coming back.")
        if os.getpid() == self._pid and not (self.is_data_lost or self._is_exiting):
            with self._runtime.exclusive:
                self.end(no_progress)

    def finish_if_restored(self) -> bool:
        if self.is_data_lost or self._checkpoint.is_taken():
            return False
        with uninterrupted():
            self._sync_guard.close()
            if self._failure and self._runtime.suspension is self and not self._copy.matches_gpu():
                raise self._give_up("The GPU no longer has the data.")
            self._guards.close()
        return True

    def end(self, progress: Progress) -> None:
        with self._moving():
            self._come_back(progress)

    def _come_back(self, progress: Progress) -> None:
        if self.finish_if_restored():
            return
        if self.is_data_lost:
            raise GpuMagicError(self._loss)
        progress("Resuming: making sure of room on the GPU")
        with parked_registry.resume_lock():
            # Once the data is back, it is itself what takes the room.
            self.problem = "" if self._checkpoint.is_only_locked() else free_memory_problem(self._sizes)
            if self.problem:
                raise Refused(f"This kernel stays parked, with its data safe.\n{self.problem}")
            with uninterrupted():
                try:
                    self._restore(progress)
                finally:
                    self.finish_if_restored()

    def _restore(self, progress: Progress) -> None:
        error = self._try_restoring(progress)
        if "OUT_OF_MEMORY" in error:
            raise self._give_up(_NO_ROOM)
        if not error:
            return
        # The driver does not say which other errors are final.
        time.sleep(_SECONDS_BETWEEN_TRIES)
        second_error = self._try_restoring(progress)
        if not second_error:
            return
        failure = f"The driver could not resume this kernel ({error})."
        if self._checkpoint.is_only_locked() and not self._has_failed_to_unlock:
            self._has_failed_to_unlock = True
            raise GpuMagicError(f"{failure} It stays parked. If the next try fails too, the safety copy is used.")
        raise self._give_up(failure)

    def _try_restoring(self, progress: Progress) -> str:
        """Asks the driver to restore the process, and gives its error, or nothing."""
        started = time.perf_counter()

        def show() -> None:
            progress(f"Resuming: {format_size(self.size)} is on its way back ({time.perf_counter() - started:.0f} s)")

        try:
            if self._is_exiting:
                # Python may no longer start a thread.
                self._checkpoint.restore()
            else:
                _in_background(self._checkpoint.restore, show)
        except CudaError as error:
            return str(error)
        return ""

    def _give_up(self, cause: str) -> GpuMagicError:
        """Turns to the safety copy, for good, and gives the error that says so."""
        self.is_data_lost = True
        parked_registry.unregister()
        self._helper.close()
        self.has_rescued_values = self._copy.rescue()
        values = _SOME_VALUES if self._copy.gaps else "the arrays' values are safe"
        outcome = _RESCUED.format(values) if self.has_rescued_values else _LOST
        self._loss = f"{self._failure} {cause} {outcome}".lstrip()
        self.note = _ONLY_VALUES if self.has_rescued_values else _NOTHING_LEFT
        return GpuMagicError(self._loss)

    def prepare_exit(self) -> None:
        """Resumes if that is needed and possible. Otherwise exit handlers and finalisers read the safety copy."""
        if os.getpid() != self._pid:
            return
        self._is_exiting = True
        is_kernel = "ipykernel.kernelapp" in sys.modules
        # Jupyter sends this halfway through its time, some of which is now ours. A handler would not do, since Python
        # removes it before it finalises objects.
        if is_kernel and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not is_kernel or self._is_worth_resuming_at_shutdown():
            with suppress(GpuMagicError):
                self.end(no_progress)
                return
        if not self.is_data_lost:
            parked_registry.unregister()
            self._copy.rescue()
        freeable_types = [cls for rescuer in self._copy.rescuers for cls in rescuer.freeable_types]
        self._keep_alive.end_without_gpu(freeable_types)

    def _is_worth_resuming_at_shutdown(self) -> bool:
        needs_gpu = self._copy.gaps or any(exit_code_on_gpu(self._libraries, self._runtime.settings.walk_limit))
        return bool(needs_gpu) and self.size <= _MOST_BYTES_AT_SHUTDOWN
