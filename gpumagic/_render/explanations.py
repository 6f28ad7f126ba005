"""The views of `%gpumem why` and of the note after an out-of-memory error."""

from collections.abc import Iterator

from gpumagic._records.explanations import Condition, Explanation, FailedCall, OutOfMemory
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


def _call_lines(call: FailedCall) -> Iterator[tuple[int, Line]]:
    if size := call.activation_bytes:
        yield size, Line(format_size(size), "activations", "saved for backward by the failed call", part="hidden")
    for local in call.locals[:_HOLDERS]:
        detail = local.largest_array + f" and {local.arrays - 1:,} more" * (local.arrays > 1)
        yield local.size_bytes, Line(format_size(local.size_bytes), local.name, detail, part="hidden")
    if (rest := call.size_bytes - size - sum(local.size_bytes for local in call.locals[:_HOLDERS])) > 0:
        yield rest, Line(format_size(rest), "other locals", "of the failed call", part="hidden")


@view.register
def _(note: OutOfMemory) -> list[Section]:
    module = f" in {note.call.module}" if note.call.module else ""
    facts = [f"{note.library} asked for {format_size(note.asked_bytes)}{module}"] if note.asked_bytes else []
    if (ledger := note.ledger) is None:
        return [Section("Out of GPU memory", facts, notes=note.causes)]
    if ledger.process_bytes is None and ledger.memory:
        facts.append(f"the whole GPU holds {format_size(ledger.memory.used_bytes)}")
    else:
        facts.append(f"this process holds {format_size(ledger.process_bytes)}")
    rows = [row for row in ledger.rows if row.part in LIVE_PARTS and row.kind != Kind.TRACEBACK]
    rows.sort(key=lambda row: -(row.size_bytes or 0))
    sized = [(row.size_bytes or 0, line_of(row, format_size(row.size_bytes))) for row in rows[:_HOLDERS]]
    lines = [line for _, line in sorted([*sized, *_call_lines(note.call)], key=lambda pair: -pair[0])]
    size = f"about {format_size(note.reclaimable_bytes)}" if note.reclaimable_bytes > 0 else "nothing"
    notes = [*note.causes, f"A plain `%gpureset` would give back {size}."]
    return [Section(f"Out of memory on {ledger.gpu.label}", facts + free_fact(ledger), lines=lines, notes=notes)]
