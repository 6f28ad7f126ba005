"""This user's running Jupyter servers. It needs no server package, since they may run from other environments."""

import json
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

_TIMEOUT_SECONDS = 3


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
