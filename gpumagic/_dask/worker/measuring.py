"""Measures a worker's process for as long as a cell runs elsewhere."""

import asyncio
from contextlib import suppress

from distributed import Worker
from distributed.worker import WORKER_ANY_RUNNING

from gpumagic._dask.worker.results import WorkerNamespace
from gpumagic._libraries.watching import Detail
from gpumagic._process.runtime import Runtime
from gpumagic._profile.measurement import Measurement
from gpumagic._records.report import GpuReport, Report
from gpumagic._snapshot.difference import changes, unused
from gpumagic._snapshot.take import read_host, take_raw_snapshot

_FIRST_CHECK_SECONDS = 2
_LONGEST_CHECK_SECONDS = 60


class WorkerMeasurement(Measurement):
    """A measurement of one worker's process.

    Its peak is exact, but each of its snapshots is a quick one if tasks are running at that moment.
    """

    def __init__(self, runtime: Runtime, namespace: WorkerNamespace) -> None:
        self.namespace = namespace
        super().__init__(runtime, namespace, Detail.EXACT)

    def _is_quick(self) -> bool:
        return self.namespace.is_busy


def report_since_joining(runtime: Runtime, namespace: WorkerNamespace) -> Report:
    """Makes the report of a worker that joined during the cell. It had nothing before, and nobody watched its peak."""
    raw_snapshot = take_raw_snapshot(runtime, namespace, quick=namespace.is_busy)
    host = read_host(runtime)
    gpus = []
    for now in raw_snapshot.ledgers:
        found = changes(unused(now), now, {}, raw_snapshot.ids_by_row[now.gpu.uuid], allocated=True)
        size = now.process_bytes
        gpus.append(
            GpuReport(now.gpu, unused(now), now, size, tuple(found), now.live_bytes, "sampled", size, "sampled")
        )
    return Report(tuple(gpus), host, host, 0, raw_snapshot.counters.no_gpu_reason, runtime.settings.top)


async def until_client_is_gone(worker: Worker, client_id: str) -> None:
    """Waits until the client or this worker has gone. A kernel that dies mid-cell never asks for its report."""
    seconds = _FIRST_CHECK_SECONDS
    while worker.status in WORKER_ANY_RUNNING:
        await asyncio.sleep(seconds)
        seconds = min(2 * seconds, _LONGEST_CHECK_SECONDS)
        with suppress(OSError, RuntimeError):
            events = await worker.scheduler.events(topic=client_id)
            actions = [event.get("action") for _, event in events if isinstance(event, dict)]
            comings_and_goings = [action for action in actions if action in ("add-client", "remove-client")]
            if comings_and_goings and comings_and_goings[-1] == "remove-client":
                return
