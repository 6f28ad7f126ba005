"""Arranges the workers' answers by host and GPU, and adds them up."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple

from gpumagic._dask.messages import Reply
from gpumagic._dask.transport import WorkerId
from gpumagic._records.cluster import ClusterGpu, ClusterHost, Share, Standout, Usage, Worker
from gpumagic._records.ledger import LIVE_PARTS, Ledger, size_of_rows
from gpumagic._records.report import GpuReport
from gpumagic._records.reset import GpuReset

_STANDS_OUT_RATIO = 1.25
_STANDS_OUT_BYTES = 16 * 2**20


class WorkerFigures(NamedTuple):
    """One worker on one GPU."""

    worker: Worker[Any]
    ledger: Ledger
    usage: Usage


def _naturally(text: str) -> list[Any]:
    """Gives a sort key that puts worker 9 before worker 10."""
    pieces = re.split(r"(\d{1,30})", text)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def list_workers(answers: Mapping[WorkerId, Reply]) -> tuple[Worker[Any], ...]:
    """Lists the workers by host and name. Only the first of each process keeps the result, which covers them all."""

    def order(member: WorkerId) -> tuple[list[Any], list[Any], bool]:
        return _naturally(member.host), _naturally(member.name), answers[member].state != "left"

    workers: list[Worker[Any]] = []
    firsts: dict[str, WorkerId] = {}
    for member in sorted(answers, key=order):
        answer = answers[member]
        worker = Worker(member.name, member.address, member.host, answer.state, answer.reason, answer.pid)
        first = member
        if answer.result is not None:
            first = firsts.setdefault(answer.process, member)
        if first is member:
            workers.append(replace(worker, running_tasks=answer.running_tasks, result=answer.result))
        else:
            workers.append(replace(worker, state="shared", reason=f"counted with {first.name}, in the same process"))
    return tuple(workers)


def _usage_of(ledger: Ledger) -> Usage:
    cache = size_of_rows(row for row in ledger.rows if row.part == "cache")
    return Usage(ledger.process_bytes, ledger.live_bytes, cache)


def readings_of(workers: Iterable[Worker[Any]]) -> Iterator[WorkerFigures]:
    for worker in workers:
        gpus: Sequence[Ledger | GpuReport | GpuReset] = worker.result.gpus if worker.result else ()
        for gpu in gpus:
            if isinstance(gpu, GpuReport):
                usage = replace(
                    _usage_of(gpu.after),
                    delta_bytes=gpu.delta_bytes,
                    peak_live_bytes=gpu.peak_live_bytes,
                    peak_live_method=gpu.peak_live_method,
                )
                yield WorkerFigures(worker, gpu.after, usage)
            elif isinstance(gpu, GpuReset):
                usage = replace(_usage_of(gpu.still_held), freed_bytes=gpu.freed_bytes)
                yield WorkerFigures(worker, gpu.still_held, usage)
            else:
                yield WorkerFigures(worker, gpu, _usage_of(gpu))


def total_of(readings: Sequence[WorkerFigures]) -> Usage:
    return Usage.total([reading.usage for reading in readings])


def _gpu(readings: Sequence[WorkerFigures], freed_meanwhile: bool) -> ClusterGpu:
    ledgers = [reading.ledger for reading in readings]
    pids = {reading.worker.pid for reading in readings}
    listings = [ledger.other_processes for ledger in ledgers if ledger.other_processes is not None]
    others = tuple(process for process in listings[0] if process.pid not in pids) if listings else None
    # Each worker read the card at its own moment. In a reset, the last of them saw the most room.
    memories = [ledger.memory for ledger in ledgers if ledger.memory]
    choose = max if freed_meanwhile else min
    memory = choose(memories, key=lambda memory: memory.free_bytes, default=None)
    shares = tuple(Share(reading.worker.name, reading.usage) for reading in readings)
    # CUDA's number differs from worker to worker, and under dask-cuda is 0 for all.
    gpu = ledgers[0].gpu
    if gpu.index is not None:
        gpu = replace(gpu, cuda_index=None)
    return ClusterGpu(gpu, total_of(readings), shares, memory, others)


def by_host(readings: Iterable[WorkerFigures]) -> tuple[ClusterHost, ...]:
    # By UUID alone, since containers on one machine share its cards under addresses of their own.
    by_gpu: dict[str, list[WorkerFigures]] = defaultdict(list)
    for reading in readings:
        by_gpu[reading.ledger.gpu.uuid].append(reading)
    hosts: dict[str, list[ClusterGpu]] = defaultdict(list)
    for sharing in by_gpu.values():
        first = sharing[0]
        hosts[first.worker.host].append(_gpu(sharing, freed_meanwhile=first.usage.freed_bytes is not None))
    totals = []
    for host, gpus in hosts.items():
        gpus.sort(key=lambda card: (card.gpu.index or 0, card.gpu.mig_index or 0))
        usage = Usage.total([card.usage for card in gpus])
        totals.append(ClusterHost(host, usage, tuple(gpus)))
    return tuple(totals)


def _size_of(usage: Usage) -> int:
    if usage.peak_live_bytes is not None:
        return usage.peak_live_bytes
    return usage.live_bytes + usage.cache_bytes if usage.process_bytes is None else usage.process_bytes


def find_standout(readings: Sequence[WorkerFigures]) -> Standout | None:
    sizes: Counter[str] = Counter()
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for worker, ledger, usage in readings:
        sizes[worker.name] += _size_of(usage)
        for row in ledger.rows:
            if usage.peak_live_bytes is None or row.part in LIVE_PARTS:
                rows[worker.name][row.name] += row.size_bytes or 0
    if len(sizes) < 2:
        return None
    (name, size), *others = sizes.most_common()
    median = median_low(size for _, size in others)
    if size < max(median * _STANDS_OUT_RATIO, median + _STANDS_OUT_BYTES):
        return None
    excess = {}
    for row_name, own_size in rows[name].items():
        excess[row_name] = own_size - median_low(rows[other][row_name] for other, _ in others)
    holder = max(excess, key=excess.__getitem__, default="")
    explains_most = excess.get(holder, 0) * 2 > size - median
    return Standout(name, size, median, holder if explains_most else "")
