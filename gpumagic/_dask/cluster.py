"""A snapshot, a measurement and a reset of all the workers that a client has."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any
from uuid import uuid4

from distributed import Client

from gpumagic._core.errors import BadArgument, BudgetExceeded
from gpumagic._core.units import format_size
from gpumagic._dask.holders import ResultOwners, find_owners, merge_changes, merge_rows, merge_steps
from gpumagic._dask.messages import Operation, Reply, WorkerRequest, on_a_cluster
from gpumagic._dask.totals import WorkerFigures, by_host, find_standout, list_workers, readings_of, total_of
from gpumagic._dask.transport import LEFT, Transport, WorkerId
from gpumagic._freeing.plan import Request
from gpumagic._heap.roots import Namespace
from gpumagic._process.runtime import Settings
from gpumagic._profile.budgets import check_budget
from gpumagic._profile.life_cycle import Run
from gpumagic._records.cluster import COUNTED, ClusterReport, ClusterReset, ClusterRow, ClusterSnapshot, Worker
from gpumagic._records.kinds import Kind
from gpumagic._records.messages import Message
from gpumagic._records.report import GpuReport, Report
from gpumagic._wording import report_notes


class Cluster:
    """A client's workers, for the length of one request of the user's."""

    def __init__(self, client: Client, namespace: Namespace, settings: Settings) -> None:
        self._client = client
        self._namespace = namespace
        self._settings = settings
        self._transport = Transport(client)
        self._token = uuid4().hex

    def ask(
        self, operation: Operation, but: Collection[WorkerId] = (), **more: Any
    ) -> tuple[dict[WorkerId, Reply], ResultOwners]:
        result_owners = find_owners(self._client, self._namespace.roots(), self._settings.walk_limit)
        question = WorkerRequest(operation, self._token, self._client.id, self._settings, result_owners.owners, **more)
        return self._transport.ask(question, but), result_owners

    def abandon(self, members: Collection[WorkerId] | None = None) -> None:
        self._transport.tell(WorkerRequest("abandon", self._token, self._client.id, self._settings), members)

    def measure(self, top: int, budget: int | None) -> "ClusterMeasurement":
        return ClusterMeasurement(self, top, budget)

    def snapshot(self, top: int) -> ClusterSnapshot:
        answers, result_owners = self.ask("snapshot")
        workers = list_workers(answers)
        readings = list(readings_of(workers))
        rows = _rows(readings, answers, result_owners)
        notes = _notes(readings, result_owners)
        return ClusterSnapshot(
            workers, by_host(readings), total_of(readings), rows, find_standout(readings), notes, top
        )

    def reset(self, request: Request, device: int | str | None) -> ClusterReset:
        started = time.perf_counter()
        code = tuple(cell for cell in self._namespace.roots().code if "SetLimit" in cell)
        answers, result_owners = self.ask("reset", request=request, device=device, code=code)
        elsewhere = [member for member, answer in answers.items() if answer.unknown_device]
        if elsewhere and len(elsewhere) == len(answers):
            raise BadArgument(f"on {elsewhere[0].host}, {answers[elsewhere[0]].reason}. No other worker has it either")
        left_alone = dict.fromkeys(elsewhere, Reply("ok", "has no such GPU, and was left alone"))
        workers = list_workers(answers | left_alone)
        readings = list(readings_of(workers))
        steps, skipped = merge_steps(workers)
        return ClusterReset(
            dry_run=request.dry_run,
            workers=workers,
            hosts=by_host(readings),
            usage=total_of(readings),
            freed_bytes=sum(step.freed_bytes for step in steps),
            steps=steps,
            skipped=skipped,
            still_held=_rows(readings, answers, result_owners),
            seconds=time.perf_counter() - started,
            top=self._settings.top,
        )


class ClusterMeasurement(Run[ClusterReport]):
    """A measurement on every worker. It starts when it is made."""

    def __init__(self, cluster: Cluster, top: int, budget: int | None) -> None:
        self._cluster = cluster
        self._top = top
        self._budget = budget
        self._highest: WorkerFigures | None = None
        try:
            self._first_answers, self._first_ownership = cluster.ask("start")
        except BaseException:
            cluster.abandon()
            raise
        self._started = time.perf_counter()

    def finish(self, succeeded: bool) -> ClusterReport:
        seconds = time.perf_counter() - self._started
        answers, result_owners = self._last_answers()
        workers = list_workers(answers)
        readings = list(readings_of(workers))
        earlier = [(name, gpu.before) for name, gpu in _gpu_reports(workers)]
        before = merge_rows(earlier, self._first_answers.values(), self._first_ownership)
        self._highest = max(readings, key=lambda reading: reading.usage.peak_live_bytes or 0, default=None)
        budget = None
        if self._budget is not None:
            reason = _why_unchecked(workers)
            gpus = [gpu for _, gpu in _gpu_reports(workers)]
            budget = check_budget(self._budget, gpus, reason)
        return ClusterReport(
            workers=workers,
            hosts=by_host(readings),
            usage=total_of(readings),
            changes=merge_changes(workers, before, _rows(readings, answers, result_owners)),
            seconds=seconds,
            standout=find_standout(readings),
            budget=budget,
            notes=_notes(readings, result_owners),
            top=self._top,
        )

    def budget_error(self) -> BudgetExceeded | None:
        """Gives the error for a peak above the budget, if there was one. Call it after `finish`."""
        if self._budget is None or self._highest is None:
            return None
        worker, ledger, usage = self._highest
        peak = usage.peak_live_bytes or 0
        if peak <= self._budget:
            return None
        return BudgetExceeded(
            f"memory in use by worker {worker.name} on {ledger.gpu.label} of {worker.host} peaked at "
            f"{format_size(peak)}, {format_size(peak - self._budget)} above the budget of {format_size(self._budget)}"
        )

    def _last_answers(self) -> tuple[dict[WorkerId, Reply], ResultOwners]:
        # A worker that could not start has nothing to add, and must not make the user wait twice.
        unstarted = {member: answer for member, answer in self._first_answers.items() if answer.state != "ok"}
        try:
            answers, result_owners = self._cluster.ask("finish", but=unstarted)
        except BaseException:
            self._cluster.abandon()
            raise
        answers |= unstarted
        for member, first in self._first_answers.items():
            if answers.get(member, LEFT).state == "left":
                answers[member] = Reply("left", "died or left during the cell", pid=first.pid)
        silent = [member for member, answer in answers.items() if answer.state == "timed_out"]
        if silent:
            self._cluster.abandon(silent)
        return answers, result_owners


def _gpu_reports(workers: Iterable[Worker[Report]]) -> Iterator[tuple[str, GpuReport]]:
    """Lists each worker's report for each of its GPUs, with the worker's name."""
    for worker in workers:
        if worker.result:
            for gpu in worker.result.gpus:
                yield worker.name, gpu


def _why_unchecked(workers: Sequence[Worker[Report]]) -> str:
    """Says why a budget cannot be checked on these workers. The reason is empty if they give none."""
    if not workers:
        return "the cluster has no workers"
    if any(worker.state not in COUNTED for worker in workers):
        return "not every worker answered"
    reasons = [worker.result.no_gpu_reason if worker.result else "" for worker in workers]
    return reasons[0] if all(reasons) else ""


def _rows(
    readings: Iterable[WorkerFigures], answers: Mapping[Any, Reply], result_owners: ResultOwners
) -> tuple[ClusterRow, ...]:
    ledgers = ((reading.worker.name, reading.ledger) for reading in readings)
    return merge_rows(ledgers, answers.values(), result_owners)


def _notes(readings: Sequence[WorkerFigures], result_owners: ResultOwners) -> tuple[Message, ...]:
    workers: dict[Message, dict[str, None]] = {}
    for worker, ledger, _ in readings:
        for note in ledger.notes:
            workers.setdefault(on_a_cluster(note), {})[worker.name] = None
        if worker.running_tasks and any(row.part == "unnamed" for row in ledger.rows):
            workers.setdefault(report_notes.TASKS_RUNNING, {})[worker.name] = None
    notes = [report_notes.about_workers(workers=list(names), note=note) for note, names in workers.items()]
    waiting = [owner.name for owner in result_owners.pending if owner.kind == Kind.VARIABLE]
    if waiting:
        notes.append(report_notes.not_computed_yet(names=waiting))
    return tuple(notes)
