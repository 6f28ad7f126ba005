"""Finds the descendants of this process that hold GPU memory, and the variables that own them. It never ends one."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import PurePath
from typing import Any, NamedTuple

from gpumagic._core.introspection import attribute_dict, derives_from
from gpumagic._device import processes
from gpumagic._device.protocols import GpuMonitor, Unavailable
from gpumagic._heap.roots import Namespace, Roots
from gpumagic._process.runtime import Runtime
from gpumagic._records.devices import Child
from gpumagic._records.kinds import Kind
from gpumagic._records.messages import NOTHING, Message
from gpumagic._snapshot.paths import Ancestry, format_path
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker, WalkResult
from gpumagic._wording import row_advice

_WORKER = re.compile(r"from multiprocessing\.\w+ import|loky\.backend")
_UNTYPABLE = re.compile(r"[.\[]<|…|\.\.\.")  # a step with no spelling, or a shortened one
_POOLS = (
    ("multiprocessing.pool", "Pool", row_advice.end_pool),
    ("concurrent.futures._base", "Executor", row_advice.end_executor),
    ("torch.utils.data.dataloader", "DataLoader", row_advice.end_loader),
    ("torch.utils.data.dataloader", "_BaseDataLoaderIter", row_advice.end_loader),
)


class _Owner(NamedTuple):
    name: str
    advice: Message  # empty where the path to its handle cannot be typed


def is_child(gpu_monitor: GpuMonitor, pid: int) -> bool:
    """Says whether a PID that the driver lists is a descendant's."""
    if os.getpid() not in processes.lineage_of(pid)[1:]:
        return False
    # In a container the driver may list the host's PIDs, which mean other processes here.
    return gpu_monitor.lists_local_pids or processes.has_loaded_cuda(pid) is not False


def _command_of(pid: int) -> str:
    program, *arguments = shlex.split(processes.command_of(pid) or "") or [processes.name_of(pid) or ""]
    return shlex.join([PurePath(program).name, *arguments])


def _is_worker(command: str) -> bool:
    return bool(_WORKER.search(command)) or command == _command_of(os.getpid())


def read_children(gpu_monitor: GpuMonitor) -> list[Child]:
    """Lists the descendants that are on a GPU now, the largest first."""
    children = []
    with suppress(Unavailable):
        for gpu in gpu_monitor.gpus():
            for pid, size in (gpu_monitor.processes(gpu) or {}).items():
                if is_child(gpu_monitor, pid):
                    command = _command_of(pid)
                    children.append(Child(pid, gpu, command, size, is_worker=_is_worker(command)))
    return sorted(children, key=lambda child: -(child.size_bytes or 0))


def _pid_of(handle: object) -> object:
    """Gives the PID of a `Popen` or a `Process`, from their dicts."""
    fields = attribute_dict(handle) or {}
    popen = fields.get("_popen")
    if popen is not None:
        fields = attribute_dict(popen) or {}
    return fields.get("pid")


def _way_to_end(root_name: str, chain: list[Any], walked: WalkResult) -> Message:
    """Says how to end the process whose handle is at the end of a chain. Killing a worker would break its pool."""
    for length, value in enumerate(chain, 1):
        for module, name, advice in _POOLS:
            if derives_from(type(value), module, name):
                way = _as_far_as_deletable(chain[:length]) if advice is row_advice.end_loader else chain[:length]
                path = format_path(root_name, way, walked.links)
                return NOTHING if _UNTYPABLE.search(path) else advice(path)
    path = format_path(root_name, chain, walked.links)
    return NOTHING if _UNTYPABLE.search(path) or "._" in path else row_advice.end_process(path)


def _as_far_as_deletable(chain: list[Any]) -> list[Any]:
    while len(chain) > 1 and issubclass(type(chain[-2]), tuple):
        chain = chain[:-1]
    return chain


def _walker_to_handles(runtime: Runtime, roots: Roots) -> Walker:
    barriers = [*roots.bookkeeping, *roots.hosts]
    matcher = TypeMatcher((subprocess.Popen, BaseProcess))
    return Walker([matcher], Reach.DATA, runtime.settings.walk_limit, barriers, skips_host_data=True)


def _owners(runtime: Runtime, namespace: Namespace) -> dict[object, _Owner]:
    """Finds the first variable that has a handle of each process, by the PID."""
    roots = namespace.roots()
    walker = _walker_to_handles(runtime, roots)
    owners: dict[object, _Owner] = {}
    for root in roots.entries:
        if root.kind != Kind.VARIABLE:
            continue
        walked = walker.walk(root.values)
        handles = [span.array for span in walked.spans]
        ancestry = Ancestry(walked, handles)
        for handle in handles:
            advice = _way_to_end(root.name, ancestry.chain(handle), walked)
            owners.setdefault(_pid_of(handle), _Owner(root.name, advice))
    return owners


def _with_owner(child: Child, owners: Mapping[object, _Owner]) -> Child:
    facts = None if child.size_bytes == 0 else processes.facts_of(child.pid)
    if facts is None:
        return child
    own = owners.get(child.pid)
    if own and own.advice:
        return replace(child, owner=own.name, advice=own.advice)
    # Ending a shell, or another process in between, would leave the child running.
    names = (owners[pid].name for pid in facts.lineage if pid in owners)
    command = processes.end_command(child.pid, facts.stopped)
    return replace(child, owner=next(names, ""), advice=row_advice.end_by_command(command, is_worker=child.is_worker))


def with_owners(runtime: Runtime, namespace: Namespace, children: Sequence[Child]) -> tuple[Child, ...]:
    """Adds its owner, and the way to end it, to each child that is still on a GPU."""
    if all(child.size_bytes == 0 for child in children):
        return tuple(children)
    with runtime.looking():
        owners = _owners(runtime, namespace)
    return tuple(_with_owner(child, owners) for child in children)


def children_now(runtime: Runtime, namespace: Namespace) -> tuple[Child, ...]:
    return with_owners(runtime, namespace, read_children(runtime.gpu_monitor))


def children_of(runtime: Runtime, namespace: Namespace, value: object) -> tuple[Child, ...]:
    """Gives the children on a GPU that a value has a handle of, or that descend from a process which it has one of."""
    children = read_children(runtime.gpu_monitor)
    if not children:
        return ()
    with runtime.looking():
        walked = _walker_to_handles(runtime, namespace.roots()).walk([value])
        pids = [_pid_of(span.array) for span in walked.spans]
    own = [child for child in children if any(pid in pids for pid in processes.lineage_of(child.pid))]
    return with_owners(runtime, namespace, own)
