"""The process table. Processes are looked up by PID, since scanning the table is slow."""

import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

Value = TypeVar("Value")

# Linux gives the first PID namespace this fixed number.
_HOST_NAMESPACE = 0xEFFFFFFC
_LONGEST_LINEAGE = 64
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class ProcessFacts(NamedTuple):
    """What the process table says of one process."""

    name: str | None
    user: str | None
    is_ours: bool
    command: str | None  # read only for this user's processes
    stopped: bool
    orphaned: bool
    lineage: tuple[int, ...]  # the process itself, then those that it descends from


@lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss


def main_thread_seconds(pid: int) -> float:
    """Says how much CPU time a process's main thread has used. On Linux, that thread has the process's own number."""
    threads = _ask(lambda: psutil.Process(pid).threads()) or ()
    return sum(thread.user_time + thread.system_time for thread in threads if thread.id == pid)


def name_of(pid: int) -> str | None:
    """Gives a process's name, or None where it has gone, or lives outside this container."""
    return _ask(lambda: psutil.Process(pid).name())


def notebook_of(pid: int) -> str | None:
    """Gives the file name of the notebook that one of this user's kernels was started for, or None."""

    def read() -> str | None:
        process = psutil.Process(pid)
        # A kernel's children inherit its environment, but not its command.
        if not (_is_ours(process) and any("ipykernel" in argument for argument in process.cmdline()[:4])):
            return None
        path = process.environ().get("JPY_SESSION_NAME", "")
        # If it has been renamed since, the name would mislead.
        return Path(path).name if path.endswith(".ipynb") and Path(path).exists() else None

    return _ask(read)


def command_of(pid: int) -> str | None:
    """Gives a process's command line, or None for another user's process, whose arguments may hold secrets."""

    def read() -> str | None:
        process = psutil.Process(pid)
        if not _is_ours(process):
            return None
        return shlex.join(process.cmdline()) or None

    return _ask(read)


def facts_of(pid: int) -> ProcessFacts | None:
    """Reads the facts of a process, or gives None where it has gone, or lives outside this container."""

    def read() -> ProcessFacts:
        process = psutil.Process(pid)
        with process.oneshot():
            return ProcessFacts(
                name=_ask(process.name),
                user=_ask(process.username),
                is_ours=bool(_ask(lambda: _is_ours(process))),
                command=command_of(pid),
                stopped=process.status() in _STOPPED,
                orphaned=_first_session(pid, process.ppid()) is not None,
                lineage=lineage_of(pid),
            )

    return _ask(read)


def stamp_of(pid: int) -> object:
    """Gives a value that changes when the process is stopped, continued, adopted or replaced.

    It is much cheaper to read than the facts.
    """

    def read() -> object:
        process = psutil.Process(pid)
        with process.oneshot():
            return process.create_time(), process.ppid(), process.status() in _STOPPED

    return _ask(read)


def has_loaded_cuda(pid: int) -> bool | None:
    """Says whether a process has loaded the driver's library.

    It gives None where that cannot be seen: off Linux, and for a zombie or another user's process.
    """
    try:
        mappings = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return None
    return b"/libcuda.so" in mappings if mappings else None


def has_children() -> bool:
    """Says whether this process has a child, without scanning the process table where the system can tell."""
    if sys.platform != "linux":
        return bool(descendants())
    try:
        # This leaves a child that has ended for its owner to collect.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def descendants() -> list[int]:
    """Lists the PIDs of the running processes that this one has started, and theirs. This alone scans the table."""
    children = _ask(lambda: psutil.Process().children(recursive=True)) or []
    return [child.pid for child in children if _ask(child.status) not in (None, psutil.STATUS_ZOMBIE)]


def own_group() -> set[int]:
    """Lists the PIDs in this process's group, where its descendants stay when their parents end. Windows has none."""
    if sys.platform == "win32":
        return set()
    return {pid for pid in psutil.pids() if _ask(partial(os.getpgid, pid)) == os.getpgrp()}


def new_orphans(old_group: set[int]) -> set[int]:
    """Lists the running processes that have joined this process's group, and have lost their parents."""
    group = own_group()
    orphans = set()
    for pid in group - old_group:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            is_adopted = process.ppid() not in group or (process.ppid() == 1 and os.getpid() != 1)
            if is_adopted and process.status() != psutil.STATUS_ZOMBIE:
                orphans.add(pid)
    return orphans


def is_new_daemon(pid: int, since: float) -> bool:
    """Says whether one of this user's processes has started since that time, and has been adopted by the system.

    If it has a session of its own, nothing shows any more who started it.
    """

    def read() -> bool:
        process = psutil.Process(pid)
        parent = process.parent()
        if not (parent and _is_ours(process) and process.create_time() >= since):
            return False
        # Otherwise it may just as well be a sibling of this process.
        return parent.pid != os.getppid() and (parent.pid == 1 or parent.name() == "systemd")

    return bool(_ask(read))


def sees_host_pids() -> bool:
    """Says whether the PIDs here are the host's. They are not in a container that numbers its processes by itself."""
    return sys.platform != "linux" or _ask(lambda: Path("/proc/self/ns/pid").stat().st_ino) == _HOST_NAMESPACE


def end_command(pid: int, stopped: bool) -> str:
    if os.name == "nt":
        return f"taskkill /F /PID {pid}"
    # A stopped process leaves every other signal that could end it pending.
    return f"kill -9 {pid}" if stopped else f"kill {pid}"


def _ask(query: Callable[[], Value]) -> Value | None:
    try:
        return query()
    except (psutil.Error, OSError, OverflowError):
        return None


def _is_ours(process: psutil.Process) -> bool:
    if sys.platform == "win32":
        return process.username() == psutil.Process().username()
    return process.uids().real == os.getuid()


def _first_session(pid: int, parent: int) -> int | None:
    """Gives the session that an orphan was started in, or None for a process that still has its parent.

    A child is in its parent's session or leads one of its own, so any other was adopted. The parent's
    PID would not tell: services are children of PID 1, and a desktop's orphans are not.
    """
    if sys.platform != "win32" and parent:
        with suppress(OSError):
            session = os.getsid(pid)
            if session not in (pid, os.getsid(parent)):
                return session
    return None


def lineage_of(pid: int) -> tuple[int, ...]:
    """Lists the PID of the process itself, then those that it descends from."""
    lineage: list[int] = []
    with suppress(psutil.Error):
        while pid and pid not in lineage and len(lineage) < _LONGEST_LINEAGE:
            parent = psutil.Process(pid).ppid()
            lineage.append(pid)
            # A kernel leads a session, so its orphans can still be traced to it.
            pid = _first_session(pid, parent) or parent
    return tuple(lineage)
