"""Groups the arrays inside one holder by their common path and role."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from gpumagic._heap.objects import tracked_instances
from gpumagic._libraries.protocol import Library
from gpumagic._records.explanations import HolderPart
from gpumagic._records.kinds import Role
from gpumagic._snapshot.allocations import AllocationId, id_of
from gpumagic._snapshot.paths import Ancestry, format_path, tidy
from gpumagic._snapshot.walk import WalkResult, inspect

_MOST_PATHS = 2_000
_NUMBERED = re.compile(r"\[(?:\d+|<\w+>)\]")


class Position(NamedTuple):
    """Where an allocation lies inside a holder."""

    path: str
    role: Role
    array: str  # its type and shape


def _folded(path: str) -> str:
    return _NUMBERED.sub("[*]", path.partition(".grad_fn")[0])


def _training_arrays(library: Library, objects: list[Any]) -> Iterator[tuple[object, Role, list[Any]]]:
    training = library.training
    if not training:
        return
    for model in training.models_among(tracked_instances([training.module_type], objects)):
        for role, arrays in training.contents_of(model).items():
            yield model, role, arrays
    for optimiser in tracked_instances([training.optimiser_type], objects):
        yield optimiser, Role.STATE, training.state_of(optimiser)


def positions_in(name: str, walked: WalkResult, libraries: Sequence[Library]) -> dict[AllocationId, Position]:
    """Says where each allocation lies in the walked value, which is called `name`.

    Of very many arrays, only the largest get a position.
    """

    def path_to(target: object, ancestry: Ancestry) -> str:
        return tidy(format_path(name, ancestry.chain(target), walked.links), libraries)

    positions: dict[AllocationId, Position] = {}
    objects = list(chain.from_iterable(walked.levels))
    for library in libraries:
        # The shortest way to a weight may lead through an optimiser, but it belongs to its model.
        for owner, role, arrays in _training_arrays(library, objects):
            path = path_to(owner, Ancestry(walked, [owner]))
            spans, links = inspect(library, arrays, thorough=False)
            gradients = inspect(library, [link.child for link in links if link.role == Role.GRADIENTS], thorough=False)
            for kind, span in chain(zip(repeat(role), spans), zip(repeat(Role.GRADIENTS), gradients.spans)):
                positions.setdefault(id_of(span.address), Position(path, kind, library.describe(span.array)))
    rest = (span for span in walked.spans if id_of(span.address) not in positions)
    spans = heapq.nlargest(_MOST_PATHS, rest, key=attrgetter("size"))
    ancestry = Ancestry(walked, (span.array for span in spans))
    for span in spans:
        (library, *_) = (candidate for candidate in libraries if issubclass(type(span.array), candidate.array_types))
        position = Position(path_to(span.array, ancestry), span.role, library.describe(span.array))
        positions.setdefault(id_of(span.address), position)
    return positions


def holder_parts(positions: Mapping[AllocationId, Position], sizes: Mapping[AllocationId, int]) -> list[HolderPart]:
    """Lists a holder's parts, the largest first and the part with no path last. They add up to `sizes`."""
    groups: dict[tuple[str, Role], list[AllocationId]] = defaultdict(list)
    for allocation in sorted(sizes, key=lambda allocation: -sizes[allocation]):
        path, role, _ = positions.get(allocation, ("", Role.NONE, ""))
        groups[_folded(path), role].append(allocation)
    parts = []
    for (folded, role), allocations in groups.items():
        found = [positions[allocation] for allocation in allocations] if folded else []
        paths = {position.path for position in found}
        arrays = {position.array for position in found}
        path = paths.pop() if len(paths) == 1 and role != Role.AUTOGRAD_GRAPH else folded
        size = sum(map(sizes.__getitem__, allocations))
        array = arrays.pop() if len(arrays) == 1 else ""
        parts.append(HolderPart(path, role, size, len(allocations), array))
    return sorted(parts, key=lambda part: (not part.path, -part.size_bytes))
