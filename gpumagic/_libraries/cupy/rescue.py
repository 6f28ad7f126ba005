"""Lets CuPy's arrays give their values as NumPy arrays, in a process that has lost the GPU for good."""

import sys
from typing import Any

from gpumagic._errors import GpuMagicError
from gpumagic._libraries.moving import Reader, refuse_the_gpu


def rescue(cupy: Any, read: Reader) -> None:
    numpy = sys.modules["numpy"]

    def get(array: Any, stream: object = None, order: str = "C", out: Any = None, blocking: bool = True) -> Any:
        memory = array.data.mem
        if not array.size:
            values = numpy.empty(array.shape, array.dtype)
        elif contents := read(memory.ptr, memory.size):
            values = numpy.ndarray(array.shape, array.dtype, contents, array.data.ptr - memory.ptr, array.strides)
        else:
            raise GpuMagicError("This array is not in the safety copy, so its values are lost.")
        if out is None:
            return values.copy(order)
        out[...] = values
        return out

    # `cupy.asnumpy`, `cupy.save`, printing and pickling all call this.
    cupy.ndarray.get = get
    # Nearly every operation allocates first.
    cupy.cuda.set_allocator(refuse_the_gpu)
