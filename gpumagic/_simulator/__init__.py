"""One small simulated GPU, so that the product can be shown on a laptop. It proves nothing about CUDA."""

import os
from pathlib import Path

# Names a folder in which each process on the simulated GPU keeps its figure, so that others can see it.
SWITCH = "GPUMAGIC_SIMULATE"


def folder() -> Path | None:
    """Gives the simulated GPU's folder, or None unless that GPU was asked for."""
    name = os.environ.get(SWITCH)
    return Path(name) if name else None
