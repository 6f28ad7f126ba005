"""For use inside a kernel: arrays with known contents, and faults to inject."""

import ctypes
import hashlib
import os
import pkgutil
import signal
from unittest import mock

import cupy
import numpy
from cuda.bindings import driver

__all__ = ["Native", "digest", "filled", "inject", "pretend_self_test"]


def filled(size, seed=0):
    array = cupy.empty(size, "u1")
    values = numpy.random.default_rng(seed).integers(0, 256, size, "u1")
    assert not driver.cuMemcpyHtoD(array.data.ptr, values.ctypes.data, size)[0]
    return array


def digest(*arrays):
    """Hashes the arrays' contents. They must be contiguous."""
    total = hashlib.sha256()
    for array in arrays:
        values = numpy.empty(array.nbytes, "u1")
        assert not driver.cuMemcpyDtoH(values.ctypes.data, array.data.ptr, array.nbytes)[0]
        total.update(values)
    return total.hexdigest()


class Native:
    """A reference that only compiled code could see."""

    def __init__(self, value):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        self._address = id(value)

    def __del__(self):
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(self._address))


class _OnHost(numpy.ndarray):
    def get(self):
        return numpy.asarray(self)


def pretend_self_test(error=0):
    """Has NumPy do the self-test's arithmetic, off by `error`, since the stand-in driver runs no CUDA kernel."""
    cupy.arange = lambda count: numpy.arange(error, count + error).view(_OnHost)


def inject(target, fault, after=0):
    """Makes one call of a function meet a fault, once `after` calls have passed."""
    original = pkgutil.resolve_name(target)
    calls = []

    def faulty(*arguments, **keywords):
        calls.append(None)
        if len(calls) == after + 1:
            patch.stop()
            if fault == "signal":
                os.kill(os.getpid(), signal.SIGINT)
            else:
                raise {"error": RuntimeError("injected"), "interrupt": KeyboardInterrupt()}[fault]
        return original(*arguments, **keywords)

    patch = mock.patch(target, faulty)
    patch.start()
    return calls
