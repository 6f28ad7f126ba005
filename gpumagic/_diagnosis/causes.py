"""The causes that are no one remedy's own. Each rule gives a sentence, or nothing."""

from collections import Counter
from collections.abc import Sequence

from gpumagic._core.units import format_estimate, format_size
from gpumagic._diagnosis.timeline import at_peak, largest_array, largest_holder, most_of, peak_of, without_guesses
from gpumagic._records.facts import Allocation, Facts, Use
from gpumagic._records.kinds import PeakRole, Phase
from gpumagic._records.messages import NOTHING, Message

_FIXED = (PeakRole.WEIGHTS, PeakRole.GRADIENTS, PeakRole.OPTIMISER_STATE)


def other_processes(facts: Facts) -> Message:
    size = facts.others_bytes
    if not size or facts.room_bytes is None or peak_of(facts.allocations) > facts.room_bytes + size:
        return NOTHING
    if not facts.is_others_certain:
        return Message(
            f"{format_size(size)} of the GPU is used outside this process's pools, probably by other processes. "
            "The driver does not say which."
        )
    fact = f"It would fit but for other processes, which hold {format_size(size)}"
    if not facts.children_bytes:
        return Message(f"{fact}; see `gpumagic ps`.")
    if facts.children_bytes >= size:
        fact = f"It would fit but for this process's own children, which hold {format_size(size)}."
    else:
        fact += f". Of that, its own children hold {format_size(facts.children_bytes)}."
    return Message(f"{fact} `%gpumem` says how to end them.", in_a_program=fact)


def no_batch_fits(facts: Facts) -> Message:
    fixed = [allocation for allocation in without_guesses(facts.allocations) if allocation.role in _FIXED]
    if facts.room_bytes is None or peak_of(fixed) <= facts.room_bytes:
        return NOTHING
    sizes = Counter[PeakRole]()
    for allocation in at_peak(fixed):
        sizes[allocation.role] += allocation.size
    if sizes.total() == sizes[PeakRole.WEIGHTS]:
        return Message(f"The weights alone take {format_size(sizes.total())}. No batch size fits.")
    names = {PeakRole.OPTIMISER_STATE: f"{facts.optimiser.class_name}'s state"} if facts.optimiser else {}
    terms = " + ".join(f"{names.get(role, role)} {format_size(sizes[role])}" for role in _FIXED if sizes[role])
    return Message(
        f"{terms[0].upper()}{terms[1:]} = {format_size(sizes.total())} before any batch. No batch size fits."
    )


def one_request(facts: Facts) -> Message:
    request = facts.request
    if not (request and request.size and facts.room_bytes is not None and request.size > facts.room_bytes):
        return NOTHING
    return Message(f"One request of {format_size(request.size)} is too large by itself, so check the shapes.")


def _progress(facts: Facts) -> str:
    blocks = facts.model.blocks if facts.model else None
    if facts.request and facts.request.layer and blocks:
        return f" The forward pass failed in layer {facts.request.layer} of {blocks.count}."
    return " The backward pass failed." if facts.request and facts.phase is Phase.BACKWARD else ""


def largest_role(facts: Facts) -> Message:
    alive = at_peak(without_guesses(facts.allocations))
    made = Counter[PeakRole]()
    for allocation in alive:
        if allocation.is_new:
            made[allocation.role] += allocation.size
    older = [allocation for allocation in alive if not allocation.is_new and allocation.role is PeakRole.VARIABLES]
    if sum(allocation.size for allocation in older) > made.total():
        name = largest_holder(older, bool)
        size = most_of(older, lambda allocation: allocation.holder == name)
        return Message(f"The data that is already there leaves too little room; {name} holds {format_size(size)}.")
    if not made:
        return NOTHING
    role, size = made.most_common(1)[0]

    def has_role(allocation: Allocation) -> bool:
        return allocation.is_new and allocation.role is role

    example = largest_array(alive, has_role)
    if role is PeakRole.ACTIVATIONS:
        kept = f"{format_estimate(size)} {'is' if facts.is_measured else 'would be'} kept for backward"
        return Message(f"The activations do not fit: {kept}.{_progress(facts)}")
    what = f"The {role} that it makes"
    if role in (PeakRole.TEMPORARIES, PeakRole.VARIABLES):
        compiled = largest_holder(alive, lambda allocation: allocation.use is Use.COMPILED)
        what = f"The temporaries of {compiled}" if compiled else "The arrays and temporaries that it makes"
        size = made[PeakRole.TEMPORARIES] + made[PeakRole.VARIABLES]
    return Message(f"{what} do not fit: {format_size(size)} at once{example}.{_progress(facts)}")


def of_a_gap(facts: Facts, faults: Sequence[Message]) -> list[Message]:
    """Says why the work does not fit. `faults` are those that the best remedy mends."""
    decisive = other_processes(facts) or no_batch_fits(facts)
    if decisive:
        return [decisive]
    if faults:
        return list(faults)
    is_compiled = any(allocation.use is Use.COMPILED for allocation in facts.allocations)
    return [largest_role(facts) if is_compiled else one_request(facts) or largest_role(facts)]
