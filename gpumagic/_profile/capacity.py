"""How much GPU memory this process could have in use at once."""

from contextlib import suppress

from gpumagic._device.protocols import CudaError
from gpumagic._records.ledger import Ledger
from gpumagic._snapshot.counters import GpuCounters
from gpumagic._snapshot.runtime import Runtime


def capacity(runtime: Runtime, before: GpuCounters | None, after: GpuCounters, ledger: Ledger) -> int | None:
    """For the code that ran between two readings. `ledger` goes with the second. None if the driver does not say."""
    if (memory := ledger.memory) is None or (ordinal := ledger.gpu.cuda_index) is None:
        return None
    counts = {pool.name: pool.allocation_count for pool in before.pools} if before else {}
    # A library can reuse its own cache, but not another's.
    used = [
        pool
        for pool in after.pools
        if pool.allocation_count is None or pool.allocation_count != counts.get(pool.name, 0)
    ]
    room = memory.free_bytes + sum(pool.reserved_bytes - pool.live_bytes for pool in used)
    with suppress(CudaError), runtime.driver.use_device(ordinal):
        for library in runtime.libraries():
            own = [pool for pool in used if pool.library == library.name]
            if own and (limit := library.limit_bytes(ordinal, memory.total_bytes)) is not None:
                room = min(room, limit - sum(pool.live_bytes for pool in own))
    return ledger.live_bytes + room
