"""The text form."""

import math
import unicodedata
from collections.abc import Iterator, Sequence

from gpumagic._render.view import Column, Grid, Section

_HEIGHTS = " ▁▂▃▄▅▆▇█"


def printable(text: str) -> str:
    """Escapes what cannot be printed. Names come from the user's data, and must not move the cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _width(text: str) -> int:
    """Gives the text's width in a terminal's columns."""
    characters = (character for character in printable(text) if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in characters)


def _chart(columns: Sequence[Column]) -> str:
    highest = max(1, *(column.total_bytes for column in columns))
    return "  " + "".join(_HEIGHTS[math.ceil(column.total_bytes / highest * 8)] for column in columns)


def _cell(text: str, style: str) -> str:
    return text.replace("`", "") if style == "<" else text


def _padded(text: str, style: str, width: int) -> str:
    padding = " " * (width - _width(text))
    return padding + text if style == ">" else text + padding


def _grid(grid: Grid) -> Iterator[str]:
    shown = (grid.headings, *grid.rows) if any(grid.headings) else grid.rows
    rows = [list(map(_cell, row, grid.styles)) for row in shown]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(["", *map(_padded, row, grid.styles, widths)]).rstrip()


def _section(section: Section) -> Iterator[str]:
    heading = " · ".join(filter(None, [section.title, *(fact.replace("`", "") for fact in section.facts)]))
    if heading:
        yield heading
    if section.code:
        yield from [*section.code.splitlines(), ""]
    if section.chart:
        yield _chart(section.chart)
    if section.grid:
        yield from _grid(section.grid)
    size_width = max((len(line.size) for line in section.lines), default=0)
    name_width = max((_width(line.name) for line in section.lines if len(line.name) <= section.widest_name), default=0)
    for line in section.lines:
        remark = "; ".join(filter(None, [line.detail, line.advice.replace("`", "")]))
        name = line.name + " " * (name_width - _width(line.name))
        yield f"  {line.size:>{size_width}}  {name}  {remark}".rstrip()
    yield from (note.replace("`", "") for note in section.notes)


def write(sections: Sequence[Section]) -> str:
    return "\n".join(printable(line) for section in sections for line in _section(section))
