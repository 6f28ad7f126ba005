"""This process's address space. It is empty off Linux."""

import sys
from pathlib import Path
from typing import NamedTuple


class Mapping(NamedTuple):
    """A range of this process's address space."""

    start: int
    end: int
    permissions: str
    path: str


def read_mappings() -> list[Mapping]:
    # psutil would read each mapping's page counts too, which takes seconds in a large process.
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines() if sys.platform == "linux" else []
    mappings = []
    for line in lines:
        span, permissions, _, _, _, *path = line.split(maxsplit=5)
        start, end = span.split("-")
        mappings.append(Mapping(int(start, 16), int(end, 16), permissions, "".join(path)))
    return mappings
