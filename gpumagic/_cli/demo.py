"""gpumagic demo"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from gpumagic import _simulator
from gpumagic._cli.tour import copy_tour, name_of_copy
from gpumagic._doctor import packages
from gpumagic._doctor.jupyter import check_panel
from gpumagic._errors import GpuMagicError
from gpumagic._setup.reading import read_once


def run_demo(simulate: bool, lab_arguments: Sequence[str]) -> None:
    if not find_spec("jupyterlab"):
        raise GpuMagicError(f"the demo needs JupyterLab; {packages.INSTALL_LAB}")
    reason = "as asked" if simulate or _simulator.folder() else _why_not_the_real_gpu()
    if reason and not find_spec("numpy"):
        raise GpuMagicError("the simulated GPU needs NumPy; run `pip install numpy`, which the lab extra brings")
    with TemporaryDirectory(prefix="gpumagic-", ignore_cleanup_errors=True) as shared:
        if reason:
            _say(f"Using a simulated GPU: {reason}.")
            os.environ[_simulator.SWITCH] = shared
        if (panel := check_panel()).verdict != "ok":
            _say(f"The tour works without the side panel, which is {panel.finding}; {panel.remedy}.")
        _serve(bool(reason), lab_arguments)


def _why_not_the_real_gpu() -> str:
    reading = read_once()
    if reading.gpus and not find_spec("cupy"):
        return f"the real one needs CuPy; {packages.install_cupy(reading.driver_version)}"
    return reading.no_gpu_reason


def _serve(simulated: bool, lab_arguments: Sequence[str]) -> None:
    arguments = [f"--LabApp.default_url=/lab/tree/{name_of_copy(simulated)}", *lab_arguments]
    if sys.platform != "win32" and os.geteuid() == 0 and "--allow-root" not in arguments:
        arguments.append("--allow-root")
    server = import_module("jupyterlab.labapp").LabApp.initialize_server(argv=arguments)
    server.web_app.settings.setdefault("page_config_data", {})["gpumagicOpenPanel"] = "true"
    # Only now is it known which folder the user's configuration serves.
    print(copy_tour(Path(server.root_dir), simulated))
    server.start()


def _say(message: str) -> None:
    print(message.replace("`", ""))
