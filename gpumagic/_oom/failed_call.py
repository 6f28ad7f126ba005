"""Finds what a failed call still holds, the module in which it failed, and the old values that it was replacing."""

import ast
import heapq
import linecache
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from traceback import walk_tb
from types import TracebackType
from typing import NamedTuple

from gpumagic._heap.roots import frame_locals
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import readable_libraries
from gpumagic._records.explanations import FailedCall, Local
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.ledger import MOST_ITEMS, Ledger
from gpumagic._records.messages import Message
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.holders import local_in
from gpumagic._snapshot.ownership import Holding, Ownership
from gpumagic._snapshot.paths import Ancestry, type_name
from gpumagic._snapshot.walk import Reach, Walker
from gpumagic._wording import oom_causes

_MOST_ARRAYS = 2_000
_MOST_CAUSES = 8
_FRAMES_READ = 6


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


class Replaced(NamedTuple):
    """A variable whose old value was alive while a failed statement built its new one."""

    name: str
    size: int
    advice: Message


def _failed_assignment(traceback: TracebackType) -> ast.Assign | ast.AnnAssign | None:
    code = traceback.tb_frame.f_code
    positions = islice(code.co_positions(), traceback.tb_lasti // 2, None)
    line, _, column, _ = next(positions, (None,) * 4)
    with suppress(SyntaxError, ValueError):
        source = "".join(linecache.getlines(code.co_filename))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Assign | ast.AnnAssign) and line is not None and column is not None:
                start = (node.lineno, node.col_offset)
                end = (node.end_lineno or 0, node.end_col_offset or 0)
                if start <= (line, column) < end:
                    return node
    return None


def _local_bytes(runtime: Runtime, traceback: TracebackType, ledger: Ledger, name: str) -> int:
    other_locals = frame_locals(traceback.tb_frame)
    value = other_locals.pop(name, None)
    walker = Walker(readable_libraries(runtime).libraries, Reach.DATA, runtime.settings.walk_limit)
    if id(value) in walker.walk([*other_locals.values()]).seen:
        return 0
    path = f"{name} in {traceback.tb_frame.f_code.co_name}"
    size = 0
    for row in ledger.rows:
        if row.kind == Kind.TRACEBACK:
            size += sum(item.size_bytes for item in row.items if item.path == path)
    return size


def _in_frame(runtime: Runtime, traceback: TracebackType, ledger: Ledger) -> Iterator[Replaced]:
    statement = _failed_assignment(traceback)
    if statement is None:
        return
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
    assigned = dict.fromkeys(node.id for node in names if isinstance(node.ctx, ast.Store))
    for name in assigned:
        advice = oom_causes.WORK_IN_PLACE if name in read else oom_causes.delete_first(name=name)
        if not traceback.tb_frame.f_code.co_name.startswith("<"):
            yield Replaced(name, _local_bytes(runtime, traceback, ledger, name), advice)
            continue
        for row in ledger.rows:
            # Deleting a name frees nothing while another holds the same memory.
            only_outputs = all(holder.startswith("Out[") for holder in row.also_held_by)
            if row.part == "variable" and row.name == name and only_outputs:
                if row.also_held_by and name not in read:
                    advice = oom_causes.reset_first(name=name)
                yield Replaced(name, row.size_bytes or 0, advice)


def replaced_values(
    runtime: Runtime, error: BaseException, ledger: Ledger, users_modules: Collection[str]
) -> Iterator[Replaced]:
    traceback = error.__traceback__
    for _ in range(_FRAMES_READ):
        if traceback is None:
            break
        if str(traceback.tb_frame.f_globals.get("__name__")) in users_modules:
            yield from _in_frame(runtime, traceback, ledger)
        traceback = traceback.tb_next
