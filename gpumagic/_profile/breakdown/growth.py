"""Finds memory that piles up from step to step."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter

from gpumagic._profile.breakdown.origins import ModuleOf, Origin
from gpumagic._profile.breakdown.replay import Block, Replay, container_of
from gpumagic._records.kinds import PeakRole
from gpumagic._records.report import Accumulation
from gpumagic._snapshot.ownership import Ownership

_LEAST_STEPS = 3
_LEAST_REPEATS = 5
_WORTH_TELLING = 2**16
_MOST = 3
_COMPREHENSION = re.compile(r"^(?!for\b|while\b).*\bfor\b.+\bin\b|^for\b.+\bin\b[^:]*$")


def _per_step(blocks: Sequence[Block], steps: int) -> int:
    """Gives the bytes that each step adds to these blocks.

    That is zero unless most steps have added to them, up to the last ones. A buffer of the latest few does not grow.
    """
    first = blocks[0].steps
    last = blocks[-1].steps
    has_enough_steps = len({block.steps for block in blocks}) >= _LEAST_STEPS
    spans_most_steps = (last - first + 1) * 2 > steps
    reaches_last_steps = last * 3 >= steps * 2
    if not (has_enough_steps and spans_most_steps and reaches_last_steps):
        return 0
    return sum(block.size for block in blocks if block.steps > first) // (last - first)


def repeats(sizes: Counter[Origin], counts: Counter[Origin], module_of: ModuleOf) -> int:
    """Says how often the code that made most of these allocations has run. In a model, each layer runs it anyway."""
    large = [origin for origin, size in sizes.items() if size * len(sizes) * 2 >= sizes.total()]
    run_counts = []
    for origin in large:
        module = module_of(origin)
        instances = module.instances if module else 1
        run_counts.append(counts[origin] // instances)
    return min(run_counts, default=0)


def _per_repeat(blocks: Sequence[Block], module_of: ModuleOf) -> int:
    sizes = Counter[Origin]()
    for block in blocks:
        sizes[block.origin] += block.size
    counts = Counter(block.origin for block in blocks)
    # One line can make several arrays each time. Those of one size then say how often it ran.
    for (origin, _), alike in Counter((block.origin, block.size) for block in blocks).items():
        if alike >= _LEAST_REPEATS:
            counts[origin] = min(counts[origin], alike)
    count = repeats(sizes, counts, module_of)
    return sizes.total() // count if count >= _LEAST_REPEATS else 0


def _is_built_at_once(origin: Origin) -> bool:
    """Says whether a comprehension made it. What that builds has its final size, however many parts it has."""
    return origin.line is not None and bool(_COMPREHENSION.search(origin.line.source))


def _place(blocks: Sequence[Block]) -> str:
    line = max(blocks, key=attrgetter("size")).origin.line
    return line.place if line else ""


def accumulations(
    replay: Replay, ownership: Ownership, room: int | None, module_of: ModuleOf
) -> Iterator[Accumulation]:
    """Lists what piles up fastest. `room` is how much higher the peak could have been."""
    has_steps = replay.steps >= _LEAST_STEPS
    groups: dict[tuple[str, str], list[Block]] = defaultdict(list)
    for block, label in sorted(replay.kept, key=lambda kept: kept[0].number):
        if _is_built_at_once(block.origin) and not has_steps:
            continue
        if has_steps or (label.holder and label.role in (PeakRole.VARIABLES, PeakRole.ACTIVATIONS)):
            place = "" if label.holder else _place([block])
            groups[label.holder, place].append(block)
    rates = Counter(
        {
            key: _per_step(blocks, replay.steps) if has_steps else _per_repeat(blocks, module_of)
            for key, blocks in groups.items()
        }
    )
    for (holder, place), rate in rates.most_common(_MOST):
        if rate >= _WORTH_TELLING:
            blocks = groups[holder, place]
            path = ""
            if holder:
                path = container_of(ownership, blocks[0].allocation, blocks[-1].allocation) or holder
            steps_left = None if room is None else max(0, room) // rates.total()
            yield Accumulation(path, _place(blocks), rate, steps_left, has_steps)
