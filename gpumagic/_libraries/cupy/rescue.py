"""Lets CuPy's arrays give their values as NumPy arrays, in a process that has lost the GPU for good."""

import sys
from typing import Any, NoReturn

from gpumagic._errors import GpuMagicError
from gpumagic._libraries.moving import NO_GPU_ANY_MORE, Reader


def _refuse(size: int) -> NoReturn:
    raise GpuMagicError(NO_GPU_ANY_MORE)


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
    # Nearly every operation allocates first, and so fails where it would have blocked for good.
    cupy.cuda.set_allocator(_refuse)
