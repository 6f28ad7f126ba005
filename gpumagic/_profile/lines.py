"""Adds allocations up by source line: the pools' for `--lines`, and those straight from the driver for `--native`."""

import sys
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from gpumagic._core.introspection import is_within
from gpumagic._libraries.tracing import MAX_EVENTS, stack_from
from gpumagic._libraries.watching import Site, SiteEvent
from gpumagic._process.runtime import Runtime
from gpumagic._process.sites import Source
from gpumagic._records.ledger import Item
from gpumagic._records.report import NativeSite, SourceLine

_OTHER_THREAD = "another thread, such as backward's"
_CLOCK_SLACK_NS = 50_000


def by_line(source: Source, events: Sequence[SiteEvent], live_bytes: int) -> tuple[SourceLine, ...]:
    """Gives what each source line allocated and kept. `live_bytes` is what was in use before the first event."""
    allocated: dict[int, int] = defaultdict(int)
    peaks: dict[int, int] = {}
    alive: dict[int, tuple[int, str, int]] = {}
    sites: dict[Site | None, None] = {}
    line = source.first_line
    for _, address, delta, site in events:
        live_bytes += delta
        if delta < 0:
            alive.pop(address, None)
            continue
        # Autograd's thread has no Python stack. It works for the line that last allocated.
        line, function = site or (line, _OTHER_THREAD)
        allocated[line] += delta
        sites[site] = None
        if live_bytes > peaks.get(line, 0):
            peaks[line] = live_bytes
        alive[address] = line, function, delta
    kept: dict[int, Counter[str]] = defaultdict(Counter)
    for site in filter(None, sites):
        if site.function:
            kept[site.line][site.function] += 0
    for line, function, size in alive.values():
        kept[line][function] += size
    last = max([source.last_line or len(source.lines), *allocated])
    numbers = [number for number in range(source.first_line, last + 1) if source.text_of(number) or allocated[number]]
    return tuple(
        SourceLine(
            number,
            source.text_of(number),
            allocated[number],
            kept[number].total(),
            peaks.get(number),
            tuple(Item(function, size) for function, size in kept[number].most_common() if function),
        )
        for number in numbers
    )


@dataclass
class _Allocation:
    time_ns: int
    size: int
    site: Site | None
    caller: str  # the module
    is_pools: bool = False
    is_freed: bool = False


class NativeTrace:
    """A trace of the allocations made straight from the driver.

    It starts when it is made, and raises `Unavailable` if it cannot.
    """

    def __init__(self, runtime: Runtime, source: Source) -> None:
        self._runtime = runtime
        self._source = source
        self._by_address: dict[int, list[_Allocation]] = defaultdict(list)
        self._count = 0
        self._running = ExitStack()
        self._running.enter_context(runtime.driver.tracing(self._allocated, self._freed))
        runtime.tracing_natively = runtime.has_traced_natively = True
        self._running.callback(setattr, runtime, "tracing_natively", False)

    @property
    def is_complete(self) -> bool:
        return self._count < MAX_EVENTS

    def _allocated(self, address: int, size: int) -> None:
        if self.is_complete:
            self._count += 1
            caller = sys._getframe(1).f_back
            module = str(caller.f_globals.get("__name__")) if caller else ""
            site = self._source.locate(stack_from(caller))
            self._by_address[address].append(_Allocation(time.time_ns(), size, site, module))

    def _freed(self, address: int) -> None:
        if address in self._by_address:
            self._by_address[address][-1].is_freed = True

    def stop(self) -> None:
        self._running.close()

    def sites(self, pool_events: Iterable[SiteEvent]) -> tuple[NativeSite, ...]:
        """Lists the places that allocated outside any pool, those that left the most unfreed first.

        A pool hands out the start of a new block at once, which tells its blocks from the others.
        """
        for time_ns, address, delta, _ in pool_events:
            if delta <= 0:
                continue
            allocations = self._by_address.get(address)
            if allocations:
                index = bisect_right(allocations, time_ns + _CLOCK_SLACK_NS, key=lambda allocation: allocation.time_ns)
                allocations[max(0, index - 1)].is_pools = True
        packages = tuple(package for library in self._runtime.libraries() for package in library.pool_packages)
        groups: dict[Site | None, list[_Allocation]] = defaultdict(list)
        for allocations in self._by_address.values():
            for allocation in allocations:
                if not (allocation.is_pools or is_within(allocation.caller, packages)):
                    groups[allocation.site].append(allocation)
        sites = [
            NativeSite(
                line=site.line if site else None,
                source=self._source.text_of(site.line).strip() if site else "",
                function=site.function if site else "",
                count=len(group),
                size_bytes=sum(allocation.size for allocation in group),
                unfreed_count=sum(not allocation.is_freed for allocation in group),
                unfreed_bytes=sum(allocation.size for allocation in group if not allocation.is_freed),
            )
            for site, group in groups.items()
        ]
        return tuple(sorted(sites, key=lambda site: (-site.unfreed_bytes, -site.size_bytes)))
