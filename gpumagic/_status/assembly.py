"""Joins a reading of the GPUs with what Jupyter knows of its kernels."""

import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from gpumagic._device.processes import ProcessFacts, end_command
from gpumagic._records.status import GpuStatus, KernelStatus, ProcessStatus, Status
from gpumagic._status.reading import GpuReading, Reading


class Kernels(NamedTuple):
    """What Jupyter knows of its kernels."""

    statuses: Sequence[KernelStatus]
    ids_by_pid: Mapping[int, str]  # the PID may be that of a wrapper around the kernel


def idle_seconds(execution_state: str, last_activity: datetime | None) -> float | None:
    if execution_state == "busy" or last_activity is None:
        return None
    return round(max(0.0, (datetime.now(UTC) - last_activity).total_seconds()), 1)


def assemble(reading: Reading, kernels: Kernels) -> Status:
    def processes(gpu: GpuReading) -> tuple[ProcessStatus, ...] | None:
        if gpu.sizes is None:
            return None
        sizes = {**gpu.sizes, **dict.fromkeys(gpu.parked, 0)}
        listed = []
        for pid in sorted(sizes, key=lambda pid: (-(sizes[pid] or 0), pid)):
            process = _process(pid, sizes[pid], reading.processes.get(pid), kernels)
            listed.append(replace(process, parked_bytes=gpu.parked.get(pid), idle=reading.idle.get(pid)))
        return tuple(listed)

    def status_of(card: GpuReading) -> GpuStatus:
        return GpuStatus(card.gpu, card.gpu.label, card.memory, card.vitals, processes(card), card.error)

    return Status(
        hostname=socket.gethostname(),
        age_seconds=round(time.monotonic() - reading.taken_at, 3),
        driver_version=reading.driver_version,
        no_gpu_reason=reading.no_gpu_reason,
        gpus=tuple(map(status_of, reading.gpus)),
        kernels=tuple(kernels.statuses),
    )


def _process(pid: int, size: int | None, facts: ProcessFacts | None, kernels: Kernels) -> ProcessStatus:
    if facts is None:
        return ProcessStatus(pid, size, None, None, None, None, stopped=False, orphaned=False, end_command=None)
    is_stray = facts.is_ours and (facts.stopped or facts.orphaned)
    kernel_ids = filter(None, map(kernels.ids_by_pid.get, facts.lineage))
    return ProcessStatus(
        pid=pid,
        size_bytes=size,
        name=facts.name,
        user=facts.user,
        command=facts.command,
        kernel_id=next(kernel_ids, None),
        stopped=facts.stopped,
        orphaned=facts.orphaned,
        end_command=end_command(pid, facts.stopped) if is_stray else None,
    )
