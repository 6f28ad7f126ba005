"""Works out which memory the user means by some objects."""

from collections.abc import Iterable, Sequence
from typing import Any

from gpumagic._libraries.protocol import Library
from gpumagic._records.kinds import Role
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.ownership import Ownership, Stage
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker, inspect

_THOROUGH = 8  # times the usual limit, as for `why`


def allocations_of(ownership: Ownership, value: object) -> set[AllocationId]:
    """Gives the allocations that the user means by an object.

    An optimiser stands for its state, and a graph for what no variable has too, though both also lead to the weights.
    """
    trainings = {library: library.training for library in ownership.libraries if library.training}
    finder = TypeMatcher(tuple(training.optimiser_type for training in trainings.values()))
    own, optimisers = _reached(ownership, [value], Reach.DATA, finder)
    indirect, _ = _reached(ownership, [value], Reach.USER_CODE, finder)
    owners = ownership.owners
    chosen = own | {
        allocation for allocation in indirect if allocation not in owners or owners[allocation].stage > Stage.DATA
    }
    if optimisers:
        state, optimisers = _reached(ownership, optimisers, Reach.DATA, None)
        for library, training in trainings.items():
            state -= _with_gradients(ownership, library, training.weights_in(optimisers))
        chosen |= state
    return chosen & ownership.allocations.sizes.keys()


def _reached(
    ownership: Ownership, values: Sequence[object], reach: Reach, finder: TypeMatcher | None
) -> tuple[set[AllocationId], list[Any]]:
    """Gives the allocations that a walk from `values` reaches, and a list of objects.

    With a `finder`, the walk stops at what that matches and lists it. Without one, it lists all that it passed.
    """
    roots = ownership.roots
    limit = ownership.runtime.settings.walk_limit * _THOROUGH
    libraries = [*ownership.libraries, finder] if finder else ownership.libraries
    walked = Walker(libraries, reach, limit, [*roots.bookkeeping, *roots.hosts]).walk(values)
    spans = [span for span in walked.spans if span.size]
    if finder:
        objects = [span.array for span in walked.spans if issubclass(type(span.array), finder.array_types)]
    else:
        objects = [passed for level in walked.levels for passed in level]
    return set(ownership.allocations.ids_of_spans(spans)), objects


def _with_gradients(ownership: Ownership, library: Library, weights: Iterable[Any]) -> set[AllocationId]:
    spans, links = inspect(library, list(weights), thorough=False)
    gradients = [link.child for link in links if link.role == Role.GRADIENTS]
    spans += inspect(library, gradients, thorough=False).spans
    return set(ownership.allocations.ids_of_spans(spans))
