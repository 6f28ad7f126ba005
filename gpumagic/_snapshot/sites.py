"""Says which line of the measured code, and which function of the user's, made an allocation."""

import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from gpumagic._libraries.protocol import Site

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent), "<frozen", "<string>")


@lru_cache(maxsize=1024)
def is_users_file(filename: str) -> bool:
    return (
        not filename.startswith(_NOT_THE_USERS) and "site-packages" not in filename and "dist-packages" not in filename
    )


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

    def locate(self, frames: Iterable[tuple[str, int, str]]) -> Site | None:
        called = ""
        for filename, line, function in frames:
            # IPython 8.0 to 8.4 give each statement's code a name of its own.
            if filename == self.filename and (function == self.function or function.startswith("<cell line")):
                return Site(line, called)
            if not called and not function.startswith("<") and is_users_file(filename):
                name = Path(filename).name
                elsewhere = "" if filename == self.filename else " of its cell"
                is_file = name.endswith(".py") and name[:-3].isidentifier()
                called = f"{function} ({name}:{line})" if is_file else f"{function} (line {line}{elsewhere})"
        return None
