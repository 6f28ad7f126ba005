"""Parking and resuming, with the checks that come first."""

import time

from gpumagic._errors import Refused
from gpumagic._heap.objects import all_instances
from gpumagic._heap.roots import Namespace
from gpumagic._parking.parked import Parked
from gpumagic._records.ledger import Kind, Ledger, size_of_rows
from gpumagic._records.parking import GpuParking, ParkReport
from gpumagic._reset.checks import (
    has_managed_memory,
    lack_of_host_ram,
    libraries_with_graphs,
    polling_libraries,
    refuse_beside,
    release_pools,
    require_working_cuda,
)
from gpumagic._reset.plan import Plan
from gpumagic._snapshot.counters import ProcessCounters, read_counters
from gpumagic._snapshot.runtime import Progress, Runtime
from gpumagic._snapshot.take import take_raw_snapshot
from gpumagic._snapshot.threads import gpu_tasks, gpu_threads

_NOTHING_TO_PARK = "this process is not using a GPU, so there is nothing to park"
_SECONDS_TO_FINISH = 2


def check_parking(runtime: Runtime, namespace: Namespace) -> None:
    """Raises `Refused`, and touches nothing."""
    if runtime.driver.contexts():
        _require_nothing_running(runtime)
    require_working_cuda(runtime, wait=True)
    if not (ledgers := take_raw_snapshot(runtime, namespace, quick=True).ledgers):
        return
    if runtime.tracing_natively:
        _refuse("native allocations are being traced; park outside the measured block")
    for name in polling_libraries(runtime):
        _refuse(f"{name} polls the GPU from its own thread, and would not survive. Only a kernel restart frees all")
    _refuse(runtime.driver.checkpoint().obstacle())
    for ledger in ledgers:
        if ledger.process_bytes is None or ledger.memory is None:
            _refuse(f"the driver gives no memory figures for {ledger.gpu.label}, so resuming could not check for room")
    if has_managed_memory(ledgers):
        _refuse("it has managed memory, which the driver cannot save; delete it, then run `%gpureset`")
    _refuse(lack_of_host_ram(sum(map(_without_caches, ledgers))))


def _require_nothing_running(runtime: Runtime) -> None:
    """While the kernel is parked, a thread that waits for the GPU gets an error, and a task blocks every cell."""
    libraries, limit = runtime.libraries(), runtime.settings.walk_limit
    # Even a blocked thread counts, since a `%%gpupark` cell can wake it.
    refuse_beside(gpu_threads(libraries, limit), "park this kernel")
    for task in gpu_tasks(libraries, limit):
        _refuse(f"{task} may use the GPU between cells; cancel it, or let it end")
    deadline = time.monotonic() + _SECONDS_TO_FINISH
    for library in libraries:
        while (work := library.unfinished_work(all_instances)) and time.monotonic() < deadline:
            time.sleep(0.1)
        _refuse(work and f"{work}; try again when it has")


def _refuse(obstacle: str) -> None:
    if obstacle:
        raise Refused(f"Cannot park this kernel: {obstacle}.")


def _without_caches(ledger: Ledger) -> int:
    return size_of_rows(row for row in ledger.rows if row.kind != Kind.CACHE)


def _release_caches(runtime: Runtime) -> None:
    """They would take host RAM now, and room on the way back."""
    plan = Plan(libraries_with_graphs(runtime))
    for ordinal in runtime.driver.contexts():
        release_pools(runtime, ordinal, plan.may_release)


def _sizes(counters: ProcessCounters) -> dict[str, int]:
    return {gpu_counters.gpu.uuid: gpu_counters.process_bytes or 0 for gpu_counters in counters.gpus}


def run_park(runtime: Runtime, namespace: Namespace, progress: Progress) -> ParkReport:
    started = time.perf_counter()
    if isinstance(runtime.suspension, Parked) and not runtime.suspension.finish_if_restored():
        return ParkReport(True, (), runtime.suspension.size, 0.0)
    check_parking(runtime, namespace)
    if not (before := read_counters(runtime)).gpus:
        return ParkReport(False, (), 0, 0.0, before.no_gpu_reason or _NOTHING_TO_PARK)
    _release_caches(runtime)
    parked = Parked(runtime, _sizes(read_counters(runtime)))
    # Some caches cannot be released.
    _refuse(lack_of_host_ram(parked.size))
    parked.begin(progress)
    gpus = tuple(GpuParking(gpu_counters.gpu, gpu_counters.process_bytes, 0) for gpu_counters in before.gpus)
    return ParkReport(True, gpus, parked.size, time.perf_counter() - started)


def run_resume(runtime: Runtime, progress: Progress) -> ParkReport:
    """It also finishes a restart or a compaction whose arrays could not come back."""
    started = time.perf_counter()
    with runtime.exclusive:
        if (suspension := runtime.suspension) is None:
            return ParkReport(False, (), 0, 0.0)
        suspension.end(progress)
    before = 0 if isinstance(suspension, Parked) else None
    gpus = tuple(
        GpuParking(gpu_counters.gpu, before, gpu_counters.process_bytes) for gpu_counters in read_counters(runtime).gpus
    )
    return ParkReport(False, gpus, 0, time.perf_counter() - started)
