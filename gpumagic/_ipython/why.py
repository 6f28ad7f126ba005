"""Works out what memory the user means by `%gpumem why ...`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpumagic._errors import BadArgument
from gpumagic._heap.roots import Namespace
from gpumagic._measure.hidden import explained_survey
from gpumagic._measure.machine import Machine
from gpumagic._measure.places import Place
from gpumagic._measure.survey import Survey
from gpumagic._measure.why import Subject, explain_memory, explain_row, memory_of
from gpumagic._records.explanations import Explanation
from gpumagic._records.messages import Code, Message


def explain(
    shell: Any, machine: Machine, namespace: Namespace, subject: str, last_rows: Mapping[str, frozenset[Place]]
) -> Explanation:
    """The subject is an expression, a row of the ledger, or a row of the last report that has gone since."""
    name = subject.strip("'\"")
    try:
        code = compile(subject, "<why>", "eval") if name == subject else None
        memory = memory_of(machine, namespace, eval(code, shell.user_global_ns, shell.user_ns)) if code else None
        problem = "it is no row of the last report"
    except Exception as error:
        memory, problem = None, f"{type(error).__name__}: {error}"
    with machine.looking():
        survey = explained_survey(machine, namespace.roots(), whole_heap=True)
        explanation = _answer(survey, namespace, name, memory, last_rows)
    if explanation is None:
        raise BadArgument(f"{subject!r} is neither an expression that works nor a row of a report ({problem})")
    return explanation


def _answer(
    survey: Survey, namespace: Namespace, name: str, memory: Subject | None, last_rows: Mapping[str, frozenset[Place]]
) -> Explanation | None:
    if memory and any(memory):
        explanation = explain_memory(survey, namespace, name, memory)
        note = Message(Code.TEMPORARY_RESULT)
        return explanation if explanation.size_bytes else replace(explanation, notes=(note,))
    row = explain_row(survey, name)
    if isinstance(row, Explanation):
        return row
    if row or memory:
        return explain_memory(survey, namespace, name, Subject(row or frozenset()))
    if name not in last_rows:
        return None
    explanation = explain_memory(survey, namespace, name, Subject(last_rows[name]))
    note = Message(Code.BY_OLD_ADDRESSES if explanation.size_bytes else Code.ALREADY_FREED)
    return replace(explanation, notes=(*explanation.notes, note))
