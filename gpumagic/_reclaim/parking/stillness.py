"""Keeps every existing object alive, since a finaliser that frees GPU memory would block a parked process."""

import ctypes
import gc
import io
from contextlib import suppress
from itertools import filterfalse

from gpumagic._measure.heap import all_objects, tracked_instances


class Stillness:
    """Turning the collector off would stop neither `gc.collect()` nor a `del`."""

    def __init__(self) -> None:
        self._objects = all_objects()
        self._objects += filterfalse(gc.is_tracked, gc.get_referents(*self._objects))

    def end(self) -> None:
        self._objects = []

    def outlast_the_interpreter(self) -> None:
        """At exit, those finalisers crash the process. A file's would have flushed it."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._objects))
        for file in tracked_instances([io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom], self._objects):
            with suppress(OSError, ValueError):
                file.flush()
