"""The side panel's way into a kernel. Every released panel imports `answer` from this module, so it must not move."""

from typing import Any

from gpumagic._core.errors import GpuMagicError

PROTOCOL = 1


def answer(shell: Any, protocol: int, action: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Carries out one request, which arrives as a silent execution. The reply is plain data."""
    from gpumagic._ipython.panel_actions import ACTIONS

    if protocol != PROTOCOL or action not in ACTIONS:
        return {"error": "This kernel has another version of gpumagic than Jupyter. Install the same one in both."}
    try:
        return {"value": ACTIONS[action](shell, **arguments)}
    except GpuMagicError as error:
        return {"error": str(error)}
