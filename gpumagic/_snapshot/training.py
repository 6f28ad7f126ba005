"""The models and optimisers that a snapshot's walks have met, and what of its memory is best offloaded."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, compress
from typing import Any

from gpumagic._libraries.protocol import Library
from gpumagic._libraries.tracing import Training
from gpumagic._records.kinds import Kind
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.holder_rows import path_in
from gpumagic._snapshot.ownership import Holding, Ownership
from gpumagic._snapshot.walk import inspect


def trainers(ownership: Ownership) -> Iterator[tuple[Library, Training]]:
    return ((library, library.training) for library in ownership.libraries if library.training)


def instances(ownership: Ownership, cls: type) -> dict[int, tuple[Any, Holding]]:
    """Gives the instances of a class that the walks met, by id, each with the first holding that leads to it."""
    found: dict[int, tuple[Any, Holding]] = {}
    # Quicker than listing its thousands of subclasses, and it runs no metaclass either.
    is_subclass = partial(type.__subclasscheck__, cls)
    first_by_walk = {id(holding.walked): holding for holding in reversed(ownership.holdings)}
    for holding in first_by_walk.values():
        objects = list(chain(*holding.walked.levels))
        is_instance = map(is_subclass, map(type, objects))
        found |= {id(instance): (instance, holding) for instance in compress(objects, is_instance)}
    return found


def optimiser_state(ownership: Ownership) -> Iterator[tuple[AllocationId, str]]:
    for library, training in trainers(ownership):
        for optimiser, holding in instances(ownership, training.optimiser_type).values():
            spans = inspect(library, training.state_of(optimiser), thorough=False).spans
            name = path_in(ownership, holding, optimiser)
            yield from ((allocation, name) for allocation in ownership.allocations.ids_of_spans(spans))


def worth_offloading(ownership: Ownership, ordinal: int) -> list[tuple[str, int]]:
    """Lists expressions with sizes: optimisers, whose state is read once a step, then variables without weights."""
    names = {library.name for library in ownership.libraries if library.mover(ownership.runtime.offloaded)}
    movable: dict[AllocationId, int] = {}
    for key, pool in ownership.pools.items():
        if key[0] == ordinal and pool.library in names:
            movable.update(ownership.allocations.by_pool[key])
    states: Counter[str] = Counter()
    variables: Counter[str] = Counter()
    for allocation, name in dict(optimiser_state(ownership)).items():
        owner = ownership.owners.get(allocation)
        if owner and owner.root.kind == Kind.VARIABLE and "<" not in name:
            states[name] += movable.pop(allocation, 0)
    for holding in ownership.holdings:
        if holding.root.kind == Kind.VARIABLE and not any(span.role for span in holding.spans):
            variables[holding.root.name] += sum(movable.get(allocation, 0) for allocation in holding.owned)
    return [*states.most_common(), *variables.most_common()]
