"""What the snapshots at the start and the end of a cell know about each allocation."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from gpumagic._libraries.tracing import Training
from gpumagic._records.kinds import Kind, PeakRole, Role
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.holder_rows import path_in
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.training import instances, optimiser_state, trainers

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
    state = dict(optimiser_state(ownership))
    pools = [pool for (device, _), pool in ownership.pools.items() if device == ordinal]
    workspaces = {allocation for pool in pools for allocation in ownership.workspaces(pool)}
    found = {}
    for allocation in ownership.allocations.on_device(ordinal):
        size = ownership.allocations.sizes[allocation]
        if allocation in state:
            found[allocation] = Held(size, PeakRole.OPTIMISER_STATE, state[allocation])
            continue
        owner = ownership.owners.get(allocation)
        if owner:
            role = _ROLES.get(owner.first_spans[allocation].role, PeakRole.VARIABLES)
            if owner.root.kind == Kind.FFT_PLANS:
                role = PeakRole.WORKSPACES
            found[allocation] = Held(size, role, owner.root.name, owner.root.kind in _BY_ACCIDENT)
        elif allocation in workspaces:
            found[allocation] = Held(size, PeakRole.WORKSPACES, "cuBLAS")
        else:
            found[allocation] = Held(size, PeakRole.UNNAMED, is_leftover=True)
    return found


def models_of(ownership: Ownership) -> Iterator[tuple[Training, dict[str, Any]]]:
    """Gives the models by their paths, for each library that has them."""
    for _, training in trainers(ownership):
        modules = instances(ownership, training.module_type)
        models = training.models_among(module for module, _ in modules.values())
        yield training, {path_in(ownership, modules[id(model)][1], model): model for model in models}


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
