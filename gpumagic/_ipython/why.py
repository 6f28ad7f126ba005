"""Works out what memory the user means by `%gpumem why ...`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpumagic._core.errors import BadArgument
from gpumagic._heap.roots import Namespace
from gpumagic._process.runtime import Runtime
from gpumagic._records.explanations import Explanation
from gpumagic._snapshot.allocations import AllocationId
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.search import Depth, search_for_owners
from gpumagic._snapshot.why import Subject, explain_memory, explain_row, likely_holders, memory_of
from gpumagic._wording import report_notes


def explain(
    shell: Any, runtime: Runtime, namespace: Namespace, subject: str, last_rows: Mapping[str, frozenset[AllocationId]]
) -> Explanation:
    """Explains the memory of an expression, a row of the ledger, or a row of the last report that has gone since."""
    name = subject.strip("'\"")
    memory = None
    problem = "it is no row of the last report"
    if name == subject:
        try:
            code = compile(subject, "<why>", "eval")
            # A variable for the value would be one more holder of it.
            memory = memory_of(runtime, namespace, name, eval(code, shell.user_global_ns, shell.user_ns))
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    with runtime.looking():
        ownership = search_for_owners(runtime, namespace.roots(), Depth.WHOLE_HEAP)
        explanation = _answer(ownership, namespace, name, memory, last_rows)
        if explanation is None and _was_deleted(namespace, name):
            explanation = likely_holders(ownership, name)
        # It may have the last reference to another thread's CUDA graph, which is safe to free only in this block.
        del ownership
    if explanation is None:
        raise BadArgument(f"{subject!r} is neither an expression that works nor a row of a report ({problem})")
    return explanation


def _was_deleted(namespace: Namespace, name: str) -> bool:
    """Says whether some cell has deleted a variable of this name, which tells it from a typing mistake."""
    deletion = re.compile(rf"(\bdel|%xdel|%gpureset)[ (]+([\w-]+[ ,]+)*{re.escape(name)}\b(?![.\[])")
    return name.isidentifier() and any(map(deletion.search, namespace.roots().code))


def _answer(
    ownership: Ownership,
    namespace: Namespace,
    name: str,
    memory: Subject | None,
    last_rows: Mapping[str, frozenset[AllocationId]],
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
    if name not in last_rows:
        return None
    explanation = explain_memory(ownership, namespace, name, Subject(last_rows[name]))
    note = report_notes.BY_OLD_ADDRESSES if explanation.size_bytes else report_notes.ALREADY_FREED
    return replace(explanation, notes=(*explanation.notes, note))
