"""gpumagic demo: JupyterLab, with the user's own copy of the tour notebook."""

import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from gpumagic import _simulator
from gpumagic._core.errors import GpuMagicError
from gpumagic._doctor import INSTALL_LAB, check_panel, install_cupy
from gpumagic._setup.gpu_monitor import open_monitor
from gpumagic._status import read_once

_HERE = Path(__file__).parent
# A wheel has it beside this file, and an editable install in the checkout.
_PLACES = (_HERE / "tour.ipynb", _HERE.parent.parent / "notebooks/tour.ipynb")
_SIMULATED_IMPORT = "from gpumagic._simulator import arrays as cp  # stands in for CuPy"


def run_demo(simulate: bool, lab_arguments: Sequence[str]) -> None:
    if not find_spec("jupyterlab"):
        raise GpuMagicError(f"the demo needs JupyterLab; {INSTALL_LAB}")
    reason = "as asked" if simulate or _simulator.folder() else _why_not_the_real_gpu()
    if reason and not find_spec("numpy"):
        raise GpuMagicError("the simulated GPU needs NumPy; run `pip install numpy`, which the lab extra brings")
    with TemporaryDirectory(prefix="gpumagic-", ignore_cleanup_errors=True) as shared:
        if reason:
            _say(f"Using a simulated GPU: {reason}.")
            os.environ[_simulator.SWITCH] = shared
        panel = check_panel()
        if panel.verdict != "ok":
            _say(f"The tour works without the side panel, which is {panel.finding}; {panel.remedy}.")
        _serve(bool(reason), lab_arguments)


def _why_not_the_real_gpu() -> str:
    reading = read_once(open_monitor)
    if reading.gpus and not find_spec("cupy"):
        return f"the real one needs CuPy; {install_cupy(reading.driver_version)}"
    return reading.no_gpu_reason


def _serve(simulated: bool, lab_arguments: Sequence[str]) -> None:
    arguments = [f"--LabApp.default_url=/lab/tree/{name_of_copy(simulated)}", *lab_arguments]
    if sys.platform != "win32" and os.geteuid() == 0 and "--allow-root" not in arguments:
        arguments.append("--allow-root")
    server = import_module("jupyterlab.labapp").LabApp.initialize_server(argv=arguments)
    server.web_app.settings.setdefault("page_config_data", {})["gpumagicDemo"] = uuid4().hex
    # Only now is it known which folder the user's configuration serves.
    print(copy_tour(Path(server.root_dir), simulated))
    server.start()


def _say(message: str) -> None:
    print(message.replace("`", ""))


def name_of_copy(simulated: bool) -> str:
    return "gpumagic-tour-simulated.ipynb" if simulated else "gpumagic-tour.ipynb"


def _without_outputs(text: str) -> str:
    """Removes a notebook's outputs. They are from another GPU, and would give the tour away."""
    notebook = json.loads(text)
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    return json.dumps(notebook, indent=1)


def copy_tour(folder: Path, simulated: bool) -> str:
    """Copies the tour into a folder, and gives what to tell the user. It never overwrites an earlier copy."""
    source = next((place for place in _PLACES if place.exists()), None)
    if source is None:
        raise GpuMagicError("the tour notebook is missing from this install; install gpumagic again")
    text = _without_outputs(source.read_text(encoding="utf-8"))
    if simulated:
        text = text.replace("import cupy as cp", _SIMULATED_IMPORT)
    copy = folder / name_of_copy(simulated)
    try:
        with copy.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return f"Opening your earlier copy, {copy}. Delete it to get a fresh one."
    except OSError as error:
        raise GpuMagicError(f"cannot write {copy} ({error.strerror}); run the demo in a folder of yours") from None
    return f"Copied the tour to {copy}. It is yours to edit."
