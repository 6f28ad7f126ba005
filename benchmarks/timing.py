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
from jupyter_client.manager import start_new_kernel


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
    """Evaluated outside any cell. It must give a literal."""
    reply = client.execute_interactive("", silent=True, user_expressions={"value": expression}, timeout=120)
    answer = reply["content"]["user_expressions"]["value"]
    if answer["status"] != "ok":
        raise RuntimeError("\n".join(answer["traceback"]))
    return ast.literal_eval(answer["data"]["text/plain"])


@contextmanager
def kernel(*cells: str, environment: Mapping[str, str] = {}) -> Iterator[Any]:
    manager, client = start_new_kernel(stderr=subprocess.DEVNULL, env={**os.environ, **environment})
    try:
        for source in cells:
            seconds(client, source)
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
