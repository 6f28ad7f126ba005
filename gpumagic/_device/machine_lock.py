"""Lets the processes of all users of a machine take turns."""

import errno
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_TRIES = 0.1


@contextmanager
def machine_lock(name: str, wait_seconds: float = 0) -> Iterator[bool]:
    """Holds the lock of this name for the length of a block, and says whether it was free in time.

    The lock is the name of an abstract socket, which accepts no connection. Unlike a file, that has no owner, and is
    shared by users whose temporary folders are private.
    """
    if sys.platform != "linux":
        yield True
        return
    deadline = time.monotonic() + wait_seconds
    with socket.socket(socket.AF_UNIX) as holder:
        is_ours = _take(holder, name)
        while not is_ours and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_TRIES)
            is_ours = _take(holder, name)
        yield is_ours


def _take(holder: socket.socket, name: str) -> bool:
    try:
        holder.bind(f"\0gpumagic {name}")
    except OSError as error:
        # Where a sandbox forbids the lock, no one can hold it.
        return error.errno != errno.EADDRINUSE
    return True
