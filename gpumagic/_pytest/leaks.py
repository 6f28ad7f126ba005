"""Finds the GPU memory that a test leaves in use once its own fixtures have ended."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from gpumagic._core.units import format_size
from gpumagic._heap.roots import Namespace
from gpumagic._process.runtime import Runtime
from gpumagic._records.devices import Gpu
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Row, size_of_rows
from gpumagic._render.ledger import change_lines
from gpumagic._render.view import Section
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.difference import change_of
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.take import RawSnapshot, take_raw_snapshot

_LIBRARIES_OWN = (Kind.WORKSPACES, Kind.FFT_PLANS, Kind.ROUNDING, Kind.LIBRARY)


class InUse(NamedTuple):
    """What is in use on one GPU, apart from what the libraries keep for themselves."""

    rows: dict[tuple[AllocationId, int], Row]  # by the id and the size of each allocation
    unnamed: tuple[Row, ...] = ()


_NOTHING = InUse({})
Holdings = dict[Gpu, InUse]


def read_holdings(runtime: Runtime, namespace: Namespace) -> Holdings:
    holdings = {}

    def read(ownership: Ownership, snapshot: RawSnapshot) -> None:
        for ledger in snapshot.ledgers:
            ids = snapshot.ids_by_row[ledger.gpu.uuid]
            sizes = ownership.allocations.sizes
            rows = [row for row in ledger.rows if row.kind not in _LIBRARIES_OWN]
            owners = {}
            for row in rows:
                for allocation in ids.get((row.kind, row.name), ()):
                    owners[allocation, sizes[allocation]] = row
            holdings[ledger.gpu] = InUse(owners, tuple(row for row in rows if row.part == "unnamed"))

    take_raw_snapshot(runtime, namespace, reader=read)
    return holdings


def leaks(before: Holdings, after: Holdings, end: Holdings, own_holders: set[str], top: int) -> list[Section]:
    """Compares the moments before the test, after it, and after the teardown of its fixtures."""
    found = (
        _leak(gpu, before.get(gpu, _NOTHING), after[gpu], end.get(gpu, _NOTHING), own_holders, top) for gpu in after
    )
    return list(filter(None, found))


def _leak(gpu: Gpu, before: InUse, after: InUse, end: InUse, own_holders: set[str], top: int) -> Section | None:
    def accounts(moment: InUse) -> set[tuple[tuple[AllocationId, int], str]]:
        """Pairs each allocation with the account in which its gain or loss is balanced.

        Replacing an array is no leak. But what an ending fixture would free anyway makes up for nothing else.
        """
        return {(key, row.name if row.name in own_holders else "") for key, row in moment.rows.items()}

    left = Counter[Row]()
    balances = Counter[str]()
    for allocation, account in accounts(after) - accounts(before):
        if allocation in end.rows:
            _, size = allocation
            left[end.rows[allocation]] += size
            balances[account] += size
    for (_, size), account in accounts(before) - accounts(after):
        balances[account] -= size
    unnamed = min(size_of_rows(after.unnamed), size_of_rows(end.unnamed)) - size_of_rows(before.unnamed)
    if unnamed > 0:
        left[end.unnamed[0]] += unnamed
        balances[""] += unnamed
    balances[""] -= max(0, size_of_rows(before.unnamed) - size_of_rows(after.unnamed))
    leaked = sum(balance for balance in balances.values() if balance > 0)
    if leaked <= 0:
        return None
    changes = []
    for row, grown in left.most_common():
        now = row.size_bytes or 0
        changes.append(change_of(replace(row, items=()), "new" if grown == now else "grown", now - grown, now))
    return Section(f"The test left {format_size(leaked)} in use on {gpu.label}", lines=change_lines(changes, top))
