"""Works out the whole of a model's step from the part that had run when it failed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gpumagic._diagnosis.timeline import peak_of
from gpumagic._libraries.describing import Position
from gpumagic._records.facts import HALF_TYPES, Allocation, Loop, Model, Optimiser, Use
from gpumagic._records.kinds import PeakRole, Phase

_FEWEST_LAYERS_SEEN = 3
_TYPICAL_TENSORS_PER_LAYER = 8
_FLOAT32_BYTES = 4


@dataclass
class FailedStep:
    """What a step had when it failed. The times of these allocations mean nothing yet."""

    model: Model
    optimiser: Optimiser | None
    loop: Loop
    phase: Phase
    position: Position
    missing_state_bytes: int
    lasting: list[Allocation] = field(default_factory=list)
    gradients: list[Allocation] = field(default_factory=list)
    saved: list[Allocation] = field(default_factory=list)
    cache: list[Allocation] = field(default_factory=list)
    passing: list[Allocation] = field(default_factory=list)  # the temporaries, with the request
    untrained: str = ""
    is_compiled: bool = False
    follows_another: bool = False  # some of what is saved comes from an earlier model


def _joined(allocations: Sequence[Allocation]) -> Allocation:
    """Makes one allocation of several that are alike, with the array of the largest."""
    size = sum(allocation.size for allocation in allocations)
    largest = max(allocations, key=lambda allocation: allocation.size)
    if largest.autocast_share is None:
        return largest._replace(size=size)
    under_autocast = sum(allocation.size * (allocation.autocast_share or 1) for allocation in allocations)
    return largest._replace(size=size, autocast_share=under_autocast / max(1, size))


class WholeStep:
    """The timeline of a step: a moment for each layer's forward pass, the loss, each backward pass and the update."""

    def __init__(self, step: FailedStep) -> None:
        self._step = step
        blocks = step.model.blocks
        self._layers = (blocks.segments or blocks.count) if blocks else 1
        self._loss = self._layers + 1
        self._backward = self._layers + 2
        self._update = 2 * self._layers + 3
        self._trains = step.loop.has_backward
        self._progress = step.position.progress if step.phase is Phase.FORWARD else 1.0
        self.is_complete = self._is_predictable()

    def _is_predictable(self) -> bool:
        step = self._step
        if step.is_compiled or step.loop.is_recomputing or not step.saved or step.phase is Phase.OPTIMISER:
            return False
        if step.phase is Phase.BACKWARD:
            # Late in that pass, most of what it began with has gone.
            return peak_of(step.saved) > peak_of(step.gradients)
        if step.follows_another:
            return self._progress == 1
        blocks = step.model.blocks
        has_seen_enough = (step.position.layer or 0) >= _FEWEST_LAYERS_SEEN
        return self._progress == 1 or bool(blocks and blocks.is_uniform and has_seen_enough)

    def _factors(self) -> tuple[float, float]:
        """Says by how much what the layers keep will have grown at their end: probably, and at most."""
        step = self._step
        blocks = step.model.blocks
        progress = max(self._progress, 0.5 / self._layers)
        if progress == 1:
            return 1, 1
        if self.is_complete and blocks and step.position.layer:
            return 1 / progress, blocks.count / (step.position.layer - 1)
        # A convolutional model's first layers keep the most.
        is_front_loaded = step.model.has_convolutions and not (blocks and blocks.is_uniform)
        return 1, 1 / math.sqrt(progress) if is_front_loaded else 1 / progress

    def _backward_of(self, layer: int) -> int:
        return self._update - layer if self._trains else self._update

    def allocations(self) -> list[Allocation]:
        step = self._step
        whole = [allocation._replace(start=0, end=self._update) for allocation in step.lasting]
        made = [
            *self._saved(),
            *self._cache(),
            *self._logits(),
            *self._passing(),
            *self._gradients(),
            *self._optimiser(),
        ]
        return whole + made

    def _kinds_saved(self) -> list[Allocation]:
        step = self._step
        kinds = defaultdict(list)
        for allocation in step.saved:
            if not self._is_among_logits(allocation):
                kinds[allocation.use, allocation.is_needless].append(allocation)
        return list(map(_joined, kinds.values()))

    def _saved(self) -> Iterator[Allocation]:
        step = self._step
        probable, most = self._factors()
        for kind in self._kinds_saved():
            yield from self._by_layer(kind._replace(size=int(kind.size * probable)))
            yield from self._by_layer(kind._replace(size=int(kind.size * (most - probable)), is_guess=True))
        if step.loop.builds_graph and step.phase is Phase.FORWARD and (step.position.layer or 0) <= 1:
            # Little has been kept so far, so the temporaries are the better sign of what each layer will keep.
            for allocation in step.passing:
                if allocation.use is not Use.LOGITS and self._progress < 1:
                    size = int(allocation.size * most / 2)
                    yield from self._by_layer(allocation._replace(size=size, is_guess=True, autocast_share=0.7))

    def _by_layer(self, kind: Allocation) -> Iterator[Allocation]:
        step = self._step
        blocks = step.model.blocks
        size = kind.size // self._layers
        output_bytes = 0
        if kind.use is Use.NONE and not kind.is_guess:
            inputs = step.position.layer_inputs
            output_bytes = min(size, inputs.size_bytes if inputs else size // _TYPICAL_TENSORS_PER_LAYER)
        for layer in range(1, self._layers + 1):
            kept = kind._replace(
                start=layer,
                end=self._backward_of(layer),
                role=PeakRole.ACTIVATIONS,
                is_new=True,
                layer=layer if blocks and not (blocks.segments and layer == self._layers) else None,
                is_for_backward=self._trains,
                end_without_graph=layer - 1,
            )
            yield kept._replace(size=size - output_bytes)
            yield kept._replace(size=output_bytes, is_layer_output=True)

    def _cache(self) -> Iterator[Allocation]:
        step = self._step
        if not step.cache:
            return
        cache = _joined(step.cache)._replace(start=0, end=self._update, role=PeakRole.KV_CACHE, is_new=True)
        yield cache
        # While it generates, the later layers may have theirs already, and all will grow.
        more = cache.size / self._progress - cache.size if self._progress else 0
        yield cache._replace(size=int(more), is_guess=step.loop.is_generating)
        if step.loop.is_generating:
            yield cache._replace(is_guess=True)

    @cached_property
    def _logit_count(self) -> int:
        step = self._step
        seen = [allocation.array for allocation in (*step.saved, *step.passing) if allocation.use is Use.LOGITS]
        count = max((math.prod(array.shape) for array in seen if array), default=0)
        if count or step.loop.is_generating or step.phase is not Phase.FORWARD:
            return count
        inputs = step.position.inputs
        hidden = step.position.layer_inputs
        if hidden and len(hidden.shape) > 1:
            return math.prod(hidden.shape[:-1]) * step.model.vocabulary
        return math.prod(inputs.shape) * step.model.vocabulary if inputs and step.model.takes_tokens else 0

    def _is_among_logits(self, allocation: Allocation) -> bool:
        """Says whether `_logits` stands for an allocation."""
        count = self._logit_count
        if allocation.use is Use.LOGITS:
            return bool(count)
        # A backward pass has no frames that show what it made, so the loss's gradients are known by their size.
        is_unknown = self._step.phase is Phase.BACKWARD and allocation.role is PeakRole.TEMPORARIES
        return is_unknown and bool(count) and allocation.size >= count * _FLOAT32_BYTES // 2

    def _logits(self) -> Iterator[Allocation]:
        step = self._step
        count = self._logit_count
        if not count:
            return
        dtypes = {step.model.dtype, *(allocation.array.dtype for allocation in step.saved if allocation.array)}
        item_bytes = _FLOAT32_BYTES if dtypes.isdisjoint(HALF_TYPES) else _FLOAT32_BYTES // 2
        logits = Allocation(self._loss, self._loss, count * item_bytes, PeakRole.ACTIVATIONS, Use.LOGITS, is_new=True)
        yield logits
        if self._trains:
            is_widened = step.model.is_causal_lm or step.model.dtype == "float32"
            copy = logits._replace(size=count * (_FLOAT32_BYTES if is_widened else item_bytes), end=self._backward)
            yield copy
            yield from [copy._replace(start=self._backward, role=PeakRole.TEMPORARIES)] * 2
            # The caller may keep the model's output.
            yield logits._replace(start=self._backward, end=self._backward, is_guess=True)

    def _passing(self) -> Iterator[Allocation]:
        step = self._step
        times = {Phase.BACKWARD: self._backward, Phase.OPTIMISER: self._update}
        time = times.get(step.phase, self._layers if self._progress < 1 else self._loss)
        for allocation in step.passing:
            if not self._is_among_logits(allocation):
                yield allocation._replace(start=time, end=time)
                if not (self.is_complete or step.phase is Phase.OPTIMISER):
                    yield allocation._replace(start=time, end=time, size=allocation.size // 2, is_guess=True)
        in_layers = [allocation for allocation in (*step.saved, *step.passing) if not self._is_among_logits(allocation)]
        if self._trains and in_layers and step.phase is not Phase.OPTIMISER:
            # An operation's backward pass has the gradients of its result and of its input.
            largest = max(in_layers, key=lambda allocation: allocation.size if allocation.array else 0)
            span = self._backward + 1, self._update - 1
            gradients = Allocation(*span, 2 * largest.size, PeakRole.TEMPORARIES, largest.use, is_new=True)
            yield gradients._replace(is_guess=not self.is_complete)

    def _gradients(self) -> Iterator[Allocation]:
        step = self._step
        present = sum(allocation.size for allocation in step.gradients)
        are_kept = step.phase is Phase.FORWARD or step.loop.accumulation > 1
        start = 0 if are_kept else self._backward
        yield Allocation(start, self._update, present, PeakRole.GRADIENTS, is_new=not are_kept)
        missing = (
            max(0, step.model.trainable_bytes - present) if self._trains and step.phase is not Phase.OPTIMISER else 0
        )
        untrained = max(0, step.model.trainable_bytes - step.optimiser.weights_bytes) if step.optimiser else 0
        needless = min(missing, untrained) if step.untrained else 0
        for layer in range(1, self._layers + 1):
            start = 0 if step.loop.accumulation > 1 else self._backward_of(layer)
            gradients = Allocation(start, self._update, 0, PeakRole.GRADIENTS, is_new=True)
            yield gradients._replace(size=(missing - needless) // self._layers)
            yield gradients._replace(size=needless // self._layers, is_needless=True)

    def _optimiser(self) -> Iterator[Allocation]:
        step = self._step
        optimiser = step.optimiser
        if not (optimiser and self._trains):
            return
        # From the second step on, the state is there throughout.
        yield Allocation(0, self._update, step.missing_state_bytes, PeakRole.OPTIMISER_STATE, holder=optimiser.name)
        size = optimiser.temporary_bytes
        yield Allocation(self._update, self._update, size, PeakRole.TEMPORARIES, Use.ALL_WEIGHTS, is_new=True)
