"""Finds what a failed call still holds, the module in which it failed, and the old values that it was replacing."""

import ast
import heapq
import linecache
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from traceback import walk_tb
from types import TracebackType
from typing import NamedTuple

from gpumagic._heap.roots import frame_locals
from gpumagic._libraries.describing import CallFrame
from gpumagic._libraries.protocol import Library
from gpumagic._oom.source import parsed, writes_of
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
from gpumagic._snapshot.walk import Reach, TypeMatcher, Walker
from gpumagic._wording import oom_notes

_MOST_ARRAYS = 2_000
_MOST_CAUSES = 8
_FRAMES_READ = 6


def with_causes(error: BaseException | None) -> list[BaseException]:
    """Lists an error and those behind it: its causes, and the members of a group, as from a `TaskGroup`."""
    errors = [] if error is None else [error]
    for found in islice(errors, _MOST_CAUSES):
        if isinstance(found, BaseExceptionGroup):
            errors += found.exceptions
        cause = found.__cause__ or found.__context__
        if cause is not None:
            errors.append(cause)
    return errors[:_MOST_CAUSES]


def frames_of(error: BaseException) -> list[CallFrame]:
    """Lists the frames of an error and of its causes, outermost first, without the shell's and our own."""
    frames = {frame: line for cause in with_causes(error) for frame, line in walk_tb(cause.__traceback__)}
    return [
        CallFrame(frame.f_code, line, frame_locals(frame))
        for frame, line in frames.items()
        if not str(frame.f_globals.get("__name__")).startswith(("IPython.", "gpumagic."))
    ]


def names_of_locals(ownership: Ownership) -> dict[AllocationId, str]:
    """Names the local variable behind each of the largest allocations that only the traceback has."""
    names: dict[AllocationId, str] = {}
    for holding in ownership.holdings:
        if holding.root.kind == Kind.TRACEBACK:
            names |= _names_in(ownership, holding, holding.owned)
    return names


def _names_in(ownership: Ownership, holding: Holding, owned: frozenset[AllocationId]) -> dict[AllocationId, str]:
    largest_first = heapq.nlargest(_MOST_ARRAYS, owned, key=ownership.allocations.sizes.__getitem__)
    arrays = {allocation: holding.first_spans[allocation].array for allocation in largest_first}
    ancestry = Ancestry(holding.walked, arrays.values())
    return {allocation: local_in(ancestry.chain(array)) or "" for allocation, array in arrays.items()}


def failed_results(ownership: Ownership, library: Library) -> list[str]:
    """Names the variables that hold a result of the failed computation."""
    if type(library).holds_failure is Library.holds_failure:
        return []
    roots = ownership.roots
    limit = ownership.runtime.settings.walk_limit
    walker = Walker([TypeMatcher(library.array_types)], Reach.DATA, limit, [*roots.bookkeeping, *roots.hosts])
    variables = (root for root in roots.entries if root.kind == Kind.VARIABLE)
    return [
        root.name
        for root in variables
        if any(library.holds_failure(span.array) for span in walker.walk(root.values).spans)
    ]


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
    by_name: dict[str, list[AllocationId]] = defaultdict(list)
    for allocation, name in _names_in(ownership, holding, owned).items():
        by_name[name].append(allocation)
    for name, allocations in by_name.items():
        if not name:
            continue
        largest = holding.first_spans[allocations[0]].array
        library = ownership.library_of(largest)
        if library:
            yield Local(name, ownership.allocations.size_of(allocations), library.describe(largest), len(allocations))


def _module(ownership: Ownership, error: BaseException) -> str:
    frames = [frame for cause in with_causes(error) for frame, _ in walk_tb(cause.__traceback__)]
    while frames and frames[-1].f_code.co_name != "forward":
        frames.pop()
    instances = [frame_locals(frame).get("self") for frame in frames]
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

    holders: Sequence[str]  # it, and the other variables that share its memory
    size: int
    advice: Message


def _failed_assignment(traceback: TracebackType) -> ast.Assign | ast.AnnAssign | None:
    code = traceback.tb_frame.f_code
    positions = islice(code.co_positions(), traceback.tb_lasti // 2, None)
    line, _, column, _ = next(positions, (None,) * 4)
    for node in ast.walk(parsed("".join(linecache.getlines(code.co_filename)))):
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
    code = traceback.tb_frame.f_code
    for name in assigned:
        if not code.co_name.startswith("<"):
            advice = oom_notes.WORK_IN_PLACE if name in read else oom_notes.delete_first(names=[name])
            yield Replaced([f"{name} in {code.co_name}"], _local_bytes(runtime, traceback, ledger, name), advice)
            continue
        for row in ledger.rows:
            if row.part != "variable" or row.name != name:
                continue
            # Deleting a name frees nothing while another holds the same memory, unless the cell replaces that too.
            others = [holder for holder in row.also_held_by if not holder.startswith("Out[")]
            if writes_of(code).assigned.issuperset(others):
                has_outputs = len(others) < len(row.also_held_by)
                delete = oom_notes.reset_first if has_outputs else oom_notes.delete_first
                advice = oom_notes.WORK_IN_PLACE if name in read else delete(names=[name, *others])
                yield Replaced([name, *others], row.size_bytes or 0, advice)


def replaced_value(
    runtime: Runtime, error: BaseException, ledger: Ledger, users_modules: Collection[str]
) -> Replaced | None:
    """Gives the largest old value that a failed statement was replacing."""
    found: list[Replaced] = []
    traceback = error.__traceback__
    for _ in range(_FRAMES_READ):
        if traceback is None:
            break
        if str(traceback.tb_frame.f_globals.get("__name__")) in users_modules:
            found += _in_frame(runtime, traceback, ledger)
        traceback = traceback.tb_next
    return max((old for old in found if old.size), key=lambda old: old.size, default=None)
