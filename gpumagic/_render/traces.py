"""The sections that --lines, --native, --repeat and --budget add to a report."""

from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_count, format_delta, format_size
from gpumagic._records.ledger import OUTSIDE_THE_POOLS
from gpumagic._records.report import BudgetCheck, Growth, NativeSite, Repetition, Report, SourceLine
from gpumagic._render.view import Grid, Line, Section

_FUNCTIONS = 2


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
        facts.append(f"{len(sites) - top:,} more places not listed")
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
