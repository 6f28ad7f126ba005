"""Rules for memory that something keeps, and the work does not need on the GPU."""

from gpumagic._core.units import format_list, format_size
from gpumagic._diagnosis.advice import Advice, Cost, Rule
from gpumagic._diagnosis.timeline import Test, largest_array, largest_holder, most_of, removing, used_for
from gpumagic._records.facts import Allocation, Facts, Framework, Use
from gpumagic._records.messages import Code, Message

_RESET = Message("`%gpureset`", in_a_program="`gpumagic.reset()`")
_RESET_CODE = "import gpumagic; gpumagic.reset()"
_TO_HOST = {
    "CuPy": ".get()",
    "JAX": "jax.device_get()",
    "Numba": ".copy_to_host()",
    "PyTorch": ".cpu()",
    "simulated": ".get()",
}


def _largest(facts: Facts, use: Use) -> tuple[str, int, Test]:
    """Gives the largest holder of memory with this use, its bytes, and a test for them."""
    name = largest_holder(facts.allocations, used_for(use))

    def is_its(allocation: Allocation) -> bool:
        return allocation.use is use and allocation.holder == name

    return name, most_of(facts.allocations, is_its), is_its


def offloading(name: str) -> tuple[Message, str]:
    """Gives the words and the code that offload a variable."""
    words = Message(f"`%gpuoffload {name}`", in_a_program=f"`gpumagic.offload({name})`")
    return words, f"import gpumagic; gpumagic.offload({name})"


def leftovers(facts: Facts) -> Advice | None:
    is_leftover = used_for(Use.LEFTOVER)
    size = most_of(facts.allocations, is_leftover)
    if not size:
        return None
    names = list(dict.fromkeys(allocation.holder for allocation in filter(is_leftover, facts.allocations)))
    cause = Message(f"Leftovers hold {format_size(size)}: {format_list(names)}.")
    return Advice("reset", Cost.NOTHING, _RESET, "same results", removing(is_leftover), _RESET_CODE, cause=cause)


def other_librarys_cache(facts: Facts) -> Advice | None:
    cache = facts.other_cache
    if not (cache and cache.size_bytes):
        return None
    cause = Message(f"{facts.library} cannot use the {cache.name} ({format_size(cache.size_bytes)}).")
    action, code = (_RESET, _RESET_CODE) if cache.advice.code is Code.RESET_HELPS else (cache.advice, "")
    return Advice("other_cache", Cost.NOTHING, action, "same results", list, code, False, cause, cache.size_bytes)


def old_value(facts: Facts) -> Advice | None:
    is_its = used_for(Use.OLD_VALUE)
    name = largest_holder(facts.allocations, is_its).partition(" in ")[0]
    size = most_of(facts.allocations, is_its)
    if not size:
        return None
    cause = Message(f"The old {name} ({format_size(size)}) was alive while its replacement was built.")
    return Advice("delete_first", Cost.NOTHING, facts.old_value_advice, "same results", removing(is_its), cause=cause)


def second_copy_of_the_weights(facts: Facts) -> Advice | None:
    name, size, is_its = _largest(facts, Use.SECOND_WEIGHTS)
    if not size:
        return None
    if facts.loop.is_loading:
        action = Message('`torch.load(..., map_location="cpu")`')
        cause = Message("The checkpoint is being loaded onto the GPU, beside what is there.")
        return Advice("second_copy", Cost.NOTHING, action, "same results", removing(is_its), cause=cause)
    cause = Message(f"{name} holds a second copy of the weights ({format_size(size)}).")
    local, _, function = name.partition(" in ")
    if function:
        action, code = Message(f"`del {local}` once it is loaded"), ""
    else:
        words, code = offloading(name)
        ending = f", or `del {name}` if you are done with it"
        action = Message(words + ending, in_a_program=words.in_a_program + ending)
    return Advice("second_copy", Cost.NOTHING, action, "same results", removing(is_its), code, cause=cause)


def kept_graphs(facts: Facts) -> Advice | None:
    name, size, is_its = _largest(facts, Use.KEPT_GRAPH)
    if not size:
        return None
    variable = name.partition(" in ")[0]
    action = Message(f"`.item()` or `.detach()` on what goes into {variable}, or `torch.no_grad()` if nothing trains")
    cause = Message(f"{name} keeps {format_size(size)} of autograd graphs.")
    return Advice("detach", Cost.NOTHING, action, "same results", removing(is_its), cause=cause)


def growth(facts: Facts) -> Advice | None:
    name, size, is_its = _largest(facts, Use.GROWING)
    if not size:
        return None
    example = largest_array(facts.allocations, is_its)
    if facts.loop.is_evaluating and facts.loop.framework is Framework.TRAINER:
        action = Message("`eval_accumulation_steps=1`, or `preprocess_logits_for_metrics` to keep less")
        cause = Message(f"Evaluation gathers all logits on the GPU: {name} has {format_size(size)}{example}.")
        return Advice("evaluation", Cost.NOTHING, action, "same results", removing(is_its), cause=cause)
    method = f" with `{_TO_HOST[facts.library]}`" if facts.library in _TO_HOST else ""
    action = Message(f"keep only what you need in {name}, or move each piece to the host{method}")
    cause = Message(f"{name} grows as the loop goes on, and has reached {format_size(size)}{example}.")
    return Advice("growth", Cost.NOTHING, action, "same results", removing(is_its), cause=cause)


def offload_a_variable(facts: Facts) -> Advice | None:
    name, size, is_its = _largest(facts, Use.MOVABLE)
    if not (size and facts.can_offload):
        return None
    action, code = offloading(name)
    return Advice("offload_variable", Cost.HOST_RAM, action, "same results, slower to read", removing(is_its), code)


RULES: list[Rule] = [
    leftovers,
    other_librarys_cache,
    old_value,
    second_copy_of_the_weights,
    kept_graphs,
    growth,
    offload_a_variable,
]
