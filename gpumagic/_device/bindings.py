"""The CUDA driver's Python bindings, loaded late."""

import ctypes
import os
import sys
from functools import cache
from typing import Any

from gpumagic._device.protocols import CudaError


@cache
def _loaded_driver() -> ctypes.CDLL:
    """Gives the driver's library. Raises `OSError` unless something else has loaded it."""
    return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)


def may_be_initialised() -> bool:
    """Says whether the bindings may be used.

    Their first call resolves every function of the driver. Once that and NVML's start have both happened in a process
    that has not initialised CUDA, a child that it forks crashes when it uses the GPU.
    """
    if sys.platform != "linux":
        return True
    try:
        status = _loaded_driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    except OSError:
        return False
    return not status


@cache
def bindings() -> Any:
    """Gives the driver's bindings, or None where they or the driver are missing."""
    try:
        from cuda.bindings import driver

        # The first call loads the driver's library, and raises if there is none.
        driver.cuDeviceGetCount()
    except (ImportError, OSError, RuntimeError):
        return None
    return driver


def checked(answer: tuple[Any, ...]) -> Any:
    """Gives the last value of a binding's answer. Raises `CudaError` if the first, its status, is an error."""
    if answer[0]:
        raise CudaError(answer[0].name)
    return answer[-1]


def initialise() -> None:
    """Starts CUDA in this process, with no context. Only a helper process may, never the user's."""
    checked(bindings().cuInit(0))
