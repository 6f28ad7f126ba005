"""How much GPU memory this process could have in use at once."""

from contextlib import suppress

from gpumagic._device.protocols import CudaError
from gpumagic._libraries.readings import Pool
from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger, size_of_rows
from gpumagic._snapshot.counters import GpuCounters

_MOST_IN_GAPS = 0.08  # of the room


def stuck_bytes(ledger: Ledger) -> int:
    return size_of_rows(row for row in ledger.rows if row.kind == Kind.STUCK)


def _attempts(pool: Pool) -> int:
    """Counts a pool's allocations, with those that failed."""
    return (pool.allocation_count or 0) + (pool.failure_count or 0)


def capacity(
    runtime: Runtime, before: GpuCounters | None, after: GpuCounters, ledger: Ledger, stuck: int, left_free: int = 0
) -> int | None:
    """Gives the most that the code between two readings could have had in use, or None if the driver does not say.

    `ledger` goes with the second reading. `left_free` is what it must not take of the GPU's free memory.
    """
    memory = ledger.memory
    ordinal = ledger.gpu.cuda_index
    if memory is None or ordinal is None:
        return None
    attempts = {pool.name: _attempts(pool) for pool in before.pools} if before else {}
    # A library can reuse its own cache, but not another's.
    used_pools = [
        pool for pool in after.pools if pool.allocation_count is None or _attempts(pool) != attempts.get(pool.name, 0)
    ]
    room = memory.free_bytes - left_free + sum(pool.reserved_bytes - pool.live_bytes for pool in used_pools)
    with suppress(CudaError), runtime.driver.use_device(ordinal):
        for library in runtime.libraries():
            own_pools = [pool for pool in used_pools if pool.library == library.name]
            if not own_pools:
                continue
            limit = library.allocator.limit_bytes(ordinal, memory.used_bytes + memory.free_bytes)
            if limit is not None:
                room = min(room, limit - sum(pool.live_bytes for pool in own_pools))
    # Many small gaps are of little use, while one large gap is as good as free memory.
    return ledger.live_bytes + room - min(stuck, int(room * _MOST_IN_GAPS))
