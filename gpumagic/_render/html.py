"""The HTML form.

An untrusted notebook keeps only inline styles, and GitHub keeps none. So every number is text,
the bar is decoration, and text takes its colour from the theme.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from html import escape as escape_markup
from itertools import accumulate, pairwise

from gpumagic._core.units import format_size
from gpumagic._records.kinds import PeakRole
from gpumagic._render.text import printable
from gpumagic._render.text import write as write_text
from gpumagic._render.view import Column, Grid, Line, Section

# Mid tones that show on both a light and a dark ground, and stay apart for colour-blind readers.
PART_COLOURS = {
    "variable": "#3b86d6",
    "hidden": "#e69f00",
    "unnamed": "#cc79a7",
    "cache": "#1fa883",
    "outside": "#8c8c8c",
    "in use": "#3b86d6",
    "more at the peak": "#e69f00",
    # The roles at a peak are shown just below the ledger's parts, so only the same thing has the same colour.
    PeakRole.VARIABLES: "#3b86d6",
    PeakRole.WEIGHTS: "#8e6fd0",
    PeakRole.GRADIENTS: "#7cc4ee",
    PeakRole.OPTIMISER_STATE: "#9c6b4e",
    PeakRole.ACTIVATIONS: "#e0533d",
    PeakRole.TEMPORARIES: "#d9c93a",
    PeakRole.KV_CACHE: "#d98fb8",
    PeakRole.WORKSPACES: "#5b7f2b",
}
_PART_LABELS = {"variable": "variables", "hidden": "held by no variable", "outside": "outside the pools"}
_CELL = "padding:2px 12px 2px 0;vertical-align:top;max-width:none;background:none;border:none"
_TABLE = "margin:0;font-size:100%;table-layout:auto;border:none"
_COLUMN_STYLES = {
    ">": "text-align:right;white-space:nowrap",
    "`": "text-align:left;white-space:pre;font-family:monospace",
    "~": "text-align:left;white-space:pre-wrap;font-family:monospace",
    "<": "text-align:left",
}
_CHART_HEIGHT = 80
_CHART_WIDTH = 500
_TICK_WIDTH = 60
_WIDEST_NAME = 32
_PIECE = re.compile(r".{1,8}", re.DOTALL)
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=([KMGTPE]iB|Bytes?)\b)")


def _prose(text: str) -> str:
    """Escapes a text, and lets no line end between a size's number and its unit."""
    return _SPACE_BEFORE_UNIT.sub("&nbsp;", escape(text))


def escape(text: str) -> str:
    return escape_markup(printable(text))


def _with_code(text: str) -> str:
    pieces = enumerate(text.split("`"))
    return "".join(f"<code>{escape(piece)}</code>" if index % 2 else _prose(piece) for index, piece in pieces)


def _swatch(part: str) -> str:
    colour = f"background-color:{PART_COLOURS[part]};" if part in PART_COLOURS else ""
    return f'<span style="{colour}display:inline-block;width:9px;height:9px;margin-right:7px"></span>'


def _bar(sizes: Sequence[tuple[str, int]]) -> str:
    sizes = [(part, size) for part, size in sizes if size > 0]
    total = sum(size for _, size in sizes)
    if not total:
        return ""
    pieces = ""
    keys = ""
    for part, size in sizes:
        pieces += f'<div style="width:{size / total:.2%};background-color:{PART_COLOURS[part]}"></div>'
        share = f"{size / total:.0%}" if size * 100 >= total else "&lt;1%"
        keys += f'<span style="margin-right:14px">{_swatch(part)}{_PART_LABELS.get(part, part)} {share}</span> '
    return (
        f'<div style="display:flex;height:8px;max-width:720px;margin:5px 0 2px">{pieces}</div>'
        f'<div style="font-size:85%;margin-bottom:4px">{keys}</div>'
    )


def _remark(line: Line) -> str:
    advice = f"<em>{_with_code(line.advice)}</em>" if line.advice else ""
    remark = " · ".join(filter(None, [_prose(line.detail), advice]))
    if not line.children:
        return remark
    return f'<details><summary style="cursor:pointer">{remark or "parts"}</summary>{_table(line.children)}</details>'


def _breakable(text: str) -> str:
    """Escapes a text, and lets a line end inside a long word. The table would otherwise squeeze its other columns."""
    return "<wbr>".join(map(escape, _PIECE.findall(text)))


def _name_cell(line: Line) -> str:
    style = _COLUMN_STYLES["`"]
    if len(line.name) > _WIDEST_NAME:
        style = f"{_COLUMN_STYLES['~']};width:{_WIDEST_NAME * 0.65:.0f}em"
    swatch = _swatch(line.part) if line.part else ""
    name = _breakable(line.name) if len(line.name) > _WIDEST_NAME else escape(line.name)
    return f'<td style="{_CELL};{style}">{swatch}{name}</td>'


def _table(lines: Sequence[Line]) -> str:
    rows = "".join(
        '<tr style="background:none">'
        f'<td style="{_CELL};{_COLUMN_STYLES[">"]}">{escape(line.size)}</td>'
        f"{_name_cell(line)}"
        f'<td style="{_CELL};text-align:left;overflow-wrap:anywhere">{_remark(line)}</td></tr>'
        for line in lines
    )
    return f'<table style="{_TABLE}">{rows}</table>' if rows else ""


def _column(column: Column, highest: int, width: int) -> str:
    # The edges are rounded and not the heights, so that the errors do not add up.
    edges = [round(level / highest * _CHART_HEIGHT) for level in accumulate(size for _, size in column.sizes)]
    pieces = [(part, top - foot) for (part, _), foot, top in zip(column.sizes, [0, *edges], edges, strict=False)]
    stack = "".join(
        f'<div style="height:{height}px;background-color:{PART_COLOURS[part]}"></div>'
        for part, height in reversed(pieces)
        if height
    )
    title = escape(f"{column.label}: {format_size(column.total_bytes)}")
    return f'<div title="{title}" style="width:{width}px">{stack}</div>'


def _ticks(columns: Sequence[Column], width: int) -> str:
    """Writes the labels of the horizontal axis, leaving out any that would run into the one before."""
    starts: list[int] = []
    for index, column in enumerate(columns):
        if column.tick and (not starts or (index - starts[-1]) * width >= _TICK_WIDTH):
            starts.append(index)
    if not starts:
        return ""
    ticks = f'<div style="width:{starts[0] * width}px"></div>'
    for start, end in pairwise([*starts, len(columns)]):
        style = f"width:{(end - start) * width - 3}px;padding-left:2px;border-left:1px solid #8c8c8c;white-space:nowrap"
        ticks += f'<div style="{style}">{escape(columns[start].tick)}</div>'
    return f'<div style="display:flex">{ticks}</div>'


def _chart(columns: Sequence[Column]) -> str:
    totals = [column.total_bytes for column in columns]
    highest = max(totals, default=0)
    if not highest:
        return ""
    width = min(18, _CHART_WIDTH // len(columns))
    offset = totals.index(highest) * width + width // 2
    mark = f'<div style="padding-left:{max(0, offset - 5)}px;white-space:nowrap">▼ {format_size(highest)}</div>'
    bars = "".join(_column(column, highest, width) for column in columns)
    frame = f"height:{_CHART_HEIGHT}px;width:{width * len(columns)}px;border-bottom:1px solid #8c8c8c"
    plot = f'{mark}<div style="display:flex;align-items:flex-end;{frame}">{bars}</div>{_ticks(columns, width)}'
    # Only the parts that are high enough to be seen.
    parts = (part for column in columns for part, size in column.sizes if size * _CHART_HEIGHT >= highest)
    keys = [f'<span style="white-space:nowrap">{_swatch(part)}{part}</span>' for part in dict.fromkeys(parts)]
    return f'<div style="font-size:85%;margin:4px 0">{plot}{" &nbsp; ".join(keys)}</div>'


def _grid(grid: Grid) -> str:
    styles = [_COLUMN_STYLES[style] for style in grid.styles]

    def row(tag: str, cells: Sequence[str]) -> str:
        shown = ""
        for cell, style, css in zip(cells, grid.styles, styles, strict=True):
            content = _with_code(cell) if style == "<" else escape(cell)
            if style == "~":
                css += ";overflow-wrap:anywhere;min-width:8em" if cell else ""
            shown += f'<{tag} style="{_CELL};{css}">{content}</{tag}>'
        return f'<tr style="background:none">{shown}</tr>'

    head = row("th", grid.headings) if any(grid.headings) else ""
    body = "".join(row("td", cells) for cells in grid.rows)
    return f'<table style="{_TABLE}">{head}{body}</table>'


def _folded(section: Section) -> str:
    # As text, since a table of hundreds of rows, each cell with its style, would bloat the notebook.
    body = escape_markup(write_text([replace(section, title="")]))
    style = "margin:0;max-height:400px;overflow:auto;white-space:pre;background:none"
    summary = f'<summary style="cursor:pointer">{escape(section.title)}</summary>'
    return f'<details>{summary}<pre style="{style}">{body}</pre></details>'


def heading_of(title: str, facts: Sequence[str]) -> str:
    pieces = [f"<b>{_prose(title)}</b>"] if title else []
    pieces += map(_with_code, facts)
    return " · ".join(pieces)


def _section(section: Section) -> str:
    heading = heading_of(section.title, section.facts)
    notes = "".join(f'<div style="margin-top:2px">{_with_code(note)}</div>' for note in section.notes)
    body = _bar(section.bar) + _chart(section.chart)
    if section.code:
        style = "margin:2px 0;padding:4px 8px;overflow:auto;white-space:pre"
        body += f'<pre style="{style}">{escape_markup(section.code)}</pre>'
    if section.grid:
        body += _grid(section.grid)
    if section.folded:
        body += _folded(section.folded)
    return f'<div style="margin:0 0 5px"><div>{heading}</div>{body}{_table(section.lines)}{notes}</div>'


def write(sections: Sequence[Section]) -> str:
    # The classes stop MathJax from reading a name with dollar signs as a formula.
    style = "font-size:13px;line-height:1.45;margin-top:3px"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(map(_section, sections))}</div>'
