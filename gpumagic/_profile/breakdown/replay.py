"""Replays one GPU's allocations in bounded memory.

An allocation's role is known only when it is freed: what the backward pass makes is a gradient if it outlives that
pass. So a sample notes only its moment, and each allocation is added to the samples that it lived through as it goes.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from gpumagic._profile.breakdown.holders import Held
from gpumagic._profile.breakdown.origins import Line, Origin, Origins
from gpumagic._records.breakdown import PeakRole, Phase
from gpumagic._snapshot.allocations import AllocationId, id_of

_MOST_SAMPLES = 96
_A_COLLECTION = 3


class Label(NamedTuple):
    """All that a report says about an allocation."""

    role: PeakRole
    origin: Origin | None  # None if it was made before the cell
    holder: str = ""
    is_saved: bool = False  # a variable still keeps it for a backward pass, after the cell
    was_used: bool = False  # a backward pass freed it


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
    sizes: dict[Label, int] = field(default_factory=lambda: defaultdict(int))
    counts: dict[Label, int] = field(default_factory=lambda: defaultdict(int))


def _role_of(made: Origin, freed_in: Phase) -> PeakRole:
    purpose = made.purpose
    if purpose.is_recomputed or purpose.phase is Phase.FORWARD:
        return PeakRole.ACTIVATIONS
    if purpose.phase is Phase.NONE:
        if purpose.is_for_weights:
            return PeakRole.WEIGHTS
        return PeakRole.ACTIVATIONS if freed_in is Phase.BACKWARD else PeakRole.TEMPORARIES
    if freed_in is purpose.phase:
        return PeakRole.TEMPORARIES
    return PeakRole.GRADIENTS if purpose.phase is Phase.BACKWARD else PeakRole.OPTIMISER_STATE


class Replay:
    """The allocations that are alive, and samples of the past. The samples are whole only after `close`."""

    def __init__(self, origins: Origins, level: int, held: Mapping[AllocationId, Held]) -> None:
        self._origins, self._older, self.level = origins, dict(held), level
        self._unlisted = level - sum(one.size for one in held.values())
        self._alive: dict[AllocationId, Block] = {}
        self._phase = Phase.NONE
        self._latest: Origin | None = None
        self._backward_line: tuple[Line | None, Line | None] | None = None
        self.steps = self.count = 0
        self.samples = [Sample(0, level, None, Phase.NONE, 0)]
        self._width = 1
        self.has_recomputed = False
        self.kept: list[tuple[Block, Label]] = []  # what earlier steps made and the last one still had

    def allocate(self, address: int, size: int, origin: Origin) -> None:
        if origin.purpose.phase:
            origin = self._follow_phase(origin)
        if (allocation := id_of(address)) in self._alive or allocation in self._older:
            self.free(address, 0, Phase.NONE)  # it was freed on a thread that the tracer does not see
        self.count += 1
        self.level += size
        self._alive[allocation] = Block(allocation, self.count, size, origin, self.steps)
        samples, is_new_run = self.samples, not self.count % self._width
        if is_new_run and len(samples) == _MOST_SAMPLES:
            samples[:] = map(partial(max, key=attrgetter("level")), samples[::2], samples[1::2])
            self._width *= 2
        if is_new_run or self.level > samples[-1].level:
            if not is_new_run:
                samples.pop()
            samples.append(Sample(self.count, self.level, origin, self._phase, self.steps))

    def _follow_phase(self, origin: Origin) -> Origin:
        """An allocation in no phase ends none, since a thread that loads data makes them at any time."""
        purpose, is_repeated = origin.purpose, origin is self._latest
        is_new = purpose.phase is not self._phase or (purpose.starts_backward and not is_repeated)
        self._phase, self._latest = purpose.phase, origin
        if purpose.phase is not Phase.BACKWARD:
            return origin
        self.has_recomputed |= purpose.is_recomputed
        if is_new:
            self.steps, self.kept = self.steps + 1, []
            self._backward_line = (origin.line, origin.library_line) if purpose.starts_backward else None
        # Autograd's thread has no stack of the caller's.
        if origin.line is None and self._backward_line:
            line, library_line = self._backward_line
            return self._origins.with_meaning(purpose, line, origin.library_line or library_line, origin.stack)
        return origin

    def free(self, address: int, size: int, phase: Phase) -> None:
        if block := self._alive.pop(allocation := id_of(address), None):
            self.level -= block.size
            is_kept = block.steps < self.steps - 1
            if is_kept or block.number <= self.samples[-1].number:
                label = Label(_role_of(block.origin, phase), block.origin, was_used=phase is Phase.BACKWARD)
                self._add(block.number, block.size, label)
                if is_kept:
                    self.kept.append((block, label))
            return
        if not (held := self._older.pop(allocation, None)):
            held = Held(min(size, max(0, self._unlisted)), PeakRole.UNNAMED)
            self._unlisted -= held.size
        self.level -= held.size
        self._add(0, held.size, Label(held.role, None, held.holder))

    def _add(self, number: int, size: int, label: Label) -> None:
        for sample in reversed(self.samples):
            if sample.number < number:
                break
            sample.sizes[label] += size
            sample.counts[label] += 1

    def close(self, held: Mapping[AllocationId, Held]) -> None:
        """`held` is what the last snapshot knows about the allocations that are still alive."""
        older: dict[Label, int] = defaultdict(int, {Label(PeakRole.UNNAMED, None): self._unlisted})
        for before in self._older.values():
            older[Label(before.role, None, before.holder)] += before.size
        for label, size in older.items():
            self._add(0, size, label)
        alike: dict[tuple[Origin, Held | None], list[Block]] = defaultdict(list)
        for allocation, block in self._alive.items():
            alike[block.origin, (after := held.get(allocation)) and after._replace(size=0)].append(block)
        for (origin, after), blocks in alike.items():
            label = _label_of_survivors(origin, after, len(blocks))
            for block in blocks:
                self._add(block.number, block.size, label)
                self.kept.append((block, label))


def _label_of_survivors(origin: Origin, held: Held | None, count: int) -> Label:
    if held is None or (held.is_leftover and held.role in (PeakRole.VARIABLES, PeakRole.UNNAMED)):
        # With no sign that it is a gradient or state, it is what an error kept from being freed.
        return Label(_role_of(origin, origin.purpose.phase), origin)
    # A model's output is an activation, until outputs are collected.
    is_output = held.role is PeakRole.VARIABLES and origin.purpose.phase is Phase.FORWARD and count < _A_COLLECTION
    role = PeakRole.ACTIVATIONS if is_output else held.role
    if held.is_leftover:
        return Label(role, origin)
    return Label(role, origin, held.holder, is_saved=held.role is PeakRole.ACTIVATIONS)
