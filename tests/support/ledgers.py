"""Takes ledgers of plain dicts of variables, in this process."""

from gpumagic._heap.roots import ScriptNamespace
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.take import take_raw_snapshot
from tests.support.kernels import MIB


def ledger_of(variables, quick=False):
    (ledger,) = take_raw_snapshot(this_runtime(), ScriptNamespace(variables), quick=quick).ledgers
    assert sum(row.size_bytes for row in ledger.rows) == ledger.process_bytes
    return ledger


def holders(variables, quick=False):
    return {row.name: row for row in ledger_of(variables, quick).rows if row.part not in ("cache", "outside")}


def sizes(variables, quick=False):
    return {name: row.size_bytes / MIB for name, row in holders(variables, quick).items()}


def paths(variables):
    return {item.path for row in holders(variables).values() for item in row.items}
