"""Turns the allocations around a traced peak into the facts for a diagnosis."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from gpumagic._diagnosis.timeline import peak_of
from gpumagic._libraries.describing import SavedArray, SavedGraph
from gpumagic._libraries.tracing import Stack
from gpumagic._profile.breakdown.origins import ModuleOf, Origin
from gpumagic._profile.breakdown.replay import Lifetime
from gpumagic._profile.breakdown.without_graph import last_readers
from gpumagic._records.facts import Allocation, ArrayInfo, Blocks, Facts, Loop, Use
from gpumagic._records.kinds import PeakRole, Phase
from gpumagic._records.report import Accumulation
from gpumagic._snapshot.training import Setup

_BLOCK = 512
_SMALL = 50  # an allocation is small beside one that is so many times as large
_PER_PASS = (PeakRole.ACTIVATIONS, PeakRole.TEMPORARIES)


@dataclass
class Traced:
    """What was learnt of one GPU's allocations beside their lifetimes."""

    peak_bytes: int
    graph: SavedGraph
    arrays: Mapping[tuple[int, int], ArrayInfo]  # by address and size
    has_made_nodes: bool
    has_recomputed: bool
    steps: int


def _rounded(size: int) -> int:
    return size + -size % _BLOCK


def _is_forward(lifetime: Lifetime) -> bool:
    origin = lifetime.label.origin
    return origin is not None and origin.purpose.phase is Phase.FORWARD


class _Timeline:
    """The allocations, in the order in which they were made, as each step learns more of them."""

    def __init__(self, lifetimes: Sequence[Lifetime], traced: Traced) -> None:
        self._lifetimes = sorted(lifetimes, key=lambda lifetime: lifetime.first)
        self._traced = traced
        sizes = Counter((size, array) for (_, size), array in traced.arrays.items())
        counts = Counter(size for size, _ in sizes)
        self._by_size = {size: array for size, array in sizes if counts[size] == 1}
        self.allocations = list(map(self._allocation, self._lifetimes))

    def _allocation(self, lifetime: Lifetime) -> Allocation:
        first, last, size, label, address, _ = lifetime
        purpose = label.origin.purpose if label.origin else None
        use = label.use
        if purpose and purpose.is_for_all_weights and label.role is PeakRole.TEMPORARIES:
            use = Use.ALL_WEIGHTS
        elif purpose and use is not Use.CONVOLUTION:
            # What the work makes is no leftover, and cannot be offloaded beforehand.
            use = Use.NONE
        array = (
            label.array or self._traced.arrays.get((address, size)) or (self._by_size.get(size) if purpose else None)
        )
        is_for_backward = label.was_used and label.role is PeakRole.ACTIVATIONS
        return Allocation(
            first, last, size, label.role, use, label.holder, array, bool(purpose), is_for_backward=is_for_backward
        )

    def _set(self, index: int, **fields: object) -> None:
        self.allocations[index] = self.allocations[index]._replace(**fields)  # type: ignore[arg-type]

    def add_saved(self, untrained: str) -> None:
        """Matches the graph that was read with the largest pass, and every other pass with that one."""
        passes: dict[int, list[int]] = defaultdict(list)
        for index, allocation in enumerate(self.allocations):
            if allocation.is_for_backward and allocation.is_new:
                passes[self._lifetimes[index].steps].append(index)
        largest = max(passes.values(), key=lambda indices: sum(self.allocations[i].size for i in indices), default=[])
        by_size: dict[int, list[SavedArray]] = defaultdict(list)
        for saved in reversed(list(self._traced.graph.arrays.values())):
            by_size[_rounded(saved.size)].append(saved)
        known: dict[tuple[Origin | None, int | None], SavedArray] = {}
        for index in largest:
            _, _, size, label, address, _ = self._lifetimes[index]
            at_address = self._traced.graph.arrays.get(address)
            candidates = by_size[size]
            if candidates:
                saved = at_address if at_address and at_address in candidates else candidates[-1]
                candidates.remove(saved)
                known.setdefault((label.origin, size), saved)
                known.setdefault((label.origin, None), saved)
        for index in (index for indices in passes.values() for index in indices):
            origin = self._lifetimes[index].label.origin
            exact = known.get((origin, self.allocations[index].size))
            alike = exact or known.get((origin, None))
            if alike:
                self._set(index, use=alike.use, autocast_share=alike.autocast_share, array=exact and exact.array)
            if alike and alike.is_needless and untrained:
                self._set(index, is_needless=True, holder=untrained)

    def add_copies(self) -> None:
        """Takes the temporaries with as many elements as the scores or the logits for their copies and gradients."""
        uses: dict[int, Use] = {}
        widths = {
            saved.array.item_bytes for saved in self._traced.graph.arrays.values() if "float" in saved.array.dtype
        }
        for allocation in self.allocations:
            if allocation.array and allocation.use in (Use.SCORES, Use.LOGITS):
                count = allocation.array.size_bytes // allocation.array.item_bytes
                uses |= {_rounded(count * item_bytes): allocation.use for item_bytes in widths}
        for index, allocation in enumerate(self.allocations):
            use = uses.get(allocation.size)
            is_unknown = allocation.is_new and allocation.role in _PER_PASS and allocation.autocast_share is None
            is_in_place = (
                allocation.layer is None if use is Use.LOGITS else not self._is_forward_outside_attention(index)
            )
            if use and is_unknown and is_in_place and allocation.use is Use.NONE:
                self._set(index, use=use)

    def _is_forward_outside_attention(self, index: int) -> bool:
        origin = self._lifetimes[index].label.origin
        return origin is not None and origin.purpose.phase is Phase.FORWARD and not origin.purpose.is_attention

    def add_uses_without_graph(self, vocabulary: int) -> None:
        """Finds the scores and the logits by where they are made, for a pass whose graph was not read."""
        origins = [lifetime.label.origin for lifetime in self._lifetimes]
        purposes = [(index, origin.purpose) for index, origin in enumerate(origins) if origin]
        in_attention = [index for index, purpose in purposes if purpose.is_attention]
        sizes = {
            self.allocations[index].size for index, purpose in purposes if purpose.is_attention and purpose.is_softmax
        }
        sizes |= {size // 2 for size in sizes}
        for index in in_attention:
            if self.allocations[index].size in sizes:
                self._set(index, use=Use.SCORES)
        forward = [index for index, purpose in purposes if purpose.phase is Phase.FORWARD]
        largest = max((self.allocations[index].size for index in forward), default=0)
        for index in forward if vocabulary else ():
            allocation = self.allocations[index]
            is_large = allocation.size * 2 >= largest and allocation.size % (vocabulary * 2) < _BLOCK
            if is_large and allocation.layer is None and allocation.use is Use.NONE:
                self._set(index, use=Use.LOGITS)

    def add_layers(
        self, name: str, blocks: Blocks, module_of: ModuleOf, line_of: Callable[[Stack], int | None] | None
    ) -> None:
        """Numbers the calls of the repeated blocks, and marks the output of each."""
        prefixes = tuple(re.sub(r"\[(\d+)\]", r".\1", f"{name}{path}.") for path in blocks.paths)
        lines: dict[Origin, int | None] = {}
        for origin in {lifetime.label.origin for lifetime in filter(_is_forward, self._lifetimes)}:
            assert origin
            module = module_of(origin)
            is_inside = module is not None and module.name.startswith(prefixes)
            lines[origin] = line_of(origin.stack) if line_of else (0 if is_inside else None)
        made = [
            (index, lifetime.label.origin) for index, lifetime in enumerate(self._lifetimes) if lifetime.label.origin
        ]
        calls: list[list[int]] = []
        for is_inside, run in groupby(made, key=lambda pair: lines.get(pair[1]) is not None):
            pairs = list(run)
            if is_inside and line_of:
                calls += _split_where_lines_restart([(index, lines[origin] or 0) for index, origin in pairs])
            elif is_inside:
                calls += _split_evenly([index for index, _ in pairs], blocks)
        for number, indices in enumerate(calls):
            for index in indices:
                self._set(index, layer=number)
            largest = max(self.allocations[index].size for index in indices)
            end = self.allocations[indices[-1]].start
            outputs = [
                i for i in indices if self.allocations[i].size * _SMALL > largest and self.allocations[i].end > end
            ]
            if outputs:
                self._set(outputs[-1], is_layer_output=True)

    def add_ends_without_graph(self) -> None:
        forward = [index for index, lifetime in enumerate(self._lifetimes) if _is_forward(lifetime)]
        made = [index for index in forward if self.allocations[index].role is not PeakRole.WORKSPACES]
        in_layers = [self.allocations[index].size for index in made if self.allocations[index].layer is not None]
        largest = max(in_layers or [self.allocations[index].size for index in made], default=0)
        # The others are statistics and the like, and no operation's result.
        results = [index for index in made if self.allocations[index].size * _SMALL > largest]
        origins = list(filter(None, (self._lifetimes[index].label.origin for index in results)))
        readers = last_readers([origin.stack for origin in origins], [origin.purpose.is_in_layer for origin in origins])
        ends = {index: self.allocations[index].start for index in made}
        for index, reader in zip(results, readers, strict=True):
            if index == results[-1]:
                ends[index] = self.allocations[index].end
            elif reader + 1 == len(results):
                ends[index] = self.allocations[results[reader]].start
            else:
                ends[index] = self.allocations[results[reader + 1]].start - 1
        for index, end in ends.items():
            if self.allocations[index].role is PeakRole.ACTIVATIONS:
                self._set(index, end_without_graph=min(end, self.allocations[index].end))

    def forward_stack(self) -> Stack:
        """Gives the stack of the forward pass's largest allocation."""
        lifetime = max(filter(_is_forward, self._lifetimes), key=lambda lifetime: lifetime.size, default=None)
        return lifetime.label.origin.stack if lifetime and lifetime.label.origin else ()


def _split_where_lines_restart(allocations: Sequence[tuple[int, int]]) -> list[list[int]]:
    """Splits allocations, each with its line in a block's code, into the calls of the blocks."""
    first_line = allocations[0][1]
    calls: list[list[int]] = []
    last_line = None
    for index, line in allocations:
        if line == first_line != last_line:
            calls.append([])
        calls[-1].append(index)
        last_line = line
    return calls


def _split_evenly(indices: list[int], blocks: Blocks) -> list[list[int]]:
    count = blocks.segments or blocks.count
    length = max(1, len(indices) * (blocks.count // count) // blocks.count)
    # `checkpoint_sequential` leaves its last run as it is.
    calls = count - 1 if blocks.segments else count
    return [indices[start : start + length] for start in range(0, min(len(indices), length * calls), length)]


def facts_of_peak(
    lifetimes: Sequence[Lifetime],
    traced: Traced,
    setup: Setup | None,
    module_of: ModuleOf,
    variables: Sequence[object],
) -> Facts:
    """Gives the facts, but for the library and the room. `variables` are the values of the user's."""
    timeline = _Timeline(lifetimes, traced)
    loop = Loop()
    if setup:
        model = setup.model
        describer = setup.describer
        line_of = describer.line_in_block(setup.module)
        if model.blocks:
            timeline.add_layers(model.name, model.blocks, module_of, line_of)
        has_trained = not setup.trained.isdisjoint(traced.graph.weight_ids)
        untrained = traced.graph.weight_ids - setup.trained if has_trained else frozenset()
        timeline.add_saved(describer.untrained_modules(setup.models, untrained))
        timeline.add_copies()
        if not traced.graph.arrays:
            timeline.add_uses_without_graph(model.vocabulary)
        if traced.has_made_nodes or traced.steps:
            timeline.add_ends_without_graph()
        loop = replace(
            describer.loop_of(timeline.forward_stack(), variables),
            batch_size=None if model.has_sequence_first else traced.graph.batch_size,
            has_backward=traced.steps > 0,
            builds_graph=traced.has_made_nodes,
            is_recomputing=traced.has_recomputed,
        )
    allocations = timeline.allocations
    # What was too small to keep, and how the allocator rounds blocks up.
    rest = traced.peak_bytes - peak_of(allocations)
    end = max((allocation.end for allocation in allocations), default=0)
    allocations.append(Allocation(0, end, max(0, rest), PeakRole.UNNAMED))
    facts = Facts("", allocations, None, is_measured=True, loop=loop)
    return replace(facts, model=setup.model, optimiser=setup.optimiser) if setup else facts


def with_growth(allocations: Sequence[Allocation], growth: Sequence[Accumulation]) -> list[Allocation]:
    """Marks the arrays of the variables that were seen to grow."""
    growing = {re.split(r"[.\[]", found.holder)[0] for found in growth if found.holder}
    return [
        allocation._replace(use=Use.GROWING)
        if allocation.role is PeakRole.VARIABLES and allocation.is_new and allocation.holder in growing
        else allocation
        for allocation in allocations
    ]
