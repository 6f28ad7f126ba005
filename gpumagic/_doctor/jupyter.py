"""The parts that live in Jupyter. A server that runs from another environment needs them there."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpumagic._doctor.packages import INSTALL_LAB, REINSTALL, installed, is_older
from gpumagic._records.diagnosis import Check

_ELSEWHERE = "if Jupyter runs from another environment, install gpumagic there too"


def check_server_extension() -> Check:
    subject, version = "server extension", installed("jupyter_server")
    if not find_spec("jupyter_server"):
        return Check(subject, "note", "no Jupyter server in this environment", _ELSEWHERE)
    if is_older(version, (2,)):
        return Check(subject, "fault", f"jupyter_server {version} is too old", "run `pip install 'jupyter_server>=2'`")
    if _config("", "jupyter_server_config").get("ServerApp", {}).get("jpserver_extensions", {}).get("gpumagic"):
        return Check(subject, "ok", "enabled")
    remedy = "run `jupyter server extension enable gpumagic`, then restart Jupyter"
    return Check(subject, "fault", "not enabled", remedy)


def check_panel() -> Check:
    subject, version = "side panel", installed("jupyterlab")
    if not find_spec("jupyterlab"):
        return Check(subject, "note", "no JupyterLab in this environment", INSTALL_LAB)
    if is_older(version, (4,)):
        return Check(subject, "fault", f"not made for JupyterLab {version}", INSTALL_LAB)
    from jupyter_core.paths import jupyter_path

    if not any(Path(folder, "gpumagic/package.json").exists() for folder in jupyter_path("labextensions")):
        return Check(subject, "fault", "not built", f"install Node.js 20 or later, then {REINSTALL}")
    disabled = _config("labconfig", "page_config").get("disabledExtensions", {})
    # JupyterLab still reads the list that its second version wrote.
    if disabled.get("gpumagic") if isinstance(disabled, dict) else "gpumagic" in disabled:
        return Check(subject, "fault", "disabled", "run `jupyter labextension enable gpumagic`")
    return Check(subject, "ok", f"installed for JupyterLab {version}")


def check_widget() -> Check:
    version = installed("ipywidgets")
    if version is None or is_older(version, (7, 7)):
        finding = f"ipywidgets {version} is too old" if version else "ipywidgets is not installed"
        return Check("widget", "fault", finding, "run `pip install 'ipywidgets>=7.7'`")
    return Check("widget", "ok", f"ipywidgets {version}")


def _config(subfolder: str, section: str) -> Any:
    """A section of Jupyter's JSON configuration, merged as Jupyter merges it."""
    from jupyter_core.paths import jupyter_config_path
    from jupyter_server.services.config.manager import ConfigManager

    manager: Any = ConfigManager(read_config_path=[str(Path(folder, subfolder)) for folder in jupyter_config_path()])
    return manager.get(section)
