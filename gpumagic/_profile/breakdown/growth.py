"""Finds memory that piles up from step to step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter

from gpumagic._profile.breakdown.holders import container_of
from gpumagic._profile.breakdown.origins import ModuleOf, Origin
from gpumagic._profile.breakdown.replay import Block, Replay
from gpumagic._records.breakdown import Accumulation, PeakRole
from gpumagic._snapshot.ownership import Ownership

_LEAST_STEPS, _LEAST_REPEATS = 3, 5
_WORTH_TELLING = 2**16
_MOST = 3


def _per_step(blocks: Sequence[Block], steps: int) -> int:
    """Zero unless most steps have added to them, up to the last ones. A buffer of the latest few does not grow."""
    first, last = blocks[0].steps, blocks[-1].steps
    if len({block.steps for block in blocks}) < _LEAST_STEPS or (last - first + 1) * 2 <= steps or last * 3 < steps * 2:
        return 0
    return sum(block.size for block in blocks if block.steps > first) // (last - first)


def _per_repeat(blocks: Sequence[Block], module_of: ModuleOf) -> int:
    """With no steps to go by, the lines must have run often. In a model, they run once for each layer anyway."""
    counts, sizes = Counter(block.origin for block in blocks), Counter[Origin]()
    for block in blocks:
        sizes[block.origin] += block.size
    large = [origin for origin, size in sizes.items() if size * len(sizes) * 2 >= sizes.total()]
    repeats = min(counts[origin] // (module.instances if (module := module_of(origin)) else 1) for origin in large)
    return sizes.total() // repeats if repeats >= _LEAST_REPEATS else 0


def _place(blocks: Sequence[Block]) -> str:
    line = max(blocks, key=attrgetter("size")).origin.line
    return line.place if line else ""


def accumulations(
    replay: Replay, ownership: Ownership, room: int | None, module_of: ModuleOf
) -> Iterator[Accumulation]:
    """`room` is how much higher the peak could have been."""
    groups: dict[tuple[str, str], list[Block]] = defaultdict(list)
    for block, label in sorted(replay.kept, key=lambda kept: kept[0].number):
        if replay.steps or (label.holder and label.role in (PeakRole.VARIABLES, PeakRole.ACTIVATIONS)):
            groups[label.holder, "" if label.holder else _place([block])].append(block)
    rates = Counter(
        {
            key: _per_step(blocks, replay.steps) if replay.steps else _per_repeat(blocks, module_of)
            for key, blocks in groups.items()
        }
    )
    for (holder, place), rate in rates.most_common(_MOST):
        if rate >= _WORTH_TELLING:
            blocks = groups[holder, place]
            path = holder and (container_of(ownership, blocks[0].allocation, blocks[-1].allocation) or holder)
            yield Accumulation(path, _place(blocks), rate, None if room is None else max(0, room) // rates.total())
