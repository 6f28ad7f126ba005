"""Measures what each step of a reset gave back."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import OUTSIDE_THE_POOLS
from gpumagic._records.messages import NOTHING, Message
from gpumagic._records.reset import Step
from gpumagic._reset.dry_run import cache_step
from gpumagic._snapshot.counters import GpuCounters, ProcessCounters, read_counters


def _cached_bytes(gpu_counters: GpuCounters | None) -> dict[str, int]:
    if not gpu_counters:
        return {}
    return {pool.name: pool.reserved_bytes - pool.live_bytes for pool in gpu_counters.pools}


def _busy_bytes(gpu_counters: GpuCounters | None) -> int:
    """Counts all that is not cache. What a step frees first lands in a cache, so this is what it lowers."""
    if gpu_counters is None:
        return 0
    if gpu_counters.process_bytes is None:
        return gpu_counters.live_bytes
    outside_pools = gpu_counters.process_bytes - gpu_counters.pooled_bytes
    return gpu_counters.live_bytes + outside_pools


class Meter:
    """A record of what each step of a reset gave back."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.first = self._last = read_counters(runtime)
        self.steps: dict[str, list[Step]] = defaultdict(list)

    @contextmanager
    def step(self, kind: Kind, name: str, detail: Message = NOTHING) -> Iterator[None]:
        yield
        before = self._last
        self._last = read_counters(self._runtime)
        for gpu_counters in before.gpus:
            freed = _busy_bytes(gpu_counters) - _busy_bytes(self._last.of(gpu_counters.gpu))
            steps = self.steps[gpu_counters.gpu.uuid]
            earlier = [step for step in steps if (step.kind, step.name) == (kind, name)]
            steps[:] = [step for step in steps if step not in earlier]
            freed += sum(step.freed_bytes for step in earlier)
            steps.append(Step(kind, name, freed, detail))

    def close(self, last: ProcessCounters) -> None:
        for gpu_counters in self.first.gpus:
            steps = self.steps[gpu_counters.gpu.uuid]
            left = _cached_bytes(last.of(gpu_counters.gpu))
            cached = dict.fromkeys(left, 0) | _cached_bytes(gpu_counters)
            steps += [cache_step(name, size - left.get(name, 0)) for name, size in cached.items()]
            rest = _busy_bytes(self._last.of(gpu_counters.gpu)) - _busy_bytes(last.of(gpu_counters.gpu))
            steps.append(Step(Kind.OUTSIDE, OUTSIDE_THE_POOLS, rest))
