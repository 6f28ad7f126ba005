"""Works out which array a failed allocation was for, from the arrays in the innermost frames."""

from collections.abc import Iterator, Sequence
from itertools import permutations, zip_longest

from gpumagic._libraries.describing import CallFrame
from gpumagic._libraries.protocol import Library
from gpumagic._records.facts import ArrayInfo

_FRAMES = 6
_MOST_ARRAYS = 12
_ROUNDING = 2 * 2**20  # of PyTorch's segments
_LEAST_KNOWABLE = 20 * 2**20  # PyTorch reports that much for any smaller request


def _broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        return None
    return tuple(map(max, reversed(pairs)))


def _results_of(first: ArrayInfo, second: ArrayInfo) -> Iterator[ArrayInfo]:
    """Gives what common operations make of two arrays."""
    wider = max(first, second, key=lambda array: array.item_bytes)
    shape = _broadcast(first.shape, second.shape)
    if shape:
        yield wider._replace(shape=shape)
    if len(first.shape) > 1 and len(second.shape) > 1 and first.shape[-1] == second.shape[-1]:
        # Each row of one with each row of the other: as a product, and element by element.
        yield wider._replace(shape=(*first.shape[:-1], second.shape[-2]))
        yield wider._replace(shape=(*first.shape[:-1], *second.shape[-2:]))


def _candidates(library: Library, frame: CallFrame) -> Iterator[ArrayInfo]:
    if library.describer:
        yield from library.describer.request_shapes(frame)
    values = [value for value in frame.variables.values() if issubclass(type(value), library.array_types)]
    arrays = list(dict.fromkeys(filter(None, map(library.array_info, values))))[:_MOST_ARRAYS]
    # Beside numbers, integers are usually indices or masks.
    arrays = [array for array in arrays if "int" not in array.dtype] or arrays
    for first, second in [*zip(arrays, arrays, strict=True), *permutations(arrays, 2)]:
        yield from _results_of(first, second)
    for array in arrays:
        if "float" in array.dtype:
            yield array._replace(dtype="float32", item_bytes=4)


def array_asked_for(library: Library, frames: Sequence[CallFrame], size: int | None) -> ArrayInfo | None:
    """Gives the likeliest array of about this size, from the innermost frame that suggests one."""
    if not size or size <= _LEAST_KNOWABLE:
        return None
    for frame in reversed(frames[-_FRAMES:]):
        # An error gives three or four digits.
        near = [
            array for array in _candidates(library, frame) if abs(array.size_bytes - size) <= _ROUNDING + size // 190
        ]
        if near:
            return near[0]
    return None
