"""What gpumagic asks of an array library whose values it keeps a safety copy of."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from gpumagic._core.errors import GpuMagicError
from gpumagic._device.protocols import Extent
from gpumagic._libraries.readings import Span

Reader = Callable[[Extent], memoryview | None]  # gives what was there on the GPU, or None if it has no copy


def refuse_the_gpu(*_: object, **__: object) -> NoReturn:
    """Takes the place of an operation that would block for good after a rescue, with the values still unsaved."""
    raise GpuMagicError("This process cannot use the GPU again. Save the arrays' values, then restart it.")


def strided_extent(address: int, shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> Extent:
    """Gives the bytes from an array's lowest element to its highest."""
    if 0 in shape:
        return Extent(address, 0)
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return Extent(address + below, sum(map(abs, reaches)) + item_bytes)


def values_of(numpy: Any, read: Reader, address: int, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
    """Makes a NumPy array over the copy of a strided array."""
    extent = strided_extent(address, shape, strides, dtype.itemsize)
    if not extent.size:
        return numpy.empty(shape, dtype)
    contents = read(extent)
    if contents is None:
        raise GpuMagicError("This array is not in the safety copy, so its values are lost.")
    return numpy.ndarray(shape, dtype, contents, address - extent.address, strides)


class Rescuer(Protocol):
    """Lets a library's arrays be read from a copy in host RAM, in a process that will not use the GPU again."""

    # The classes whose instances can be freed after `rescue` without a call of CUDA, and can lead to any object.
    freeable_types: tuple[type, ...] = ()

    def arrays(self) -> list[Any]:
        """Lists all arrays whose values the user could save."""

    def can_rescue(self, array: Any) -> bool:
        return True

    def extent_of(self, span: Span) -> Extent:
        """Gives the bytes that `rescue` will ask for. A borrowed array's span can be larger than its memory."""
        return Extent(span.address, span.size)

    def rescue(self, read: Reader) -> None:
        """Points the arrays at their copies, and makes work on the GPU raise. It makes no CUDA call."""
