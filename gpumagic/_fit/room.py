"""How much GPU memory a trial may take, and the freeing of what would take its room."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from gpumagic._freeing.checks import clear_caches, release_pools
from gpumagic._process.runtime import Runtime
from gpumagic._profile.capacity import capacity
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger
from gpumagic._snapshot.counters import GpuCounters
from gpumagic._snapshot.take import RawSnapshot

MARGIN = 0.03  # of the room, since a step's need varies a little over a long run
_SHARE_OF_OTHERS = 0.1  # of the free memory


class Room(NamedTuple):
    """What a trial's peak is held against."""

    limit_bytes: int | None = None
    is_budget: bool = False
    margin_bytes: int = 0
    others_bytes: int = 0  # what the limit leaves free for other processes

    @property
    def goal(self) -> int | None:
        return None if self.limit_bytes is None else self.limit_bytes - self.margin_bytes


def empty_caches(runtime: Runtime) -> None:
    """Frees plans and cached blocks, so that no trial loses room to an earlier one. No CUDA graph may be alive."""
    for ordinal in runtime.driver.contexts():
        clear_caches(runtime, ordinal, Kind.FFT_PLANS)
        release_pools(runtime, ordinal)


def _share_of_others(ledger: Ledger) -> int:
    return int(ledger.memory.free_bytes * _SHARE_OF_OTHERS) if ledger.memory and ledger.other_processes else 0


class Limits:
    """The limits on the pools during one trial. They keep the margin, and the other processes' share, free."""

    def __init__(self, runtime: Runtime, before: RawSnapshot, margin: float) -> None:
        self._runtime = runtime
        self._before = before
        self._margin = margin
        self.users_limits: dict[tuple[str, int], int | None] = {}  # by library and device, where we set our own

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for counters, ledger in zip(self._before.counters.gpus, self._before.ledgers, strict=True):
                for ordinal, limit in self._limits_on(counters, ledger):
                    stack.enter_context(self._on_device(ordinal, limit))
            yield

    def _limits_on(self, counters: GpuCounters, ledger: Ledger) -> list[tuple[int, AbstractContextManager[None]]]:
        ordinal = ledger.gpu.cuda_index
        if ordinal is None or ledger.memory is None:
            return []
        total = ledger.memory.used_bytes + ledger.memory.free_bytes
        free = ledger.memory.free_bytes - _share_of_others(ledger)
        limits = []
        with self._runtime.driver.use_device(ordinal):
            for library in self._runtime.libraries():
                pools = [pool for pool in counters.pools if pool.library == library.name]
                if not pools:
                    continue
                users_limit = library.allocator.limit_bytes(ordinal, total)
                self.users_limits[library.name, ordinal] = users_limit
                most = min(free + sum(pool.reserved_bytes for pool in pools), users_limit or total)
                room = max(0, most - sum(pool.live_bytes for pool in pools))
                limits.append((ordinal, library.allocator.limited(ordinal, most - int(room * self._margin), total)))
        return limits

    @contextmanager
    def _on_device(self, ordinal: int, limit: AbstractContextManager[None]) -> Iterator[None]:
        """Enters and leaves a limit with its device current, and no longer."""
        with self._runtime.driver.use_device(ordinal):
            limit.__enter__()
        try:
            yield
        finally:
            with self._runtime.driver.use_device(ordinal):
                limit.__exit__(None, None, None)

    def room(self, after: RawSnapshot, ledger: Ledger, budget: int | None) -> Room:
        """Gives the room on the GPU of a ledger of `after`. Call it once the limits have been lifted."""
        counters = after.counters.of(ledger.gpu)
        start = next((old for old in self._before.ledgers if old.gpu.uuid == ledger.gpu.uuid), None)
        others = _share_of_others(start or ledger)
        most = None
        if counters:
            before = self._before.counters.of(ledger.gpu)
            most = capacity(self._runtime, before, counters, ledger, 0, left_free=others)
            if most == capacity(self._runtime, before, counters, ledger, 0):
                # A pool's own limit is lower.
                others = 0
        if most is None:
            return Room(budget, is_budget=budget is not None)
        margin = int(max(0, most - (start.live_bytes if start else 0)) * self._margin)
        # A budget counts what spilled earlier, which takes no room.
        if budget is not None and budget - ledger.spilled_bytes <= most - margin:
            return Room(budget, is_budget=True)
        return Room(most, margin_bytes=margin, others_bytes=others)
