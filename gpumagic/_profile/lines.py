"""Adds allocation events up by source line."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gpumagic._libraries.watching import Site, SiteEvent
from gpumagic._process.sites import Source
from gpumagic._records.ledger import Item
from gpumagic._records.report import SourceLine

_OTHER_THREAD = "another thread, such as backward's"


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
