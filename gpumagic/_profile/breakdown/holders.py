"""What the snapshots at the start and the end of a cell know about each allocation."""

from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Any, NamedTuple

from gpumagic._heap.objects import tracked_instances
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.tracing import Training
from gpumagic._records.breakdown import PeakRole
from gpumagic._records.ledger import Kind, Role
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.holder_rows import path_in
from gpumagic._snapshot.ownership import Holding, Ownership
from gpumagic._snapshot.walk import inspect

_ROLES = {
    Role.WEIGHTS: PeakRole.WEIGHTS,
    Role.GRADIENTS: PeakRole.GRADIENTS,
    Role.AUTOGRAD_GRAPH: PeakRole.ACTIVATIONS,
}
_BY_ACCIDENT = (Kind.TRACEBACK, Kind.GARBAGE)


class Held(NamedTuple):
    """One allocation, as a snapshot sees it."""

    size: int
    role: PeakRole
    holder: str = ""
    is_leftover: bool = False  # the holder, such as a traceback, says nothing about why it was made


def held_on(ownership: Ownership, ordinal: int) -> dict[AllocationId, Held]:
    state = dict(_optimiser_state(ownership))
    pools = [pool for (device, _), pool in ownership.pools.items() if device == ordinal]
    workspaces = {allocation for pool in pools for allocation in ownership.workspaces(pool)}
    found = {}
    for allocation in ownership.allocations.on_device(ordinal):
        size = ownership.allocations.sizes[allocation]
        if allocation in state:
            found[allocation] = Held(size, PeakRole.OPTIMISER_STATE, state[allocation])
        elif owner := ownership.owners.get(allocation):
            role = _ROLES.get(owner.first_spans[allocation].role, PeakRole.VARIABLES)
            role = PeakRole.WORKSPACES if owner.root.kind == Kind.FFT_PLANS else role
            found[allocation] = Held(size, role, owner.root.name, owner.root.kind in _BY_ACCIDENT)
        elif allocation in workspaces:
            found[allocation] = Held(size, PeakRole.WORKSPACES, "cuBLAS")
        else:
            found[allocation] = Held(size, PeakRole.UNNAMED, is_leftover=True)
    return found


def _trainers(ownership: Ownership) -> Iterator[tuple[Library, Training]]:
    return ((library, library.training) for library in ownership.libraries if library.training)


def _instances(ownership: Ownership, cls: type) -> dict[int, tuple[Any, Holding]]:
    """Each with the first root that leads to it."""
    found: dict[int, tuple[Any, Holding]] = {}
    for walked, holding in {id(one.walked): (one.walked, one) for one in reversed(ownership.holdings)}.values():
        found |= {id(one): (one, holding) for one in tracked_instances([cls], list(chain(*walked.levels)))}
    return found


def _optimiser_state(ownership: Ownership) -> Iterator[tuple[AllocationId, str]]:
    for library, training in _trainers(ownership):
        for optimiser, holding in _instances(ownership, training.optimiser_type).values():
            spans = inspect(library, training.state_of(optimiser), thorough=False).spans
            name = path_in(ownership, holding, optimiser)
            yield from ((allocation, name) for allocation in ownership.allocations.ids_of_spans(spans))


def models_of(ownership: Ownership) -> Iterator[tuple[Training, dict[str, Any]]]:
    """For each library that has them, the models by their paths."""
    for _, training in _trainers(ownership):
        modules = _instances(ownership, training.module_type)
        models = training.models_among(module for module, _ in modules.values())
        yield training, {path_in(ownership, modules[id(model)][1], model): model for model in models}


def container_of(ownership: Ownership, first: AllocationId, last: AllocationId) -> str:
    """The path to the list or dict that has both of these allocations. Empty if they have no owner."""
    paths = [
        path_in(ownership, holding, holding.first_spans[allocation].array).split("[")
        for allocation in (first, last)
        if (holding := ownership.owners.get(allocation))
    ]
    return "[".join(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False)))
