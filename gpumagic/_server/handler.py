"""GET <base_url>gpumagic/v1/status"""

import json

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from gpumagic._server.kernels import list_kernels
from gpumagic._server.readings import SharedReadings
from gpumagic._status.assembly import assemble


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
        """No two answers are the same."""

    def _log(self) -> None:
        # Two lines a second would bury the rest of the log.
        if self.get_status() >= 400:
            super()._log()
