"""The sections that --peak adds to a report."""

from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_size
from gpumagic._records.breakdown import Accumulation, Breakdown, PeakLine, PeakPart, Share
from gpumagic._records.devices import Gpu
from gpumagic._records.kinds import Phase
from gpumagic._render.view import Column, Grid, Line, Section

_PHASES = {Phase.FORWARD: "the forward pass", Phase.BACKWARD: "the backward pass", Phase.OPTIMISER: "the optimiser"}
_SHARES = 3
_LIBRARY_LINES = 5
_LONGEST_SOURCE = 90


def _when(breakdown: Breakdown) -> str:
    step = f" of step {breakdown.step:,} of {breakdown.steps:,}" if breakdown.step and breakdown.steps > 1 else ""
    phase = f"in {_PHASES[breakdown.phase]}{step}" if breakdown.phase else ""
    place = f"at {breakdown.place}" if breakdown.place else ""
    return ", ".join(filter(None, [phase, place]))


def _name(share: Share, shares: Sequence[Share]) -> str:
    is_parent = any(other.name.startswith(f"{share.name}.") for other in shares)
    name = share.name
    if share.count > 1:
        name += f" ×{share.count}"
    if is_parent:
        name += " itself"
    return name


def _part(part: PeakPart) -> Line:
    lines = [Line(format_size(share.size_bytes), _name(share, part.shares)) for share in part.shares]
    large_count = sum(share.size_bytes * 100 > part.size_bytes for share in part.shares[:_SHARES])
    detail = ", ".join(f"{line.name} ({line.size})" for line in lines[:large_count])
    if lines and part.shares[0].size_bytes * 100 >= part.size_bytes * 99:
        detail = lines[0].name
    children = lines if len(lines) > _SHARES else ()
    return Line(format_size(part.size_bytes), part.role, detail, part=part.role, children=children)


def _row(line: PeakLine, indent: str = "") -> tuple[str, str, str]:
    source = line.source if len(line.source) <= _LONGEST_SOURCE else line.source[: _LONGEST_SOURCE - 1] + "…"
    return format_size(line.size_bytes), indent + line.place, source


def _rows(breakdown: Breakdown, top: int) -> Iterator[tuple[str, str, str]]:
    def is_large(line: PeakLine) -> bool:
        return line.size_bytes * 200 >= breakdown.size_bytes

    total = sum(line.size_bytes for line in breakdown.lines)
    for line in filter(is_large, breakdown.lines[:top]):
        yield _row(line)
        if line.size_bytes * 2 > total:
            yield from (_row(inner, "  ") for inner in filter(is_large, line.library_lines[:_LIBRARY_LINES]))


def _growth(growth: Accumulation, steps: int) -> str:
    where = f"in {growth.holder}" if growth.holder else f"from {growth.place or 'an unknown line'}"
    pace = "per step" if growth.is_training else "at a time"
    text = f"Memory grows {format_size(growth.bytes_per_step)} {pace}, {where}"
    left = growth.steps_until_full
    if not left:
        return f"{text}."
    if growth.is_training:
        return f"{text}; full near step {_roughly(steps + left)}."
    return f"{text}; full after about {_roughly(left)} more."


def _roughly(count: int) -> str:
    return f"{round(count, 2 - len(str(count))):,}"


def _timeline(breakdown: Breakdown) -> Sequence[Column]:
    roles = [series.role for series in breakdown.timeline]
    moments = zip(*(series.sizes_bytes for series in breakdown.timeline), strict=True)
    return [Column("in use", list(zip(roles, sizes, strict=True))) for sizes in moments]


def breakdown_sections(breakdown: Breakdown, gpu: Gpu, top: int) -> Iterator[Section]:
    title = f"Peak {format_size(breakdown.size_bytes)} on {gpu.label}"
    timeline = _timeline(breakdown)
    when = _when(breakdown)
    facts = [when] if when else []
    chart = timeline if len(timeline) > 1 else ()
    yield Section(title, facts, chart=chart, lines=list(map(_part, breakdown.parts)))
    rows = list(_rows(breakdown, top))
    if rows:
        yield Section(grid=Grid(("at the peak", "made by", ""), ">`~", rows))
    notes = [_growth(growth, breakdown.steps) for growth in breakdown.growth]
    notes += breakdown.advice
    if notes:
        yield Section(notes=notes)
