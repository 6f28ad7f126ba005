"""How much more host RAM this process can take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers that a line of the membership names: the folder, the limit, the use, and the cache within it.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_bytes() -> int:
    """A container or a batch job is killed at its cgroup's limit, however much the machine has free."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _VERSIONS:
            continue
        top, limit, use, cache = _VERSIONS[controllers]
        for group in (Path(path), *Path(path).parents):
            folder = _CGROUPS / top / group.relative_to("/")
            # A group with no limit says "max", and a container sees only some of the groups.
            with suppress(OSError, ValueError):
                figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / use).read_text()) - int(figures.get(cache, 0))
                yield int((folder / limit).read_text()) - used
