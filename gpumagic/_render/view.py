"""What is shown, apart from how. In advice and notes, commands stand between backticks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from importlib import import_module

from gpumagic._records.messages import Message


@dataclass(frozen=True)
class Line:
    """One line of a section."""

    size: str
    name: str
    detail: str = ""
    advice: str = ""
    part: str = ""  # chooses the colour
    children: Sequence["Line"] = ()


@dataclass(frozen=True)
class Grid:
    """A table within a section."""

    headings: Sequence[str]  # all empty for a table without any
    styles: str  # for each column: ">" for a figure, "`" for a name, "~" for source code and "<" for a note
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Column:
    """One bar of a chart."""

    label: str
    sizes: Sequence[tuple[str, int]]  # bytes by part, from the bottom up
    tick: str = ""  # what the axis says where this bar begins

    @property
    def total_bytes(self) -> int:
        return sum(size for _, size in self.sizes)


@dataclass(frozen=True)
class Section:
    """A heading with its lines."""

    title: str = ""
    facts: Sequence[str] = ()
    bar: Sequence[tuple[str, int]] = ()  # bytes by part
    lines: Sequence[Line] = ()
    notes: Sequence[str] = ()
    chart: Sequence[Column] = ()
    grid: Grid | None = None
    folded: "Section | None" = None  # only HTML has it, and opens it by its title
    code: str = ""  # to be pasted
    widest_name: int = 28  # in text, a name with more characters juts out of its column


@singledispatch
def view(record: object) -> Sequence[Section]:
    """Gives the sections that show a record.

    The view of a record of `_records/NAME.py` is in `NAME.py` here, which is imported when it is first needed.
    """
    import_module(type(record).__module__.replace("._records.", "._render."))
    found = view.dispatch(type(record))
    if found is view.dispatch(object):
        raise TypeError(f"{type(record).__name__} has no view")
    return found(record)


def _for_a_program(text: str) -> str:
    return text.in_a_program if isinstance(text, Message) else text


def outside_ipython(sections: Iterable[Section]) -> Iterator[Section]:
    for section in sections:
        lines = [replace(line, advice=_for_a_program(line.advice)) for line in section.lines]
        notes = list(filter(None, map(_for_a_program, section.notes)))
        grid = section.grid and replace(
            section.grid, rows=[list(map(_for_a_program, row)) for row in section.grid.rows]
        )
        yield replace(section, lines=lines, notes=notes, grid=grid)
