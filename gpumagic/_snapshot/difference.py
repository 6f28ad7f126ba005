"""What changed between two ledgers of one GPU."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger, Row
from gpumagic._records.messages import NOTHING
from gpumagic._records.report import Change, Status
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.holder_rows import RowKey
from gpumagic._wording import row_details

IdsByRow = Mapping[RowKey, frozenset[AllocationId]]
_NOWHERE: frozenset[AllocationId] = frozenset()


def unused(ledger: Ledger) -> Ledger:
    """Gives the ledger of the same GPU while this process had no context on it."""
    return replace(
        ledger, process_bytes=0, live_bytes=0, rows=(), other_processes=None, notes=(), offloaded=(), spilled_bytes=0
    )


def changes(before: Ledger, after: Ledger, old: IdsByRow, new: IdsByRow, allocated: bool) -> Iterator[Change]:
    old_rows = {(row.kind, row.name): row for row in before.rows}
    new_rows = {(row.kind, row.name): row for row in after.rows}
    heirs: dict[AllocationId, RowKey] = {}
    for key, row in {**old_rows, **new_rows}.items():
        was = _size(old_rows.get(key))
        now = _size(new_rows.get(key))
        held = old.get(key, _NOWHERE)
        holds = new.get(key, _NOWHERE)
        is_unknown = None in (row.size_bytes, old_rows.get(key, row).size_bytes)
        if is_unknown or (was == now and (held is holds or held == holds)):
            continue
        status = _status(was, now, held, holds)
        if not now:
            row = replace(row, detail=NOTHING, advice=NOTHING, also_held_by=(), items=())
        lost = held - holds if now < was else _NOWHERE
        if lost:
            if not heirs:
                heirs = {allocation: heir for heir, ids in new.items() for allocation in ids}
            found = [heirs[allocation] for allocation in lost if allocation in heirs]
            # A pool gives a freed address to the next array, so after any allocation an address proves
            # nothing, unless the heir shared the memory before or is garbage.
            shared = old_rows[key].also_held_by
            names = [name for kind, name in found if not allocated or name in shared or kind == Kind.GARBAGE]
            if names:
                if not now:
                    status = "moved"
                main_heir = max(set(names), key=names.count)
                row = replace(row, detail=row_details.still_held_by(names=(main_heir,)))
        yield change_of(row, status, was, now)


def change_of(row: Row, status: Status, was: int, now: int) -> Change:
    return Change(
        part=row.part,
        kind=row.kind,
        name=row.name,
        status=status,
        before_bytes=was,
        after_bytes=now,
        delta_bytes=now - was,
        detail=row.detail,
        advice=row.advice if now >= was else NOTHING,
        estimated=row.estimated,
        also_held_by=row.also_held_by,
        items=row.items,
    )


def _size(row: Row | None) -> int:
    return (row.size_bytes or 0) if row else 0


def _status(was: int, now: int, held: frozenset[AllocationId], holds: frozenset[AllocationId]) -> Status:
    if not was or not now:
        return "new" if now else "freed"
    if was == now or (held and held.isdisjoint(holds)):
        return "replaced"
    return "grown" if now > was else "shrunk"
