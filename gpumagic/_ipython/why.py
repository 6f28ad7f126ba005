"""Works out what memory the user means by `%gpumem why ...`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gpumagic._core.errors import BadArgument
from gpumagic._heap.roots import Namespace
from gpumagic._process.runtime import Runtime
from gpumagic._records.devices import Child
from gpumagic._records.explanations import Explanation
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.children import children_of
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.search import Depth, search_for_owners
from gpumagic._snapshot.why import Subject, explain_memory, explain_row, likely_holders, memory_of
from gpumagic._wording import report_notes

_OUR_MAGICS = re.compile(r"\s*%+gpumem\b")
_DELETION = re.compile(r"(\bdel|%xdel|%gpureset|%reset_selective)\b[^;#\n]*")


class FormerRow(NamedTuple):
    """What a row had when it was last in a report."""

    allocations: frozenset[AllocationId]
    cell_count: int  # how many cells had begun by then


def explain(
    shell: Any, runtime: Runtime, namespace: Namespace, subject: str, last_rows: Mapping[str, FormerRow]
) -> Explanation:
    """Explains the memory of an expression, a row of the ledger, or a row of the last report that has gone since."""
    name = subject.strip("'\"")
    memory = None
    children: tuple[Child, ...] = ()
    problem = "it is no row of the last report"
    if name == subject:
        try:
            memory, children = _evaluate(shell, runtime, namespace, subject)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    with runtime.looking():
        ownership = search_for_owners(runtime, namespace.roots(), Depth.WHOLE_HEAP)
        explanation = _answer(ownership, namespace, name, memory, last_rows)
        if explanation is None and (name in last_rows or _was_deleted(namespace, name)):
            explanation = likely_holders(ownership, name)
        # It may have the last reference to another thread's CUDA graph, which is safe to free only in this block.
        del ownership
    if explanation is None:
        raise BadArgument(f"{subject!r} is neither an expression that works nor a row of a report ({problem})")
    return replace(explanation, children=children)


def _evaluate(shell: Any, runtime: Runtime, namespace: Namespace, subject: str) -> tuple[Subject, tuple[Child, ...]]:
    """Gives what an expression's value holds. The value goes with this call, or it would be one more holder."""
    value = eval(compile(subject, "<why>", "eval"), shell.user_global_ns, shell.user_ns)
    return memory_of(runtime, namespace, subject, value), children_of(runtime, namespace, value)


def _was_deleted(namespace: Namespace, name: str) -> bool:
    """Says whether some cell has deleted a variable of this name, which tells it from a typing mistake."""
    variable = re.compile(rf"(?<![\w.\['\"]){re.escape(name)}(?![\w.\[])")
    deletions = (found[0] for cell in namespace.roots().code for found in _DELETION.finditer(cell))
    return name.isidentifier() and any(map(variable.search, deletions))


def _was_used_since(namespace: Namespace, name: str, row: FormerRow) -> bool:
    """Says whether a later cell may have given a variable other memory than its row had."""
    cells = namespace.roots().code[row.cell_count :]
    lines = (line for cell in cells for line in cell.splitlines() if not _OUR_MAGICS.match(line))
    variable = re.compile(rf"\b{re.escape(name)}\b")
    return any(variable.search(_DELETION.sub("", line)) for line in lines)


def _answer(
    ownership: Ownership,
    namespace: Namespace,
    name: str,
    memory: Subject | None,
    last_rows: Mapping[str, FormerRow],
) -> Explanation | None:
    if memory:
        explanation = explain_memory(ownership, namespace, name, memory)
        note = report_notes.TEMPORARY_RESULT
        return explanation if explanation.size_bytes else replace(explanation, notes=(note,))
    row = explain_row(ownership, name)
    if isinstance(row, Explanation):
        return row
    if row:
        return explain_memory(ownership, namespace, name, Subject(row))
    if memory is not None:
        return explain_memory(ownership, namespace, name, memory)
    former = last_rows.get(name)
    if former is None:
        return None
    known = ownership.allocations
    is_freed = known.sizes.keys().isdisjoint(map(known.containing, former.allocations))
    if is_freed and _was_used_since(namespace, name, former):
        return None
    explanation = explain_memory(ownership, namespace, name, Subject(former.allocations))
    note = report_notes.BY_OLD_ADDRESSES if explanation.size_bytes else report_notes.ALREADY_FREED
    return replace(explanation, notes=(*explanation.notes, note))
