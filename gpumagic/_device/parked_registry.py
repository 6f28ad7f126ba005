"""The notes by which a parked process, which the driver no longer lists, shows itself to its user's others."""

import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

import psutil

Sizes = Mapping[str, int]  # bytes by the GPU's UUID
# What a parked process tells its helper: its main thread runs Python; some thread does; the main one may be stuck.
ANSWER, ALIVE, STUCK = b".", b"a", b"?"


def _folder() -> Path:
    return Path(gettempdir(), f"gpumagic-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def private_folder() -> Path:
    (folder := _folder()).mkdir(mode=0o700, exist_ok=True)
    if not _is_private(folder):
        raise PermissionError(f"{folder} is not private to this user")
    return folder


def register(sizes: Sizes) -> None:
    draft = private_folder() / f"{os.getpid()}.draft"
    draft.write_text(json.dumps({"started": psutil.Process().create_time(), "sizes": sizes}))
    draft.replace(draft.with_suffix(".parked"))


def unregister() -> None:
    with suppress(OSError):
        (private_folder() / f"{os.getpid()}.parked").unlink()


@contextmanager
def resume_lock() -> Iterator[None]:
    """Two processes that resume at once must not both count on the same room."""
    import fcntl

    with (private_folder() / "resuming").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def parked_processes() -> dict[int, Sizes]:
    """By PID. A killed process leaves its note behind, and its PID may go to another."""
    found = {}
    with suppress(OSError):
        for file in _folder().glob("*.parked") if sys.platform != "win32" and _is_private(_folder()) else ():
            with suppress(OSError, ValueError, KeyError, psutil.Error):
                note, process = json.loads(file.read_text()), psutil.Process(int(file.stem))
                # The start is counted from the boot, whose time moves when the clock is set.
                if abs(process.create_time() - note["started"]) < 60 and process.status() != psutil.STATUS_ZOMBIE:
                    found[process.pid] = note["sizes"]
    return found
