"""Drives a real IPython kernel, as a notebook does."""

import ast
import json
import os
import re
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from textwrap import dedent
from unittest import mock

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager

ROOT = Path(__file__).parents[2]
MIB = 2**20
TIMEOUT = 120


class _ThisPython(KernelSpecManager):
    def get_kernel_spec(self, kernel_name):
        return KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


def kernel_manager(folder, cls=KernelManager):
    # Sockets in the test's own folder, since parallel tests would race for ports, or for the default names.
    sockets = {"transport": "ipc", "ip": str(folder / "k")} if os.name == "posix" else {}
    return cls(kernel_spec_manager=_ThisPython(), **sockets)


def _launching_from(template):
    return mock.patch("jupyter_client.provisioning.local_provisioner.launch_kernel", template.start)


def kernel_environment(extra):
    inherited = {name: value for name, value in os.environ.items() if name != "GPUMAGIC_SIMULATE"}
    return {**inherited, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]), **extra}


@dataclass
class Outcome:
    status: str = ""
    error: str = ""  # the exception's class
    result: str | None = None
    text: str = ""  # all streams, displays and tracebacks
    html: list = field(default_factory=list)


class Kernel:
    def __init__(self, folder, environment, outside, template=None):
        """Starts a kernel, forked from `template` if there is one.

        `outside` gives a process's GPU memory without asking the kernel.
        """
        self.outside = outside
        self._manager = kernel_manager(folder)
        with _launching_from(template) if template else nullcontext():
            self._manager.start_kernel(cwd=folder, env=kernel_environment({"IPYTHONDIR": str(folder), **environment}))
        self.client = self._manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)
        self.pid = self._manager.provisioner.pid

    def close(self):
        if self._manager.has_kernel:
            self.client.stop_channels()
            self._manager.shutdown_kernel(now=True)

    def interrupt(self):
        self._manager.interrupt_kernel()

    def exit_code_on_shutdown(self):
        process = self._manager.provisioner.process
        self.client.shutdown()
        return process.wait(TIMEOUT)

    def process_bytes(self):
        return self.outside(self.pid)

    def attempt(self, code, interrupt_on=None, typed=None):
        """Runs a cell that may fail. `typed` is the answer to every prompt, or a list with one for each."""
        outcome = Outcome()
        answers = iter(typed) if isinstance(typed, list) else repeat(typed)

        def collect(message):
            kind = message["msg_type"]
            content = message["content"]
            if kind == "execute_result":
                outcome.result = content["data"]["text/plain"]
            elif kind in ("display_data", "update_display_data"):
                outcome.text += content["data"].get("text/plain", "") + "\n"
                outcome.html += [content["data"]["text/html"]] if "text/html" in content["data"] else []
            elif kind == "stream":
                outcome.text += content["text"]
                if interrupt_on and interrupt_on in content["text"]:
                    self._manager.interrupt_kernel()
            elif kind == "error":
                outcome.text += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"])) + "\n"

        reply = self.client.execute_interactive(
            dedent(code).removeprefix("\n"),
            output_hook=collect,
            timeout=TIMEOUT,
            stop_on_error=False,
            allow_stdin=typed is not None,
            stdin_hook=lambda _: self.client.input(next(answers)),
        )["content"]
        outcome.status = reply["status"]
        outcome.error = reply.get("ename", "")
        return outcome

    def run(self, code):
        outcome = self.attempt(code)
        assert outcome.status == "ok", outcome.text
        assert "gpumagic could not" not in outcome.text, outcome.text
        return outcome

    def value(self, expression):
        """Evaluates the expression outside any cell, so it leaves no output behind."""
        wrapped = {"value": f"__import__('json').dumps({expression})"}
        reply = self.client.execute_interactive("", silent=True, user_expressions=wrapped, timeout=TIMEOUT)
        answer = reply["content"]["user_expressions"]["value"]
        assert answer["status"] == "ok", "\n".join(answer["traceback"])
        return json.loads(ast.literal_eval(answer["data"]["text/plain"]))

    def ledger(self):
        """Gives the one GPU's ledger, checked against the figure from outside."""
        self.shown = self.run("%gpumem -o _snapshot").text
        (ledger,) = self.value("_snapshot.to_dict()")["gpus"]
        assert sum(row["size_bytes"] for row in ledger["rows"]) == ledger["process_bytes"] == self.process_bytes()
        return ledger

    def rows(self):
        return {row["name"]: row for row in self.ledger()["rows"]}

    def mib(self, name):
        rows = self.rows()
        assert name in rows, self.shown
        return round(rows[name]["size_bytes"] / MIB)

    def measure(self, code, flags=""):
        """Runs a cell under `%%gpumem`, and gives the one GPU's report."""
        self.shown = self.run(f"%%gpumem -o _report {flags}\n{dedent(code)}").text
        (report,) = self.value("_report.to_dict()")["gpus"]
        assert sum(change["delta_bytes"] for change in report["changes"]) == report["delta_bytes"]
        assert report["after"]["process_bytes"] == self.process_bytes()
        return report

    def reset(self, arguments=""):
        """Resets, and gives the MiB freed as seen from outside. The dry run must agree and touch nothing."""
        before = self.process_bytes()
        forecast = self.run(f"%gpureset --dry-run {arguments}").text
        assert self.process_bytes() == before
        self.shown = self.run(f"%gpureset {arguments}").text
        freed = before - self.process_bytes()
        assert _claimed(self.shown) == pytest.approx(freed, abs=1 + 0.005 * freed), self.shown
        assert _claimed(forecast) == pytest.approx(freed, abs=1 + 0.03 * freed + 4 * MIB), forecast + self.shown
        return round(freed / MIB)


def _claimed(text):
    figure = re.search(r"back (?:about )?([\d.]+) (Bytes|KiB|MiB|GiB) on", text)
    return float(figure[1]) * 1024 ** ["Bytes", "KiB", "MiB", "GiB"].index(figure[2]) if figure else 0
