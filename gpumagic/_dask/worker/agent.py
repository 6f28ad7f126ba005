"""Answers the client's questions, and measures a worker's process for as long as a cell runs elsewhere."""

import asyncio
import os
import pickle
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from uuid import uuid4

from distributed import Worker
from distributed.worker import WORKER_ANY_RUNNING

from gpumagic._core.errors import BadArgument, Refused
from gpumagic._dask.messages import Reply, WorkerRequest, on_a_cluster
from gpumagic._dask.worker.busy_reset import reset_beside_tasks
from gpumagic._dask.worker.results import WorkerNamespace, held_results
from gpumagic._dask.worker.threads import ThreadCaches, WithThreadCaches, count_running_tasks
from gpumagic._libraries.watching import Detail
from gpumagic._process.runtime import Runtime
from gpumagic._profile.measurement import Measurement
from gpumagic._records.messages import Message
from gpumagic._records.report import GpuReport, Report
from gpumagic._reset.run import run_reset, select_gpus
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.difference import changes, unused
from gpumagic._snapshot.take import read_host, snapshot_of, take_raw_snapshot

_FIRST_CHECK_SECONDS = 2
_LONGEST_CHECK_SECONDS = 60
_IMPORT_ID = uuid4().hex  # PIDs repeat between hosts and containers
_REMEMBERED = 16
_SETTLING_SECONDS = 1
_POLL_SECONDS = 0.005

# Workers that share a process share one answer, so nothing is measured or reset twice.
_answers: dict[tuple[str, str], Future[Reply]] = {}
_measurements: dict[str, tuple["WorkerMeasurement", asyncio.Task[None]]] = {}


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


async def answer(worker: Worker, pickled: bytes) -> Reply:
    question: WorkerRequest = pickle.loads(pickled)
    key = (question.token, question.operation)
    if key not in _answers:
        _answers[key] = asyncio.run_coroutine_threadsafe(_answer_safely(worker, question), asyncio.get_running_loop())
        for old in list(_answers)[:-_REMEMBERED]:
            del _answers[old]
    return await asyncio.shield(asyncio.wrap_future(_answers[key]))


async def _answer_safely(worker: Worker, question: WorkerRequest) -> Reply:
    # No error may be remembered, since its traceback would keep task results alive.
    try:
        found = await _answer(worker, question)
    except Refused as error:
        reason = error.args[0]
        if isinstance(reason, Message):
            reason = on_a_cluster(reason)
        found = Reply("refused", f"refused: {reason}")
    except Exception as error:
        found = Reply("failed", f"failed with {type(error).__name__}: {error}")
    if question.operation in ("finish", "abandon"):
        _abandon(question.token)
    return replace(found, process=f"{_IMPORT_ID}-{os.getpid()}", pid=os.getpid())


async def _answer(worker: Worker, question: WorkerRequest) -> Reply:
    if question.operation == "abandon":
        return Reply("ok")
    runtime = this_runtime()
    runtime.settings = question.settings
    workers = [worker]
    workers += [other for other in Worker._instances if other is not worker and other.status in WORKER_ANY_RUNNING]
    with suppress(OSError):
        await asyncio.wait_for(asyncio.gather(*(_settle(member, question) for member in workers)), _SETTLING_SECONDS)
    running = _measurements.get(question.token)
    namespace = running[0].namespace if running else WorkerNamespace(workers, question)
    namespace.workers = workers
    namespace.question = question
    tasks = count_running_tasks(workers)
    caches = None
    if not tasks:
        with suppress(TimeoutError):
            caches = ThreadCaches(runtime, workers)
    namespace.is_busy = caches is None
    if question.operation == "reset":
        found = await _reset(runtime, namespace, caches)
    else:
        namespace.caches = caches.all() if caches else ()
        found = _look(worker, runtime, namespace)
    return replace(found, running_tasks=max(tasks, int(caches is None)), prefixes=namespace.prefixes)


def _unowned_keys(worker: Worker, question: WorkerRequest) -> list[Hashable]:
    """Lists the keys of the results that no name owns. As a function of its own, it keeps no result alive."""
    keys: list[Hashable] = []
    for store in held_results(worker):
        keys += [key for key in store if key not in question.owners]
    return keys


async def _settle(worker: Worker, question: WorkerRequest) -> None:
    """Waits for the results to go that the scheduler has released, since its order may still be on the way."""
    unowned = _unowned_keys(worker, question)
    while unowned and not count_running_tasks([worker]):
        places = await worker.scheduler.who_has(keys=unowned)
        released = (key for key in unowned if worker.address not in places.get(key, ()))
        unowned = [key for key in released if key in worker.data or key in worker.state.actors]
        if unowned:
            await asyncio.sleep(_POLL_SECONDS)


def _look(worker: Worker, runtime: Runtime, namespace: WorkerNamespace) -> Reply:
    question = namespace.question
    top = runtime.settings.top
    if question.operation == "snapshot":
        raw_snapshot = take_raw_snapshot(runtime, namespace, quick=namespace.is_busy)
        return Reply("ok", result=snapshot_of(runtime, raw_snapshot, top))
    if question.operation == "finish":
        running = _measurements.get(question.token)
        if running:
            return Reply("ok", result=running[0].finish(top))
        return Reply("joined", "joined during the cell", report_since_joining(runtime, namespace))
    # A worker that was stuck may hear of the start after the end.
    if (question.token, "abandon") in _answers:
        return Reply("timed_out")
    measurement = WorkerMeasurement(runtime, namespace)
    watchdog = asyncio.create_task(until_client_is_gone(worker, question.client_id))
    watchdog.add_done_callback(lambda _: _abandon(question.token))
    _measurements[question.token] = measurement, watchdog
    return Reply("ok")


def _abandon(token: str) -> None:
    running = _measurements.pop(token, None)
    if running:
        measurement, watchdog = running
        watchdog.cancel()
        measurement.abandon()


async def _reset(runtime: Runtime, namespace: WorkerNamespace, caches: ThreadCaches | None) -> Reply:
    question = namespace.question
    try:
        uuids = None if question.device is None else select_gpus(runtime, question.device)
    except BadArgument as error:
        return Reply("refused", str(error), unknown_device=True)
    # Outputs and the traceback are the notebook's, and what they hold here is task results.
    request = replace(question.request, uuids=uuids, keep_outputs=True, keep_traceback=True)
    if caches is None:
        # Freeing waits for the task's kernels, which the event loop must not.
        return Reply("ok", result=await asyncio.to_thread(reset_beside_tasks, runtime, namespace, request))
    runtime = replace(runtime, libraries=WithThreadCaches(runtime.libraries, caches))
    return Reply("ok", result=run_reset(runtime, namespace, request))
