"""The views of a Dask cluster's snapshot, report and reset."""

from collections.abc import Sequence
from dataclasses import replace

from gpumagic._core.units import format_delta, format_size
from gpumagic._records.cluster import COUNTED, ClusterHost, ClusterReport, ClusterReset, ClusterSnapshot, Standout
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Row
from gpumagic._render.ledger import bar_of, change_lines, row_lines
from gpumagic._render.reset import step_line, still_held
from gpumagic._render.view import Section, view
from gpumagic._render.workers import (
    CACHE,
    CHANGE,
    IN_USE,
    PEAK,
    PROCESS,
    Figure,
    WorkerTable,
    cluster_facts,
    format_figure,
    format_peak,
    name_workers,
)

_TITLE = "Dask cluster"
_NO_WORKERS = Section(_TITLE, ["no workers"])


def _standout_notes(standout: Standout | None, verb: str) -> list[str]:
    if standout is None:
        return []
    who = name_workers([standout.worker]).removeprefix("worker ")
    cause = f" Most of the difference is {standout.holder}." if standout.holder else ""
    sizes = f"{verb} {format_size(standout.size_bytes)}, and the others' median is {format_size(standout.median_bytes)}"
    return [f"Worker {who} stands out: it {sizes}.{cause}"]


@view.register
def _(snapshot: ClusterSnapshot) -> list[Section]:
    if not snapshot.workers:
        return [_NO_WORKERS]
    hosts, usage, standout = snapshot.hosts, snapshot.usage, snapshot.standout
    facts = cluster_facts(hosts, snapshot.workers)
    facts += [f"workers hold {PROCESS.write(usage)}", f"in use {IN_USE.write(usage)}"] if hosts else []
    table = WorkerTable(
        hosts,
        snapshot.workers,
        (PROCESS, IN_USE, CACHE) if hosts else (),
        lambda one: one.process_bytes or one.live_bytes,
        standout.worker if standout else None,
    )
    notes = [*_standout_notes(standout, "holds"), *snapshot.notes]
    return [
        Section(_TITLE, facts, bar_of(snapshot.rows)),
        *table.sections(snapshot.top),
        Section("Held by" * bool(hosts), lines=row_lines(snapshot.rows, snapshot.top), notes=notes),
    ]


def _budget_notes(report: ClusterReport) -> list[str]:
    if report.budget is None:
        return []
    budget = f"budget of {format_size(report.budget.budget_bytes)} for each worker"
    if report.budget.exceeded:
        return [f"Over the {budget}."]
    if missing := [worker.name for worker in report.workers if worker.state not in COUNTED]:
        return [f"The {budget} was not checked on {name_workers(missing)}."]
    if not report.budget.checked:
        reason = report.budget.unchecked_reason if report.hosts else "there are no GPU figures"
        return [f"The {budget} was not checked, since {reason}."]
    return [f"Within the {budget}."]


def _peak_notes(hosts: Sequence[ClusterHost]) -> list[str]:
    methods = [share.usage.peak_live_method for host in hosts for gpu in host.gpus for share in gpu.shares]
    return ["A peak marked ~ is sampled, and may be too low."] if "sampled" in methods else []


@view.register
def _(report: ClusterReport) -> list[Section]:
    if not report.workers:
        return [replace(_NO_WORKERS, notes=_budget_notes(report))]
    hosts, usage, standout = report.hosts, report.usage, report.standout
    facts = cluster_facts(hosts, report.workers)
    if hosts:
        change = "" if usage.delta_bytes is None else f" ({format_delta(usage.delta_bytes)})"
        facts += [f"workers hold {PROCESS.write(usage)}{change}", f"peak in use {format_peak(usage)}"]
    table = WorkerTable(
        hosts,
        report.workers,
        (PROCESS, CHANGE, IN_USE, PEAK) if hosts else (),
        lambda one: one.peak_live_bytes or 0,
        standout.worker if standout else None,
    )
    rows = [row for one in report.workers if one.result for gpu in one.result.gpus for row in gpu.after.rows]
    notes = [*_standout_notes(standout, "peaked at"), *_peak_notes(hosts), *report.notes, *_budget_notes(report)]
    return [
        Section(_TITLE, facts, bar_of(rows)),
        *table.sections(report.top),
        Section("Changed" * bool(report.changes), lines=change_lines(report.changes, report.top), notes=notes),
    ]


def _way_to_let_go(row: Row) -> str:
    """A reset leaves these, which in the notebook's own process it would drop."""
    return row.advice if row.kind in (Kind.OUTPUT, Kind.TRACEBACK) else ""


@view.register
def _(report: ClusterReset) -> list[Section]:
    if not report.workers:
        return [_NO_WORKERS]
    hosts, size = report.hosts, format_size(report.freed_bytes) if report.freed_bytes else "nothing"
    facts = cluster_facts(hosts, report.workers)
    if report.dry_run:
        title = f"%gpureset --dask would give back {'about ' * bool(report.freed_bytes)}{size}"
    else:
        title, facts = f"%gpureset --dask gave back {size}", [*facts, f"{report.seconds:.1f} s"]
    steps = [step_line(step, report.dry_run) for step in report.steps]
    skipped = [f"Skipped {one.name} on {name_workers(one.workers)}: {one.reason}." for one in report.skipped]
    freed = Figure("would go" if report.dry_run else "given back", lambda one: format_figure(one.freed_bytes))
    figures = (freed, PROCESS._replace(heading="process after"), IN_USE) if hosts else ()
    table = WorkerTable(hosts, report.workers, figures, lambda one: one.freed_bytes or 0, can_list_all=False)
    return [
        Section(title, facts, lines=steps, notes=skipped),
        *table.sections(report.top),
        *([still_held(report.still_held, report.dry_run, "%gpumem --dask", _way_to_let_go)] if hosts else []),
    ]
