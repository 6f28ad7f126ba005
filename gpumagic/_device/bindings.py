"""The CUDA driver's Python bindings, loaded late."""

from functools import cache
from typing import Any

from gpumagic._device.protocols import CudaError


@cache
def bindings() -> Any:
    """None where the bindings or the driver are missing."""
    try:
        from cuda.bindings import driver

        # The first call loads the driver's library, and raises if there is none.
        driver.cuDeviceGetCount()
    except (ImportError, OSError, RuntimeError):
        return None
    return driver


def checked(answer: tuple[Any, ...]) -> Any:
    """The last value of a binding's answer, whose first is its status."""
    if answer[0]:
        raise CudaError(answer[0].name)
    return answer[-1]
