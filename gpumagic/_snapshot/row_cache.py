"""Lets a quick snapshot pass over a large variable, such as a model or a DataFrame, that the cell did not touch."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from gpumagic._records.ledger import Row
from gpumagic._snapshot.allocations import AllocationId, Allocations, PoolKey

WORTH_CACHING = 600  # the cost of a walk, in objects


@dataclass(frozen=True)
class CachedRows:
    """The rows of a variable from an earlier snapshot.

    It is trusted only while the pools' bytes still add up with it. If not, the variable is walked.
    """

    value_id: int
    rows: Mapping[int, tuple[Row, frozenset[AllocationId]]]  # by device, each with its allocations
    sizes: Mapping[PoolKey, Mapping[AllocationId, int]]
    sharers: Set[str]  # the other holders of its memory; while any is walked, so is it


def cache_rows(
    allocations: Allocations, value_id: int, rows: Sequence[tuple[int, Row, frozenset[AllocationId]]]
) -> CachedRows:
    """`rows` has the device, the row and its allocations for each GPU."""
    held = frozenset().union(*(ids for _, _, ids in rows))
    pools = {key: list(filter(known.__contains__, held)) for key, known in allocations.by_pool.items()}
    sizes = {
        key: {allocation: allocations.sizes[allocation] for allocation in part} for key, part in pools.items() if part
    }
    sharers = {name for _, row, _ in rows for name in row.also_held_by}
    return CachedRows(value_id, {ordinal: (row, ids) for ordinal, row, ids in rows}, sizes, sharers)
