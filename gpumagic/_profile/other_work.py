"""Finds the GPU work that a measurement cannot see: that of child processes, and what goes on after its end."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any

from gpumagic._core.introspection import attribute_dict
from gpumagic._core.patching import around_calls
from gpumagic._core.units import format_threads
from gpumagic._device import processes
from gpumagic._device.protocols import Unavailable
from gpumagic._heap.objects import frames_from
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import gpu_tasks, is_called_by_user, waits_by_thread, working_threads
from gpumagic._profile.sampler import Sampler

_CLOCK_SLACK_SECONDS = 1  # the start of a process is counted from the boot, which is known to the second
_STARTERS = ((subprocess.Popen, "__init__"), (BaseProcess, "start"), (os, "fork"))


def _is_starting_a_manager() -> bool:
    """Says whether a `multiprocessing.Manager` is starting. It only serves shared objects, and is left running."""
    return any(frame.f_globals.get("__name__") == "multiprocessing.managers" for frame in frames_from(sys._getframe()))


def _serves_multiprocessing(pid: int) -> bool:
    """Says whether a process is the resource tracker or the fork server of `multiprocessing`.

    Both start with the first child, and stay. The server's forks have its command, so only a direct child counts.
    """
    command = processes.command_of(pid) or ""
    is_direct = processes.lineage_of(pid)[1:2] == (os.getpid(),)
    return is_direct and any(f"multiprocessing.{name} import" in command for name in ("resource_tracker", "forkserver"))


def _jobs_of(thread: threading.Thread) -> Any:
    """Gives the unfinished jobs by their numbers, if this thread collects the results of a pool of processes."""
    fields = attribute_dict(thread) or {}
    pools = sys.modules.get("multiprocessing.pool")
    if pools and fields.get("_target") is pools.Pool._handle_results:
        results, _, jobs = fields.get("_args") or (None, None, ())
        # That is a `ThreadPool`'s, whose work is judged as that of threads.
        return () if type(results) is SimpleQueue else jobs
    # An executor's, of the standard library or of joblib.
    return fields.get("pending_work_items", ())


def _unfinished_jobs() -> set[tuple[threading.Thread, int]]:
    return {(thread, job) for thread in threading.enumerate() for job in list(_jobs_of(thread))}


class OtherWork:
    """A watch for such work. It starts when it is made."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waits = waits_by_thread()
        self._earlier_jobs = _unfinished_jobs()
        self._used_bytes: list[int | None] | None = None
        self._child = ""
        self._started = time.time() - _CLOCK_SLACK_SECONDS
        self._group = processes.own_group()
        self._users_children: set[int] = set()
        self._hooks = ExitStack()
        for owner, name in _STARTERS:
            if hasattr(owner, name):
                self._hooks.enter_context(around_calls(owner, name, self._around_start))
        self._sampler = Sampler(runtime)
        self._sampler.samples = self

    @contextmanager
    def _around_start(self, *_: object, **__: object) -> Iterator[None]:
        """Notes the user's children. Those of libraries, such as a DataLoader's or a compiler's, wait for work."""
        if not is_called_by_user() or _is_starting_a_manager():
            yield
            return
        parent = os.getpid()
        before = processes.descendants()
        yield
        if os.getpid() == parent:
            started = set(processes.descendants()).difference(before)
            self._users_children.update(pid for pid in started if not _serves_multiprocessing(pid))

    def take(self) -> None:
        """Looks for a child on the GPU. Making a context takes far longer than the time between two looks."""
        with self._runtime.exclusive, suppress(Unavailable):
            monitor = self._runtime.gpu_monitor
            used_bytes = [memory.used_bytes if memory else None for memory in map(monitor.memory, monitor.gpus())]
            # Listing the processes holds back CUDA calls.
            if not self._child and (used_bytes != self._used_bytes or None in used_bytes):
                self._child = self._find_child()
                self._used_bytes = used_bytes

    def _find_child(self) -> str:
        monitor = self._runtime.gpu_monitor
        own_pid = os.getpid()
        process_lists = [monitor.processes(gpu) for gpu in monitor.gpus()]
        lineages = {}
        for process_list in process_lists:
            for pid in process_list or ():
                lineages[pid] = processes.lineage_of(pid)
        starters = {own_pid, *processes.new_orphans(self._group)}
        for pid, lineage in lineages.items():
            if pid != own_pid and not starters.isdisjoint(lineage):
                return f"the child process {pid} used the GPU, and children are only sampled"
            if pid != own_pid and processes.is_new_daemon(pid, self._started):
                return f"the detached process {pid} used the GPU, and this code may have started it"
        # Some drivers list no processes, or give a container the host's PIDs.
        is_list_local = own_pid in lineages or (all(lineages.values()) and not self._runtime.driver.contexts())
        if None in process_lists or not is_list_local:
            for pid in processes.descendants():
                if processes.has_loaded_cuda(pid) is not False:
                    return f"the child process {pid} may have used the GPU, and children are only sampled"
        return ""

    def stop(self) -> None:
        self._hooks.close()
        self._sampler.finish()

    def reasons(self, *, ends_process: bool) -> Iterator[str]:
        """Gives each reason to think that some work went unmeasured. Call it when the code has ended."""
        self.take()
        if self._child:
            yield self._child
        running = self._users_children.intersection(processes.descendants()) if self._users_children else set()
        if ends_process:
            running -= {child.pid for child in multiprocessing.active_children() if child.daemon}
        for pid in running | processes.new_orphans(self._group):
            yield f"the child process {pid} is still running, and may go on to use the GPU"
        if ends_process:
            return
        if _unfinished_jobs() - self._earlier_jobs:
            yield "a pool of processes is still at work on a job, and may go on to use the GPU"
        waits = waits_by_thread()
        for thread in working_threads(self._runtime):
            # One that has been in the same wait throughout, such as a time-out's, got no work from the code.
            if thread.ident not in waits or waits[thread.ident] is not self._waits.get(thread.ident):
                yield f"{format_threads([thread.name])} may go on using the GPU; wait for its work to end"
        for task in gpu_tasks(self._runtime.libraries(), self._runtime.settings.walk_limit):
            yield f"{task} may go on using the GPU"
