"""Under 1% of live memory is left unnamed in real notebooks."""

from importlib.util import find_spec

import pytest

from benchmarks.workloads import WORKLOADS
from tests.support.kernels import MIB

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", WORKLOADS)
def test_nearly_all_live_memory_has_a_name(start_kernel, name):
    cells, modules, environment = WORKLOADS[name]
    missing = [module for module in modules if not find_spec(module)]
    if missing:
        pytest.skip(f"no {missing[0]}")
    kernel = start_kernel("real", environment)
    for cell in cells:
        kernel.run(cell)
    ledger = kernel.ledger()
    unnamed = sum(abs(row["size_bytes"]) for row in ledger["rows"] if row["part"] == "unnamed")
    print(f"{name}: {unnamed / ledger['live_bytes']:.4%} of {ledger['live_bytes'] / MIB:.0f} MiB\n{kernel.shown}")
    assert ledger["live_bytes"] > 256 * MIB
    assert unnamed < ledger["live_bytes"] / 100
