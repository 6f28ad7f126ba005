"""The Jupyter server extension: one read-only route, GET <base_url>gpumagic/v1/status."""

import asyncio
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from jupyter_client.provisioning.local_provisioner import LocalProvisioner
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.gateway.managers import GatewayKernelManager
from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from tornado import web
from tornado.web import Application

from gpumagic._device.protocols import NO_ANSWER
from gpumagic._records.status import KernelStatus
from gpumagic._setup.gpu_monitor import open_monitor
from gpumagic._status import Kernels, Reader, Reading, assemble, idle_seconds

_FRESH_SECONDS = 0.25
_TIMEOUT_SECONDS = 1
# Without persistence mode, the driver takes seconds to wake the cards.
_FIRST_TIMEOUT_SECONDS = 4


async def list_kernels(kernel_manager: Any, session_manager: Any) -> Kernels:
    """Lists the kernels from what the server has in memory. Listing them in full would call a gateway at each poll."""
    notebooks = defaultdict(list)
    for session in await session_manager.list_sessions():
        # A console's path names no file.
        if session["kernel"] and session["type"] != "console":
            notebooks[session["kernel"]["id"]].append(session["path"])
    statuses = []
    ids_by_pid = {}
    for kernel_id in kernel_manager.list_kernel_ids():
        kernel = kernel_manager.get_kernel(kernel_id)
        state = getattr(kernel, "execution_state", None) or "starting"
        idle = idle_seconds(state, getattr(kernel, "last_activity", None))
        statuses.append(KernelStatus(kernel_id, tuple(notebooks[kernel_id]), state, idle, _is_local(kernel)))
        # Other provisioners have PIDs too, but those of another machine.
        if isinstance(kernel.provisioner, LocalProvisioner) and kernel.provisioner.pid:
            ids_by_pid[kernel.provisioner.pid] = kernel_id
    return Kernels(statuses, ids_by_pid)


class SharedReadings:
    """One reading for all requests, taken off the event loop and only when one asks."""

    def __init__(self, read: Callable[[], Reading]) -> None:
        self._read = read
        self._latest: Reading | None = None
        self._asked_at = 0.0
        self._answered: asyncio.Event | None = None
        self._requests: SimpleQueue[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = SimpleQueue()

    async def latest(self) -> Reading:
        """Gives a fresh reading. While the driver hangs, it gives the last one, and asks for no other."""
        now = time.monotonic()
        if self._answered is None:
            # Not an executor's thread, since Python waits for those at exit.
            threading.Thread(target=self._serve, name="gpumagic reader", daemon=True).start()
        if self._answered is None or (self._answered.is_set() and now - self._asked_at >= _FRESH_SECONDS):
            self._asked_at = now
            self._answered = asyncio.Event()
            self._requests.put((asyncio.get_running_loop(), self._answered))
        allowed_seconds = _TIMEOUT_SECONDS if self._latest else _FIRST_TIMEOUT_SECONDS
        timeout = self._asked_at + allowed_seconds - now
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._answered.wait()
        return self._latest or Reading(self._asked_at, NO_ANSWER)

    def _serve(self) -> None:
        while True:
            loop, answered = self._requests.get()
            try:
                self._latest = self._read()
            except Exception as error:
                self._latest = Reading.failed(error)
            # The loop may have closed meanwhile.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(answered.set)


def _is_local(kernel: Any) -> bool:
    if kernel.provisioner is None:
        return not isinstance(kernel, GatewayKernelManager)
    return isinstance(kernel.provisioner, LocalProvisioner)


class StatusHandler(APIHandler):
    """The handler of the status route."""

    auth_resource = "gpumagic"
    # An open tab must not keep an idle server alive.
    _track_activity = False

    def initialize(self, readings: SharedReadings) -> None:
        self._readings = readings

    @web.authenticated
    @authorized
    async def get(self) -> None:
        reading = await self._readings.latest()
        kernels = await list_kernels(self.kernel_manager, self.session_manager)
        self.set_header("Cache-Control", "no-store")
        self.finish(json.dumps(assemble(reading, kernels).to_dict()))

    def compute_etag(self) -> None:
        """Gives no ETag, since no two answers are the same."""

    def _log(self) -> None:
        # Two lines a second would bury the rest of the log.
        if self.get_status() >= 400:
            super()._log()


def _load_jupyter_server_extension(server: ServerApp) -> None:
    route = url_path_join(server.base_url, "gpumagic/v1/status")
    readings = SharedReadings(Reader(open_monitor()).read)
    application: Application = server.web_app
    application.add_handlers(".*$", [(route, StatusHandler, {"readings": readings})])
