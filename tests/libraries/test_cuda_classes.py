"""Whether a reset has to search for the graphs of CUDA's bindings."""

import subprocess
import sys

import pytest

from tests.support.kernels import kernel_environment

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("code", "cell", "is_in_use"),
    [
        ("", "x.cuda()", False),
        ("", "def capture():\n    from cuda.bindings import runtime", True),
        ("from cuda.bindings import driver", "", True),
        ("import cuda.bindings.runtime", "", True),
        ("from cuda.bindings.runtime import cudaStreamEndCapture", "", True),
        ("json.driver = sys.modules['cuda.bindings.driver']", "", True),
        ("csv.driver = sys.modules['cuda.bindings.driver']", "", False),
    ],
)
def test_only_code_outside_the_known_libraries_counts(code, cell, is_in_use):
    pytest.importorskip("cuda.bindings")
    program = (
        "import csv, importlib, json, sys\n"
        "from gpumagic._libraries.cuda_classes import are_bindings_in_use\n"
        "importlib.import_module('cuda.bindings.runtime')\n"
        f"{code}\n"
        f"print(are_bindings_in_use([{cell!r}], ('csv',)))"
    )
    shown = subprocess.check_output([sys.executable, "-c", program], env=kernel_environment({}), text=True)
    assert shown == f"{is_in_use}\n"
