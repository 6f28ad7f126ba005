"""The views of a Dask cluster's snapshot, report and reset."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpumagic._core.units import format_delta, format_list, format_size, total_size
from gpumagic._records.cluster import (
    COUNTED,
    ClusterGpu,
    ClusterHost,
    ClusterReport,
    ClusterReset,
    ClusterSnapshot,
    Share,
    Standout,
    Usage,
    Worker,
)
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Row
from gpumagic._render.ledger import bar_of, change_lines, row_lines
from gpumagic._render.reset import step_line, still_held
from gpumagic._render.view import Grid, Section, view

_LONGEST_NAME = 32
_LISTED_ALONE = 3  # more workers with the same trouble share a row
_TITLE = "Dask cluster"
_NO_WORKERS = Section(_TITLE, ["no workers"])


class Figure(NamedTuple):
    heading: str
    write: Callable[[Usage], str]


def format_figure(size: int | None) -> str:
    return "0" if size == 0 else format_size(size)


def format_peak(usage: Usage) -> str:
    mark = {"sum": "≤ ", "sampled": "~"}.get(usage.peak_live_method or "", "")
    return mark + format_figure(usage.peak_live_bytes)


PROCESS = Figure("process", lambda usage: format_size(usage.process_bytes))
IN_USE = Figure("in use", lambda usage: format_figure(usage.live_bytes))
CACHE = Figure("cache", lambda usage: format_figure(usage.cache_bytes))
CHANGE = Figure("change", lambda usage: "unknown" if usage.delta_bytes is None else format_delta(usage.delta_bytes))
PEAK = Figure("peak in use", format_peak)


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def name_workers(names: Sequence[str]) -> str:
    return f"worker{'s' * (len(names) > 1)} {format_list([_clipped(name) for name in names])}"


def _clipped(name: str) -> str:
    # Generated names differ at the end.
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


class WorkerTable:
    """A table of workers.

    Of more than `top` workers it lists the highest by `rank`, sums the rest, and folds the whole table away.
    """

    def __init__(
        self,
        hosts: Sequence[ClusterHost],
        workers: Sequence[Worker[Any]],
        figures: Sequence[Figure],
        rank: Callable[[Usage], int],
        standout: str | None = None,
        can_list_all: bool = True,
    ) -> None:
        self._can_list_all = can_list_all
        self._hosts = hosts
        self._workers = workers
        self._figures = figures
        self._rank = rank
        self._standout = standout
        self._shares: list[Share] = []
        for host in hosts:
            for gpu in host.gpus:
                self._shares += gpu.shares
        # A restarted worker has the name of the one that left.
        self._by_name = {worker.name: worker for worker in workers if worker.result}
        self._in_process: dict[tuple[str, int | None], list[str]] = defaultdict(list)
        for worker in workers:
            if worker.state == "shared":
                self._in_process[worker.host, worker.pid].append(worker.name)

    def sections(self, top: int) -> list[Section]:
        whole = self._grid([*self._all_rows(), *self._rows_without_figures(len(self._workers)), *self._total()])
        if len(self._shares) <= top + 1:
            rows = [*self._all_rows(), *self._rows_without_figures(_LISTED_ALONE), *self._total()]
        else:
            rows = [*self._top_rows(top), *self._rows_without_figures(_LISTED_ALONE), *self._total()]
        shown = self._grid(rows)
        folded = None if shown == whole else Section(f"All {count_of(len(self._workers), 'worker')}", grid=whole)
        return [Section(grid=shown, folded=folded)] if rows else []

    def _grid(self, rows: Sequence[Sequence[str]]) -> Grid:
        headings = ("host", "GPU", "worker", *(figure.heading for figure in self._figures), "")
        return Grid(headings, f"```{'>' * len(self._figures)}<", rows)

    def _row(self, host: str, gpu: str, worker: str, usage: Usage | None, *remarks: str) -> list[str]:
        figures = [figure.write(usage) if usage else "" for figure in self._figures]
        return [_clipped(host), gpu, _clipped(worker), *figures, "; ".join(filter(None, remarks))]

    def _share_row(self, host: str, gpu: ClusterGpu, share: Share, *, alone: bool) -> list[str]:
        worker = self._by_name[share.worker]
        together = self._in_process.get((worker.host, worker.pid))
        remarks = [
            "stands out" if worker.name == self._standout else "",
            worker.reason,
            f"{count_of(worker.running_tasks, 'task')} running" if worker.running_tasks else "",
            f"one process with {name_workers(together)}" if together else "",
        ]
        if alone:
            remarks += _card(gpu)
        return self._row(host, _number(gpu), worker.name, share.usage, *remarks)

    def _all_rows(self) -> Iterator[list[str]]:
        for host in self._hosts:
            rows = []
            for gpu in host.gpus:
                alone = len(gpu.shares) == 1
                on_gpu = [self._share_row(host.host, gpu, share, alone=alone) for share in gpu.shares]
                if not alone:
                    on_gpu.append(self._row("", "", f"all {len(gpu.shares):,}", gpu.usage, *_card(gpu)))
                rows += _without_repeats(on_gpu, column=1)
            if len(host.gpus) > 1 and len(self._hosts) > 1:
                rows.append(self._row("", f"all {len(host.gpus):,}", "", host.usage))
            yield from _without_repeats(rows, column=0)

    def _top_rows(self, top: int) -> Iterator[list[str]]:
        def order(place: tuple[str, ClusterGpu, Share]) -> tuple[bool, int]:
            _, _, share = place
            return share.worker != self._standout, -self._rank(share.usage)

        places = sorted(self._places(), key=order)
        for host, gpu, share in places[:top]:
            yield self._share_row(host, gpu, share, alone=True)
        rest = [share for _, _, share in places[top:]]
        joined = [share.worker for share in rest if self._by_name[share.worker].state == "joined"]
        remarks = [f"{name_workers(joined)} joined during the cell"] if joined else []
        if self._can_list_all:
            remarks.append(f"`--top {len(places)}` lists all")
        yield self._row("", "", f"{len(rest):,} more", Usage.total([share.usage for share in rest]), *remarks)

    def _places(self) -> Iterator[tuple[str, ClusterGpu, Share]]:
        for host in self._hosts:
            for gpu in host.gpus:
                for share in gpu.shares:
                    yield host.host, gpu, share

    def _rows_without_figures(self, most_alone: int) -> Iterator[list[str]]:
        for reason, workers in self._without_figures().items():
            if len(workers) <= most_alone:
                yield from (self._row(worker.host, "", worker.name, None, reason) for worker in workers)
            else:
                hosts = list(dict.fromkeys(worker.host for worker in workers))
                host = hosts[0] if len(hosts) == 1 else count_of(len(hosts), "host")
                names = format_list([_clipped(worker.name) for worker in workers])
                yield self._row(host, "", count_of(len(workers), "worker"), None, f"{reason} ({names})")

    def _without_figures(self) -> Mapping[str, list[Worker[Any]]]:
        groups: dict[str, list[Worker[Any]]] = defaultdict(list)
        for worker in self._workers:
            if worker.state == "shared" or (worker.result and worker.result.gpus):
                continue
            reason = worker.reason
            if worker.result:
                why = worker.result.no_gpu_reason
                idle = f"no GPU figures: {why}" if why else "is not using a GPU"
                reason = f"{reason}; {idle}" if reason else idle
            groups[reason].append(worker)
        return groups

    def _total(self) -> Iterator[list[str]]:
        if sum(len(host.gpus) for host in self._hosts) > 1:
            yield self._row("total", "", "", Usage.total([host.usage for host in self._hosts]))


def _number(gpu: ClusterGpu) -> str:
    return gpu.gpu.label.removeprefix("simulated ").removeprefix("GPU ")


def _card(gpu: ClusterGpu) -> Iterator[str]:
    if gpu.memory:
        yield f"{format_size(gpu.memory.free_bytes)} free"
    others = total_size(process.size_bytes for process in gpu.other_processes or ())
    if others != 0:
        yield f"other processes {format_size(others)}"


def _without_repeats(rows: list[list[str]], column: int) -> list[list[str]]:
    for row in rows[1:]:
        row[column] = ""
    return rows


def cluster_facts(hosts: Sequence[ClusterHost], workers: Sequence[Worker[Any]]) -> list[str]:
    counted = sum(worker.state in COUNTED for worker in workers)
    headcount = count_of(len(workers), "worker")
    if counted != len(workers):
        headcount = f"{counted:,} of {headcount}"
    facts = [headcount]
    gpus = [cluster_gpu.gpu for host in hosts for cluster_gpu in host.gpus]
    if gpus:
        models = {f"simulated {gpu.name}" if gpu.simulated else gpu.name for gpu in gpus}
        cards = f"{len(gpus):,} × {format_list(sorted(models))}" if len(models) == 1 else count_of(len(gpus), "GPU")
        if len(hosts) > 1:
            cards += f" on {len(hosts):,} hosts"
        facts.append(cards)
    return facts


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
