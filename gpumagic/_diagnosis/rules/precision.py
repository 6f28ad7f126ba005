"""Rules for the types of weights and arrays."""

from collections.abc import Sequence

from gpumagic._core.units import format_size
from gpumagic._diagnosis.advice import Advice, Cost, Rule
from gpumagic._diagnosis.rules.activations import code_for
from gpumagic._diagnosis.timeline import Change, largest_array, most_of, peak_of, scaling
from gpumagic._records.facts import HALF_TYPES, OF_A_PASS, Allocation, Facts, Framework, Model, Use
from gpumagic._records.kinds import PeakRole
from gpumagic._records.messages import Message

_DOUBLES = ("float64", "complex128")
_OF_A_MODEL = (*OF_A_PASS, PeakRole.WEIGHTS, PeakRole.GRADIENTS, PeakRole.OPTIMISER_STATE)
_LEAST_SHARE_OF_DOUBLES = 0.15
_NEARLY_ALL = 0.9


def _is_in_mixed_precision(facts: Facts) -> bool:
    made = (allocation for allocation in facts.allocations if allocation.role is PeakRole.ACTIVATIONS)
    return any(allocation.array and allocation.array.dtype in HALF_TYPES for allocation in made)


def _autocast_code(model: Model) -> str:
    return f'import torch; {model.name}.forward = torch.autocast("cuda", torch.bfloat16)({model.name}.forward)'


def _under_autocast(model: Model) -> Change:
    def change(allocations: Sequence[Allocation]) -> list[Allocation]:
        saved = [allocation for allocation in allocations if allocation.autocast_share is not None]
        if not saved:
            return list(allocations)
        mean = sum(allocation.size * (allocation.autocast_share or 0) for allocation in saved)
        mean /= max(1, sum(allocation.size for allocation in saved))
        changed = []
        for allocation in allocations:
            is_of_pass = allocation.role in OF_A_PASS and allocation.use is not Use.ALL_WEIGHTS
            share = mean if is_of_pass and allocation.use is not Use.LOGITS else 1
            share = share if allocation.autocast_share is None else allocation.autocast_share
            changed.append(allocation._replace(size=int(allocation.size * share)))
        # The weights' copies come and go with the activations.
        most_saved = max(1, peak_of(saved))
        for allocation in saved:
            size = model.cast_bytes // 2 * allocation.size // most_saved
            changed.append(allocation._replace(size=size, use=Use.WEIGHT_COPY, autocast_share=None))
        return changed

    return change


def mixed_precision(facts: Facts) -> Advice | None:
    model = facts.model
    loop = facts.loop
    has_saved = any(allocation.autocast_share is not None for allocation in facts.allocations)
    if not (model and model.dtype == "float32" and loop.has_backward and has_saved) or _is_in_mixed_precision(facts):
        return None
    actions = {
        Framework.TRAINER: ("`bf16=True`", "`fp16=True`"),
        Framework.LIGHTNING: ('`Trainer(precision="bf16-mixed")`', '`Trainer(precision="16-mixed")`'),
        Framework.NONE: (
            '`with torch.autocast("cuda", torch.bfloat16):` around the forward pass',
            '`with torch.autocast("cuda"):` around the forward pass, with a `GradScaler`',
        ),
    }
    with_bfloat16, with_float16 = actions[loop.framework]
    action = Message(with_bfloat16 if loop.has_bfloat16 else with_float16)
    code = code_for(model, _autocast_code(model)) if loop.has_bfloat16 else ""
    return Advice(
        "mixed_precision", Cost.PRECISION, action, "results change slightly", _under_autocast(model), code, True
    )


def _is_of_the_model(allocation: Allocation) -> bool:
    return allocation.role in _OF_A_MODEL and allocation.use is not Use.LEFTOVER


def narrower_weights(facts: Facts) -> Advice | None:
    def is_halved(allocation: Allocation) -> bool:
        is_half = allocation.array is not None and allocation.array.dtype in HALF_TYPES
        # A language model computes these in float32 all the same.
        stays_wide = allocation.use in (Use.LOGITS, Use.NORM) and facts.loop.has_backward
        return _is_of_the_model(allocation) and not (is_half or (stays_wide and model and model.takes_tokens))

    model = facts.model
    if not (model and model.dtype == "float32"):
        return None
    dtype = "torch.bfloat16" if facts.loop.has_bfloat16 else "torch.float16"
    code = f"import torch; {model.name}.to({dtype})"
    action = f"`{model.name}.to({dtype})`"
    if not model.takes_tokens:
        action += ", and the inputs too"
        code += "\n" + _autocast_code(model).replace("torch.bfloat16", dtype).removeprefix("import torch; ")
    optimiser = facts.optimiser
    if optimiser and facts.loop.has_backward:
        # Loading casts the state to the type of the weights.
        code = f"{code}\n{optimiser.name}.load_state_dict({optimiser.name}.state_dict())" if optimiser.is_global else ""
    effect = "results change, and small updates are lost" if facts.loop.has_backward else "results change slightly"
    cost = Cost.NARROWER_TYPE if facts.loop.has_backward else Cost.PRECISION
    return Advice("narrower_type", cost, Message(action), effect, scaling(is_halved, 0.5), code_for(model, code), True)


def _may_be_input(allocation: Allocation) -> bool:
    """Says whether a global variable holds it. A local may be a library's, or only a step on the way."""
    is_global = bool(allocation.holder) and " in " not in allocation.holder
    return is_global and allocation.role is PeakRole.VARIABLES and allocation.use is not Use.LEFTOVER


def doubles(facts: Facts) -> Advice | None:
    def is_double(allocation: Allocation) -> bool:
        return allocation.array is not None and allocation.array.dtype in _DOUBLES

    def is_unknown(allocation: Allocation) -> bool:
        return allocation.is_new and allocation.array is None

    model = facts.model
    effect = "results change slightly"
    if model and model.dtype == "float64":
        action = Message(f"`{model.name}.float()`, and float32 inputs")
        cause = Message(f"{model.name} works in float64, which takes twice the memory of float32.")
        change = scaling(lambda allocation: _is_of_the_model(allocation) or is_double(allocation), 0.5)
        return Advice("narrower_type", Cost.TIME, action, effect, change, "", True, cause)
    size = most_of(facts.allocations, is_double)
    peak = most_of(facts.allocations, bool)
    if not size or size < peak * _LEAST_SHARE_OF_DOUBLES:
        return None
    inputs = [allocation for allocation in facts.allocations if is_double(allocation) and _may_be_input(allocation)]
    # One from before the work is the likelier cause.
    name = min(inputs, key=lambda allocation: allocation.is_new).holder if inputs else ""
    example = largest_array(facts.allocations, is_double)
    cause = Message(f"{format_size(size)} is in double precision{example}.")
    where = f"make {name} and the other inputs" if name else "make the inputs"
    action = Message(f"{where} `float32`, since one float64 input widens the result")
    is_known = most_of(facts.allocations, is_unknown) <= peak * (1 - _NEARLY_ALL)
    return Advice(
        "narrower_type", Cost.PRECISION, action, effect, scaling(is_double, 0.5) if is_known else None, "", True, cause
    )


RULES: list[Rule] = [mixed_precision, narrower_weights, doubles]
