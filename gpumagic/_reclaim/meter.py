"""Measures what each step of a reset gave back."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from gpumagic._measure.gauges import Gauge, Gauges, read_gauges
from gpumagic._measure.machine import Machine
from gpumagic._reclaim.forecast import cache_step
from gpumagic._records.ledger import OUTSIDE_THE_POOLS, Kind
from gpumagic._records.messages import NOTHING, Message
from gpumagic._records.reset import Step


def _cached_bytes(gauge: Gauge | None) -> dict[str, int]:
    return {pool.name: pool.reserved_bytes - pool.live_bytes for pool in gauge.pools} if gauge else {}


def _busy_bytes(gauge: Gauge | None) -> int:
    """All that is not cache. What a step frees first lands in a cache, so this is what it lowers."""
    if gauge is None:
        return 0
    return gauge.live_bytes + (0 if gauge.process_bytes is None else gauge.process_bytes - gauge.pooled_bytes)


class Meter:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.first = self._last = read_gauges(machine)
        self.steps: dict[str, list[Step]] = defaultdict(list)

    @contextmanager
    def step(self, kind: Kind, name: str, detail: Message = NOTHING) -> Iterator[None]:
        yield
        before, self._last = self._last, read_gauges(self._machine)
        for gauge in before.gpus:
            freed = _busy_bytes(gauge) - _busy_bytes(self._last.of(gauge.gpu))
            self.steps[gauge.gpu.uuid].append(Step(kind, name, freed, detail))

    def close(self, last: Gauges) -> None:
        for gauge in self.first.gpus:
            steps, left = self.steps[gauge.gpu.uuid], _cached_bytes(last.of(gauge.gpu))
            cached = dict.fromkeys(left, 0) | _cached_bytes(gauge)
            steps += [cache_step(name, size - left.get(name, 0)) for name, size in cached.items()]
            rest = _busy_bytes(self._last.of(gauge.gpu)) - _busy_bytes(last.of(gauge.gpu))
            steps.append(Step(Kind.OUTSIDE, OUTSIDE_THE_POOLS, rest))
