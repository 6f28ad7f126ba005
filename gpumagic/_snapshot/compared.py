"""Snapshots for a report that shows only their difference.

Only the rows that differ get access paths. And while nothing has changed, a snapshot stops after its first walk, and
reuses the rows of the one before.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from gpumagic._device.protocols import CudaError
from gpumagic._heap.roots import Namespace
from gpumagic._snapshot.holder_rows import WantsPaths, no_paths
from gpumagic._snapshot.ownership import Ownership, SegmentReading, Stage
from gpumagic._snapshot.runtime import Runtime
from gpumagic._snapshot.search import Depth, continue_search, may_have_hidden_holders
from gpumagic._snapshot.take import RawSnapshot, Reader, ledger_of, raw_snapshot_of

_memory_of = itemgetter(slice(1, None))  # all of a span but its array


class Reusable(NamedTuple):
    """A snapshot whose first walk found all the holders, and what its rows depend on beside its counters."""

    snapshot: RawSnapshot
    fingerprint: int
    segments: Sequence[SegmentReading]


def take_snapshot_to_compare(
    runtime: Runtime, namespace: Namespace, reader: Reader | None, old: RawSnapshot | None
) -> RawSnapshot:
    """`old` is the first of the two, if this is the second."""
    # The rows of an inner measurement have the paths of its own changes only.
    if old and runtime.reusable and runtime.reusable.snapshot is not old:
        runtime.reusable = None
    with runtime.looking():
        return _take(Ownership(runtime, namespace.roots()), reader, _paths_of_changes(old) if old else no_paths)


def _take(ownership: Ownership, reader: Reader | None, wants_paths: WantsPaths) -> RawSnapshot:
    runtime, fingerprint = ownership.runtime, _fingerprint(ownership)
    last = None if reader else runtime.reusable
    if last and last.fingerprint == fingerprint and _has_same_pools(last, ownership):
        runtime.reusable = last._replace(snapshot=_with_new_figures(last.snapshot, ownership))
        return runtime.reusable.snapshot
    new = raw_snapshot_of(continue_search(ownership, Depth.WHOLE_HEAP), reader=reader, wants_paths=wants_paths)
    is_whole = all(one.stage is Stage.DATA for one in ownership.holdings) and not may_have_hidden_holders(ownership)
    runtime.reusable = Reusable(new, fingerprint, ownership.segment_readings) if is_whole else None
    return new


def _paths_of_changes(old: RawSnapshot) -> WantsPaths:
    rows = ((row, old.ids_by_row[ledger.gpu.uuid]) for ledger in old.ledgers for row in ledger.rows)
    known = {((row.kind, row.name), row.size_bytes): ids.get((row.kind, row.name)) for row, ids in rows}
    return lambda key, size, ids: known.get((key, size)) != ids


def _fingerprint(ownership: Ownership) -> int:
    """It changes when an array's memory does, or when a root gains or loses an array."""
    holdings = ownership.holdings
    roots = [(one.root.kind, one.root.name, id(one.root.values[0]), *one.walked.stopped_at) for one in holdings]
    spans = [hash(tuple(map(hash, map(_memory_of, one.spans)))) for one in holdings]
    return hash((*roots, *spans, *ownership.threads, *ownership.uncounted))


def _has_same_pools(last: Reusable, ownership: Ownership) -> bool:
    """The driver reuses addresses, so an array can lie at the same one in another segment."""
    with suppress(CudaError):
        return last.snapshot.counters == ownership.counters and all(
            ownership.runtime.driver.extents(one.ordinal, one.addresses) == one.extents for one in last.segments
        )
    return False


def _with_new_figures(old: RawSnapshot, ownership: Ownership) -> RawSnapshot:
    """Its rows still hold, but what other processes use may have changed."""
    ledgers = [
        replace(ledger_of(ownership, gpu_counters, ledger.rows, quick=False), offloaded=ledger.offloaded)
        for gpu_counters, ledger in zip(ownership.counters.gpus, old.ledgers, strict=True)
    ]
    return replace(old, counters=ownership.counters, ledgers=ledgers)
