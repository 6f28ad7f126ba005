"""Lets the walk to arrays find other objects, still without running any of their code."""

from collections.abc import Sequence
from typing import Any

from gpumagic._libraries.protocol import Findings, Library, Pool, Span


class Finder(Library):
    """A library with no memory. Its spans are the `wanted` objects, and a walk enters neither those nor `walls`."""

    name = "gpumagic"

    def __init__(self, wanted: tuple[type, ...] = (), walls: tuple[type, ...] = ()) -> None:
        self._wanted, self.array_types = wanted, (*wanted, *walls)

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        return Findings([Span(one, 0, id(one), 0, 0) for one in arrays if issubclass(type(one), self._wanted)], [])

    def describe(self, array: Any) -> str:
        return ""

    def pools(self, ordinal: int) -> Sequence[Pool]:
        return ()
