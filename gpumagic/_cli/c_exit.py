"""Notices when compiled code ends the process, as Fortran's STOP does, or Qt after `sys.exit` in a slot."""

import atexit
import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# glibc gives an exit handler the argument that it was registered with, and the exit status.
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)


class ExitFromC:
    """Has `choose_status` called if C's `exit` or `Py_Exit` is about to end this process with the status 0.

    The libraries may have shut down by then, so it must not use the GPU.
    """

    def __init__(self, choose_status: Callable[[], int]) -> None:
        self._choose_status = choose_status
        self._pid = os.getpid()
        self._handler = _Handler(self._at_exit)
        self._is_watching = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        if platform.libc_ver()[0] != "glibc":
            yield
            return
        self._is_watching = True
        _libc("__cxa_atexit")(self._handler, None, self._handler)
        # After `Py_Exit`, Python has ended by the time that C's handlers run.
        atexit.register(self._run_handler)
        try:
            yield
        finally:
            self._is_watching = False
            self._run_handler()

    def expect_exit_handlers(self) -> None:
        """Says that Python's exit handlers are about to run in the ordinary way."""
        atexit.unregister(self._run_handler)

    def _run_handler(self) -> None:
        """Runs the handler now, with the status 0, which is the only way to remove it."""
        _libc("__cxa_finalize")(self._handler)

    def _at_exit(self, argument: int | None, status: int) -> None:
        if self._is_watching and os.getpid() == self._pid and status % 256 == 0:
            # A second `exit` changes the status, and unlike `_exit`, still lets the other handlers flush their files.
            _libc("__cxa_atexit")(_libc("exit"), ctypes.c_void_p(self._choose_status()), None)


def _libc(name: str) -> Callable[..., int]:
    return ctypes.CDLL(None)[name]
