"""Finds the notebook's names that keep task results alive, and merges the workers' rows into one for each holder."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

from distributed import Client, Future
from distributed.core import Server
from distributed.deploy.cluster import Cluster

from gpumagic._dask.messages import Owner, Reply, on_a_cluster
from gpumagic._heap.objects import collector_paused
from gpumagic._heap.roots import Roots
from gpumagic._records.cluster import ClusterChange, ClusterRow, ClusterSkipped, Worker
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.ledger import MOST_ITEMS, MOST_MENTIONS, Item, Ledger, RoleBytes, Row, place_in_ledger
from gpumagic._records.messages import NOTHING, Message
from gpumagic._records.report import Report, Status
from gpumagic._records.reset import ResetReport, Step
from gpumagic._snapshot.difference import change_of
from gpumagic._snapshot.holder_rows import RowKey
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker
from gpumagic._wording import row_advice, row_details


@dataclass(frozen=True)
class ResultOwners:
    """Which of the user's names own which task results. It holds keys and names, and no future."""

    owners: Mapping[Hashable, Owner]
    sharers: Mapping[Owner, tuple[str, ...]]  # the other names that hold some of an owner's results
    pending: tuple[Owner, ...]  # those whose results are not all computed yet


def _is_on_cluster(future: "Future[object]", client: Client) -> bool:
    # Equal computations have equal keys, on any cluster.
    scheduler = future.client.scheduler if future.client else None
    return bool(scheduler and client.scheduler and scheduler.address == client.scheduler.address)


def find_owners(client: Client, roots: Roots, limit: int) -> ResultOwners:
    finder = TypeMatcher((Future,), walls=(Client, Cluster, Server))
    walker = Walker([finder], Reach.DATA, limit, [*roots.bookkeeping, *roots.hosts])
    claims = []
    with collector_paused():
        for root in roots.entries:
            walked = walker.walk(root.values)
            futures = [span.array for span in walked.spans if _is_on_cluster(span.array, client)]
            if futures:
                # A lazy collection holds the futures of the persisted one that it is built on, and more besides.
                rank = (root.kind != Kind.VARIABLE, len(walked.seen))
                claims.append((rank, Owner(root.kind, root.name), futures))
    owners: dict[Hashable, Owner] = {}
    holders: dict[Owner, dict[str, None]] = defaultdict(dict)
    pending: dict[Owner, None] = {}
    for _, claimant, futures in sorted(claims, key=lambda claim: claim[0]):
        for future in futures:
            owner = owners.setdefault(future.key, claimant)
            holders[owner][claimant.name] = None
            if future.status in ("pending", "lost"):
                pending[owner] = None
    sharers = {owner: tuple(names)[1:] for owner, names in holders.items()}
    return ResultOwners(owners, sharers, tuple(pending))


def _items(sizes: Mapping[str, int]) -> tuple[Item, ...]:
    parts = sorted(sizes.items(), key=lambda part: -abs(part[1]))
    items = [Item(f"worker {name}", size) for name, size in parts[:MOST_ITEMS]]
    rest = parts[MOST_ITEMS:]
    if rest:
        items.append(Item(f"{len(rest):,} more", sum(size for _, size in rest)))
    return tuple(items)


def _detail_and_advice(row: Row, prefixes: Sequence[str]) -> tuple[Message, Message]:
    """Gives the detail and the advice of a merged row, from the largest of the workers' rows."""
    if not prefixes or row.advice:
        return row.detail, on_a_cluster(row.advice)
    if row.kind == Kind.TASK:
        return row_details.UNHELD_TASK_RESULTS, row_advice.FREED_WITH_TASKS
    advice = NOTHING
    if row.kind == Kind.OUTPUT:
        number = re.fullmatch(r"Out\[(\d+)\]", row.name)
        if number:
            advice = row_advice.delete_output(number=number[1])
    elif row.kind == Kind.TRACEBACK:
        advice = row_advice.FREED_BY_NEXT_ERROR
    return row_details.task_results(prefixes=prefixes), advice


def merge_rows(
    ledgers: Iterable[tuple[str, Ledger]], answers: Iterable[Reply], result_owners: ResultOwners
) -> tuple[ClusterRow, ...]:
    """Merges the rows of the same kind and name. Each ledger comes with its worker's name."""
    groups: dict[RowKey, list[tuple[str, Row]]] = defaultdict(list)
    for worker, ledger in ledgers:
        for row in ledger.rows:
            groups[row.kind, row.name].append((worker, row))
    prefixes: dict[RowKey, set[str]] = defaultdict(set)
    for answer in answers:
        for key, found in answer.prefixes.items():
            prefixes[key] |= found
    merged = []
    for key, parts in groups.items():
        sharers = result_owners.sharers.get(Owner(*key), ())
        merged.append(_merge(parts, sorted(prefixes[key]), sharers))
    return tuple(sorted(merged, key=place_in_ledger))


def _merge(parts: Sequence[tuple[str, Row]], prefixes: Sequence[str], sharers: Sequence[str]) -> ClusterRow:
    rows = [row for _, row in parts]
    largest = max(rows, key=lambda row: row.size_bytes or 0)
    sizes: Counter[str] = Counter()
    for worker, row in parts:
        sizes[worker] += row.size_bytes or 0
    roles: Counter[Role] = Counter()
    others = dict.fromkeys(sharers)
    for row in rows:
        for share in row.roles:
            roles[share.role] += share.size_bytes
        others |= dict.fromkeys(row.also_held_by)
    is_known = all(row.size_bytes is not None for row in rows)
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
        for gpu in worker.result.gpus if worker.result else ():
            for change in gpu.changes:
                statuses[change.kind, change.name].add(change.status)
                if change.status == "moved":
                    heirs[change.kind, change.name] = change.detail
    old = {(row.kind, row.name): row for row in before}
    new = {(row.kind, row.name): row for row in after}
    changes = []
    for key, seen in statuses.items():
        merged = _change(old.get(key), new.get(key), seen, heirs.get(key, NOTHING))
        if merged is not None:
            changes.append(merged)
    return tuple(sorted(changes, key=lambda change: -abs(change.delta_bytes)))


def _change(old: ClusterRow | None, new: ClusterRow | None, seen: set[Status], heir: Message) -> ClusterChange | None:
    was = _size_of(old)
    now = _size_of(new)
    row = new
    if row is None and old is not None:
        row = replace(old, detail=heir, advice=NOTHING, also_held_by=(), items=())
    # Results that only went from one worker to another are no change.
    if row is None or (was == now and "replaced" not in seen):
        return None
    change = change_of(row, _status(was, now, seen, heir), was, now)
    return ClusterChange(**vars(change), prefixes=row.prefixes)


def _size_of(row: ClusterRow | None) -> int:
    if row is None:
        return 0
    return row.size_bytes or 0


def _status(was: int, now: int, seen: set[Status], heir: Message) -> Status:
    if not now:
        return "moved" if heir else "freed"
    if not was:
        return "new"
    if was == now or seen == {"replaced"}:
        return "replaced"
    return "grown" if now > was else "shrunk"


def merge_steps(workers: Sequence[Worker[ResetReport]]) -> tuple[tuple[Step, ...], tuple[ClusterSkipped, ...]]:
    freed: Counter[RowKey] = Counter()
    skipped: dict[tuple[Kind, str, Message], dict[str, None]] = defaultdict(dict)
    for worker in workers:
        for gpu in worker.result.gpus if worker.result else ():
            for step in gpu.steps:
                freed[step.kind, step.name] += step.freed_bytes
            for skip in gpu.skipped:
                skipped[skip.kind, skip.name, on_a_cluster(skip.reason)][worker.name] = None
    steps = []
    for (kind, name), size in freed.most_common():
        if size:
            detail = NOTHING if size > 0 else row_details.KEPT_FOR_REUSE
            steps.append(Step(kind, name, size, detail))
    return tuple(steps), tuple(ClusterSkipped(*key, tuple(names)) for key, names in skipped.items())
