"""Adds allocation events up by source line."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gpumagic._libraries.protocol import Event, Site
from gpumagic._records.ledger import Item
from gpumagic._records.report import SourceLine
from gpumagic._snapshot.sites import Source

_OTHER_THREAD = "another thread, such as backward's"


def by_line(source: Source, events: Sequence[Event], live_bytes: int) -> tuple[SourceLine, ...]:
    """`live_bytes` is what was in use before the first event."""
    allocated: Counter[int] = Counter()
    peaks: Counter[int] = Counter()
    alive: dict[int, tuple[Site, int]] = {}
    line = source.first_line
    for event in events:
        live_bytes += event.delta
        if event.delta < 0:
            alive.pop(event.address, None)
            continue
        # Autograd's thread has no Python stack. It works for the line that last allocated.
        site = event.site or Site(line, _OTHER_THREAD)
        line = site.line
        allocated[line] += event.delta
        peaks[line] = max(peaks[line], live_bytes)
        alive[event.address] = site, event.delta
    kept: dict[int, Counter[str]] = defaultdict(Counter)
    for event in events:
        if event.site and event.site.function:
            kept[event.site.line][event.site.function] += 0
    for site, size in alive.values():
        kept[site.line][site.function] += size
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
