"""Drives a real Jupyter server, as a browser does."""

import json
import ssl
import subprocess
import sys
import time
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import psutil
from jupyter_client import BlockingKernelClient

from tests.support.kernels import TIMEOUT, kernel_environment

TOKEN = "only-for-tests"
ROUTE = "gpumagic/v1/status"
_OPENER = build_opener(ProxyHandler({}), HTTPSHandler(context=ssl._create_unverified_context()))


def eventually(probe, until=bool):
    """Calls `probe` again and again, and gives the first of its values that `until` accepts."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        value = probe()
        if until(value):
            return value
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.1)


def jupyter_environment(folder, extra):
    """Keeps a test away from the developer's own servers and settings."""
    names = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    return kernel_environment({**{name: str(folder / name.lower()) for name in names}, **extra})


def gpumagic(environment, *arguments, folder=None):
    command = [sys.executable, "-m", "gpumagic", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=TIMEOUT)


def kill_tree(pid):
    try:
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for process in family:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


class Server:
    def __init__(self, folder, environment, command):
        self.folder = folder
        self.environment = jupyter_environment(folder, environment)
        self._runtime = folder / "jupyter_runtime_dir"
        self._log = folder / "server.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def wait_until_up(self):
        def answers():
            assert self.process.poll() is None, self.log
            try:
                self.info = json.loads(next(self._runtime.glob("jpserver-*.json")).read_text())
                return self.request("GET", "api")
            except (StopIteration, ValueError, OSError):
                return None

        eventually(answers)

    def close(self):
        kill_tree(self.process.pid)
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def request(self, method, path, body=None, token=None):
        """Gives the status code and the text of the answer. A path that starts with a slash leaves out the base URL."""
        token = self.info["token"] if token is None else token
        origin = f"{'https' if self.info['secure'] else 'http'}://127.0.0.1:{self.info['port']}"
        url = f"{origin}{'' if path.startswith('/') else self.info['base_url']}{path}"
        headers = {"Authorization": f"token {token}"} if token else {}
        request = Request(url, None if body is None else json.dumps(body).encode(), headers, method=method)
        try:
            with _OPENER.open(request, timeout=TIMEOUT) as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def json(self, method, path, body=None):
        code, text = self.request(method, path, body)
        assert code < 300, text + self.log
        return json.loads(text or "null")

    def status(self):
        return self.json("GET", ROUTE)

    def process_row(self, pid, **expected):
        """Waits until the route lists the process with these fields."""

        def find():
            row = processes_of(self.status()).get(pid)
            return row if row and expected.items() <= row.items() else None

        return eventually(find)

    def open(self, path, kind="notebook", kernel=None):
        """Starts a session, and gives its model."""
        body = {"path": path, "name": path, "type": kind, "kernel": kernel or {"name": "python3"}}
        return self.json("POST", "api/sessions", body)

    def run(self, session, code, wait=True):
        """Runs code in the session's kernel, and gives what it printed."""
        client = BlockingKernelClient(connection_file=str(self._runtime / f"kernel-{session['kernel']['id']}.json"))
        client.load_connection_file()
        # A kernel that is slow to start misses a heartbeat, and would be taken for dead.
        client.start_channels(hb=False)
        printed = []
        try:
            client.wait_for_ready(TIMEOUT)
            if not wait:
                client.execute(code)
                while client.get_iopub_msg(timeout=TIMEOUT)["msg_type"] != "execute_input":
                    continue
                return ""
            reply = client.execute_interactive(
                code, output_hook=lambda message: printed.append(message["content"].get("text", "")), timeout=TIMEOUT
            )
        finally:
            client.stop_channels()
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(printed)


def server_command(*flags):
    return [
        *(sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        f"--IdentityProvider.token={TOKEN}",
        "--ServerApp.jpserver_extensions=gpumagic=True",
        *flags,
    ]


def processes_of(status):
    return {process["pid"]: process for gpu in status["gpus"] for process in gpu["processes"] or ()}
