"""Tells whether a kernel is idle, and what it then does. No step drops an output or a traceback, or risks a value."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil

from gpumagic._core.errors import GpuMagicError, Refused
from gpumagic._core.units import format_size, format_threads
from gpumagic._device.processes import lineage_of
from gpumagic._device.protocols import Unavailable
from gpumagic._freeing.plan import Request
from gpumagic._ipython.session import Session
from gpumagic._moving.parking.exiting import exit_code_on_gpu
from gpumagic._moving.spilling import switch
from gpumagic._process.runtime import Runtime, no_progress
from gpumagic._process.threads import gpu_tasks, working_threads
from gpumagic._records.idle import IdleReport
from gpumagic._reset.run import run_reset
from gpumagic._snapshot.counters import read_counters

# No one is watching, and the other users' work needs RAM too.
_SPARED_SHARE_OF_RAM = 0.1


def work_between_cells(kernel: Any, runtime: Runtime) -> Iterator[str]:
    """Names what Jupyter does not see, and so calls idle. Call it on the kernel's event loop."""
    if getattr(getattr(kernel, "debugger", None), "is_started", False):
        yield "the debugger"
    # The callbacks of a window, after %gui or %matplotlib qt, cannot be seen.
    if kernel.eventloop:
        yield "a window's event loop"
    yield from (format_threads([thread.name]) for thread in working_threads(runtime))
    yield from ("an asyncio task" for _ in gpu_tasks(runtime.libraries(), runtime.settings.walk_limit))
    gpu_monitor = runtime.gpu_monitor
    own_pid = os.getpid()
    with suppress(Unavailable):
        pids = {pid for gpu in gpu_monitor.gpus() for pid in gpu_monitor.processes(gpu) or ()}
        for pid in pids - {own_pid}:
            if own_pid in lineage_of(pid):
                yield f"the child process {pid}"


def is_fuller_than(runtime: Runtime, percent: int) -> bool:
    """Says whether any GPU of this process is fuller than that."""
    for counters in read_counters(runtime).gpus:
        memory = runtime.gpu_monitor.memory(counters.gpu)
        if memory and 100 * memory.used_bytes > percent * (memory.used_bytes + memory.free_bytes):
            return True
    return False


def reclaim(session: Session, idle_seconds: float) -> IdleReport:
    switch.stop(session.runtime)
    report = run_reset(session.runtime, session.namespace, Request(keep_traceback=True, keep_outputs=True))
    freed = sum(max(0, gpu.freed_bytes) for gpu in report.gpus)
    return IdleReport(time.time(), idle_seconds, freed)


def park(session: Session, idle_seconds: float, *, offload: bool) -> IdleReport:
    """Parks the kernel. If that is refused, it frees what it can."""
    runtime = session.runtime
    before = _process_bytes(runtime)
    try:
        _require_spare_ram(runtime, offload=offload)
        _require_exit_without_gpu(runtime)
        report = session.auto_resume.park(no_progress, offload=offload)
    except GpuMagicError as error:
        with suppress(GpuMagicError):
            reclaim(session, idle_seconds)
        return IdleReport(time.time(), idle_seconds, max(0, before - _process_bytes(runtime)), refusal=str(error))
    has_offloaded = bool(report.offload and any(gpu.moved for gpu in report.offload.gpus))
    after = sum(gpu.after_bytes or 0 for gpu in report.gpus)
    obstacle = report.why_context_stays
    refusal = f"The CUDA context stays, since {obstacle}." if obstacle else ""
    has_left = report.parked and not obstacle
    return IdleReport(time.time(), idle_seconds, max(0, before - after), has_left, has_offloaded, refusal)


def _require_exit_without_gpu(runtime: Runtime) -> None:
    """Refuses if code may use the GPU at exit. A culler's shutdown leaves neither the time nor the room to resume."""
    for code in exit_code_on_gpu(runtime.libraries(), runtime.settings.walk_limit):
        raise Refused(f"Cannot park this kernel: {code} may use the GPU when the kernel shuts down.")


def _process_bytes(runtime: Runtime) -> int:
    return sum(gpu.process_bytes or gpu.pooled_bytes for gpu in read_counters(runtime).gpus)


def _require_spare_ram(runtime: Runtime, *, offload: bool) -> None:
    gpus = read_counters(runtime).gpus
    ram = psutil.virtual_memory()
    array_bytes = sum(gpu.live_bytes for gpu in gpus)
    bytes_outside_pools = max(0, _process_bytes(runtime) - sum(gpu.pooled_bytes for gpu in gpus))
    # Without offloading, host RAM has the arrays twice: the driver's copy, and the safety copy.
    copies = 1 if offload else 2
    needed = bytes_outside_pools + array_bytes * copies
    if ram.available - needed < _SPARED_SHARE_OF_RAM * ram.total:
        raise Refused(
            f"Cannot park this kernel: it needs {format_size(needed)} of host RAM, "
            f"which would leave less than {_SPARED_SHARE_OF_RAM:.0%} of this machine's free."
        )
