"""Carries out a reset, and measures each step."""

import gc
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches

from gpumagic._core.errors import BadArgument, GpuMagicError, warn_on_fault, without_frames
from gpumagic._core.units import format_list
from gpumagic._device.protocols import Unavailable
from gpumagic._freeing.checks import (
    failed_gpus,
    libraries_with_graphs,
    may_park,
    refuse_beside,
    release_pools,
    require_working_cuda,
)
from gpumagic._freeing.plan import Drop, Plan, Request, make_plan
from gpumagic._heap.objects import all_instances
from gpumagic._heap.roots import Namespace
from gpumagic._moving.context.fatal_error import destroy_failed_context
from gpumagic._process.runtime import Progress, Runtime, no_progress
from gpumagic._process.threads import working_threads
from gpumagic._records.devices import Gpu
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger
from gpumagic._records.reset import GpuReset, ResetReport
from gpumagic._reset.dry_run import forecast, gpu_reset
from gpumagic._reset.meter import Meter
from gpumagic._reset.moves import CompactStep, ContextResetStep
from gpumagic._reset.survey import Survey, take_survey
from gpumagic._snapshot.children import children_now
from gpumagic._snapshot.counters import read_counters
from gpumagic._snapshot.search import Depth, may_have_hidden_holders, search_for_owners
from gpumagic._snapshot.take import RawSnapshot, Reader, raw_snapshot_of, read_host, take_raw_snapshot


def run_reset(
    runtime: Runtime, namespace: Namespace, request: Request, progress: Progress = no_progress
) -> ResetReport:
    try:
        with runtime.sparing_captures():
            return _run(runtime, namespace, request, progress)
    except (GpuMagicError, KeyboardInterrupt) as error:
        raise without_frames(error) from None


def _run(runtime: Runtime, namespace: Namespace, request: Request, progress: Progress) -> ResetReport:
    started = time.perf_counter()
    _require_variables(namespace, request.names)
    if request.force and not request.context:
        raise BadArgument(
            "--force only goes with --context, to go ahead despite an unknown CUDA library or a fatal error"
        )
    threads = working_threads(runtime)
    if request.context or request.compact:
        refuse_beside(threads, "restart the context" if request.context else "compact")
    failed = list(filter(request.covers, failed_gpus(runtime, wait=True))) if request.context else []
    if failed:
        gpus = destroy_failed_context(runtime, namespace, request, failed)
        return ResetReport(request.dry_run, tuple(gpus), (), (), False, None, time.perf_counter() - started)
    survey = take_survey(runtime, namespace, request)
    find = all_instances if survey.has_streams else lambda classes: []
    # Waiting would spoil a graph capture that another thread begins meanwhile.
    wait = not threads and (request.compact or not request.dry_run)
    require_working_cuda(runtime, wait=wait, find=find)
    pinned_before = read_host(runtime).pinned_bytes
    offloaded_before = runtime.offloaded_bytes()
    children = children_now(runtime, namespace) if request.names else ()
    moving = _moving(runtime, namespace, request)
    if request.dry_run:
        plan, _, gpus = run_dry(runtime, namespace, request, survey)
        if moving:
            gpus = [moving.add_to_dry_run(gpu, plan) for gpu in gpus]
            plan.drops += moving.drops
    else:
        plan, gpus = _perform(runtime, namespace, request, survey, moving, progress)
    pinned_after = read_host(runtime).pinned_bytes
    pinned_freed = None
    if not request.dry_run and pinned_before is not None and pinned_after is not None:
        pinned_freed = pinned_before - pinned_after
    return ResetReport(
        dry_run=request.dry_run,
        gpus=tuple(gpus),
        deleted_names=request.names,
        dropped_outputs=plan.names_of(Kind.OUTPUT),
        dropped_traceback=bool(plan.names_of(Kind.TRACEBACK)),
        pinned_freed_bytes=pinned_freed,
        seconds=time.perf_counter() - started,
        no_gpu_reason=read_counters(runtime).no_gpu_reason,
        suggests_parking=_suggests_parking(runtime, gpus),
        offloaded_freed_bytes=max(0, offloaded_before - runtime.offloaded_bytes()),
        children=children_now(runtime, namespace),
        children_of_deleted=tuple(child for child in children if child.is_worker and child.owner in request.names),
    )


def _suggests_parking(runtime: Runtime, gpus: Sequence[GpuReset]) -> bool:
    """Says whether this kernel could park. A fault only warns, since the reset is done and must not seem to fail."""
    with warn_on_fault("tell whether this kernel could park"):
        return may_park(runtime, [gpu.still_held for gpu in gpus])
    return False


def _moving(runtime: Runtime, namespace: Namespace, request: Request) -> ContextResetStep | CompactStep | None:
    # A restart leaves no block split.
    if request.context:
        return ContextResetStep(runtime, namespace, request)
    if request.compact:
        return CompactStep(runtime, namespace, request)
    return None


def _require_variables(namespace: Namespace, names: tuple[str, ...]) -> None:
    for name in names:
        if namespace.can_delete(name):
            continue
        variables = [root.name for root in namespace.roots().entries if root.kind == Kind.VARIABLE]
        if name in variables:
            hint = "it is local to a function, so use `del` there"
        elif not name.isidentifier():
            hint = "give plain names, and use `del` for a part of a variable"
        else:
            matches = get_close_matches(name, variables, n=1)
            hint = f"did you mean {matches[0]!r}?" if matches else "nothing was freed"
        raise BadArgument(f"{name!r} is not a variable that can be deleted; {hint}")


def run_dry(
    runtime: Runtime, namespace: Namespace, request: Request, survey: Survey, reader: Reader | None = None
) -> tuple[Plan, RawSnapshot, list[GpuReset]]:
    with runtime.looking():
        ownership = search_for_owners(runtime, namespace.roots(), Depth.WHOLE_HEAP)
        plan = make_plan(ownership, request, survey.graphs, survey.unshared)
        raw_snapshot = raw_snapshot_of(ownership, reader=reader)
        return plan, raw_snapshot, list(forecast(ownership, raw_snapshot, plan, request))


def _plan(runtime: Runtime, namespace: Namespace, request: Request) -> Plan:
    survey = take_survey(runtime, namespace, request)
    with runtime.looking():
        ownership = search_for_owners(runtime, namespace.roots(), Depth.VARIABLES)
        return make_plan(ownership, request, survey.graphs, survey.unshared)


def _plan_unless_garbage(runtime: Runtime, namespace: Namespace, request: Request, survey: Survey) -> Plan | None:
    """Plans the reset, or gives None if garbage may hold GPU memory or a CUDA graph."""
    with runtime.looking():
        ownership = search_for_owners(runtime, namespace.roots(), Depth.VARIABLES)
        if survey.graphs or may_have_hidden_holders(ownership):
            return None
        return make_plan(ownership, request, survey.graphs, survey.unshared)


def _drop_all(runtime: Runtime, namespace: Namespace, drops: Sequence[Drop], meter: Meter, is_collected: bool) -> None:
    """Carries out the drops. It collects garbage only where that can free something, since that takes the longest."""
    for drop in drops:
        with meter.step(drop.kind, drop.title, drop.detail):
            live = _live_bytes(runtime)
            namespace.drop(drop.kind, drop.names)
            for break_cycle in drop.cycles:
                break_cycle()
            has_freed_as_planned = 0 < drop.size_bytes <= live - _live_bytes(runtime)
            is_collected = not has_freed_as_planned
            if is_collected:
                gc.collect()
    if not is_collected:
        _collect(meter)


def _live_bytes(runtime: Runtime) -> int:
    return sum(gpu_counters.live_bytes for gpu_counters in read_counters(runtime).gpus)


def _collect(meter: Meter) -> None:
    with meter.step(Kind.GARBAGE, "garbage"):
        gc.collect()


def _perform(
    runtime: Runtime,
    namespace: Namespace,
    request: Request,
    survey: Survey,
    moving: ContextResetStep | CompactStep | None,
    progress: Progress,
) -> tuple[Plan, list[GpuReset]]:
    # The walk may come upon pools that the user made, which the first reading has to include.
    plan = _plan_unless_garbage(runtime, namespace, request, survey)
    meter = Meter(runtime)
    is_collected = plan is None
    if plan is None:
        # Collecting first keeps old garbage out of the figures of the steps that follow.
        _collect(meter)
        plan = _plan(runtime, namespace, request)
    if moving:
        plan.drops += moving.drops
    _drop_all(runtime, namespace, plan.drops, meter, is_collected)
    if plan.graphs and plan.drops and not libraries_with_graphs(runtime):
        # The graphs have gone with what was dropped, so the libraries' memory is free to go.
        rest = _plan(runtime, namespace, Request(keep_outputs=True, stack=request.stack, uuids=request.uuids))
        plan = replace(rest, drops=plan.drops)
    for gpu_counters in filter(request.covers, meter.first.gpus):
        if gpu_counters.gpu.cuda_index is not None:
            _release(runtime, plan, meter, gpu_counters.gpu.cuda_index)
    if request.uuids is None and not plan.graphs:
        for library in runtime.libraries():
            library.caches.release_pinned()
    try:
        if moving:
            moving.perform(meter, progress)
    except GpuMagicError as error:
        deleted = f", and deleted {format_list(request.names, most=10)}" if request.names else ""
        raise GpuMagicError(f"{error}\nThe plain reset before that was done{deleted}.") from None
    raw_snapshot = take_raw_snapshot(runtime, namespace)
    meter.close(raw_snapshot.counters)
    gpus = []
    ledgers = {ledger.gpu.uuid: ledger for ledger in raw_snapshot.ledgers}
    for before in meter.first.gpus:
        ledger = ledgers.get(before.gpu.uuid) or Ledger(before.gpu, 0, 0, ())
        result = gpu_reset(plan, before.process_bytes, meter.steps[before.gpu.uuid], ledger)
        # PyTorch cannot empty its cache on one GPU alone, so another one may have changed too.
        if request.covers(before) or result.freed_bytes:
            gpus.append(moving.add_to_report(result) if moving else result)
    return plan, gpus


def _release(runtime: Runtime, plan: Plan, meter: Meter, ordinal: int) -> None:
    with runtime.driver.use_device(ordinal):
        libraries = () if plan.graphs else runtime.libraries()
        for library in libraries:
            # A cache with contents is this thread's own. Any other is shared by all.
            clearable = (cache for cache in library.caches.on_device(ordinal) if cache.contents or not plan.threads)
            for cache in clearable:
                with meter.step(cache.kind, cache.name):
                    cache.clear()
    with meter.step(Kind.OUTSIDE, "the pools' own overhead"):
        release_pools(runtime, ordinal, plan.may_release)
    if ordinal in plan.stack_limits:
        with meter.step(Kind.STACK, "per-thread stack"):
            runtime.driver.set_stack_limit(ordinal, plan.stack_limits[ordinal])


def _matching(gpus: Sequence[Gpu], text: str) -> list[Gpu]:
    numbered = re.fullmatch(r"(gpu|cuda)?[ :]?(\d{1,4})", text)
    if numbered:
        number = int(numbered[2])
        if numbered[1] == "cuda":
            return [gpu for gpu in gpus if gpu.cuda_index == number]
        return [gpu for gpu in gpus if gpu.index == number]
    if not text:
        return []
    # The user may leave out the UUID's "GPU-".
    found = [gpu for gpu in gpus if any(gpu.uuid.lower()[start:].startswith(text) for start in (0, 4))]
    if len(found) > 1:
        raise BadArgument(f"{text!r} begins the UUID of {len(found)} GPUs; give more of it")
    return found


def select_gpus(runtime: Runtime, device: int | str) -> set[str]:
    """Gives the UUIDs for nvidia-smi's number, cuda:N, or the start of a UUID."""
    gpus = {gpu_counters.gpu.uuid: gpu_counters.gpu for gpu_counters in read_counters(runtime).gpus}
    with suppress(Unavailable):
        gpus = {gpu.uuid: gpu for gpu in runtime.gpu_monitor.gpus()} | gpus
    found = _matching(list(gpus.values()), str(device).strip().lower())
    if found:
        return {gpu.uuid for gpu in found}
    known = ", ".join(gpu.label for gpu in gpus.values()) or "no GPU"
    in_use = " that this process uses" if str(device).lower().startswith("cuda") else ""
    raise BadArgument(f"{str(device)!r} is not a GPU{in_use}; this machine has {known}")
