"""Splits what a failed call still holds, through its traceback, and finds the module in which it failed."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from traceback import walk_tb

from gpumagic._heap.roots import frame_locals
from gpumagic._records.explanations import FailedCall, Local
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.ledger import MOST_ITEMS
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.chains import Ancestry
from gpumagic._snapshot.holders import local_in
from gpumagic._snapshot.ownership import Holding, Ownership
from gpumagic._snapshot.paths import type_name

_MOST_ARRAYS = 2_000
_MOST_CAUSES = 8


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MOST_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def failed_call(ownership: Ownership, error: BaseException, ordinal: int) -> FailedCall:
    size = 0
    activations = 0
    found: list[Local] = []
    graphs: list[Local] = []
    for holding in ownership.holdings:
        if holding.root.kind == Kind.TRACEBACK:
            owned = ownership.allocations.those_on(ordinal, holding.owned)
            saved = {allocation for allocation in owned if holding.first_spans[allocation].role == Role.AUTOGRAD_GRAPH}
            size += ownership.allocations.size_of(owned)
            activations += ownership.allocations.size_of(saved)
            found += _locals(ownership, holding, owned - saved)
            graphs += _locals(ownership, holding, frozenset(saved))
    largest = heapq.nlargest(MOST_ITEMS, found, key=lambda local: local.size_bytes)
    holder = next((local.name for local in graphs if local.size_bytes * 2 > activations), "")
    return FailedCall(size, activations, tuple(largest), _module(ownership, error), holder)


def _locals(ownership: Ownership, holding: Holding, owned: frozenset[AllocationId]) -> Iterator[Local]:
    sizes = ownership.allocations.sizes
    largest_first = heapq.nlargest(_MOST_ARRAYS, owned, key=sizes.__getitem__)
    arrays = {allocation: holding.first_spans[allocation].array for allocation in largest_first}
    ancestry = Ancestry(holding.walked, arrays.values())
    by_name: dict[str | None, list[AllocationId]] = defaultdict(list)
    for allocation, array in arrays.items():
        by_name[local_in(ancestry.chain(array))].append(allocation)
    for name, allocations in by_name.items():
        if not name:
            continue
        largest = arrays[allocations[0]]
        library = ownership.library_of(largest)
        if library:
            yield Local(name, ownership.allocations.size_of(allocations), library.describe(largest), len(allocations))


def _module(ownership: Ownership, error: BaseException) -> str:
    frames = [frame for cause in with_causes(error) for frame, _ in walk_tb(cause.__traceback__)]
    instances = [frame_locals(frame).get("self") for frame in frames if frame.f_code.co_name == "forward"]
    names = {id(root.values[0]): root.name for root in reversed(ownership.roots.entries) if root.kind == Kind.VARIABLE}
    for training in filter(None, (library.training for library in ownership.libraries)):
        modules = [instance for instance in instances if issubclass(type(instance), training.module_type)]
        for model in modules:
            path = training.path_to(model, modules[-1])
            if path is not None:
                model_name = names.get(id(model)) or type_name(model)
                return f"{model_name}{path}"
    return ""
