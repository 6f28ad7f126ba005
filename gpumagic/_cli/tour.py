"""The user's copy of the tour notebook."""

import json
from pathlib import Path

from gpumagic._errors import GpuMagicError

_HERE = Path(__file__).parent
# A wheel has it beside this file, and an editable install in the checkout.
_PLACES = (_HERE / "tour.ipynb", _HERE.parent.parent / "notebooks/tour.ipynb")
_SIMULATED_IMPORT = "from gpumagic._simulator import arrays as cp  # stands in for CuPy"


def name_of_copy(simulated: bool) -> str:
    return "gpumagic-tour-simulated.ipynb" if simulated else "gpumagic-tour.ipynb"


def _without_outputs(text: str) -> str:
    """They are from another GPU, and would give the tour away."""
    notebook = json.loads(text)
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    return json.dumps(notebook, indent=1)


def copy_tour(folder: Path, simulated: bool) -> str:
    """Never overwrites an earlier copy. Returns what to tell the user."""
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
