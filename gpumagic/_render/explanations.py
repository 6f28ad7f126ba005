"""The views of `%gpumem why` and of the note after an out-of-memory error."""

from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_count, format_size
from gpumagic._records.explanations import Chain, Condition, Explanation, HolderPart, OutOfMemory
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.messages import Code
from gpumagic._render.ledger import children_sections
from gpumagic._render.out_of_memory import note_sections
from gpumagic._render.view import Line, Section, view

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


@view.register
def _(note: OutOfMemory) -> list[Section]:
    return note_sections(note)
