"""See what holds your GPU memory, and get it back without restarting the kernel.

In IPython, start with ``%load_ext gpumagic``. In any Python, use `measure`, `snapshot` and `reset`.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from gpumagic._api import history, measure, offload, park, reset, resume, snapshot, spill
    from gpumagic._core.errors import BudgetExceeded, GpuMagicError, Refused
    from gpumagic._ipython.widget import Monitor

__version__ = "0.3.0"
__all__ = [
    "BudgetExceeded",
    "GpuMagicError",
    "Monitor",
    "Refused",
    "history",
    "measure",
    "offload",
    "park",
    "reset",
    "resume",
    "snapshot",
    "spill",
]

# Imported on first use, so that the Jupyter server and pytest load none of the measuring code.
_HOMES = {
    "BudgetExceeded": "_core.errors",
    "GpuMagicError": "_core.errors",
    "Monitor": "_ipython.widget",
    "Refused": "_core.errors",
    "history": "_api",
    "measure": "_api",
    "offload": "_api",
    "park": "_api",
    "reset": "_api",
    "resume": "_api",
    "snapshot": "_api",
    "spill": "_api",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gpumagic' has no attribute {name!r}")
        return getattr(_import_module(f"gpumagic.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted(filter(str.isidentifier, {*globals(), *__all__}))


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Called by ``%load_ext gpumagic``."""
    from gpumagic._ipython.extension import load

    load(shell, by_load_ext=True)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    """Called by ``%unload_ext gpumagic``."""
    from gpumagic._ipython.extension import unload

    unload(shell)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "gpumagic._server"}]
