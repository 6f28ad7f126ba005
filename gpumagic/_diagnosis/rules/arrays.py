"""Rules for any work on arrays."""

from gpumagic._core.units import format_size
from gpumagic._diagnosis.advice import Advice, Cost, Rule
from gpumagic._diagnosis.timeline import at_peak, largest_holder, most_of, peak_of, without_guesses
from gpumagic._records.facts import Allocation, Facts, Use
from gpumagic._records.kinds import PeakRole
from gpumagic._records.messages import NOTHING, Message

_EXPANDABLE = (
    'import torch; torch.cuda.memory._set_allocator_settings("expandable_segments:True"); torch.cuda.empty_cache()'
)
_ERROR_OF_A_NEED = 1.05
_PIECEWISE = (PeakRole.TEMPORARIES, PeakRole.ACTIVATIONS, PeakRole.VARIABLES, PeakRole.WORKSPACES)


def fragmentation(facts: Facts) -> Advice | None:
    """Finds that the work would have fitted, had the free memory not been in pieces."""
    request = facts.request
    room = facts.room_bytes
    if not (request and request.would_fit and request.stuck_bytes and room):
        return None
    need = peak_of(without_guesses(facts.allocations) if facts.is_complete else facts.allocations)
    if need > room * (_ERROR_OF_A_NEED if facts.is_complete else 1):
        return None
    pinned = f" that are {request.pinned_by}" if request.pinned_by else ""
    cause = Message(f"Fragmentation: {format_size(request.stuck_bytes)} is free, but in partly used blocks{pinned}.")
    code = ""
    if request.can_expand:
        action = Message("`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`")
        code = _EXPANDABLE
    elif request.can_compact:
        lasting = ", and make long-lived arrays first"
        action = Message(f"`%gpureset --compact`{lasting}", in_a_program=f"`gpumagic.reset(compact=True)`{lasting}")
        code = "import gpumagic; gpumagic.reset(compact=True)"
    else:
        action = Message("make long-lived arrays first, and give the others one size")
    return Advice(
        "fragmentation", Cost.NOTHING, action, "same results", None, code, cause=cause, needs_code=request.can_expand
    )


def pieces(facts: Facts) -> Advice | None:
    def is_made(allocation: Allocation) -> bool:
        return allocation.is_new and allocation.role in _PIECEWISE and allocation.use is not Use.ALL_WEIGHTS

    alive = at_peak(without_guesses(facts.allocations))
    made = most_of(alive, is_made)
    if facts.request is None:
        temporary = most_of(alive, lambda allocation: allocation.role is PeakRole.TEMPORARIES)
        if facts.model or temporary * 2 < peak_of(alive):
            return None
    elif not made or peak_of(alive) - made >= (facts.room_bytes or 0):
        return None
    if facts.model:
        if (facts.loop.batch_size or 1) > 1 and not facts.has_smallest_batch:
            return None
        action = Message("use shorter sequences or smaller inputs")
        return Advice("smaller_input", Cost.REWRITING, action, "a smaller problem", None, changes_results=True)
    compiled = largest_holder(alive, lambda allocation: allocation.use is Use.COMPILED)
    cause = NOTHING
    action = Message("work on the data in pieces, or in place")
    if compiled:
        action = Message("`jax.lax.map(..., batch_size=n)` instead of `vmap`, or `jax.checkpoint` under `grad`")
        size = most_of(alive, lambda allocation: allocation.use is Use.COMPILED)
        cause = Message(f"The compiled function {compiled} takes {format_size(size)} for its temporaries.")
    return Advice("pieces", Cost.REWRITING, action, "same results", None, cause=cause)


RULES: list[Rule] = [fragmentation, pieces]
