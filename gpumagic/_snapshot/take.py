"""Builds the ledgers, whose rows add up to the driver's figure."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpumagic._device import processes
from gpumagic._heap.roots import Namespace
from gpumagic._process.runtime import Runtime
from gpumagic._records.devices import Child, Host, OtherProcess
from gpumagic._records.ledger import LIVE_PARTS, Ledger, Row, Snapshot, place_in_ledger, size_of_rows
from gpumagic._records.messages import Message
from gpumagic._snapshot.allocations import AllocationId, PoolKey
from gpumagic._snapshot.children import is_child
from gpumagic._snapshot.counters import GpuCounters, ProcessCounters
from gpumagic._snapshot.holder_rows import RowKey, WantsPaths, all_paths, holder_rows, no_paths
from gpumagic._snapshot.ownership import HOST_RAM, Ownership, host_side
from gpumagic._snapshot.pool_rows import outside_rows, pool_rows
from gpumagic._snapshot.search import QUICK_SHARE, Depth, search_for_owners
from gpumagic._wording import report_notes


@dataclass(frozen=True)
class RawSnapshot:
    """Ledgers, with what it takes to compare them with later ones. It holds none of the user's objects."""

    counters: ProcessCounters
    ledgers: Sequence[Ledger]
    ids_by_row: Mapping[str, Mapping[RowKey, frozenset[AllocationId]]]  # by the GPU's UUID
    uncounted: Sequence[str]  # why no pool counts some library's allocations


# Takes more from what the walks found. It must keep none of the user's objects.
Reader = Callable[[Ownership, RawSnapshot], None]


def take_raw_snapshot(
    runtime: Runtime,
    namespace: Namespace,
    *,
    quick: bool = False,
    reader: Reader | None = None,
    wants_paths: WantsPaths = all_paths,
) -> RawSnapshot:
    """Reads what holds GPU memory now. A quick snapshot leaves out access paths and the search of the whole heap."""
    depth = Depth.QUICK if quick else Depth.WHOLE_HEAP
    with runtime.looking():
        # No local may have the user's objects. It would outlive this block, and an interrupt's traceback keeps it.
        return raw_snapshot_of(
            search_for_owners(runtime, namespace.roots(), depth), quick=quick, reader=reader, wants_paths=wants_paths
        )


def paths_of_changes(old: RawSnapshot) -> WantsPaths:
    """Asks for the access paths of only those rows that differ from this snapshot's."""
    known = {}
    for ledger in old.ledgers:
        ids_by_row = old.ids_by_row[ledger.gpu.uuid]
        for row in ledger.rows:
            key = row.kind, row.name
            known[key, row.size_bytes] = ids_by_row.get(key)
    return lambda key, size, ids: known.get((key, size)) != ids


def raw_snapshot_of(
    ownership: Ownership, *, quick: bool = False, reader: Reader | None = None, wants_paths: WantsPaths = all_paths
) -> RawSnapshot:
    if quick:
        wants_paths = no_paths
    ledgers = []
    ids = {}
    unnamed = {key: ownership.unnamed_bytes(pool) for key, pool in ownership.pools.items()}
    for gpu_counters in ownership.counters.gpus:
        ordinal = gpu_counters.gpu.cuda_index
        named = [] if ordinal is None else list(holder_rows(ownership, ordinal, wants_paths))
        ids[gpu_counters.gpu.uuid] = {(row.kind, row.name): held for row, held in named}
        rows = _all_rows(ownership, gpu_counters, [row for row, _ in named], unnamed, quick)
        ledger = _ledger_of(ownership, gpu_counters, rows, quick)
        host_key = None if ordinal is None else (host_side(ordinal), HOST_RAM)
        if host_key is not None and host_key in ownership.pools:
            rows = [row for row, _ in holder_rows(ownership, host_key[0], wants_paths)]
            rows += pool_rows(ownership, ownership.pools[host_key], unnamed.get(host_key, 0), quick)
            ledger = replace(ledger, offloaded=tuple(sorted(rows, key=place_in_ledger)))
        ledgers.append(ledger)
    snapshot = RawSnapshot(ownership.counters, ledgers, ids, ownership.uncounted)
    if reader:
        reader(ownership, snapshot)
    return snapshot


def read_host(runtime: Runtime) -> Host:
    pinned = [library.caches.pinned_bytes() for library in runtime.libraries()]
    pinned_bytes = None if None in pinned else sum(filter(None, pinned))
    return Host(processes.resident_bytes(), pinned_bytes)


def snapshot_of(runtime: Runtime, raw_snapshot: RawSnapshot, top: int, children: tuple[Child, ...] = ()) -> Snapshot:
    no_gpu_reason = raw_snapshot.counters.no_gpu_reason
    return Snapshot(tuple(raw_snapshot.ledgers), read_host(runtime), no_gpu_reason, top, children)


def _all_rows(
    ownership: Ownership, gpu_counters: GpuCounters, rows: list[Row], unnamed: Mapping[PoolKey, int], quick: bool
) -> list[Row]:
    """Adds the other rows to the holders' `rows`, and gives them all in the ledger's order."""
    for pool in gpu_counters.pools:
        rows += pool_rows(ownership, pool, unnamed.get((pool.ordinal, pool.name), 0), quick)
    rows += outside_rows(ownership, gpu_counters, size_of_rows(rows))
    return sorted(rows, key=place_in_ledger)


def _ledger_of(ownership: Ownership, gpu_counters: GpuCounters, rows: Sequence[Row], quick: bool) -> Ledger:
    memory = ownership.runtime.gpu_monitor.memory(gpu_counters.gpu)
    notes = tuple(_notes(ownership, gpu_counters, rows, memory is not None, quick))
    live = size_of_rows(row for row in rows if row.part in LIVE_PARTS)
    others = _others(ownership.runtime, gpu_counters, quick)
    ledger = Ledger(gpu_counters.gpu, gpu_counters.process_bytes, live, tuple(rows), memory, others, notes)
    return replace(ledger, spilled_bytes=gpu_counters.spilled_bytes)


def _notes(
    ownership: Ownership, gpu_counters: GpuCounters, rows: Sequence[Row], has_memory: bool, quick: bool
) -> Iterator[Message]:
    if gpu_counters.fault:
        yield report_notes.fatal_error(error=gpu_counters.fault)
    yield from (pool.note for pool in gpu_counters.pools if pool.note)
    yield from (report_notes.uncounted(reason=reason) for reason in ownership.uncounted)
    last_error = gpu_counters.last_error or ownership.runtime.gpu_monitor.last_error(gpu_counters.gpu)
    if last_error:
        yield report_notes.figures_unknown(reason=last_error)
    if gpu_counters.process_bytes is None and not last_error:
        yield report_notes.NO_PROCESS_FIGURE
    if not (has_memory or last_error):
        yield report_notes.NO_DEVICE_FIGURE
    if (rows[-1].size_bytes or 0) < 0:
        yield report_notes.DRIVER_COUNTS_LESS
    if not any(row.part == "unnamed" for row in rows):
        return
    yield from filter(None, (library.naming.why_unnamed() for library in ownership.libraries))
    if ownership.threads:
        yield report_notes.not_read_beside_threads(threads=ownership.threads)
    if ownership.ran_out:
        share = QUICK_SHARE if quick else 1
        limit = max(1, ownership.runtime.settings.walk_limit // share)
        yield report_notes.search_limit(limit=limit)


def _others(runtime: Runtime, gpu_counters: GpuCounters, quick: bool) -> tuple[OtherProcess, ...] | None:
    # Where our PID is not listed, the list has the host's PIDs, and one of the "others" is this process.
    if gpu_counters.processes is None or os.getpid() not in gpu_counters.processes:
        return None
    sizes = sorted(gpu_counters.processes.items(), key=lambda entry: -(entry[1] or 0))
    others = []
    for pid, size in sizes:
        if pid == os.getpid():
            continue
        other = OtherProcess(pid, None, size)
        if not quick:
            other = replace(other, name=processes.name_of(pid), notebook=processes.notebook_of(pid))
            other = replace(other, is_child=is_child(runtime.gpu_monitor, pid))
        others.append(other)
    return tuple(others)
