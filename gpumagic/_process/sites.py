"""Says which line of the measured code, and which function of the user's, made an allocation."""

import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from gpumagic._libraries.tracing import Frame
from gpumagic._libraries.watching import Site

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent), "<frozen", "<string>")


@lru_cache(maxsize=1024)
def is_users_file(filename: str) -> bool:
    if filename.startswith(_NOT_THE_USERS) or "site-packages" in filename or "dist-packages" in filename:
        return False
    return not any(map(_is_installed_package, Path(filename).parents))


@lru_cache(maxsize=1024)
def _is_installed_package(folder: Path) -> bool:
    """Says whether a folder has a package's metadata beside it. `pip install --target` can put packages anywhere."""
    with suppress(OSError, ValueError):
        return folder.name.isidentifier() and any(folder.parent.glob(f"{folder.name}-*.dist-info"))
    return False


@dataclass(frozen=True)
class Source:
    """The code being measured: a cell, or the function around a `with` block."""

    filename: str
    function: str
    lines: Sequence[str]
    first_line: int = 1  # the first to list
    last_line: int | None = None

    def text_of(self, number: int) -> str:
        return self.lines[number - 1].rstrip() if 0 < number <= len(self.lines) else ""

    @cached_property
    def _has_inner_magic(self) -> bool:
        return any(line.startswith("%%") for line in self.lines[1:])

    def is_top_level(self, function: str) -> bool:
        # IPython 7.34, which Colab has, to 8.4 give each statement's code a name of its own.
        return function == self.function or function.startswith("<cell line")

    def without_inner_magics(self, frames: Iterable[Frame]) -> Iterable[Frame]:
        """Gives the frames with the cell's own lines. A magic such as %%time compiles those below it as a new file."""
        if not self._has_inner_magic:
            return frames
        offsets = {self.filename: 0}
        magic: int | None = None  # the line of the magic whose body comes next
        found = []
        for filename, line, function in reversed(list(frames)):
            if magic and (
                function.startswith(("<module>", "<cell line")) or (filename, function) == ("<magic-timeit>", "inner")
            ):
                while magic < len(self.lines) and not self.text_of(magic + 1):
                    magic += 1
                offsets[filename] = magic
                function = self.function
                magic = None
            if filename in offsets:
                line += offsets[filename]
                filename = self.filename
                magic = line if self.text_of(line).startswith("%%") else None
            found.append((filename, line, function))
        return found[::-1]

    def locate(self, frames: Iterable[Frame]) -> Site | None:
        called = ""
        for filename, line, function in self.without_inner_magics(frames):
            if filename == self.filename and self.is_top_level(function):
                return Site(line, called)
            if not called and not function.startswith("<") and is_users_file(filename):
                name = Path(filename).name
                elsewhere = "" if filename == self.filename else " of its cell"
                is_file = name.endswith(".py") and name[:-3].isidentifier()
                called = f"{function} ({name}:{line})" if is_file else f"{function} (line {line}{elsewhere})"
        return None
