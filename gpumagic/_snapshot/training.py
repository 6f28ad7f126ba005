"""The models and optimisers that a snapshot's walks have met."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import Any

from gpumagic._libraries.describing import Describer
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.tracing import Training
from gpumagic._records.facts import Model, Optimiser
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
    # A variable's own name is better than a path through another.
    for holding in reversed(ownership.holdings):
        value = holding.root.values[0]
        if id(value) in found and len(holding.root.values) == 1:
            found[id(value)] = value, holding
    return found


def optimiser_state(ownership: Ownership) -> Iterator[tuple[AllocationId, str]]:
    for library, training in trainers(ownership):
        for optimiser, holding in instances(ownership, training.optimiser_type).values():
            spans = inspect(library, training.state_of(optimiser), thorough=False).spans
            name = path_in(ownership, holding, optimiser)
            yield from ((allocation, name) for allocation in ownership.allocations.ids_of_spans(spans))


def models_of(ownership: Ownership, training: Training) -> dict[str, Any]:
    """Gives the models by their paths."""
    modules = instances(ownership, training.module_type)
    models = training.models_among(module for module, _ in modules.values())
    return {path_in(ownership, modules[id(model)][1], model): model for model in models}


def trained_ids(ownership: Ownership, training: Training) -> frozenset[int]:
    """Gives the ids of the weights that any optimiser has."""
    optimisers = [optimiser for optimiser, _ in instances(ownership, training.optimiser_type).values()]
    return frozenset(map(id, training.weights_in(optimisers)))


@dataclass
class Setup:
    """The model that some work ran, and its optimiser. It refers to the user's objects."""

    describer: Describer
    model: Model
    module: Any
    models: dict[str, Any]
    trained: frozenset[int]
    optimiser: Optimiser | None = None
    missing_state_bytes: int = 0  # what the optimiser has yet to make on the GPU


def find_setup(ownership: Ownership, library: Library, has_run: Callable[[str, Any], int]) -> Setup | None:
    """Finds the model for which `has_run`, given its name and itself, is highest and above 0."""
    training = library.training
    describer = library.describer
    if not (training and describer):
        return None
    models = models_of(ownership, training)
    scores = {name: has_run(name, model) for name, model in models.items()}
    name = max(scores, key=scores.__getitem__, default="")
    if not scores.get(name):
        return None
    module = models[name]
    setup = Setup(describer, describer.describe(module, name), module, models, trained_ids(ownership, training))
    weights = set(map(id, describer.weights_of(module)))
    for optimiser, holding in instances(ownership, training.optimiser_type).values():
        if weights.isdisjoint(map(id, training.weights_in([optimiser]))):
            continue
        described = describer.describe_optimiser(optimiser, path_in(ownership, holding, optimiser))
        if setup.optimiser and described.weights_bytes <= setup.optimiser.weights_bytes:
            continue
        present = sum(span.size for span in inspect(library, training.state_of(optimiser), thorough=False).spans)
        is_offloaded = optimiser in ownership.runtime.awaited_states
        setup.optimiser = described
        setup.missing_state_bytes = 0 if is_offloaded else max(0, (described.state_bytes or 0) - present)
    return setup
