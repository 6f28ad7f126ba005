"""The views of a cell's report: in full, with the sections that its flags add, and as one line."""

from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_count, format_delta, format_size
from gpumagic._records.devices import Gpu
from gpumagic._records.diagnosis import BUDGET
from gpumagic._records.kinds import Phase
from gpumagic._records.ledger import OUTSIDE_THE_POOLS
from gpumagic._records.report import (
    Accumulation,
    Breakdown,
    BudgetCheck,
    GpuReport,
    Growth,
    NativeSite,
    PeakLine,
    PeakPart,
    Repetition,
    Report,
    Share,
    SourceLine,
)
from gpumagic._render.ledger import (
    bar_of,
    change_lines,
    children_sections,
    free_fact,
    host_section,
    host_title,
    no_gpu_section,
    notes_of,
    row_lines,
    title_of,
)
from gpumagic._render.remedies import code_sections, remedy_sections
from gpumagic._render.view import Column, Grid, Line, Section, view

_PHASES = {Phase.FORWARD: "the forward pass", Phase.BACKWARD: "the backward pass", Phase.OPTIMISER: "the optimiser"}
_SHARES = 3
_ARRAYS = 3
# Less than one part in so many of the peak is left out.
_LEAST_ROW, _LEAST_ARRAY = 100, 20
_LIBRARY_LINES = 5
_LONGEST_SOURCE = 90
_FUNCTIONS = 2
_IN_ONE_LINE = 3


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
        name = f"the rest of {name}"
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
    place = f"{line.place}, from {line.called_from}" if line.called_from else line.place
    return format_size(line.size_bytes), indent + place, source


def _rows(breakdown: Breakdown, top: int) -> Iterator[tuple[str, str, str]]:
    def is_large(line: PeakLine) -> bool:
        return _is_worth_a_row(line.size_bytes, breakdown)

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


def _timeline(breakdown: Breakdown) -> Iterator[Column]:
    roles = [series.role for series in breakdown.timeline]
    moments = list(zip(*(series.sizes_bytes for series in breakdown.timeline), strict=True))
    steps = breakdown.timeline_steps
    ticks = {len(moments) - 1: "end", 0: "start"}
    for index, sizes in enumerate(moments):
        step = f"step {steps[index]:,}" if steps and steps[index] else ""
        tick = ticks.get(index, "")
        if step and (index == 0 or steps[index] != steps[index - 1]):
            tick = step
        yield Column(step or "in use", list(zip(roles, sizes, strict=True)), tick)


def peak_sections(
    breakdown: Breakdown, gpu: Gpu, top: int, diagnosis: Sequence[Section] = (), spilled_bytes: int = 0
) -> Iterator[Section]:
    """Shows what a peak was made of. The `diagnosis` comes before the details."""
    title = f"Peak {format_size(breakdown.size_bytes)} on {gpu.label}{_with_spilled(spilled_bytes)}"
    timeline = list(_timeline(breakdown))
    when = _when(breakdown)
    facts = [when] if when else []
    if breakdown.need:
        room = breakdown.need.room_bytes or 0
        bound = "the budget" if breakdown.need.limit == BUDGET else f"the {format_size(room)} that the GPU has for it"
        facts.insert(0, f"{format_size(breakdown.size_bytes - room)} above {bound}")
    yield Section(title, facts)
    yield from diagnosis
    parts = [part for part in breakdown.parts if _is_worth_a_row(part.size_bytes, breakdown)]
    yield Section(chart=timeline if len(timeline) > 1 else (), lines=list(map(_part, parts)))
    arrays = [array for array in breakdown.arrays[:_ARRAYS] if array.size_bytes * _LEAST_ARRAY >= breakdown.size_bytes]
    if arrays:
        rows = [(format_size(array.size_bytes), array.detail, array.path) for array in arrays]
        yield Section(grid=Grid(("at the peak", "largest arrays", ""), ">`<", rows))
    rows = list(_rows(breakdown, top))
    if rows:
        yield Section(grid=Grid(("at the peak", "made by", ""), ">`~", rows))


def breakdown_sections(breakdown: Breakdown, gpu: Gpu, top: int, spilled_bytes: int = 0) -> Iterator[Section]:
    yield from peak_sections(breakdown, gpu, top, list(_diagnosis(breakdown)), spilled_bytes)
    yield from code_sections(breakdown.remedies)


def _is_worth_a_row(size: int, breakdown: Breakdown) -> bool:
    return size * _LEAST_ROW >= breakdown.size_bytes


def _diagnosis(breakdown: Breakdown) -> Iterator[Section]:
    notes = [*(_growth(growth, breakdown.steps) for growth in breakdown.growth), *breakdown.advice]
    if notes:
        yield Section(notes=notes)
    yield from remedy_sections(breakdown.remedies, breakdown.need)


def lines_section(lines: Sequence[SourceLine]) -> Section:
    rows = []
    for line in lines:
        kept = format_delta(line.kept_bytes) if line.allocated_bytes else ""
        peak = "" if line.peak_bytes is None else format_size(line.peak_bytes)
        called = [
            f"{format_size(function.size_bytes)} in {function.path}" if function.size_bytes else f"in {function.path}"
            for function in line.functions[:_FUNCTIONS]
        ]
        rows.append((kept, peak, str(line.number), line.source.expandtabs(4), ", ".join(called)))
    return Section(grid=Grid(("kept", "peak in use", "line", "", ""), ">>>~<", rows))


def _native_line(site: NativeSite) -> Line:
    place = f"line {site.line}" if site.line else "another thread"
    made = format_count(site.count, "allocation")
    if not site.unfreed_count:
        fate = "freed again"
    elif site.unfreed_count == site.count:
        fate = "not freed"
    else:
        fate = f"{site.unfreed_count:,} not freed ({format_size(site.unfreed_bytes)})"
    detail = f"{made}, {fate}"
    if site.source:
        detail += f": {site.source}"
    if site.function:
        detail += f", in {site.function}"
    return Line(format_size(site.size_bytes), place, detail, part="outside")


def _native_section(sites: Sequence[NativeSite], top: int) -> Section:
    if not sites:
        return Section("Native allocations", ["none"])
    unfreed = sum(site.unfreed_bytes for site in sites)
    facts = [f"{format_size(unfreed)} not freed" if unfreed else "all freed"]
    if len(sites) > top:
        facts.append(f"{format_count(len(sites) - top, 'more place')} not listed")
    return Section("Native allocations", facts, lines=[_native_line(site) for site in sites[:top]])


def _verdict(growth: Growth, report: Report) -> str:
    if not growth.bytes_per_run and growth.one_off_bytes:
        size = format_size(growth.one_off_bytes)
        return f"{growth.place}: rose by {size}, but not in most runs; more runs can tell whether that is a leak"
    if not growth.bytes_per_run:
        return f"{growth.place}: steady"
    verdict = f"{growth.place}: grows {format_size(growth.bytes_per_run)} per run"
    if growth.holders:
        if len(growth.holders) > 1:
            names = ", ".join(f"{holder.path} ({format_size(holder.size_bytes)})" for holder in growth.holders)
        else:
            names = growth.holders[0].path
        verdict += f", {names}" if growth.holders[0].path == OUTSIDE_THE_POOLS else f", held by {names}"
    if any(holder.path == OUTSIDE_THE_POOLS for holder in growth.holders):
        leak = next((site for site in report.native or () if site.unfreed_count), None)
        verdict += f", at line {leak.line}" if leak and leak.line else "; `--native` finds the line"
    return verdict


def _repeat_section(repetition: Repetition, report: Report) -> Section:
    runs = format_count(repetition.runs, "run")
    if not repetition.growth:
        return Section(runs, ["too few to tell a leak from the warm-up"])
    warm_up = f"the first {repetition.warm_up_runs}" if repetition.warm_up_runs > 1 else "the first"
    notes = [_verdict(growth, report) for growth in repetition.growth]
    return Section(runs, [f"{warm_up} taken as warm-up"], notes=notes)


def _budget_note(check: BudgetCheck, report: Report) -> str:
    budget = f"budget of {format_size(check.budget_bytes)}"
    if not check.checked:
        reason = "there are no GPU figures" if report.no_gpu_reason else check.unchecked_reason
        return f"The {budget} was not checked, since {reason}."
    if check.exceeded:
        return f"Over the {budget}."
    if check.exact:
        return f"Within the {budget}."
    most = max(gpu.peak_bound_bytes or 0 for gpu in report.gpus)
    return f"Within the {budget}: the peak was at most {format_size(most)}."


def added_sections(report: Report) -> Iterator[Section]:
    if report.native is not None:
        yield _native_section(report.native, report.top)
    if report.repetition:
        yield _repeat_section(report.repetition, report)
    notes: list[str] = list(report.notes)
    if report.budget:
        notes.append(_budget_note(report.budget, report))
    if notes:
        yield Section(notes=notes)


def _total(report: GpuReport) -> str:
    if report.delta_bytes is not None:
        return f"{format_size(report.after.process_bytes)} ({format_delta(report.delta_bytes)})"
    before = report.before.memory
    after = report.after.memory
    if before and after:
        return f"unknown (whole GPU {format_delta(after.used_bytes - before.used_bytes)})"
    return "unknown"


def _peak(report: GpuReport) -> str:
    sampled = " (sampled)" if report.peak_live_method == "sampled" else ""
    return f"peak in use {format_size(report.peak_live_bytes)}{sampled}{_with_spilled(report.before.spilled_bytes)}"


def _with_spilled(size: int) -> str:
    return f", counting {format_size(size)} that had spilled to host RAM" if size else ""


def _section(report: GpuReport, top: int) -> Section:
    before = report.before.process_bytes
    after = report.after.process_bytes
    start = f"{format_size(before)} → " if report.delta_bytes else ""
    facts = [f"this process {start}{_total(report)}", _peak(report)]
    if (report.peak_process_bytes or 0) > max(before or 0, after or 0):
        facts.append(f"process peak {format_size(report.peak_process_bytes)} (sampled)")
    facts += free_fact(report.after)
    changes = report.changes
    if report.breakdown:
        changes = tuple(change for change in changes if _is_worth_a_row(abs(change.delta_bytes), report.breakdown))
    notes = notes_of(report.after) if _others_matter(report) else report.after.notes
    bar = () if report.breakdown else bar_of(report.after.rows)
    return Section(title_of(report.gpu), facts, bar, change_lines(changes, top), notes)


def _spilled_sections(report: GpuReport, top: int) -> list[Section]:
    """Shows what the code left spilled, or freed there. The GPU's own figures do not."""
    after = report.after
    delta = after.spilled_bytes - report.before.spilled_bytes
    if not delta:
        return []
    old = {(row.name, row.size_bytes) for row in report.before.offloaded}
    rows = [row for row in after.offloaded if (row.name, row.size_bytes) not in old]
    title = host_title(after if after.spilled_bytes else report.before)
    return [Section(title, [f"{format_size(after.spilled_bytes)} ({format_delta(delta)})"], lines=row_lines(rows, top))]


def _others_matter(report: GpuReport) -> bool:
    """Says whether the GPU is so full that the code could not take as much again."""
    memory = report.after.memory
    return memory is None or memory.free_bytes < max(report.peak_live_bytes, memory.total_bytes // 10)


@view.register
def _(report: Report) -> list[Section]:
    if not (report.gpus or report.children):
        return [no_gpu_section(report.no_gpu_reason), *host_only(report)]
    sections: list[Section] = []
    for gpu in report.gpus:
        if gpu.breakdown:
            sections += breakdown_sections(gpu.breakdown, gpu.gpu, report.top, gpu.before.spilled_bytes)
        sections.append(_section(gpu, report.top))
        sections += _spilled_sections(gpu, report.top)
        if gpu.lines:
            sections.append(lines_section(gpu.lines))
    return [*sections, *children_sections(report.children, report.top), *host_only(report)]


def host_only(report: Report) -> list[Section]:
    return [host_section(report.host_after, report.host_before), *added_sections(report)]


def one_line(report: Report) -> list[Section]:
    """Gives a line for each GPU whose memory changed, and the notes of each whose driver has stopped giving figures."""
    sections = []
    for gpu in report.gpus:
        changes = [change for change in gpu.changes if change.delta_bytes]
        if changes:
            changes.sort(key=lambda change: change.part in ("cache", "outside"))
            listed = [f"{change.name} {format_delta(change.delta_bytes)}" for change in changes[:_IN_ONE_LINE]]
            rest = len(changes) - len(listed)
            if rest:
                listed.append(f"{rest} more")
            sections.append(Section(gpu.gpu.label, [_total(gpu), ", ".join(listed), _peak(gpu)]))
        if gpu.before.process_bytes and gpu.after.process_bytes is None:
            sections.append(Section(notes=gpu.after.notes))
    return sections
