"""Builds the ledgers, whose rows add up to the driver's figure."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpumagic._device import processes
from gpumagic._heap.roots import Namespace
from gpumagic._measure.allocations import PoolKey
from gpumagic._measure.carried import Carried, carry
from gpumagic._measure.gauges import Gauge, Gauges
from gpumagic._measure.hidden import HASTY_SHARE, explained_survey
from gpumagic._measure.holder_rows import RowKey, holder_rows
from gpumagic._measure.machine import Machine
from gpumagic._measure.places import Place
from gpumagic._measure.pool_rows import outside_rows, pool_rows
from gpumagic._measure.survey import Survey
from gpumagic._records.devices import Host, OtherProcess
from gpumagic._records.ledger import LIVE_PARTS, Kind, Ledger, Row, Snapshot, place_in_ledger, size_of_rows
from gpumagic._records.messages import Code, Message


@dataclass(frozen=True)
class Census:
    """Ledgers, with what it takes to compare them with later ones. It holds none of the user's objects."""

    gauges: Gauges
    ledgers: Sequence[Ledger]
    places: Mapping[str, Mapping[RowKey, frozenset[Place]]]  # by the GPU's UUID
    unnamed: Mapping[PoolKey, int]
    carried: Mapping[str, Carried]  # by the variable's name
    uncounted: Sequence[str]  # why no pool counts some library's allocations


def take_census(machine: Machine, namespace: Namespace, *, quick: bool = False) -> Census:
    """A quick census leaves out access paths and the search of the whole heap."""
    with machine.looking():
        return census_of(explained_survey(machine, namespace.roots(), whole_heap=not quick, hasty=quick), quick=quick)


def update_census(machine: Machine, namespace: Namespace, old: Census, untouched: Collection[str]) -> Census:
    """A quick census that first tries without walking these variables again."""
    with machine.looking():
        carried = {name: old.carried[name] for name in untouched}
        new = _census_with(machine, namespace, carried, old) if carried else None
    return new or take_census(machine, namespace, quick=True)


def _census_with(machine: Machine, namespace: Namespace, carried: Mapping[str, Carried], old: Census) -> Census | None:
    survey = explained_survey(machine, namespace.roots(), whole_heap=False, carried=carried, hasty=True)
    census = None if survey.is_stale else census_of(survey, quick=True)
    return census if census and census.unnamed == old.unnamed else None


def census_of(survey: Survey, *, quick: bool = False) -> Census:
    ledgers, places = [], {}
    unnamed = {key: size for key, pool in survey.pools.items() if (size := survey.unnamed_bytes(pool))}
    # A variable that only shares memory has no row, but must be walked again to be mentioned.
    sharers = {
        holding.root.name for holding in survey.holdings if not holding.owned or holding.root.kind != Kind.VARIABLE
    }
    carried: dict[str, list[tuple[int, Row, frozenset[Place]]]] = {
        name: [] for name in survey.large if quick and name not in sharers and not survey.threads
    }
    for gauge in survey.gauges.gpus:
        ordinal = gauge.gpu.cuda_index
        named = [] if ordinal is None else list(holder_rows(survey, ordinal, with_paths=not quick))
        places[gauge.gpu.uuid] = {(row.kind, row.name): held for row, held in named}
        ledgers.append(_ledger(survey, gauge, [row for row, _ in named], unnamed, quick))
        for row, held in named:
            if ordinal is not None and row.kind == Kind.VARIABLE and row.name in carried:
                carried[row.name].append((ordinal, row, held))
    fresh = {name: carry(survey.allocations, survey.large[name], rows) for name, rows in carried.items()}
    return Census(survey.gauges, ledgers, places, unnamed, {**survey.carried, **fresh}, survey.uncounted)


def read_host(machine: Machine) -> Host:
    pinned = [library.pinned_bytes() for library in machine.libraries()]
    return Host(processes.resident_bytes(), None if None in pinned else sum(filter(None, pinned)))


def snapshot_of(machine: Machine, census: Census, top: int) -> Snapshot:
    return Snapshot(tuple(census.ledgers), read_host(machine), census.gauges.no_gpu_reason, top)


def _ledger(survey: Survey, gauge: Gauge, rows: list[Row], unnamed: Mapping[PoolKey, int], quick: bool) -> Ledger:
    for pool in gauge.pools:
        rows += pool_rows(survey, pool, unnamed.get((pool.ordinal, pool.name), 0), quick)
    rows += outside_rows(survey, gauge, size_of_rows(rows))
    rows.sort(key=place_in_ledger)
    memory = survey.machine.sensors.memory(gauge.gpu)
    notes = tuple(_notes(survey, gauge, rows, memory is not None, quick))
    live = size_of_rows(row for row in rows if row.part in LIVE_PARTS)
    return Ledger(gauge.gpu, gauge.process_bytes, live, tuple(rows), memory, _others(gauge, quick), notes)


def _notes(survey: Survey, gauge: Gauge, rows: Sequence[Row], has_memory: bool, quick: bool) -> Iterator[Message]:
    if gauge.fault:
        yield Message(Code.FATAL_ERROR, error=gauge.fault)
    yield from (pool.note for pool in gauge.pools if pool.note)
    yield from (Message(Code.UNCOUNTED, reason=reason) for reason in survey.uncounted)
    if trouble := gauge.trouble or survey.machine.sensors.trouble(gauge.gpu):
        yield Message(Code.FIGURES_UNKNOWN, reason=trouble)
    if gauge.process_bytes is None and not trouble:
        yield Message(Code.NO_PROCESS_FIGURE)
    if not (has_memory or trouble):
        yield Message(Code.NO_DEVICE_FIGURE)
    if (rows[-1].size_bytes or 0) < 0:
        yield Message(Code.DRIVER_COUNTS_LESS)
    has_unnamed = any(row.part == "unnamed" for row in rows)
    if survey.threads and has_unnamed:
        yield Message(Code.NOT_READ_BESIDE_THREADS, threads=survey.threads)
    if survey.ran_out and has_unnamed:
        limit = max(1, survey.machine.settings.walk_limit // (HASTY_SHARE if quick else 1))
        yield Message(Code.SEARCH_LIMIT, limit=limit)


def _others(gauge: Gauge, quick: bool) -> tuple[OtherProcess, ...] | None:
    # Where our PID is not listed, the list has the host's PIDs, and one of the "others" is this process.
    if gauge.processes is None or os.getpid() not in gauge.processes:
        return None
    sizes = sorted(gauge.processes.items(), key=lambda entry: -(entry[1] or 0))
    return tuple(
        OtherProcess(pid, None if quick else processes.name_of(pid), size) for pid, size in sizes if pid != os.getpid()
    )
