"""Tells whether a kernel is idle."""

import os
from contextlib import suppress
from typing import Any

from gpumagic._device.processes import lineage_of
from gpumagic._device.protocols import Unavailable
from gpumagic._snapshot.runtime import Runtime
from gpumagic._snapshot.threads import gpu_tasks, working_threads


def works_between_cells(kernel: Any, runtime: Runtime) -> bool:
    """Call it on the kernel's event loop. Jupyter sees none of this work, and calls such a kernel idle."""
    return bool(
        getattr(getattr(kernel, "debugger", None), "is_started", False)
        # A window's callbacks, after %gui or %matplotlib qt, cannot be seen.
        or kernel.eventloop
        or working_threads(runtime)
        or any(gpu_tasks(runtime.libraries(), runtime.settings.walk_limit))
        or _has_child_on_a_gpu(runtime)
    )


def _has_child_on_a_gpu(runtime: Runtime) -> bool:
    gpu_monitor, own = runtime.gpu_monitor, os.getpid()
    with suppress(Unavailable):
        pids = {pid for gpu in gpu_monitor.gpus() for pid in gpu_monitor.processes(gpu) or ()}
        return any(own in lineage_of(pid) for pid in pids - {own})
    return False
