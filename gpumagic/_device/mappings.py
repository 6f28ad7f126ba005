"""This process's address space, and the native libraries in it that can call CUDA. It is empty off Linux."""

import mmap
import re
import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

_CUDA = r"cuda|cudart|cublas\w*|cufft\w*|curand|cusolver\w*|cusparse\w*|cudnn\w*|cutensor\w*|nccl"
# A library names CUDA's among its dependencies, or, where the runtime is linked in, in order to open the driver.
_MENTION = re.compile(rf"lib(?:{_CUDA})[.-]".encode())
_NVIDIAS_OWN = re.compile(
    rf"lib(?:{_CUDA}|cupti|cufile\w*|cudadebugger|nvidia-[\w-]+|nv(?:rtc|JitLink|shmem|vm|perf)[\w-]*)\.so"
)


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


def libraries_using_cuda(known_folders: Collection[Path]) -> list[Path]:
    """Lists the loaded native libraries that may call CUDA.

    It leaves out NVIDIA's own, which keep state only for their callers, and those below the known folders.
    """
    executable = [mapping for mapping in read_mappings() if "x" in mapping.permissions]
    paths = {Path(mapping.path) for mapping in executable if mapping.path.startswith("/")}
    libraries = []
    for path in paths:
        if _NVIDIAS_OWN.match(path.name) or set(known_folders) & set(path.parents):
            continue
        if may_use_cuda(path):
            libraries.append(path)
    return sorted(libraries)


@cache
def may_use_cuda(path: Path) -> bool:
    """Says whether a native library names one of CUDA's."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return _MENTION.search(contents) is not None
    except (OSError, ValueError):
        # A library that was rebuilt since it was loaded, as happens to one under development.
        return ".so" in path.name and not path.name.startswith(("libc.", "libm.", "ld-"))
