"""Starts real kernels and times cells from the outside, as a notebook would see them."""

import ast
import os
import platform
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import pynvml
from jupyter_client.manager import KernelManager


def describe_machine() -> str:
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
    software = ", ".join(f"{name} {version(name)}" for name in ("torch", "ipython", "ipykernel"))
    return f"{card}, driver {pynvml.nvmlSystemGetDriverVersion()}, Python {platform.python_version()}, {software}"


def seconds(client: Any, source: str) -> float:
    started = time.perf_counter()
    reply = client.execute_interactive(source, output_hook=lambda _: None, timeout=120)["content"]
    if reply["status"] != "ok":
        raise RuntimeError("\n".join(reply["traceback"]))
    return time.perf_counter() - started


def value(client: Any, expression: str) -> Any:
    """Evaluates the expression outside any cell. It must give a literal."""
    reply = client.execute_interactive("", silent=True, user_expressions={"value": expression}, timeout=120)
    answer = reply["content"]["user_expressions"]["value"]
    if answer["status"] != "ok":
        raise RuntimeError("\n".join(answer["traceback"]))
    return ast.literal_eval(answer["data"]["text/plain"])


@contextmanager
def kernel(*cells: str, environment: Mapping[str, str] = {}, sockets: str | None = None) -> Iterator[Any]:
    """Talks over TCP, as a notebook does, or over Unix sockets in the folder `sockets`."""
    manager = KernelManager(transport="ipc", ip=f"{sockets}/kernel") if sockets else KernelManager()
    manager.start_kernel(stderr=subprocess.DEVNULL, env={**os.environ, **environment})
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(timeout=60)
        for source in cells:
            seconds(client, source)
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
