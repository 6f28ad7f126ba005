"""Points CuPy's calls of the CUDA runtime at the stand-in. Import this before CuPy."""

import ctypes

from cuda.bindings import driver
from cupy_backends.cuda.api import runtime

_python = ctypes.pythonapi
_standin = ctypes.PyDLL("libcuda.so.1")
_python.PyCapsule_SetPointer.argtypes = [ctypes.py_object, ctypes.c_void_p]
ctypes.py_object.in_dll(_standin, "runtime_error").value = runtime.CUDARuntimeError

for _name in ("malloc", "mallocManaged", "free", "hostAlloc", "freeHost", "getDevice", "getDeviceCount", "setDevice"):
    _stub = getattr(_standin, f"runtime_{_name}")
    _python.PyCapsule_SetPointer(runtime.__pyx_capi__[_name], ctypes.cast(_stub, ctypes.c_void_p))

_never_capturing = ctypes.PYFUNCTYPE(ctypes.c_int)(int)
_python.PyCapsule_SetPointer(runtime.__pyx_capi__["streamIsCapturing"], ctypes.cast(_never_capturing, ctypes.c_void_p))


def _memory_info():
    _standin.runtime_setDevice(runtime.getDevice())
    _, free, total = driver.cuMemGetInfo()
    return free, total


runtime.getDevice = _standin.runtime_getDevice
runtime.getDeviceCount = _standin.runtime_getDeviceCount
runtime.memGetInfo = _memory_info
_standin.runtime_malloc.argtypes = [ctypes.c_uint64]
_standin.runtime_malloc.restype = ctypes.c_uint64
runtime.malloc = _standin.runtime_malloc
