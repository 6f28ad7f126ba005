"""Gives each allocation of a snapshot its role at a peak, and says what a diagnosis can do about it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpumagic._libraries.readings import Span
from gpumagic._records.facts import ArrayInfo, Use
from gpumagic._records.kinds import Kind, PeakRole, Role
from gpumagic._snapshot.allocations import AllocationId, id_of
from gpumagic._snapshot.ownership import Holding, Ownership
from gpumagic._snapshot.training import optimiser_state

_ROLES = {
    Role.WEIGHTS: PeakRole.WEIGHTS,
    Role.GRADIENTS: PeakRole.GRADIENTS,
    Role.AUTOGRAD_GRAPH: PeakRole.ACTIVATIONS,
}
_BY_ACCIDENT = (Kind.TRACEBACK, Kind.GARBAGE)
_LEFTOVERS = (*_BY_ACCIDENT, Kind.OUTPUT)
WORTH_DESCRIBING = 2**20
_LEAST_WEIGHTS_COPIED = 3
_MOST_OF = 0.8


class Held(NamedTuple):
    """One allocation, as a snapshot sees it."""

    size: int
    role: PeakRole
    holder: str = ""
    is_accidental: bool = False  # the holder, such as a traceback, says nothing about why it was made
    use: Use = Use.NONE
    array: ArrayInfo | None = None


def _spilled_from(ownership: Ownership, ordinal: int) -> set[AllocationId]:
    hosts = ownership.runtime.hosts().values()
    spilled = {id_of(host.address) for host in hosts if host.is_spilled and host.ordinal == ordinal}
    return spilled & ownership.allocations.sizes.keys()


def _array_of(ownership: Ownership, span: Span) -> ArrayInfo | None:
    library = ownership.library_of(span.array) if span.size >= WORTH_DESCRIBING else None
    return library.array_info(span.array) if library else None


def weight_sizes(ownership: Ownership) -> list[Counter[int]]:
    """Counts the weights of each holder that has some, by their sizes."""
    counts: dict[int, Counter[int]] = defaultdict(Counter)
    for allocation, holding in ownership.owners.items():
        span = holding.first_spans[allocation]
        if span.role is Role.WEIGHTS:
            counts[id(holding)][span.size] += 1
    return [sizes for sizes in counts.values() if sizes.total() >= _LEAST_WEIGHTS_COPIED]


def copies_weights(sizes: Iterable[int], weights: Iterable[Counter[int]]) -> bool:
    """Says whether arrays of these sizes match most of some model's weights."""
    counts = Counter(sizes)
    return any(sum((own & counts).elements()) >= _MOST_OF * sum(own.elements()) for own in weights)


def _use_of_variable(ownership: Ownership, holding: Holding, weights: list[Counter[int]], movers: set[str]) -> Use:
    """Says what can be done about those of a variable's arrays that have no role."""
    spans = [holding.first_spans[allocation] for allocation in holding.owned]
    if any(span.role in (Role.WEIGHTS, Role.AUTOGRAD_GRAPH) for span in spans):
        return Use.NONE
    is_mapping = issubclass(type(holding.root.values[0]), dict)
    if is_mapping and copies_weights((span.size for span in spans), weights):
        return Use.SECOND_WEIGHTS
    library = ownership.library_of(spans[0].array)
    return Use.MOVABLE if library and library.name in movers else Use.NONE


def held_on(ownership: Ownership, ordinal: int, *, counts_spilled: bool = True) -> dict[AllocationId, Held]:
    """Describes the allocations on a device, and those that have spilled from it unless they do not count."""
    state = dict(optimiser_state(ownership))
    pools = [pool for (device, _), pool in ownership.pools.items() if device == ordinal]
    workspaces = {allocation for pool in pools for allocation in ownership.workspaces(pool)}
    uses = _uses_of_variables(ownership)
    on_gpu = ownership.allocations.on_device(ordinal)
    spilled = _spilled_from(ownership, ordinal) if counts_spilled else set()
    found = {}
    for allocation in on_gpu | spilled:
        size = ownership.allocations.sizes[allocation]
        owner = ownership.owners.get(allocation)
        if allocation in state:
            found[allocation] = Held(size, PeakRole.OPTIMISER_STATE, state[allocation])
        elif owner:
            use = uses.get(id(owner), Use.NONE)
            has_moved = use is Use.MOVABLE and allocation not in on_gpu
            found[allocation] = _held_by(ownership, owner, allocation, Use.NONE if has_moved else use)
        elif allocation in workspaces:
            found[allocation] = Held(size, PeakRole.WORKSPACES, "cuBLAS")
        else:
            found[allocation] = Held(size, PeakRole.UNNAMED, is_accidental=True)
    return found


def _uses_of_variables(ownership: Ownership) -> Mapping[int, Use]:
    weights = weight_sizes(ownership)
    movers = {library.name for library in ownership.libraries if library.mover(ownership.runtime.offloaded)}
    variables = (holding for holding in ownership.holdings if holding.root.kind == Kind.VARIABLE and holding.owned)
    return {id(holding): _use_of_variable(ownership, holding, weights, movers) for holding in variables}


def _held_by(ownership: Ownership, owner: Holding, allocation: AllocationId, use: Use) -> Held:
    span = owner.first_spans[allocation]
    kind = owner.root.kind
    role = PeakRole.WORKSPACES if kind == Kind.FFT_PLANS else _ROLES.get(span.role, PeakRole.VARIABLES)
    if kind in _LEFTOVERS:
        use = Use.LEFTOVER
    elif role is PeakRole.ACTIVATIONS and kind == Kind.VARIABLE:
        use = Use.KEPT_GRAPH
    elif role is not PeakRole.VARIABLES:
        use = Use.NONE
    size = ownership.allocations.sizes[allocation]
    return Held(size, role, owner.root.name, kind in _BY_ACCIDENT, use, _array_of(ownership, span))
