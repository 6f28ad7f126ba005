"""Tells whether a kernel is idle."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpumagic._core.units import format_threads
from gpumagic._device.processes import lineage_of
from gpumagic._device.protocols import Unavailable
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import gpu_tasks, working_threads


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
