"""The streams that a moved PyTorch tensor has to be allocated for, and marked with."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

_STREAMS_PER_PRIORITY = 32


def is_external(stream: Any) -> bool:
    """Says whether a stream was made outside PyTorch.

    PyTorch's own streams have odd numbers, or 0, and are never destroyed. An external one's number is its address.
    """
    return bool(stream.stream_id) and not stream.stream_id % 2


def streams_on(torch: Any, ordinal: int, found: Iterable[Any]) -> list[Any]:
    """Selects a device's streams from some instances of `torch.Stream`, and adds the current one."""
    current = torch.cuda.current_stream(ordinal)
    place = current.device_type, ordinal
    return [current, *(stream for stream in found if (stream.device_type, stream.device_index) == place)]


class OwnStreams:
    """PyTorch's own streams on one device. It keeps none of the user's objects."""

    def __init__(self, torch: Any, ordinal: int, streams: Iterable[Any]) -> None:
        self._cuda = torch.cuda
        self._ordinal = ordinal
        default = torch.cuda.default_stream(ordinal)
        place = {"device_index": ordinal, "device_type": default.device_type}
        ids = {stream.stream_id for stream in streams if stream.stream_id and not is_external(stream)}
        self.in_use = [default, *(torch.cuda.Stream(stream_id=stream_id, **place) for stream_id in ids)]
        self._by_handle = {stream.cuda_stream: stream for stream in self.in_use}

    def with_handle(self, handle: int) -> Any:
        """Gives the stream that has this handle, or None for an external stream.

        That may have been destroyed, and using it would then crash.
        """
        return self._by_handle.get(handle) or self._all_by_handle.get(handle)

    @cached_property
    def _all_by_handle(self) -> dict[int, Any]:
        """Gives all of PyTorch's streams. It hands them out in turn, so a whole round leaves the next one as it was."""
        least, greatest = self._cuda.Stream.priority_range()
        streams = [
            self._cuda.Stream(self._ordinal, priority)
            for priority in range(greatest, least + 1)
            for _ in range(_STREAMS_PER_PRIORITY)
        ]
        return {stream.cuda_stream: stream for stream in streams}
