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
    hosts = snapshot.hosts
    standout = snapshot.standout
    facts = cluster_facts(hosts, snapshot.workers)
    if hosts:
        facts += [f"workers hold {PROCESS.write(snapshot.usage)}", f"in use {IN_USE.write(snapshot.usage)}"]
    table = WorkerTable(
        hosts,
        snapshot.workers,
        (PROCESS, IN_USE, CACHE) if hosts else (),
        lambda usage: usage.process_bytes or usage.live_bytes,
        standout.worker if standout else None,
    )
    notes = [*_standout_notes(standout, "holds"), *snapshot.notes]
    return [
        Section(_TITLE, facts, bar_of(snapshot.rows)),
        *table.sections(snapshot.top),
        Section("Held by" if hosts else "", lines=row_lines(snapshot.rows, snapshot.top), notes=notes),
    ]


def _budget_notes(report: ClusterReport) -> list[str]:
    if report.budget is None:
        return []
    budget = f"budget of {format_size(report.budget.budget_bytes)} for each worker"
    if report.budget.exceeded:
        return [f"Over the {budget}."]
    missing = [worker.name for worker in report.workers if worker.state not in COUNTED]
    if missing:
        return [f"The {budget} was not checked on {name_workers(missing)}."]
    if not report.budget.checked:
        reason = report.budget.unchecked_reason if report.hosts else "there are no GPU figures"
        return [f"The {budget} was not checked, since {reason}."]
    return [f"Within the {budget}."]


def _peak_notes(hosts: Sequence[ClusterHost]) -> list[str]:
    for host in hosts:
        for gpu in host.gpus:
            if any(share.usage.peak_live_method == "sampled" for share in gpu.shares):
                return ["A peak marked ~ is sampled, and may be too low."]
    return []


def _rows_after(report: ClusterReport) -> list[Row]:
    rows: list[Row] = []
    for worker in report.workers:
        if worker.result:
            for gpu in worker.result.gpus:
                rows += gpu.after.rows
    return rows


@view.register
def _(report: ClusterReport) -> list[Section]:
    if not report.workers:
        return [replace(_NO_WORKERS, notes=_budget_notes(report))]
    hosts = report.hosts
    standout = report.standout
    facts = cluster_facts(hosts, report.workers)
    if hosts:
        total = report.usage
        change = "" if total.delta_bytes is None else f" ({format_delta(total.delta_bytes)})"
        facts += [f"workers hold {PROCESS.write(total)}{change}", f"peak in use {format_peak(total)}"]
    table = WorkerTable(
        hosts,
        report.workers,
        (PROCESS, CHANGE, IN_USE, PEAK) if hosts else (),
        lambda usage: usage.peak_live_bytes or 0,
        standout.worker if standout else None,
    )
    rows = _rows_after(report)
    notes = [*_standout_notes(standout, "peaked at"), *_peak_notes(hosts), *report.notes, *_budget_notes(report)]
    return [
        Section(_TITLE, facts, bar_of(rows)),
        *table.sections(report.top),
        Section("Changed" if report.changes else "", lines=change_lines(report.changes, report.top), notes=notes),
    ]


def _way_to_let_go(row: Row) -> str:
    """Gives the advice for an output or the traceback, which a reset drops only in the notebook's own process."""
    return row.advice if row.kind in (Kind.OUTPUT, Kind.TRACEBACK) else ""


@view.register
def _(report: ClusterReset) -> list[Section]:
    if not report.workers:
        return [_NO_WORKERS]
    hosts = report.hosts
    size = format_size(report.freed_bytes) if report.freed_bytes else "nothing"
    facts = cluster_facts(hosts, report.workers)
    if report.dry_run:
        about = "about " if report.freed_bytes else ""
        title = f"%gpureset --dask would give back {about}{size}"
    else:
        title = f"%gpureset --dask gave back {size}"
        facts.append(f"{report.seconds:.1f} s")
    steps = [step_line(step, report.dry_run) for step in report.steps]
    notes = [f"Skipped {skip.name} on {name_workers(skip.workers)}: {skip.reason}." for skip in report.skipped]
    freed = Figure("would go" if report.dry_run else "given back", lambda usage: format_figure(usage.freed_bytes))
    figures = (freed, PROCESS._replace(heading="process after"), IN_USE) if hosts else ()
    table = WorkerTable(hosts, report.workers, figures, lambda usage: usage.freed_bytes or 0, can_list_all=False)
    sections = [Section(title, facts, lines=steps, notes=notes), *table.sections(report.top)]
    if hosts:
        sections.append(still_held(report.still_held, report.dry_run, "%gpumem --dask", _way_to_let_go))
    return sections
