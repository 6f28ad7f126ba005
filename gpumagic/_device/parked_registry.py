"""The notes by which a process tells its user's others that it is parked, or soon will be."""

import json
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from operator import itemgetter
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeVar

import psutil

from gpumagic._device.machine_lock import machine_lock
from gpumagic._records.idle import IdleStatus

Sizes = Mapping[str, int]  # bytes by the GPU's UUID
# What a parked process tells its helper: its main thread runs Python; some thread does; the main one may be stuck.
ANSWER, ALIVE, STUCK = b".", b"a", b"?"
Value = TypeVar("Value")
# In seconds. Another user's process may be stopped while it holds the lock.
_LONGEST_WAIT_FOR_OTHER_USERS = 60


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
    return IdleStatus(seconds, note["above_percent"], note["has_freed"], note["refusal"], note["busy_with"])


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
