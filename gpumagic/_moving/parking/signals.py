"""Makes a signal's handler resume a parked process first, since waiting for the GPU in it would fail or crash."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from gpumagic._core.errors import GpuMagicError, Refused
from gpumagic._core.interrupts import gets_signals
from gpumagic._core.introspection import is_within
from gpumagic._libraries.protocol import Library
from gpumagic._process.threads import library_reached_by

_SECONDS_BETWEEN_TRIES = 3


class SignalGuard:
    """The stand-ins for the handlers that can reach an array library, for the length of one parking."""

    def __init__(self, libraries: Sequence[Library], limit: int, resume: Callable[[], None]) -> None:
        """Takes a `resume` that raises `Refused` while the process cannot come back."""
        self._libraries = libraries
        self._limit = limit
        self._resume = resume
        self._handlers: dict[int, Any] = {}  # the user's, by the signal's number
        self._harmless: dict[int, Any] = {}
        self._waiting: set[int] = set()
        self._has_told = False
        self._has_ended = False

    def cover_handlers(self) -> None:
        """Puts a stand-in before each handler that has none yet."""
        if self._has_ended or not gets_signals():
            return
        hosts = tuple(module for library in self._libraries for module in library.threads.host_modules)
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if not callable(handler) or handler in (self._handle, self._harmless.get(number)):
                continue
            is_hosts = is_within(str(getattr(handler, "__module__", "")), ("gpumagic", *hosts))
            if is_hosts or not library_reached_by(self._libraries, self._limit, handler):
                self._harmless[number] = handler
            else:
                self._handlers[number] = handler
                signal.signal(number, self._handle)

    def end(self) -> None:
        self._has_ended = True
        if not gets_signals():
            return
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            if not self._has_ended:
                self._resume()
        except Refused as refusal:
            self._repeat_later(number, refusal)
            return
        except GpuMagicError as error:
            # The GPU is lost for good, and the handler may yet save the values from the safety copy.
            print(str(error).replace("`", ""), file=sys.stderr)
        self._handlers[number](number, frame)

    def _repeat_later(self, number: int, refusal: Refused) -> None:
        if not self._has_told:
            self._has_told = True
            print(f"The handler of signal {number} waits. {refusal}".replace("`", ""), file=sys.stderr)
        if number not in self._waiting:
            self._waiting.add(number)
            timer = threading.Timer(_SECONDS_BETWEEN_TRIES, self._repeat, [number])
            timer.name = "gpumagic signal"
            timer.daemon = True
            timer.start()

    def _repeat(self, number: int) -> None:
        self._waiting.discard(number)
        os.kill(os.getpid(), number)
