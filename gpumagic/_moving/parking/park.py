"""Parking and resuming, with the checks that come first."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gpumagic._core.errors import GpuMagicError, Refused
from gpumagic._freeing.checks import (
    checkpoint_obstacle,
    clear_caches,
    lack_of_host_ram,
    libraries_with_graphs,
    movers_of,
    refuse_beside,
    release_pools,
    require_working_cuda,
)
from gpumagic._freeing.plan import Plan
from gpumagic._heap.objects import all_instances
from gpumagic._heap.roots import Namespace
from gpumagic._moving.offload import OffloadRequest, run_offload
from gpumagic._moving.parking.parked import OnlyOffloaded, Parked
from gpumagic._moving.parking.safety_copy import SafetyCopy
from gpumagic._moving.spilling import switch
from gpumagic._process.runtime import Progress, Runtime, no_progress
from gpumagic._process.threads import gpu_tasks, gpu_threads
from gpumagic._records.devices import Child
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger, size_of_rows
from gpumagic._records.moving import GpuParking, OffloadReport, ParkReport
from gpumagic._snapshot.children import children_now
from gpumagic._snapshot.counters import ProcessCounters, read_counters
from gpumagic._snapshot.take import take_raw_snapshot

_NOTHING_TO_PARK = "this process is not using a GPU, so there is nothing to park"
_SECONDS_TO_FINISH = 2
_SECONDS_BETWEEN_TRIES = 1
_BACK = OffloadRequest(undo=True, for_parking=True)


def check_parking(runtime: Runtime, namespace: Namespace, *, offload: bool = False) -> None:
    """Raises `Refused` if this process cannot park now. It touches nothing."""
    if runtime.driver.contexts():
        _require_nothing_running(runtime)
    require_working_cuda(runtime, wait=True)
    ledgers = take_raw_snapshot(runtime, namespace, quick=True).ledgers
    if not ledgers:
        return
    if not offload:
        obstacle = checkpoint_obstacle(runtime, ledgers)
        if obstacle:
            instead = ". `%gpupark --offload` still moves the arrays off the GPU" if movers_of(runtime) else ""
            _refuse(obstacle + instead)
    size = sum(map(_without_caches, ledgers))
    _refuse(lack_of_host_ram(size))


def _require_nothing_running(runtime: Runtime) -> None:
    """Raises `Refused` if a thread, a task or a library's unfinished work may use the GPU.

    While the kernel is parked, a thread that waits for the GPU gets an error, and a task blocks every cell.
    """
    libraries = runtime.libraries()
    limit = runtime.settings.walk_limit
    # Even a blocked thread counts, since a `%%gpupark` cell can wake it.
    refuse_beside(gpu_threads(libraries, limit), "park this kernel")
    for task in gpu_tasks(libraries, limit):
        _refuse(f"{task} may use the GPU between cells; cancel it, or let it end")
    deadline = time.monotonic() + _SECONDS_TO_FINISH
    for library in libraries:
        work = library.threads.unfinished_work(all_instances)
        while work and time.monotonic() < deadline:
            time.sleep(0.1)
            work = library.threads.unfinished_work(all_instances)
        if work:
            _refuse(f"{work}; try again when it has")


def _refuse(obstacle: str) -> None:
    if obstacle:
        raise Refused(f"Cannot park this kernel: {obstacle}.")


def _without_caches(ledger: Ledger) -> int:
    return size_of_rows(row for row in ledger.rows if row.kind != Kind.CACHE)


def _release_caches(runtime: Runtime) -> None:
    """Releases the caches, which would take host RAM now, and room on the way back."""
    plan = Plan(libraries_with_graphs(runtime))
    for ordinal in runtime.driver.contexts():
        if not plan.graphs:
            clear_caches(runtime, ordinal, Kind.WORKSPACES)
        release_pools(runtime, ordinal, plan.may_release)


def _sizes(counters: ProcessCounters) -> dict[str, int]:
    return {gpu_counters.gpu.uuid: gpu_counters.process_bytes or 0 for gpu_counters in counters.gpus}


def run_park(
    runtime: Runtime, namespace: Namespace, progress: Progress, *, offload: bool = False, force: bool = False
) -> ParkReport:
    """Parks now. Without `force`, it refuses unless every array's values would survive a restore that fails."""
    started = time.perf_counter()
    if isinstance(runtime.suspension, Parked | OnlyOffloaded) and not runtime.suspension.finish_if_restored():
        return ParkReport(True, (), runtime.suspension.size, 0.0)
    check_parking(runtime, namespace, offload=offload)
    before = read_counters(runtime)
    if not before.gpus:
        return ParkReport(False, (), 0, 0.0, before.no_gpu_reason or _NOTHING_TO_PARK)
    children = children_now(runtime, namespace)
    _release_caches(runtime)
    try:
        switch.stop(runtime)
        moved = None
        if offload:
            moved = run_offload(runtime, namespace, OffloadRequest(for_parking=True), progress)
        ledgers = take_raw_snapshot(runtime, namespace).ledgers
        report = _leave(runtime, ledgers, children, moved, progress, force)
    except (GpuMagicError, KeyboardInterrupt):
        with suppress(GpuMagicError):
            _bring_back(runtime, namespace, progress)
        switch.start(runtime)
        raise
    sizes_before = _sizes(before)
    gpus = tuple(replace(parking, before_bytes=sizes_before.get(parking.gpu.uuid) or None) for parking in report.gpus)
    return replace(report, gpus=gpus, seconds=time.perf_counter() - started, children=children)


def _leave(
    runtime: Runtime,
    ledgers: Sequence[Ledger],
    children: Sequence[Child],
    moved: OffloadReport | None,
    progress: Progress,
    force: bool,
) -> ParkReport:
    counters = read_counters(runtime)
    offloaded = sum(gpu.moved_bytes for gpu in moved.gpus) if moved else 0
    obstacle = checkpoint_obstacle(runtime, ledgers) if moved else ""
    if obstacle:
        OnlyOffloaded(runtime, offloaded, ledgers, children)
        gpus = tuple(GpuParking(gpu_counters.gpu, None, gpu_counters.process_bytes) for gpu_counters in counters.gpus)
        return ParkReport(True, gpus, offloaded, 0.0, is_safe=True, offload=moved, why_context_stays=obstacle)
    sizes = _sizes(counters)
    copy = SafetyCopy(runtime)
    # Some caches cannot be released.
    _refuse(lack_of_host_ram(sum(sizes.values())))
    if force or not copy.gaps:
        copy.take(sum(sizes.values()), progress)
    if copy.gaps and not force:
        copy.drop()
        can_offload = moved is None and bool(movers_of(runtime))
        raise Refused(_without_safety_copy(copy.gaps, can_offload=can_offload))
    parked = Parked(runtime, sizes, ledgers, children, copy)
    parked.begin(progress)
    gpus = tuple(GpuParking(gpu_counters.gpu, None, 0) for gpu_counters in counters.gpus)
    return ParkReport(True, gpus, parked.size, 0.0, is_safe=not copy.gaps, copy_bytes=copy.size, offload=moved)


def _without_safety_copy(gaps: Sequence[str], *, can_offload: bool) -> str:
    offload = "`%gpupark --offload` needs no second copy of the arrays that it moves. " if can_offload else ""
    return (
        f"Cannot park this kernel: some values would have no safety copy, since {' and '.join(gaps)}.\n"
        f"{offload}`%gpupark --force` parks all the same, and loses those values if the driver cannot resume."
    )


def _bring_back(runtime: Runtime, namespace: Namespace, progress: Progress) -> OffloadReport | None:
    """Brings back what was offloaded in order to park. The rest stays where the user has put it."""
    if runtime.suspension or not any(host.is_for_parking for host in runtime.offloaded.values()):
        return None
    try:
        return run_offload(runtime, namespace, _BACK, progress)
    finally:
        for host in runtime.offloaded.values():
            host.is_for_parking = False


def restore(runtime: Runtime, progress: Progress, *, wait: bool) -> None:
    """Ends the suspension, and moves no array."""
    has_waited = False
    while True:
        suspension = runtime.suspension
        if not suspension:
            return
        try:
            with runtime.exclusive:
                suspension.end(no_progress if has_waited else progress)
        except Refused:
            if not (wait and isinstance(suspension, Parked)):
                raise
            progress(f"Waiting for room. {suspension.problem} Interrupt to stop.".replace("`", "").replace("\n", " "))
            time.sleep(_SECONDS_BETWEEN_TRIES)
            has_waited = True


def run_resume(runtime: Runtime, namespace: Namespace, progress: Progress, *, wait: bool = False) -> ParkReport:
    """Resumes a parked process. It also finishes a restart whose arrays could not come back."""
    started = time.perf_counter()
    suspension = runtime.suspension
    restore(runtime, progress, wait=wait)
    moved = None
    # Beside a working thread the arrays stay in host RAM, where they work.
    with suppress(Refused):
        moved = _bring_back(runtime, namespace, progress)
    switch.start(runtime)
    if not (suspension or moved):
        return ParkReport(False, (), 0, 0.0)
    left = runtime.offloaded_bytes()
    before = 0 if isinstance(suspension, Parked) else None
    gpus = tuple(
        GpuParking(gpu_counters.gpu, before, gpu_counters.process_bytes) for gpu_counters in read_counters(runtime).gpus
    )
    return ParkReport(False, gpus, 0, time.perf_counter() - started, offload=moved, offloaded_bytes=left)
