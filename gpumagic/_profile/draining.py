"""Reads the libraries' records of allocations before they overflow."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from gpumagic._process.runtime import Runtime

_SECONDS_BETWEEN_CHECKS = 0.02


@contextmanager
def draining(runtime: Runtime, drain: Callable[[], None]) -> Iterator[None]:
    """Calls `drain` now and then on a thread of its own, whenever the pools may be read."""
    done: SimpleQueue[None] = SimpleQueue()

    def keep_up() -> None:
        while True:
            with suppress(Empty):
                return done.get(timeout=_SECONDS_BETWEEN_CHECKS)
            with runtime.tracer_lock:
                if not (runtime.tracing_natively or runtime.suspension):
                    drain()

    thread = threading.Thread(target=keep_up, name="gpumagic tracer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.put(None)
        thread.join()
