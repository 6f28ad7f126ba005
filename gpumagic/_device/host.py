"""How much more host RAM this process can take."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By the controllers that a line of the membership names: the folder, the limit, the use, and the file cache
# within it. The kernel reclaims the cache's active pages too before it kills anything.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def available_bytes() -> int:
    """Says how much more host RAM this process can take.

    A container or a batch job is killed at its cgroup's limit, however much the machine has free.
    """
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def return_freed_memory() -> None:
    """Asks glibc to give back the pages of many small blocks that have been freed, which it would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _room_in_cgroups() -> Iterator[int]:
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _VERSIONS:
            continue
        top, limit, use, caches = _VERSIONS[controllers]
        for group in (Path(path), *Path(path).parents):
            folder = _CGROUPS / top / group.relative_to("/")
            # A group with no limit says "max", and a container sees only some of the groups.
            with suppress(OSError, ValueError):
                statistics = (folder / "memory.stat").read_text()
                figures = dict(map(str.split, statistics.splitlines()))
                used_bytes = int((folder / use).read_text())
                cached_bytes = sum(int(figures.get(cache, 0)) for cache in caches)
                limit_bytes = int((folder / limit).read_text())
                yield limit_bytes - (used_bytes - cached_bytes)
