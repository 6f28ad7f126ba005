"""gpumagic ps"""

import re
import sys
import time
from collections import defaultdict
from datetime import datetime
from functools import partial
from http.client import HTTPException

from gpumagic._cli.servers import Server, running_servers
from gpumagic._device.processes import command_of
from gpumagic._records.status import KernelStatus, Status
from gpumagic._setup.gpu_monitor import open_monitor
from gpumagic._status.assembly import Kernels, assemble, idle_seconds
from gpumagic._status.reading import in_background, read_once

# Jupyter names a kernel's connection file after the kernel, and passes it as an argument.
_CONNECTION_FILE = re.compile(r"kernel-([\w-]+)\.json")
_TIMEOUT_SECONDS = 3


def read_status() -> Status:
    reading = read_once(open_monitor)
    family = {pid for facts in reading.processes.values() for pid in facts.lineage}
    # A server that started none of these processes has no name to give, and its file may be a stale one.
    statuses = _ask_all([server for server in running_servers() if server.pid in family])
    known_ids = {status.id for status in statuses}
    ids_by_pid = {}
    for pid in family:
        for kernel_id in _CONNECTION_FILE.findall(command_of(pid) or ""):
            if kernel_id in known_ids:
                ids_by_pid[pid] = kernel_id
    matched = [status for status in statuses if status.id in ids_by_pid.values()]
    return assemble(reading, Kernels(matched, ids_by_pid))


def _ask_all(servers: list[Server]) -> list[KernelStatus]:
    answers = [in_background(partial(_kernels_of, server)) for server in servers]
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    statuses = []
    for server, answer in zip(servers, answers, strict=True):
        try:
            statuses += answer.result(max(0, deadline - time.monotonic()))
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            cause = "no answer" if isinstance(error, TimeoutError) else error
            print(
                f"gpumagic: no notebook names from the Jupyter server with PID {server.pid}: {cause}", file=sys.stderr
            )
    return statuses


def _kernels_of(server: Server) -> list[KernelStatus]:
    """Lists a server's kernels through Jupyter's own routes, since it may not have the extension."""
    notebooks = defaultdict(list)
    for session in server.get("api/sessions"):
        if session["kernel"] and session["type"] != "console":
            notebooks[session["kernel"]["id"]].append(session["path"])
    statuses = []
    for kernel in server.get("api/kernels"):
        state = kernel["execution_state"]
        idle = idle_seconds(state, datetime.fromisoformat(kernel["last_activity"]))
        statuses.append(KernelStatus(kernel["id"], tuple(notebooks[kernel["id"]]), state, idle, is_local=True))
    return statuses
