"""Lets CuPy's arrays give their values as NumPy arrays, in a process that will not use the GPU again."""

import sys
from typing import Any

from gpumagic._device.protocols import Extent
from gpumagic._heap.objects import all_instances
from gpumagic._libraries.moving import Reader, Rescuer, refuse_the_gpu, strided_extent, values_of
from gpumagic._libraries.readings import Span


class CupyRescuer(Rescuer):
    """The `Rescuer` for CuPy."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def arrays(self) -> list[Any]:
        return all_instances([self._cupy.ndarray])

    def extent_of(self, span: Span) -> Extent:
        if span.pool:
            return Extent(span.address, span.size)
        # Through the base class, so that a subclass's properties stay unread.
        fields = ("data", "shape", "strides", "itemsize")
        pointer, shape, strides, item_bytes = (getattr(self._cupy.ndarray, name).__get__(span.array) for name in fields)
        return strided_extent(pointer.ptr, shape, strides, item_bytes)

    def rescue(self, read: Reader) -> None:
        numpy = sys.modules["numpy"]

        def get(array: Any, stream: object = None, order: str = "C", out: Any = None, blocking: bool = True) -> Any:
            values = values_of(numpy, read, array.data.ptr, array.shape, array.strides, array.dtype)
            if out is None:
                return values.copy(order)
            out[...] = values
            return out

        # `cupy.asnumpy`, `cupy.save`, printing and pickling all call this.
        self._cupy.ndarray.get = get
        # Nearly every operation allocates first.
        self._cupy.cuda.set_allocator(refuse_the_gpu)
