"""Merges the workers' rows into one for each holder."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import starmap

from gpumagic._dask.messages import Owner, Reply, on_a_cluster
from gpumagic._dask.owners import ResultOwners
from gpumagic._records.cluster import ClusterChange, ClusterRow, ClusterSkipped, Worker
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.ledger import MOST_ITEMS, MOST_MENTIONS, Item, Ledger, RoleBytes, Row, place_in_ledger
from gpumagic._records.messages import NOTHING, Code, Message
from gpumagic._records.report import Report, Status
from gpumagic._records.reset import ResetReport, Step
from gpumagic._snapshot.difference import change_of
from gpumagic._snapshot.holder_rows import RowKey


def _items(sizes: Mapping[str, int]) -> tuple[Item, ...]:
    parts = sorted(sizes.items(), key=lambda part: -abs(part[1]))
    items = [Item(f"worker {name}", size) for name, size in parts[:MOST_ITEMS]]
    if rest := parts[MOST_ITEMS:]:
        items.append(Item(f"{len(rest):,} more", sum(size for _, size in rest)))
    return tuple(items)


def _detail_and_advice(row: Row, prefixes: Sequence[str]) -> tuple[Message, Message]:
    """Given the largest worker's row."""
    if not prefixes or row.advice:
        return row.detail, on_a_cluster(row.advice)
    if row.kind == Kind.TASK:
        return Message(Code.UNHELD_TASK_RESULTS), Message(Code.FREED_WITH_TASKS)
    advice = NOTHING
    if row.kind == Kind.OUTPUT and (number := re.fullmatch(r"Out\[(\d+)\]", row.name)):
        advice = Message(Code.DELETE_OUTPUT, number=number[1])
    elif row.kind == Kind.TRACEBACK:
        advice = Message(Code.FREED_BY_NEXT_ERROR)
    return Message(Code.TASK_RESULTS, prefixes=prefixes), advice


def merge_rows(
    ledgers: Iterable[tuple[str, Ledger]], answers: Iterable[Reply], result_owners: ResultOwners
) -> tuple[ClusterRow, ...]:
    """Each ledger comes with its worker's name."""
    groups: dict[RowKey, list[tuple[str, Row]]] = defaultdict(list)
    for worker, ledger in ledgers:
        for row in ledger.rows:
            groups[row.kind, row.name].append((worker, row))
    prefixes: dict[RowKey, set[str]] = defaultdict(set)
    for answer in answers:
        for key, found in answer.prefixes.items():
            prefixes[key] |= found
    merged = [
        _merge(parts, sorted(prefixes[key]), result_owners.sharers.get(Owner(*key), ()))
        for key, parts in groups.items()
    ]
    return tuple(sorted(merged, key=place_in_ledger))


def _merge(parts: Sequence[tuple[str, Row]], prefixes: Sequence[str], sharers: Sequence[str]) -> ClusterRow:
    rows = [row for _, row in parts]
    largest = max(rows, key=lambda row: row.size_bytes or 0)
    sizes: Counter[str] = Counter()
    for worker, row in parts:
        sizes[worker] += row.size_bytes or 0
    roles: Counter[Role] = Counter()
    for one in (one for row in rows for one in row.roles):
        roles[one.role] += one.size_bytes
    is_known = all(row.size_bytes is not None for row in rows)
    others = dict.fromkeys([*sharers, *(name for row in rows for name in row.also_held_by)])
    return ClusterRow(
        largest.part,
        largest.kind,
        largest.name,
        sizes.total() if is_known else None,
        *_detail_and_advice(largest, prefixes),
        estimated=any(row.estimated for row in rows),
        also_held_by=tuple(others)[:MOST_MENTIONS],
        items=_items(sizes) if is_known else (),
        roles=tuple(starmap(RoleBytes, roles.items())) if all(row.roles for row in rows) else (),
        prefixes=tuple(prefixes),
    )


def merge_changes(
    workers: Sequence[Worker[Report]], before: Sequence[ClusterRow], after: Sequence[ClusterRow]
) -> tuple[ClusterChange, ...]:
    statuses: dict[RowKey, set[Status]] = defaultdict(set)
    heirs: dict[RowKey, Message] = {}
    for worker in workers:
        for change in (change for gpu in (worker.result.gpus if worker.result else ()) for change in gpu.changes):
            statuses[change.kind, change.name].add(change.status)
            if change.status == "moved":
                heirs[change.kind, change.name] = change.detail
    old, new = ({(row.kind, row.name): row for row in rows} for rows in (before, after))
    changes = [
        change
        for key, seen in statuses.items()
        for change in _change(old.get(key), new.get(key), seen, heirs.get(key, NOTHING))
    ]
    return tuple(sorted(changes, key=lambda change: -abs(change.delta_bytes)))


def _change(
    old: ClusterRow | None, new: ClusterRow | None, seen: set[Status], heir: Message
) -> Iterator[ClusterChange]:
    was, now = ((row.size_bytes or 0) if row else 0 for row in (old, new))
    row = new or (old and replace(old, detail=heir, advice=NOTHING, also_held_by=(), items=()))
    status: Status
    # Results that only went from one worker to another are no change.
    if row is None or (was == now and "replaced" not in seen):
        return
    if not was or not now:
        status = "new" if now else "moved" if heir else "freed"
    else:
        status = "replaced" if was == now or seen == {"replaced"} else "grown" if now > was else "shrunk"
    yield ClusterChange(**vars(change_of(row, status, was, now)), prefixes=row.prefixes)


def merge_steps(workers: Sequence[Worker[ResetReport]]) -> tuple[tuple[Step, ...], tuple[ClusterSkipped, ...]]:
    freed: Counter[RowKey] = Counter()
    skipped: dict[tuple[Kind, str, Message], dict[str, None]] = defaultdict(dict)
    for worker in workers:
        for gpu in worker.result.gpus if worker.result else ():
            for step in gpu.steps:
                freed[step.kind, step.name] += step.freed_bytes
            for one in gpu.skipped:
                skipped[one.kind, one.name, on_a_cluster(one.reason)][worker.name] = None
    steps = (
        Step(*key, size, NOTHING if size > 0 else Message(Code.KEPT_FOR_REUSE))
        for key, size in freed.most_common()
        if size
    )
    return tuple(steps), tuple(ClusterSkipped(*key, tuple(names)) for key, names in skipped.items())
