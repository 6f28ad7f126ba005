"""Keeps an interrupt out of a step that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """An error from the step matters more than the interrupt, and is raised in its place."""
    if not (on_main_thread() and callable(signal.getsignal(signal.SIGINT))):
        yield
        return
    caught = []
    handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        signal.raise_signal(signal.SIGINT)
