"""Adds the highest sample of a replay up by role, module and line, and says what would lower it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gpumagic._diagnosis.timeline import at_peak
from gpumagic._libraries.tracing import ModuleName
from gpumagic._profile.breakdown.growth import repeats
from gpumagic._profile.breakdown.origins import Line, ModuleOf, Origin
from gpumagic._profile.breakdown.replay import Label, Replay, Sample
from gpumagic._records.facts import Allocation
from gpumagic._records.kinds import PeakRole, Phase
from gpumagic._records.ledger import MOST_ITEMS, Item
from gpumagic._records.messages import Message
from gpumagic._records.report import Accumulation, Breakdown, PeakLine, PeakPart, Series, Share
from gpumagic._wording import report_notes

_MOST_SHARES = 20
_PER_PASS = (PeakRole.ACTIVATIONS, PeakRole.TEMPORARIES)
_WORTH_ADVICE = 2**24
_SEVERAL = 3
_SPIKE = 0.2  # of the peak


def summarise(replay: Replay, module_of: ModuleOf, growth: Sequence[Accumulation]) -> Breakdown:
    peak = replay.highest
    sizes = {label: size for label, size in peak.sizes.items() if size > 0}
    modules: Counter[ModuleName] = Counter()
    for label, size in sizes.items():
        module = module_of(label.origin) if label.origin else None
        if module:
            modules[module] += size
    piled = _piled_up(peak, module_of)
    phase, step = _moment(peak, 0 if piled and peak.phase is Phase.FORWARD else replay.steps)
    return Breakdown(
        peak.level,
        tuple(sorted(_parts(sizes, module_of), key=lambda part: -part.size_bytes)),
        phase,
        step,
        replay.steps,
        peak.origin.line.place if peak.origin and peak.origin.line else "",
        _shares(modules),
        _lines(sizes),
        _timeline(replay.samples),
        tuple(growth),
        tuple(_spike(replay)),
        tuple(_step_of(sample, replay.steps) for sample in replay.samples),
    )


def with_size(breakdown: Breakdown, size: int, compiled: str) -> Breakdown:
    """Raises a breakdown to a peak that the pools' own counters put higher, and counts the rest as unnamed.

    PyTorch's history leaves out how blocks are rounded up. If the rest is the temporaries of a `compiled` function,
    it is named so.
    """
    rest = size - breakdown.size_bytes
    if rest <= 0:
        return breakdown
    parts = {part.role: part for part in breakdown.parts}
    role = PeakRole.TEMPORARIES if compiled else PeakRole.UNNAMED
    part = parts.get(role, PeakPart(role, 0, ()))
    shares = (Share(f"the compiled function {compiled}", rest), *part.shares) if compiled else part.shares
    parts[role] = PeakPart(role, part.size_bytes + rest, shares)
    timeline = {series.role: series.sizes_bytes for series in breakdown.timeline}
    totals = list(map(sum, zip(*timeline.values(), strict=True)))
    sizes = list(timeline.get(role, [0] * len(totals)))
    if totals:
        sizes[totals.index(max(totals))] += rest
        timeline[role] = tuple(sizes)
    return replace(
        breakdown,
        size_bytes=size,
        parts=tuple(sorted(parts.values(), key=lambda part: -part.size_bytes)),
        timeline=tuple(Series(known, timeline[known]) for known in PeakRole if known in timeline),
    )


def _timeline(samples: Sequence[Sample]) -> tuple[Series, ...]:
    totals = [_by_role(sample.sizes) for sample in samples]
    timeline = []
    for role in PeakRole:
        sizes = tuple(by_role[role] for by_role in totals)
        if any(sizes):
            timeline.append(Series(role, sizes))
    return tuple(timeline)


def _piled_up(peak: Sample, module_of: ModuleOf) -> int:
    """Gives the bytes that several forward passes made and no backward pass used, if that is much of the peak."""
    sizes = Counter[Origin]()
    counts = Counter[Origin]()
    for label, size in peak.sizes.items():
        is_unused = label.role is PeakRole.ACTIVATIONS and not label.was_used
        # All of a compiled model's allocations have one origin, so their number is not that of its passes.
        if is_unused and label.origin and not label.origin.purpose.is_compiled:
            sizes[label.origin] += size
            counts[label.origin] += peak.counts[label]
    is_much = sizes.total() >= max(_WORTH_ADVICE, peak.level // 4)
    return sizes.total() if is_much and repeats(sizes, counts, module_of) >= _SEVERAL else 0


def _step_of(sample: Sample, steps: int) -> int:
    """Gives the step that a sample lies in, or 0. A step is counted when its backward pass begins."""
    if sample.phase is Phase.FORWARD:
        return sample.steps + 1 if sample.steps < steps else 0
    return sample.steps


def _moment(peak: Sample, steps: int) -> tuple[Phase, int | None]:
    # A loss is often computed outside any module, between the forward pass and the backward pass.
    if peak.phase is Phase.FORWARD and peak.steps < steps:
        return Phase.FORWARD, peak.steps + 1
    phase = peak.origin.purpose.phase if peak.origin else Phase.NONE
    if peak.steps and phase in (Phase.BACKWARD, Phase.OPTIMISER):
        return phase, peak.steps
    return phase, None


def _by_role(sizes: Mapping[Label, int]) -> Counter[PeakRole]:
    totals: Counter[PeakRole] = Counter()
    for label, size in sizes.items():
        totals[label.role] += size
    return totals


def _shares(sizes: Counter[ModuleName]) -> tuple[Share, ...]:
    # Where some lines run in only a few of the layers, one name stands for different numbers of them.
    totals = Counter[str]()
    counts = Counter[str]()
    for (name, count), size in sizes.items():
        totals[name] += size
        counts[name] = max(counts[name], count)
    return tuple(Share(name, size, counts[name]) for name, size in totals.most_common(_MOST_SHARES))


def _parts(sizes: Mapping[Label, int], module_of: ModuleOf) -> Iterator[PeakPart]:
    shares: dict[PeakRole, Counter[ModuleName]] = defaultdict(Counter)
    for (role, origin, holder, *_), size in sizes.items():
        module = module_of(origin) if origin and role is PeakRole.ACTIVATIONS else None
        line = origin.line if origin and role in _PER_PASS else None
        if module:
            shares[role][module] += size
        elif holder:
            shares[role][ModuleName(holder, 1)] += size
        elif line:
            shares[role][ModuleName(line.place, 1)] += size
    return (PeakPart(role, size, _shares(shares[role])) for role, size in _by_role(sizes).items())


def _lines(sizes: Mapping[Label, int]) -> tuple[PeakLine, ...]:
    totals: Counter[Line] = Counter()
    inside: dict[Line, Counter[Line]] = defaultdict(Counter)
    for label, size in sizes.items():
        origin = label.origin
        if origin and origin.line:
            totals[origin.line] += size
            if origin.library_line:
                inside[origin.line][origin.library_line] += size
    lines = []
    for line, size in totals.most_common(_MOST_SHARES):
        largest = inside[line].most_common(_MOST_SHARES)
        inner_lines = tuple(PeakLine(inner.place, inner.source, part) for inner, part in largest)
        lines.append(PeakLine(line.place, line.source, size, inner_lines, line.called_from))
    return tuple(lines)


def _spike(replay: Replay) -> Iterator[Message]:
    """Says so if one step's peak stands far above those of the others."""
    peaks = Counter[int]()
    for sample in replay.samples:
        step = _step_of(sample, replay.steps)
        peaks[step] = max(peaks[step], sample.level)
    del peaks[0]
    if len(peaks) >= _SEVERAL:
        (step, highest), (_, second) = peaks.most_common(2)
        if highest - second >= max(_WORTH_ADVICE, highest * _SPIKE):
            yield report_notes.one_step_stands_out(step=step, others=second)


def arrays_at_peak(allocations: Sequence[Allocation]) -> tuple[Item, ...]:
    """Lists the largest things at the peak whose type and shape are known."""
    sizes = Counter[tuple[str, str]]()
    counts = Counter[tuple[str, str]]()
    for allocation in at_peak(allocations):
        if allocation.array and allocation.role is not PeakRole.WEIGHTS:
            is_named = allocation.role is PeakRole.VARIABLES and allocation.holder
            key = allocation.holder if is_named else allocation.role, str(allocation.array)
            sizes[key] += allocation.size
            counts[key] += 1
    return tuple(
        Item(name, size, f"{counts[name, array]:,} × {array}" if counts[name, array] > 1 else array)
        for (name, array), size in sizes.most_common(MOST_ITEMS)
    )
