"""Turns a call stack into the source lines that a reader cares about."""

import linecache
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple
from weakref import WeakValueDictionary

from gpumagic._libraries.protocol import Library
from gpumagic._libraries.tracing import MOST_CACHED_FRAMES, Frame, ModuleName, Purpose, Stack
from gpumagic._process.sites import Source, is_users_file


class Line(NamedTuple):
    place: str
    source: str
    called_from: str = ""  # the line of the cell, where this one is in a function


@dataclass(frozen=True, eq=False)
class Origin:
    """Where and why an allocation was made or freed. Allocations that are equal in this are reported together."""

    purpose: Purpose
    line: Line | None = None  # the user's innermost
    library_line: Line | None = None  # inside that, the innermost of a library that is not the array library
    stack: Stack = ()  # kept only where it can show a module


ModuleOf = Callable[[Origin], ModuleName | None]


class Origins:
    """Gives one `Origin` object for all stacks that mean the same."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._by_stack: dict[tuple[str, Stack], Origin] = {}
        self._frame_count = 0
        self._by_meaning = WeakValueDictionary[tuple[Purpose, Line | None, Line | None, Stack], Origin]()

    def of(self, library: Library, stack: Stack) -> Origin:
        key = (library.name, stack)
        origin = self._by_stack.get(key)
        if origin is not None:
            return origin
        self._frame_count += len(stack)
        if self._frame_count > MOST_CACHED_FRAMES:
            self._by_stack = {}
            self._frame_count = 0
        stack = tuple(self._source.without_inner_magics(stack))
        if library.training:
            purpose, stack = library.training.purpose_of(stack)
        else:
            purpose = Purpose()
        user_index = next((index for index, frame in enumerate(stack) if is_users_file(frame[0])), len(stack))
        inner = next((frame for frame in stack[:user_index] if _is_other_library(frame[0], library.packages)), None)
        line = self._line(stack[user_index]) if user_index < len(stack) else None
        called_from = self._calling_line(stack[user_index:])
        # Before Python 3.12, a comprehension is a call from its own line.
        if line and called_from != line.place:
            line = line._replace(called_from=called_from)
        library_line = _line_of_file(inner) if inner else None
        can_show_module = any(function == "forward" for *_, function in stack)
        origin = self.with_meaning(purpose, line, library_line, stack if can_show_module else ())
        self._by_stack[key] = origin
        return origin

    def with_meaning(self, purpose: Purpose, line: Line | None, library_line: Line | None, stack: Stack) -> Origin:
        meaning = purpose, line, library_line, stack
        origin = self._by_meaning.get(meaning)
        if origin is None:
            origin = self._by_meaning.setdefault(meaning, Origin(*meaning))
        return origin

    def _calling_line(self, stack: Stack) -> str:
        """Names the line of the cell that the innermost frame was called from, unless it is itself one."""
        for depth, (filename, number, function) in enumerate(stack):
            if filename == self._source.filename and self._source.is_top_level(function):
                return f"line {number}" if depth else ""
        return ""

    def _line(self, frame: Frame) -> Line:
        filename, number, function = frame
        inside = "" if function.startswith("<") else f" in {function}()"
        if filename == self._source.filename:
            return Line(f"line {number}{inside}", self._source.text_of(number).strip())
        name = _name_of(filename)
        if name.endswith(".py") and name[:-3].isidentifier():
            return _line_of_file(frame)
        return Line(f"line {number}{inside or ' of another cell'}", linecache.getline(filename, number).strip())


@lru_cache(maxsize=1024)
def _is_other_library(filename: str, own_packages: tuple[str, ...]) -> bool:
    _, is_installed, path = PurePath(filename).as_posix().rpartition("-packages/")
    return bool(is_installed) and path.partition("/")[0] not in (*own_packages, "gpumagic", "IPython")


@lru_cache(maxsize=1024)
def _name_of(filename: str) -> str:
    return PurePath(filename).name


def _line_of_file(frame: Frame) -> Line:
    filename, number, _ = frame
    return Line(f"{_name_of(filename)}:{number}", linecache.getline(filename, number).strip())
