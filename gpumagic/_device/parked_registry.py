"""The notes by which a process tells others that it is parked, or soon will be, and the locks for taking turns."""

import errno
import json
import os
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from operator import itemgetter
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeVar

import psutil

from gpumagic._records.idle import IdleStatus

_SECONDS_BETWEEN_TRIES = 0.1
_SECONDS_TO_KEEP_NOTES = 24 * 3600
Sizes = Mapping[str, int]  # bytes by the GPU's UUID
# What a parked process tells its helper: its main thread runs Python; some thread does; the main one may be stuck.
ANSWER, ALIVE, STUCK = b".", b"a", b"?"
Value = TypeVar("Value")
# In seconds. Another user's process may be stopped while it holds the lock.
_LONGEST_WAIT_FOR_OTHER_USERS = 60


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


def _folder() -> Path:
    return Path(gettempdir(), f"gpumagic-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def private_folder() -> Path:
    folder = _folder()
    folder.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(folder):
        raise PermissionError(f"{folder} is not private to this user")
    return folder


def _write(kind: str, note: dict[str, Any]) -> None:
    draft = private_folder() / f"{os.getpid()}.{kind}-draft"
    draft.write_text(json.dumps({"started": psutil.Process().create_time(), **note}))
    draft.replace(draft.with_suffix(f".{kind}"))


def _remove(kind: str) -> None:
    with suppress(OSError):
        (private_folder() / f"{os.getpid()}.{kind}").unlink()


def _remove_if_old(file: Path) -> None:
    """Removes a note that has no process here. A recent one may be that of a container which shares the folder."""
    if time.time() - file.stat().st_mtime > _SECONDS_TO_KEEP_NOTES:
        file.unlink()


def _read(kind: str, parse: Callable[[dict[str, Any]], Value]) -> dict[int, Value]:
    """Reads the living processes' notes of one kind, by PID.

    A killed process leaves its note behind, and its PID may go to another.
    """
    found = {}
    with suppress(OSError):
        if sys.platform == "win32" or not _is_private(_folder()):
            return {}
        for file in _folder().glob(f"*.{kind}"):
            with suppress(OSError, ValueError, KeyError, psutil.Error):
                if not psutil.pid_exists(int(file.stem)):
                    _remove_if_old(file)
                    continue
                note = json.loads(file.read_text())
                process = psutil.Process(int(file.stem))
                # The start is counted from the boot, whose time moves when the clock is set.
                if abs(process.create_time() - note["started"]) < 60 and process.status() != psutil.STATUS_ZOMBIE:
                    found[process.pid] = parse(note)
    return found


def register(sizes: Sizes) -> None:
    _write("parked", {"sizes": sizes})


def unregister() -> None:
    _remove("parked")


def parked_processes() -> dict[int, Sizes]:
    return _read("parked", itemgetter("sizes"))


def publish_idle(status: IdleStatus | None) -> None:
    """Writes or removes the idle note. A kernel cannot tell its server, for which any message is activity."""
    if status is None:
        _remove("idle")
    else:
        with suppress(OSError):
            _write("idle", {"written": time.time(), **asdict(status)})


def _idle_status(note: dict[str, Any]) -> IdleStatus:
    seconds = note["parks_in_seconds"]
    if seconds is not None:
        seconds = round(max(0.0, note["written"] + seconds - time.time()), 1)
    others = {field.name: note[field.name] for field in fields(IdleStatus) if field.name != "parks_in_seconds"}
    return IdleStatus(seconds, **others)


def idle_processes() -> dict[int, IdleStatus]:
    return _read("idle", _idle_status)


@contextmanager
def resume_lock() -> Iterator[None]:
    """Lets one process resume at a time, so that two do not both count on the same room."""
    import fcntl

    with (private_folder() / "resuming").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with machine_lock("resuming", _LONGEST_WAIT_FOR_OTHER_USERS):
            yield
