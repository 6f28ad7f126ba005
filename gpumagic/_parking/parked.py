"""A parked process, from the checkpoint to the restore."""

import atexit
import gc
import io
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from itertools import filterfalse
from threading import Event

from gpumagic._device import parked_registry
from gpumagic._device.processes import resident_bytes
from gpumagic._device.protocols import CudaError
from gpumagic._errors import GpuMagicError, Refused, warn_on_fault
from gpumagic._heap.objects import all_objects, keep_for_good, tracked_instances
from gpumagic._interrupts import uninterrupted
from gpumagic._parking.helper import HelperProcess, free_memory_problem
from gpumagic._parking.safety_copy import SafetyCopy
from gpumagic._records.ledger import Ledger
from gpumagic._reset.suspension import begin_suspension
from gpumagic._snapshot.runtime import Progress, Runtime, Suspension
from gpumagic._snapshot.threads import reaches_library
from gpumagic._units import format_size

# These are whole only once they are closed.
_ARCHIVES = (
    ("shelve", "Shelf"),
    ("zipfile", "ZipFile"),
    ("gzip", "GzipFile"),
    ("bz2", "BZ2File"),
    ("lzma", "LZMAFile"),
    ("compression.zstd", "ZstdFile"),
)
_BUFFERS = ((io.BufferedWriter, "flush"), (io.BufferedRandom, "flush"))
_REASON = "this kernel is parked, and `%gpuresume` or `gpumagic.resume()` brings it back"
_NO_ROOM = "Another process took the room during the restore, and the driver cannot try twice. "
_LOST = "This kernel's GPU data is lost; save what is in host RAM from a `%%gpupark` cell, then restart it."
_RESCUED = (
    "This kernel cannot use the GPU again, but {}: PyTorch's tensors are now CPU tensors, "
    "and a CuPy array's `.get()` gives its values. Save them in the next cell, then restart the kernel."
)
_SOME_VALUES = "some values survive, and only arrays with no safety copy are lost. Of the others"
_NOTHING_LEFT = "The GPU data is lost. Restart the kernel once you have saved the rest."
_ONLY_VALUES = "This kernel cannot use the GPU again. Restart it once you have saved the arrays."
_SECONDS_BETWEEN_UPDATES = 0.1


class KeepAlive:
    """A reference to every object, since a finaliser that frees GPU memory would block a parked process.

    Turning the collector off would stop neither `gc.collect()` nor a `del`.
    """

    def __init__(self) -> None:
        self._objects = all_objects()
        self._objects += filterfalse(gc.is_tracked, gc.get_referents(*self._objects))

    def end(self) -> None:
        self._objects = []

    def leak_at_exit(self) -> None:
        """At exit, those finalisers crash the process. A file's would have completed it, so that is done here."""
        keep_for_good(self._objects)
        archives = [getattr(sys.modules[module], name) for module, name in _ARCHIVES if module in sys.modules]
        # From the outside in: text may go to an archive, which may lie in another, and that in a plain file.
        for cls, finish in ((io.TextIOWrapper, "flush"), *((one, "close") for one in archives), *_BUFFERS):
            for file in tracked_instances([cls], self._objects):
                with suppress(OSError, ValueError):
                    getattr(file, finish)()


def _in_background(call: Callable[[], None], meanwhile: Callable[[], None]) -> None:
    """The driver does it all in one call, and says nothing until the end."""
    with ThreadPoolExecutor(1, "gpumagic checkpoint") as pool:
        done = pool.submit(call)
        while not wait([done], _SECONDS_BETWEEN_UPDATES).done:
            meanwhile()
        done.result()


class OnlyOffloaded(Suspension):
    """A `Suspension` in which the context stays, since the driver cannot checkpoint. Making it begins it."""

    note = "Still parked."

    def __init__(self, runtime: Runtime, size: int, ledgers: Sequence[Ledger]) -> None:
        self.size, self.ledgers = size, ledgers
        self._end = begin_suspension(runtime, self, _REASON)

    def end(self, progress: Progress) -> None:
        self._end()

    def finish_if_restored(self) -> bool:
        return False


class Parked(Suspension):
    """A `Suspension` in which the driver keeps the data."""

    def __init__(
        self, runtime: Runtime, sizes: parked_registry.Sizes, ledgers: Sequence[Ledger], copy: SafetyCopy
    ) -> None:
        self.ledgers, self._copy, self._libraries = ledgers, copy, runtime.libraries
        self._runtime, self._driver, self._pid = runtime, runtime.driver, os.getpid()
        self._checkpoint = runtime.driver.checkpoint()
        self._sizes, self.size = sizes, sum(sizes.values())
        self._guards = ExitStack()
        self.note = "Still parked."
        self.problem = ""  # why there was no room at the last try

    def begin(self, progress: Progress) -> None:
        start = resident_bytes()

        def show() -> None:
            copied = min(self.size, max(0, resident_bytes() - start))
            progress(f"Parking: {format_size(copied)} of {format_size(self.size)} is in host RAM")

        with self._runtime.exclusive:
            try:
                self._guards.callback(self._copy.drop)
                may_sync = Event()
                self._helper = HelperProcess(self._sizes, partial(reaches_library, self._libraries()), may_sync.set)
                self._guards.callback(self._helper.close)
                self._guards.callback(parked_registry.unregister)
                parked_registry.register(self._sizes)
                with uninterrupted():
                    self._keep_alive = KeepAlive()
                    self._guards.callback(self._keep_alive.end)
                    self._guards.callback(atexit.unregister, atexit.register(self._at_exit))
                    self._guards.callback(begin_suspension(self._runtime, self, _REASON))
                    self._guards.enter_context(self._driver.sync_calls_blocked(may_sync))
                    _in_background(self._checkpoint.take, show)
            except OSError as error:
                raise Refused(f"Cannot park: the process that checks for room on resuming failed ({error}).") from None
            except CudaError as error:
                raise GpuMagicError(f"The driver could not park this kernel ({error}). Nothing is lost.") from None
            finally:
                self.finish_if_restored()

    def before_gpu_use(self, callback: Callable[[], None]) -> ExitStack:
        with ExitStack() as stack:
            for library in () if self.is_data_lost else self._libraries():
                stack.enter_context(library.before_gpu_use(callback))
            return stack.pop_all()

    def finish_if_restored(self) -> bool:
        if self._checkpoint.is_taken():
            return False
        with uninterrupted():
            self._guards.close()
        return True

    def end(self, progress: Progress) -> None:
        if self.finish_if_restored():
            return
        if self.is_data_lost:
            raise GpuMagicError(self._loss)
        progress("Resuming: making sure of room on the GPU")
        with parked_registry.resume_lock():
            if problem := free_memory_problem(self._sizes):
                self.problem = problem
                raise Refused(f"This kernel stays parked, with its data safe.\n{problem}")
            with uninterrupted():
                try:
                    self._restore(progress)
                finally:
                    self.finish_if_restored()

    def _restore(self, progress: Progress) -> None:
        started = time.perf_counter()

        def show() -> None:
            progress(f"Resuming: {format_size(self.size)} is on its way back ({time.perf_counter() - started:.0f} s)")

        try:
            _in_background(self._checkpoint.restore, show)
        except CudaError as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise GpuMagicError(f"The driver could not resume this kernel ({error}). It stays parked.") from None
            self.is_data_lost = True
            parked_registry.unregister()
            self._helper.close()
            with warn_on_fault("bring the values back from the safety copy"):
                self.has_rescued_values = self._copy.rescue()
            values = "the arrays' values are safe" if self._copy.is_whole else _SOME_VALUES
            self._loss = _NO_ROOM + (_RESCUED.format(values) if self.has_rescued_values else _LOST)
            self.note = _ONLY_VALUES if self.has_rescued_values else _NOTHING_LEFT
            raise GpuMagicError(self._loss) from None

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._keep_alive.leak_at_exit()
            parked_registry.unregister()
