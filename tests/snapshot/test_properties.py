"""On random graphs, what gpumagic says is checked against the pool's own counter and against really deleting."""

import random

from tests.support.graphs import NAMES

SETUP = """
import gc, gpumagic
from tests.support import graphs
if hasattr(cp, "cuda"):
    used = cp.get_default_memory_pool().used_bytes
else:
    from gpumagic._simulator.driver import this_pool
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
        explained = sum(condition["size_bytes"] for condition in conditions if set(condition["roots"]) <= set(doomed))
        forecast, freed = kernel.value(f"[forecast({doomed}), freed_by_deleting({doomed})]")
        assert (forecast, explained) == (freed, freed), seed
        totals[0] += freed
        totals[1] += kernel.value("used()")
    assert all(totals), "the graphs should both free and keep some memory"


HANDING_OVER = """
import sys
def closure(): kept = []; return lambda: kept
class Box: pass
def begin():
    global first, second, box, hidden, alias
    first, second, box, hidden, alias = [cp.empty(n * MIB, 'u1') for n in (2, 4, 8, 16)], [], Box(), closure(), None
    box.items, sys.kept = [], []
def change(kind, source, target):
    global alias
    places = [first, second, box.items, first, second, hidden(), sys.kept]
    if kind == 'alias':
        alias = places[source]
    elif kind != 'nothing' and places[source]:
        array = places[source][0] if kind == 'share' else places[source].pop(0)
        places[target].append(array[:100] if kind == 'view' else array)
"""


def test_a_report_that_is_not_stored_shows_the_same_rows(any_kernel):
    def reports(header):
        chance = random.Random(0)
        for _ in range(6):
            any_kernel.run("begin()\n%gpureset")
            for _ in range(8):
                kind = chance.choice(["move", "move", "share", "view", "alias", "nothing"])
                cell = f"change({kind!r}, {chance.randrange(7)}, {chance.randrange(7)})"
                # Some changes come between two measured cells.
                lines = any_kernel.run(f"{header}\n{cell}" if chance.random() < 0.75 else cell).text.splitlines()
                yield [line for line in lines if line.startswith(" ")]

    any_kernel.run(HANDING_OVER)
    fresh = list(reports("%%gpumem -o _report"))
    assert sum(map(bool, fresh)) >= 8
    assert list(reports("%%gpumem")) == fresh
