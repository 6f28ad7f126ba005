"""On random graphs, what gpumagic says is checked against the pool's own counter and against really deleting."""

import random

from tests.graphs import NAMES

SETUP = """
import gc, gpumagic
from tests import graphs
if hasattr(cp, "cuda"):
    used = cp.get_default_memory_pool().used_bytes
else:
    from gpumagic._simulator.pool import this_pool
    used = lambda: this_pool().live_bytes
def freed_by_deleting(names):
    gc.collect()
    before = used()
    for name in names:
        del globals()[name]
    gc.collect()
    return before - used()
def forecast(names):
    steps = gpumagic.reset(*names, dry_run=True).gpus[0].steps
    return sum(step.freed_bytes for step in steps if step.kind == "variable")
cp.empty(1).size
# Garbage must stay until the ledger and the counter have both seen it.
gc.disable()
"""


def seeds(request):
    """Fewer where CI would run the same code twice."""
    return {"simulated": range(12), "standin": range(12, 24), "real": range(40)}[request.node.callspec.id]


def test_each_byte_counts_once_and_deleting_frees_what_was_said(any_kernel, request):
    kernel, totals = any_kernel, [0, 0]
    kernel.run(SETUP)
    for seed in seeds(request):
        chance = random.Random(seed)
        doomed = chance.sample(NAMES, chance.randint(1, 4))
        kernel.run(f"graphs.clear(globals()); graphs.build({seed}, cp, globals())")
        ledger = kernel.ledger()
        live = [row for row in ledger["rows"] if row["part"] in ("variable", "hidden")]
        assert all(sum(item["size_bytes"] for item in row["items"]) == row["size_bytes"] for row in live), seed
        assert sum(row["size_bytes"] for row in live) == ledger["live_bytes"] == kernel.value("used()"), seed

        kernel.run(f"gc.collect()\n%gpumem why -q -o _why [{', '.join(doomed)}]")
        conditions = kernel.value("_why.to_dict()")["conditions"]
        explained = sum(one["size_bytes"] for one in conditions if set(one["roots"]) <= set(doomed))
        forecast, freed = kernel.value(f"[forecast({doomed}), freed_by_deleting({doomed})]")
        assert (forecast, explained) == (freed, freed), seed
        totals[0] += freed
        totals[1] += kernel.value("used()")
    assert all(totals), "the graphs should both free and keep some memory"
