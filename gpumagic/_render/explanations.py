"""The views of `%gpumem why` and of the note after an out-of-memory error."""

from gpumagic._records.explanations import Condition, Explanation, OutOfMemory
from gpumagic._records.ledger import LIVE_PARTS, Kind
from gpumagic._render.ledger import free_fact, line_of
from gpumagic._render.view import Line, Section, view
from gpumagic._units import format_size

_CONDITIONS, _HOLDERS, _NAMED_ROOTS = 5, 3, 8


def _condition(condition: Condition) -> str:
    *others, last = (f"`{root}`" for root in condition.roots)
    if len(others) >= _NAMED_ROOTS:
        others, last = others[:_NAMED_ROOTS], f"{len(condition.roots) - _NAMED_ROOTS:,} more"
    size = format_size(condition.size_bytes)
    if not others:
        return f"{size} is freed when {last} goes."
    return f"{size} is freed only if {'both' if len(others) == 1 else 'all of'} {', '.join(others)} and {last} go."


@view.register
def _(explanation: Explanation) -> list[Section]:
    if not explanation.size_bytes:
        return [Section(explanation.subject, ["holds no GPU memory"], notes=explanation.notes)]
    lines = [
        Line(
            format_size(one.size_bytes),
            one.path,
            one.detail,
            one.advice,
            "variable" if one.kind == Kind.VARIABLE else "hidden",
        )
        for one in explanation.chains
    ]
    size = format_size(explanation.size_bytes)
    notes = [*map(_condition, explanation.conditions[:_CONDITIONS]), *explanation.notes]
    return [Section(explanation.subject, [f"{size}, kept by" if lines else size], lines=lines, notes=notes)]


@view.register
def _(note: OutOfMemory) -> list[Section]:
    facts = [f"{note.library} asked for {format_size(note.asked_bytes)}"] if note.asked_bytes else []
    if (ledger := note.ledger) is None:
        return [Section("Out of GPU memory", facts, notes=note.causes)]
    facts += [f"this process holds {format_size(ledger.process_bytes)}", *free_fact(ledger)]
    rows = sorted((row for row in ledger.rows if row.part in LIVE_PARTS), key=lambda row: -(row.size_bytes or 0))
    lines = [line_of(row, format_size(row.size_bytes)) for row in rows[:_HOLDERS]]
    size = f"about {format_size(note.reclaimable_bytes)}" if note.reclaimable_bytes > 0 else "nothing"
    notes = [*note.causes, f"A plain `%gpureset` would give back {size}."]
    return [Section(f"Out of memory on {ledger.gpu.label}", facts, lines=lines, notes=notes)]
