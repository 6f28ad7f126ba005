"""`gpumagic ps`: who holds each GPU, as this user's Jupyter servers know it.

It needs no server package, since they may run from other environments.
"""

import json
import re
import socket
import ssl
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gpumagic._device.processes import command_of
from gpumagic._records.status import KernelStatus, Status
from gpumagic._setup.gpu_monitor import open_monitor
from gpumagic._status import Kernels, assemble, idle_seconds, in_background, read_once

_TIMEOUT_SECONDS = 3
# Jupyter names a kernel's connection file after the kernel, and passes it as an argument.
_CONNECTION_FILE = re.compile(r"kernel-([\w-]+)\.json")


@dataclass(frozen=True)
class Server:
    """A running Jupyter server, and how to ask it."""

    pid: int
    hostname: str
    port: int
    sock: str
    secure: bool
    base_url: str
    token: str = field(repr=False)

    def get(self, route: str) -> Any:
        """Gives a route's JSON. It follows neither proxies nor redirects, so the token goes to this server alone."""
        target = f"{quote(self.base_url, safe='/%@')}{route}?no_track_activity=1"
        with closing(HTTPConnection("localhost", self.port)) as connection:
            connection.sock = self._connect()
            connection.request("GET", target, headers={"Authorization": f"token {self.token}"} if self.token else {})
            response = connection.getresponse()
            if response.status != 200:
                raise HTTPException("it needs a password" if response.status == 403 else f"HTTP {response.status}")
            return json.load(response)

    def _connect(self) -> socket.socket:
        if self.sock:
            stream = socket.socket(socket.AF_UNIX)
            stream.settimeout(_TIMEOUT_SECONDS)
            stream.connect(self.sock)
            return stream
        host = "localhost" if self.hostname in ("0.0.0.0", "::", "*") else self.hostname
        stream = socket.create_connection((host, self.port), _TIMEOUT_SECONDS)
        if not self.secure:
            return stream
        # The server is a process on this machine, and its certificate is self-signed or for a public name.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context.wrap_socket(stream)


def running_servers() -> Iterator[Server]:
    for file in _runtime_folder().glob("jpserver-*.json"):
        # A file may be half written.
        with suppress(OSError, ValueError, KeyError, TypeError):
            info = json.loads(file.read_text(encoding="utf-8"))
            yield Server(**{name: info[name] for name in Server.__dataclass_fields__})


def _runtime_folder() -> Path:
    try:
        from jupyter_core.paths import jupyter_runtime_dir
    except ImportError:
        return Path.home() / ".local/share/jupyter/runtime"
    return Path(jupyter_runtime_dir())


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
