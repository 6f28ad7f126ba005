"""One reading for all who ask, taken off the event loop and only when someone does."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from gpumagic._device.protocols import NO_ANSWER
from gpumagic._status.reading import Reading

_FRESH_SECONDS = 0.25
_TIMEOUT_SECONDS = 1
# Without persistence mode, the driver takes seconds to wake the cards.
_FIRST_TIMEOUT_SECONDS = 4


class SharedReadings:
    """The latest reading, shared by all requests."""

    def __init__(self, read: Callable[[], Reading]) -> None:
        self._read = read
        self._latest: Reading | None = None
        self._asked_at = 0.0
        self._answered: asyncio.Event | None = None
        self._requests: SimpleQueue[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = SimpleQueue()

    async def latest(self) -> Reading:
        """While the driver hangs, this is the last reading that it gave, and no other is asked for."""
        now = time.monotonic()
        if self._answered is None:
            # Not an executor's thread, since Python waits for those at exit.
            threading.Thread(target=self._serve, name="gpumagic reader", daemon=True).start()
        if self._answered is None or (self._answered.is_set() and now - self._asked_at >= _FRESH_SECONDS):
            self._asked_at, self._answered = now, asyncio.Event()
            self._requests.put((asyncio.get_running_loop(), self._answered))
        timeout = self._asked_at + (_TIMEOUT_SECONDS if self._latest else _FIRST_TIMEOUT_SECONDS) - now
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._answered.wait()
        return self._latest or Reading(self._asked_at, NO_ANSWER)

    def _serve(self) -> None:
        while True:
            loop, answered = self._requests.get()
            try:
                self._latest = self._read()
            except Exception as error:
                self._latest = Reading.failed(error)
            # The loop may have closed meanwhile.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(answered.set)
