"""Answers the client's questions.

The looking is done on the worker's event loop, on purpose: while that is held, no task starts and no result
comes or goes, so an idle worker stays idle. Beside running tasks only the quick look is taken. The full one
lists the heap, and a thread that is building a tuple then fails with a SystemError.
"""

import asyncio
import os
import pickle
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from uuid import uuid4

from distributed import Worker
from distributed.worker import WORKER_ANY_RUNNING

from gpumagic._dask.messages import Answer, Question, on_a_cluster
from gpumagic._dask.worker.busy_reset import reset_beside_tasks
from gpumagic._dask.worker.measuring import WorkerMeasurement, report_since_joining, until_client_is_gone
from gpumagic._dask.worker.results import WorkerNamespace, held_results
from gpumagic._dask.worker.threads import ThreadCaches, WithThreadCaches, count_running_tasks
from gpumagic._errors import BadArgument, Refused
from gpumagic._records.messages import Message
from gpumagic._reset.run import run_reset, select_gpus
from gpumagic._setup.machine import this_machine
from gpumagic._snapshot.machine import Machine
from gpumagic._snapshot.take import snapshot_of, take_raw_snapshot

_IMPORT_ID = uuid4().hex  # PIDs repeat between hosts and containers
_REMEMBERED = 16
_SETTLING_SECONDS, _POLL_SECONDS = 1, 0.005

# Workers that share a process share one answer, so nothing is measured or reset twice.
_answers: dict[tuple[str, str], Future[Answer]] = {}
_measurements: dict[str, tuple[WorkerMeasurement, asyncio.Task[None]]] = {}


async def answer(worker: Worker, pickled: bytes) -> Answer:
    question: Question = pickle.loads(pickled)
    if (key := (question.token, question.operation)) not in _answers:
        _answers[key] = asyncio.run_coroutine_threadsafe(_answer_safely(worker, question), asyncio.get_running_loop())
        for old in list(_answers)[:-_REMEMBERED]:
            del _answers[old]
    return await asyncio.shield(asyncio.wrap_future(_answers[key]))


async def _answer_safely(worker: Worker, question: Question) -> Answer:
    # No error may be remembered, since its traceback would keep task results alive.
    try:
        found = await _answer(worker, question)
    except Refused as error:
        found = Answer(
            "refused", f"refused: {on_a_cluster(reason) if isinstance(reason := error.args[0], Message) else reason}"
        )
    except Exception as error:
        found = Answer("failed", f"failed with {type(error).__name__}: {error}")
    if question.operation in ("finish", "abandon"):
        _abandon(question.token)
    return replace(found, process=f"{_IMPORT_ID}-{os.getpid()}", pid=os.getpid())


async def _answer(worker: Worker, question: Question) -> Answer:
    if question.operation == "abandon":
        return Answer("ok")
    machine = this_machine()
    machine.settings = question.settings
    workers = [worker, *(one for one in Worker._instances if one is not worker and one.status in WORKER_ANY_RUNNING)]
    with suppress(OSError):
        await asyncio.wait_for(asyncio.gather(*(_settle(one, question) for one in workers)), _SETTLING_SECONDS)
    running = _measurements.get(question.token)
    namespace = running[0].namespace if running else WorkerNamespace(workers, question)
    namespace.workers, namespace.question = workers, question
    tasks, caches = count_running_tasks(workers), None
    with suppress(TimeoutError):
        caches = None if tasks else ThreadCaches(machine, workers)
    namespace.is_busy = caches is None
    if question.operation == "reset":
        found = await _reset(machine, namespace, caches)
    else:
        namespace.caches = caches.all() if caches else ()
        found = _look(worker, machine, namespace)
    return replace(found, running_tasks=max(tasks, int(caches is None)), prefixes=namespace.prefixes)


async def _settle(worker: Worker, question: Question) -> None:
    """Wait for the results to go that the scheduler has released, since its order may still be on the way."""
    unowned = [key for store in held_results(worker) for key in store if key not in question.owners]
    while unowned and not count_running_tasks([worker]):
        places = await worker.scheduler.who_has(keys=unowned)
        released = (key for key in unowned if worker.address not in places.get(key, ()))
        if unowned := [key for key in released if key in worker.data or key in worker.state.actors]:
            await asyncio.sleep(_POLL_SECONDS)


def _look(worker: Worker, machine: Machine, namespace: WorkerNamespace) -> Answer:
    question, top = namespace.question, machine.settings.top
    if question.operation == "snapshot":
        return Answer(
            "ok", result=snapshot_of(machine, take_raw_snapshot(machine, namespace, quick=namespace.is_busy), top)
        )
    if question.operation == "finish":
        if running := _measurements.get(question.token):
            return Answer("ok", result=running[0].finish(top))
        return Answer("joined", "joined during the cell", report_since_joining(machine, namespace))
    # A worker that was stuck may hear of the start after the end.
    if (question.token, "abandon") in _answers:
        return Answer("timed_out")
    measurement = WorkerMeasurement(machine, namespace)
    watchdog = asyncio.create_task(until_client_is_gone(worker, question.client_id))
    watchdog.add_done_callback(lambda _: _abandon(question.token))
    _measurements[question.token] = measurement, watchdog
    return Answer("ok")


def _abandon(token: str) -> None:
    if running := _measurements.pop(token, None):
        measurement, watchdog = running
        watchdog.cancel()
        measurement.abandon()


async def _reset(machine: Machine, namespace: WorkerNamespace, caches: ThreadCaches | None) -> Answer:
    question = namespace.question
    try:
        uuids = None if question.device is None else select_gpus(machine, question.device)
    except BadArgument as error:
        return Answer("refused", str(error), unknown_device=True)
    # Outputs and the traceback are the notebook's, and what they hold here is task results.
    request = replace(question.request, uuids=uuids, keep_outputs=True, keep_traceback=True)
    if caches is None:
        # Freeing waits for the task's kernels, which the event loop must not.
        return Answer("ok", result=await asyncio.to_thread(reset_beside_tasks, machine, namespace, request))
    machine = replace(machine, libraries=WithThreadCaches(machine.libraries, caches))
    return Answer("ok", result=run_reset(machine, namespace, request))
