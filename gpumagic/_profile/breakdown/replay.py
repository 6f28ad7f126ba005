"""Replays one GPU's allocations in bounded memory.

An allocation's role is known only when it is freed: what the backward pass makes is a gradient if it outlives that
pass. So a sample notes only its moment, and each allocation is added to the samples that it lived through as it goes.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate, takewhile
from operator import attrgetter
from typing import NamedTuple

from gpumagic._libraries.tracing import Event, Purpose
from gpumagic._profile.breakdown.origins import Line, Origin, Origins
from gpumagic._records.facts import ArrayInfo, Use
from gpumagic._records.kinds import PeakRole, Phase
from gpumagic._snapshot.allocations import AllocationId, address_of, id_of
from gpumagic._snapshot.holder_rows import path_in
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.roles import Held

_MOST_SAMPLES = 96
_MOST_LABELS = 4096
_A_COLLECTION = 3
# A diagnosis gets the allocations this near the peak, which cover a step or more of most models.
_AROUND_THE_PEAK = 4_000
_MOST_ALIVE = 100_000


def container_of(ownership: Ownership, first: AllocationId, last: AllocationId) -> str:
    """Gives the path to the list or dict that has both of these allocations. It is empty if they have no owner."""
    paths = []
    for allocation in (first, last):
        holding = ownership.owners.get(allocation)
        if holding:
            path = path_in(ownership, holding, holding.first_spans[allocation].array)
            paths.append(path.split("["))
    shared_steps = takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False))
    return "[".join(steps[0] for steps in shared_steps)


class Label(NamedTuple):
    """All that a report says about an allocation."""

    role: PeakRole
    origin: Origin | None  # None if it was made before the cell
    holder: str = ""
    is_saved: bool = False  # a variable still keeps it for a backward pass, after the cell
    was_used: bool = False  # a backward pass freed it
    use: Use = Use.NONE
    array: ArrayInfo | None = None


class Lifetime(NamedTuple):
    """An allocation, with the numbers of the first and the last allocation that it was alive for."""

    first: int
    last: int
    size: int
    label: Label
    address: int = 0
    steps: int = 0


class Block(NamedTuple):
    """An allocation that the cell made."""

    allocation: AllocationId
    number: int
    size: int
    origin: Origin
    steps: int  # how many backward passes had begun


@dataclass(slots=True)
class Sample:
    """The highest moment of a run of allocations."""

    number: int
    level: int
    origin: Origin | None
    phase: Phase  # the latest that had begun
    steps: int
    sizes: dict[Label, int] = field(default_factory=partial(defaultdict, int))
    counts: dict[Label, int] = field(default_factory=partial(defaultdict, int))


_Alive = tuple[int, int, Origin, int]  # the rest of a `Block`. Making one takes longer than all else that it needs
_Freed = tuple[int, _Alive, int, Phase]  # with its address, the last allocation before it was freed, and the phase then


def _role_of(made: Origin, freed_in: Phase) -> PeakRole:
    purpose = made.purpose
    if purpose.is_for_cache:
        return PeakRole.KV_CACHE
    if purpose.is_recomputed or purpose.phase is Phase.FORWARD:
        return PeakRole.ACTIVATIONS
    if purpose.phase is Phase.NONE:
        if purpose.is_for_weights:
            return PeakRole.WEIGHTS
        return PeakRole.ACTIVATIONS if freed_in is Phase.BACKWARD else PeakRole.TEMPORARIES
    if freed_in is purpose.phase:
        return PeakRole.TEMPORARIES
    return PeakRole.GRADIENTS if purpose.phase is Phase.BACKWARD else PeakRole.OPTIMISER_STATE


def _label_of_freed(origin: Origin, phase: Phase, is_brief: bool) -> Label:
    """Labels an allocation that was freed in this phase. One that `is_brief` went before any other was made."""
    if is_brief and origin.purpose.may_be_workspace:
        return Label(PeakRole.WORKSPACES, origin, "cuDNN", use=Use.CONVOLUTION)
    return Label(_role_of(origin, phase), origin, was_used=phase is Phase.BACKWARD)


def _label_of_older(held: Held) -> Label:
    return Label(held.role, None, held.holder, use=held.use, array=held.array)


def _in_training(label: Label) -> Label:
    """Takes a KV cache for activations. In a training step, the backward pass keeps the same tensors."""
    return label._replace(role=PeakRole.ACTIVATIONS, was_used=True) if label.role is PeakRole.KV_CACHE else label


class Replay:
    """The allocations that are alive, and samples of the past. The samples are whole only after `close`."""

    def __init__(self, origins: Origins, level: int, held: Mapping[AllocationId, Held]) -> None:
        self._origins = origins
        self.level = level
        self._older = {address_of(allocation): older for allocation, older in held.items()}
        self._unlisted = level - sum(older.size for older in held.values())
        self._alive: dict[int, _Alive] = {}  # by address
        self._freed: deque[_Freed] = deque(maxlen=3 * _AROUND_THE_PEAK)
        self._freed_older: list[Lifetime] = []
        # What had been freed and what was alive a little after a peak, with that peak's number.
        self._near_peak: tuple[int, list[_Freed], dict[int, _Alive]] | None = None
        self.lifetimes: list[Lifetime] = []  # of the allocations around the highest sample, after `close`
        self._label_of_freed = lru_cache(_MOST_LABELS)(_label_of_freed)
        self._phase = Phase.NONE
        self._latest = self._latest_with_line = Origin(Purpose())  # what `_follow_phase` last took and gave
        self._backward_line: tuple[Line | None, Line | None] | None = None
        self.steps = self.count = 0
        self.samples = [Sample(0, level, None, Phase.NONE, 0)]
        self._width = 1
        self.has_recomputed = False
        self.kept: list[tuple[Block, Label]] = []  # what earlier steps made and the last one still had

    @property
    def highest(self) -> Sample:
        return max(self.samples, key=attrgetter("level"))

    def feed(self, events: Sequence[Event[Origin]]) -> None:
        """Replays more events, and keeps the allocations around the peak before they are forgotten."""
        for start in range(0, len(events), _AROUND_THE_PEAK):
            self._replay(events[start : start + _AROUND_THE_PEAK])
            number = self.highest.number
            is_kept = self._near_peak is not None and self._near_peak[0] == number
            if self.count - number >= _AROUND_THE_PEAK and not is_kept and len(self._alive) <= _MOST_ALIVE:
                self._near_peak = number, list(self._freed), dict(self._alive)

    def _replay(self, events: Iterable[Event[Origin]]) -> None:
        """Replays some events.

        This loop runs for every event, so it calls nothing for an allocation that no sample has seen.
        """
        alive = self._alive
        older = self._older
        latest = self.samples[-1]
        backward = Phase.BACKWARD
        note_freed = self._freed.append
        ended: list[Lifetime] = []
        for _, address, delta, origin in events:
            if delta < 0:
                block = alive.get(address)
                if block and block[0] > latest.number and block[3] >= self.steps - 1:
                    del alive[address]
                    self.level -= block[1]
                    note_freed((address, block, self.count, origin.purpose.phase))
                else:
                    ended.append(self._free(address, -delta, origin.purpose.phase))
                continue
            if origin is self._latest:
                origin = self._latest_with_line
            else:
                phase = origin.purpose.phase
                if phase and (phase is not self._phase or phase is backward):
                    origin = self._follow_phase(origin)
                    self._latest_with_line = origin
            if address in alive or address in older:
                ended.append(self._free(address, 0, Phase.NONE))  # on a thread that the tracer does not see
            self.count += 1
            self.level += delta
            alive[address] = self.count, delta, origin, self.steps
            if not self.count % self._width:
                latest = self._start_sample(origin)
            elif self.level > latest.level:
                latest = Sample(self.count, self.level, origin, self._phase, self.steps)
                self.samples[-1] = latest
        self._add(ended)

    def _start_sample(self, origin: Origin) -> Sample:
        samples = self.samples
        if len(samples) == _MOST_SAMPLES:
            higher_of = partial(max, key=attrgetter("level"))
            samples[:] = map(higher_of, samples[::2], samples[1::2])
            self._width *= 2
        samples.append(Sample(self.count, self.level, origin, self._phase, self.steps))
        return samples[-1]

    def _follow_phase(self, origin: Origin) -> Origin:
        """Notes the phase of an allocation, and gives its origin, with the backward pass's line if it has none.

        An allocation in no phase ends none, since a thread that loads data makes them at any time.
        """
        purpose = origin.purpose
        is_new = purpose.phase is not self._phase or purpose.starts_backward
        self._phase = purpose.phase
        self._latest = origin
        if purpose.phase is not Phase.BACKWARD:
            return origin
        self.has_recomputed |= purpose.is_recomputed
        if is_new:
            self.steps += 1
            self.kept = []
            self._backward_line = (origin.line, origin.library_line) if purpose.starts_backward else None
        # Autograd's thread has no stack of the caller's.
        if origin.line is None and self._backward_line:
            line, library_line = self._backward_line
            return self._origins.with_meaning(purpose, line, origin.library_line or library_line, origin.stack)
        return origin

    def _free(self, address: int, size: int, phase: Phase) -> Lifetime:
        block = self._alive.pop(address, None)
        if block:
            number, size, origin, steps = block
            self.level -= size
            label = self._label_of_freed(origin, phase, number == self.count)
            self._freed.append((address, block, self.count, phase))
            if steps < self.steps - 1:
                self.kept.append((Block(id_of(address), *block), label))
            return Lifetime(number, self.count, size, label)
        held = self._older.pop(address, None)
        if not held:
            held = Held(min(size, max(0, self._unlisted)), PeakRole.UNNAMED)
            self._unlisted -= held.size
        self.level -= held.size
        self._freed_older.append(Lifetime(0, self.count, held.size, _label_of_older(held)))
        return self._freed_older[-1]

    def _add(self, lifetimes: Iterable[Lifetime]) -> None:
        numbers = [sample.number for sample in self.samples]
        for first, last, size, label, _, _ in lifetimes:
            for sample in self.samples[bisect_left(numbers, first) : bisect_right(numbers, last)]:
                sample.sizes[label] += size
                sample.counts[label] += 1

    def close(self, held: Mapping[AllocationId, Held]) -> None:
        """Adds the allocations that are still alive to the samples. `held` is what the last snapshot knows of them."""
        older: dict[Label, int] = defaultdict(int, {Label(PeakRole.UNNAMED, None): self._unlisted})
        for before in self._older.values():
            older[_label_of_older(before)] += before.size
        lasting = [Lifetime(0, self.count, size, label) for label, size in older.items()]
        self._add(lasting)
        labels: dict[int, Label] = {}  # of those that are still alive, by their numbers
        alike: dict[tuple[Origin, Held | None], list[Block]] = defaultdict(list)
        numbers = [sample.number for sample in self.samples]
        extra_by_sample = [0] * (len(numbers) + 1)
        for address, rest in self._alive.items():
            block = Block(id_of(address), *rest)
            after = held.get(block.allocation)
            if after:
                # A block can be larger than its event says. The ledger has its true size, and one report shows both.
                size = max(block.size, after.size)
                extra_by_sample[bisect_left(numbers, block.number)] += size - block.size
                block = block._replace(size=size)
                after = after._replace(size=0, array=None)
            alike[block.origin, after].append(block)
        for sample, extra in zip(self.samples, accumulate(extra_by_sample), strict=False):
            sample.level += extra
        self.level += sum(extra_by_sample)
        for (origin, after), blocks in alike.items():
            label = _label_of_survivors(origin, after, len(blocks))
            self._add(Lifetime(block.number, self.count, block.size, label) for block in blocks)
            self.kept += ((block, label) for block in blocks)
            for block in blocks:
                seen = held.get(block.allocation)
                labels[block.number] = label._replace(array=seen.array) if seen and seen.array else label
        self.lifetimes = [*lasting, *self._freed_older, *self._lifetimes_near_peak(labels)]
        if self.steps:
            self._take_cache_for_activations()

    def _lifetimes_near_peak(self, labels: Mapping[int, Label]) -> Iterator[Lifetime]:
        """Gives the allocations that were alive near the peak, cut to that stretch. The smallest are left out."""
        peak = self.highest
        freed, alive = list(self._freed), self._alive
        if self._near_peak and self._near_peak[0] == peak.number:
            _, freed, alive = self._near_peak
        # The steps before and after the peak's are enough, and a diagnosis takes time for each allocation.
        blocks = [*(block for _, block, _, _ in freed), *alive.values()]
        near = [number for number, _, _, steps in blocks if abs(steps - peak.steps) <= 1]
        start = max(peak.number - _AROUND_THE_PEAK, min(near, default=0))
        end = min(peak.number + _AROUND_THE_PEAK, max(near, default=self.count))
        least_size = peak.level // _MOST_ALIVE
        for address, (number, size, origin, steps), last, phase in freed:
            if number <= end and last >= start and size > least_size:
                label = self._label_of_freed(origin, phase, number == last)
                yield Lifetime(number, last, size, label, address, steps)
        for address, (number, size, origin, steps) in alive.items():
            if number <= end and size > least_size:
                label = labels.get(number) or self._label_of_freed(origin, Phase.NONE, False)
                yield Lifetime(number, self.count, size, label, address, steps)

    def _take_cache_for_activations(self) -> None:
        self.lifetimes = [lifetime._replace(label=_in_training(lifetime.label)) for lifetime in self.lifetimes]
        for sample in self.samples:
            for label in [label for label in sample.sizes if label.role is PeakRole.KV_CACHE]:
                sample.sizes[_in_training(label)] += sample.sizes.pop(label)
                sample.counts[_in_training(label)] += sample.counts.pop(label)


def _label_of_survivors(origin: Origin, held: Held | None, count: int) -> Label:
    if held is None or (held.is_accidental and held.role in (PeakRole.VARIABLES, PeakRole.UNNAMED)):
        # With no sign that it is a gradient or state, it is what an error kept from being freed.
        return Label(_role_of(origin, origin.purpose.phase), origin)
    if origin.purpose.is_for_cache:
        return Label(PeakRole.KV_CACHE, origin, "" if held.is_accidental else held.holder)
    # A model's output is an activation, until outputs are collected.
    is_output = held.role is PeakRole.VARIABLES and origin.purpose.phase is Phase.FORWARD and count < _A_COLLECTION
    role = PeakRole.ACTIVATIONS if is_output else held.role
    if held.is_accidental:
        return Label(role, origin)
    return Label(role, origin, held.holder, is_saved=held.role is PeakRole.ACTIVATIONS)
