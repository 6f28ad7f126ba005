"""Finds the descendants of this process that hold GPU memory, and the variables that own them. It never ends one."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import PurePath

from gpumagic._core.introspection import attribute_dict, class_name, dict_of, mro_of
from gpumagic._device import processes
from gpumagic._device.protocols import GpuMonitor, Unavailable
from gpumagic._heap.roots import Namespace, Root
from gpumagic._process.runtime import Runtime
from gpumagic._records.devices import Child
from gpumagic._records.kinds import Kind
from gpumagic._records.messages import Message
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker
from gpumagic._wording import row_advice


def is_child(gpu_monitor: GpuMonitor, pid: int) -> bool:
    """Says whether a PID that the driver lists is a descendant's."""
    if os.getpid() not in processes.lineage_of(pid)[1:]:
        return False
    # In a container the driver may list the host's PIDs, which mean other processes here.
    return gpu_monitor.lists_local_pids or processes.has_loaded_cuda(pid) is not False


def _command_of(pid: int) -> str:
    program, *arguments = shlex.split(processes.command_of(pid) or "") or [processes.name_of(pid) or ""]
    return shlex.join([PurePath(program).name, *arguments])


def read_children(gpu_monitor: GpuMonitor) -> list[Child]:
    """Lists the descendants that are on a GPU now, the largest first."""
    children = []
    with suppress(Unavailable):
        for gpu in gpu_monitor.gpus():
            for pid, size in (gpu_monitor.processes(gpu) or {}).items():
                if is_child(gpu_monitor, pid):
                    children.append(Child(pid, gpu, _command_of(pid), size))
    return sorted(children, key=lambda child: -(child.size_bytes or 0))


def _pid_of(handle: object) -> object:
    """Gives the PID of a `Popen` or a `Process`, from their dicts."""
    fields = attribute_dict(handle) or {}
    popen = fields.get("_popen")
    if popen is not None:
        fields = attribute_dict(popen) or {}
    return fields.get("pid")


def _owners(runtime: Runtime, namespace: Namespace) -> Iterator[tuple[object, Root]]:
    """Gives the PID of each process that a variable has a handle of, with that variable."""
    roots = namespace.roots()
    barriers = [*roots.bookkeeping, *roots.hosts]
    matcher = TypeMatcher((subprocess.Popen, BaseProcess))
    walker = Walker([matcher], Reach.DATA, runtime.settings.walk_limit, barriers, skips_host_data=True)
    for root in roots.entries:
        if root.kind == Kind.VARIABLE:
            for span in walker.walk(root.values).spans:
                yield _pid_of(span.array), root


def _way_to_end(pid: int, owner: Root | None) -> Message:
    classes = mro_of(type(owner.values[0])) if owner else ()
    for method in ("terminate", "shutdown"):
        if owner and any(method in dict_of(cls) for cls in classes):
            return row_advice.end_by_method(name=owner.name, method=method)
    if owner and any(class_name(cls) == "DataLoader" for cls in classes):
        return row_advice.end_by_deleting(name=owner.name)
    return row_advice.end_by_command(command=processes.end_command(pid, stopped=False))


def with_owners(runtime: Runtime, namespace: Namespace, children: Sequence[Child]) -> tuple[Child, ...]:
    """Adds its owner, and the way to end it, to each child that is still on a GPU."""
    if all(child.size_bytes == 0 for child in children):
        return tuple(children)
    named = []
    with runtime.looking():
        owners = dict(reversed(list(_owners(runtime, namespace))))
        for child in children:
            lineage = () if child.size_bytes == 0 else processes.lineage_of(child.pid)
            if not lineage:
                named.append(child)
                continue
            owner = next(filter(None, map(owners.get, lineage)), None)
            # Ending a shell, or another process in between, would leave the child running.
            advice = _way_to_end(child.pid, owners.get(child.pid))
            named.append(replace(child, owner=owner.name if owner else "", advice=advice))
    return tuple(named)


def children_now(runtime: Runtime, namespace: Namespace) -> tuple[Child, ...]:
    return with_owners(runtime, namespace, read_children(runtime.gpu_monitor))
