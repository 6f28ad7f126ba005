"""The views of `%gpumem why` and of the note after an out-of-memory error."""

from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_count, format_size
from gpumagic._records.explanations import Chain, Condition, Explanation, FailedCall, HolderPart, OutOfMemory
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.ledger import LIVE_PARTS
from gpumagic._records.messages import Code
from gpumagic._render.ledger import children_sections, free_fact, line_of
from gpumagic._render.view import Line, Section, view
from gpumagic._wording import oom_causes

_CONDITIONS = 5
_HOLDERS = 3
_NAMED_ROOTS = 8
_RESETTABLE = (Kind.VARIABLE, Kind.OUTPUT, Kind.TRACEBACK, Kind.GARBAGE)
_ROLES = {Role.STATE: "optimiser state", Role.WEIGHTS: "trainable weights", Role.AUTOGRAD_GRAPH: "saved for backward"}


def _condition(condition: Condition) -> str:
    *others, last = (f"`{root}`" for root in condition.roots)
    if len(others) >= _NAMED_ROOTS:
        others = others[:_NAMED_ROOTS]
        last = f"{len(condition.roots) - _NAMED_ROOTS:,} more"
    size = format_size(condition.size_bytes)
    if not others:
        return f"{size} is freed when {last} goes."
    return f"{size} is freed only if {'both' if len(others) == 1 else 'all of'} {', '.join(others)} and {last} go."


def _conditions(conditions: Sequence[Condition]) -> Iterator[str]:
    yield from map(_condition, conditions[:_CONDITIONS])
    rest = sum(condition.size_bytes for condition in conditions[_CONDITIONS:])
    if rest:
        yield f"The other {format_size(rest)} is kept by other sets of these holders."


def _is_sure(explanation: Explanation) -> bool:
    return not any(note.code is Code.SEARCH_INCOMPLETE for note in explanation.notes)


def _command(explanation: Explanation) -> Iterator[str]:
    """Suggests the reset that frees all that a reset can."""
    kinds = {chain.root: chain.kind for chain in explanation.chains}
    size = 0
    names: dict[str, None] = {}
    for condition in explanation.conditions:
        if all(kinds.get(root) in _RESETTABLE for root in condition.roots):
            size += condition.size_bytes
            names |= dict.fromkeys(root for root in condition.roots if kinds[root] == Kind.VARIABLE)
    if names and _is_sure(explanation) and len(names) <= _NAMED_ROOTS:
        share = "all of it" if size == explanation.size_bytes else format_size(size)
        yield f"`%gpureset {' '.join(names)}` frees {share}."


def _part_lines(parts: Sequence[HolderPart], top: int) -> Iterator[Line]:
    listed = [part for part in parts[:top] if part.path]
    for part in listed:
        if part.count == 1:
            arrays = part.array
        elif part.array:
            arrays = f"{part.count:,} × {part.array}"
        else:
            arrays = format_count(part.count, "array")
        detail = ", ".join(filter(None, [_ROLES.get(part.role, part.role), arrays]))
        yield Line(format_size(part.size_bytes), part.path, detail, part="variable")
    rest = parts[len(listed) :]
    if rest:
        size = sum(part.size_bytes for part in rest)
        count = sum(part.count for part in rest)
        yield Line(format_size(size), "the rest", format_count(count, "array"), part="variable")


def _chain_lines(chains: Sequence[Chain], top: int) -> Iterator[Line]:
    for chain in chains[:top]:
        part = "variable" if chain.kind == Kind.VARIABLE else "hidden"
        yield Line(format_size(chain.size_bytes), chain.path, chain.detail, chain.advice, part)
    rest = chains[top:]
    if rest:
        yield Line("", f"{len(rest):,} more", advice=f"`--top {len(chains)}` lists all")


@view.register
def _(explanation: Explanation) -> list[Section]:
    children = children_sections(explanation.children, explanation.top)
    if children and not explanation.size_bytes:
        return [Section(explanation.subject, ["holds GPU memory only through its child processes"]), *children]
    return [*_holder_sections(explanation), *children]


def _holder_sections(explanation: Explanation) -> list[Section]:
    subject = explanation.subject
    size = format_size(explanation.size_bytes)
    top = explanation.top
    if explanation.chains and not explanation.size_bytes:
        lines = list(_chain_lines(explanation.chains, top))
        return [Section(subject, ["deleted; its memory may be kept by"], lines=lines, notes=explanation.notes)]
    if not explanation.size_bytes:
        fact = "holds no GPU memory" if _is_sure(explanation) else "no GPU memory found"
        return [Section(subject, [fact], notes=explanation.notes)]
    notes = [*_conditions(explanation.conditions), *explanation.notes, *_command(explanation)]
    if not explanation.parts:
        lines = list(_chain_lines(explanation.chains, top))
        return [Section(subject, [f"{size}, kept by" if lines else size], lines=lines, notes=notes)]
    # The parts show what is inside, so one chain is enough for each other holder.
    others: dict[str, Chain] = {}
    for chain in explanation.chains:
        others.setdefault(chain.root, chain)
    others.pop(subject, None)
    lines = list(_chain_lines(sorted(others.values(), key=lambda chain: -chain.size_bytes), top))
    inside = Section(subject, [size], lines=list(_part_lines(explanation.parts, top)))
    facts = ["Kept also by"] if lines else []
    return [inside, Section(facts=facts, lines=lines, notes=notes)]


def _call_lines(call: FailedCall) -> Iterator[tuple[int, Line]]:
    size = call.activation_bytes
    if size:
        detail = "saved for backward"
        if call.graph_holder:
            detail += f", most through {call.graph_holder}"
        yield size, Line(format_size(size), "activations", detail, part="hidden")
    for local in call.locals[:_HOLDERS]:
        detail = local.largest_array
        if local.arrays > 1:
            detail += f" and {local.arrays - 1:,} more"
        yield local.size_bytes, Line(format_size(local.size_bytes), local.name, detail, part="hidden")
    rest = call.size_bytes - size - sum(local.size_bytes for local in call.locals[:_HOLDERS])
    if rest > 0:
        yield rest, Line(format_size(rest), "other locals", "of the failed call", part="hidden")


@view.register
def _(note: OutOfMemory) -> list[Section]:
    module = f" in {note.call.module}" if note.call.module else ""
    facts = [f"{note.library} asked for {format_size(note.asked_bytes)}{module}"] if note.asked_bytes else []
    ledger = note.ledger
    if ledger is None:
        return [Section("Out of GPU memory", facts, notes=note.causes)]
    if ledger.process_bytes is None and ledger.memory:
        facts.append(f"the whole GPU holds {format_size(ledger.memory.used_bytes)}")
    else:
        facts.append(f"this process holds {format_size(ledger.process_bytes)}")
    rows = [row for row in ledger.rows if row.part in LIVE_PARTS and row.kind != Kind.TRACEBACK]
    rows.sort(key=lambda row: -(row.size_bytes or 0))
    sized = [(row.size_bytes or 0, line_of(row, format_size(row.size_bytes))) for row in rows[:_HOLDERS]]
    sized += _call_lines(note.call)
    sized.sort(key=lambda pair: -pair[0])
    lines = [line for _, line in sized]
    notes = [*note.causes, oom_causes.reset_would_free(note.reclaimable_bytes)]
    return [Section(f"Out of memory on {ledger.gpu.label}", facts + free_fact(ledger), lines=lines, notes=notes)]
