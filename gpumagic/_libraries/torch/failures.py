"""Looks at each allocation that PyTorch fails to make, before the error has unwound."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple


class Failure(NamedTuple):
    """The circumstances of a failed allocation."""

    ordinal: int
    size: int
    stream: int
    is_capturing: bool


class FailureObserver:
    """PyTorch's observer of out-of-memory errors. Once attached, it cannot be removed."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._is_attached = False
        self.last: Failure | None = None
        self.listeners: list[Callable[[Failure], None]] = []

    def attach(self) -> None:
        """Starts observing. PyTorch must have started CUDA."""
        if not self._is_attached:
            self._is_attached = True
            self._torch._C._cuda_attach_out_of_memory_observer(self._observe)

    def _observe(self, ordinal: int, size: int, *_: int) -> None:
        # An error here would take the place of the out-of-memory error.
        with suppress(Exception):
            cuda = self._torch.cuda
            stream = cuda.current_stream(ordinal).cuda_stream
            self.last = Failure(ordinal, size, stream, cuda.is_current_stream_capturing())
            for listener in list(self.listeners):
                listener(self.last)
