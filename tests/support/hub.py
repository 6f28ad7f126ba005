"""A real JupyterHub with its proxy, on 127.0.0.1. Its users share the account that runs the tests."""

import json
import os
import shutil
import site
import socket
import sys
import sysconfig
import venv
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.kernels import ROOT
from tests.support.servers import TOKEN, Server, eventually

USERS = ("first", "second")
PASSWORD = "only-for-tests"


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _make_kernel_environment(folder, ipython_config):
    """Makes an environment for kernels, with this environment's packages and an etc/ipython of its own."""
    prefix = folder / "env"
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (packages / "shared.pth").write_text("\n".join(site.getsitepackages()))
    (prefix / "etc/ipython").mkdir(parents=True)
    (prefix / "etc/ipython/ipython_config.py").write_text(ipython_config)
    spec = folder / "share/kernels/shared"
    spec.mkdir(parents=True)
    command = [str(prefix / "bin/python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "shared", "language": "python"}))


class Hub(Server):
    def __init__(self, folder, environment, ipython_config):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        proxy = shutil.which("configurable-http-proxy", path=path)
        assert proxy, "Run `npm install --global --prefix .venv configurable-http-proxy` first."
        _make_kernel_environment(folder, ipython_config)
        port, proxy_port, hub_port = _free_ports(3)
        self.info = {"token": TOKEN, "port": port, "secure": False, "base_url": "/hub/"}
        self.api_url = f"http://127.0.0.1:{hub_port}/hub/api"
        scopes = ["admin:users", "admin:servers", "tokens"]
        config = {
            "JupyterHub": {
                "bind_url": f"http://127.0.0.1:{port}",
                "hub_bind_url": f"http://127.0.0.1:{hub_port}",
                "authenticator_class": "dummy",
                "spawner_class": "simple",
                "services": [{"name": "tests", "api_token": TOKEN}],
                "load_roles": [{"name": "tests", "services": ["tests"], "scopes": scopes}],
            },
            "ConfigurableHTTPProxy": {"command": [proxy], "api_url": f"http://127.0.0.1:{proxy_port}"},
            "Authenticator": {"allowed_users": USERS, "allow_all": False},
            "DummyAuthenticator": {"password": PASSWORD},
            "SimpleLocalProcessSpawner": {"home_dir_template": f"{folder}/{{username}}"},
            "Spawner": {
                "ip": "127.0.0.1",
                "cmd": [sys.executable, "-m", "jupyterhub.singleuser"],
                "args": ["--allow-root", "--LabApp.expose_app_in_browser=True", "--KernelManager.transport=ipc"],
                "http_timeout": 120,
                "env_keep": ["PATH", "PYTHONPATH", *environment],
                "environment": {
                    "JUPYTER_PATH": os.pathsep.join([str(ROOT / "build"), str(folder / "share")]),
                    "JUPYTERHUB_ACTIVITY_INTERVAL": "1",
                },
            },
        }
        (folder / "hub.json").write_text(json.dumps(config))
        super().__init__(folder, environment, [sys.executable, "-m", "jupyterhub", "-f", "hub.json"])

    def wait_until_up(self):
        def answers():
            assert self.process.poll() is None, self.log
            try:
                return self.request("GET", "api/users")[0] == 200
            except OSError:
                return False

        eventually(answers)

    def server_of(self, user):
        """Gives the hub's record of the user's server, or None."""
        return self.json("GET", f"api/users/{user}")["servers"].get("")

    def spawn(self, user):
        self.json("POST", f"api/users/{user}/server")
        eventually(lambda: (self.server_of(user) or pytest.fail(self.log))["ready"])
        return UserServer(self, user)


class UserServer(Server):
    """Talks to one user's server through the proxy, with a token of that user."""

    def __init__(self, hub, user):
        self.folder = hub.folder / user
        self._log = hub.folder / "server.log"
        self._runtime = self.folder / ".local/share/jupyter/runtime"
        token = hub.json("POST", f"api/users/{user}/tokens", {})["token"]
        self.info = {**hub.info, "token": token, "base_url": f"/user/{user}/"}
