"""Rules for the optimiser and the gradients."""

from gpumagic._core.units import format_size
from gpumagic._diagnosis.advice import Advice, Cost, Rule
from gpumagic._diagnosis.rules.holders import offloading
from gpumagic._diagnosis.timeline import at_peak, largest_holder, most_of, removing, scaling, used_for
from gpumagic._records.facts import Allocation, Facts, Framework, Use
from gpumagic._records.kinds import PeakRole
from gpumagic._records.messages import NOTHING, Message

_ONE_AT_A_TIME = 0.2  # of the temporaries for all weights, what updating them one by one takes, generously


def repair_note(facts: Facts) -> Message:
    if not (facts.optimiser and facts.optimiser.is_half_made):
        return NOTHING
    name = facts.optimiser.name
    return Message(
        f"{name} was left half made, and its next step would fail. Create it again, or `{name}.state.clear()`."
    )


def repair_code(facts: Facts) -> str:
    optimiser = facts.optimiser
    if not (optimiser and optimiser.is_half_made and optimiser.is_global):
        return ""
    return f"{optimiser.name}.state.clear(); {optimiser.name}.zero_grad()"


def fused_optimiser(facts: Facts) -> Advice | None:
    is_for_all_weights = used_for(Use.ALL_WEIGHTS)
    optimiser = facts.optimiser
    size = most_of(facts.allocations, is_for_all_weights)
    if not (optimiser and size):
        return None
    name = optimiser.name
    if optimiser.can_fuse:
        action = f"`fused=True` when you create {name}"
        # Loading the state moves its step counts to the GPU, where a fused step needs them.
        code = f"for _group in {name}.param_groups: _group.update(fused=True, foreach=False)"
        code += f"\n{name}.load_state_dict({name}.state_dict())"
        change = removing(is_for_all_weights)
    else:
        action = f"`foreach=False` when you create {name}"
        code = f"for _group in {name}.param_groups: _group.update(foreach=False)"
        change = scaling(is_for_all_weights, _ONE_AT_A_TIME)
    if facts.loop.framework is Framework.TRAINER and optimiser.class_name == "AdamW":
        action = '`optim="adamw_torch_fused"`'
    cause = Message(f"{optimiser.class_name}'s step takes {format_size(size)} more, to update all weights at once.")
    code = code if optimiser.is_global else ""
    return Advice("fused_optimiser", Cost.NOTHING, Message(action), "same results", change, code, cause=cause)


def offload_the_state(facts: Facts) -> Advice | None:
    def is_state(allocation: Allocation) -> bool:
        return allocation.role is PeakRole.OPTIMISER_STATE and allocation.holder in (name, "")

    # Work that is no training may also need the room.
    states = [allocation for allocation in facts.allocations if allocation.role is PeakRole.OPTIMISER_STATE]
    name = facts.optimiser.name if facts.optimiser else largest_holder(states, bool)
    is_global = facts.optimiser.is_global if facts.optimiser else name.isidentifier()
    if not (name and facts.can_offload and most_of(states, is_state)):
        return None
    action, code = offloading(name)
    if not is_global:
        action, code = Message(f"`gpumagic.offload({name})` after you create it"), ""
    return Advice("offload", Cost.HOST_RAM, action, "same results, slower", removing(is_state), code)


def clear_gradients_first(facts: Facts) -> Advice | None:
    """Finds the last step's gradients beside the activations, where they are dropped before the backward pass."""
    alive = at_peak(facts.allocations)
    needed_until = [allocation.end for allocation in alive if allocation.is_for_backward]
    if not (facts.is_measured and needed_until and facts.optimiser):
        return None
    gradients = (allocation for allocation in facts.allocations if allocation.role is PeakRole.GRADIENTS)
    first_use = min(needed_until)
    first_made = min(allocation.start for allocation in alive if allocation.is_for_backward)
    stale = {allocation for allocation in gradients if allocation.start < first_made <= allocation.end < first_use}
    if sum(allocation.size for allocation in stale.intersection(alive)) * 10 < sum(
        allocation.size for allocation in alive
    ):
        return None
    size = format_size(sum(allocation.size for allocation in stale))
    cause = Message(f"{size} of gradients is left from the step before.")
    action = Message(f"call `{facts.optimiser.name}.zero_grad()` before the forward pass")
    # Every step does the same, so one step's change is no prediction for the others.
    return Advice("clear_gradients", Cost.NOTHING, action, "same results", None, cause=cause)


RULES: list[Rule] = [fused_optimiser, offload_the_state, clear_gradients_first]
