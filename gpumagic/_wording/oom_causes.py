"""Why an allocation failed, and what to do about it."""

from collections.abc import Sequence

from gpumagic._core.units import format_list, format_size
from gpumagic._records.messages import Message

WORK_IN_PLACE = Message("it is also an input, so work in place")
DOES_NOT_FIT = Message("The live data does not fit: delete a holder, or use smaller batches or narrower types.")
NO_VALUE_FITS = Message("The live data does not fit even so: delete a holder, or use narrower types.")
PASS_DOES_NOT_FIT = Message(
    "The model's activations do not fit. `%%gpumem --fit batch_size`, with the name of your own variable, finds the "
    "size that does. `%%gpumem --peak` shows what a smaller one needs, by module and line.",
    in_a_program="The model's activations do not fit, so use smaller batches.",
)


def others_fill_the_gpu(size: int, gpu: str) -> Message:
    return Message(f"Other processes hold {format_size(size)} of {gpu}; `gpumagic ps` names them.")


def larger_than_the_gpu(size: int) -> Message:
    return Message(f"That is more than the whole GPU has for arrays ({format_size(size)}), so check the shapes.")


def pool_limit(library: str, size: int, setting: str) -> Message:
    return Message(f"{library} may use only {format_size(size)}, set by `{setting}`.")


def other_processes(size: int, of_children: int) -> Message:
    fact = f"It would fit but for other processes, which hold {format_size(size)}"
    if not of_children:
        return Message(f"{fact}; see `gpumagic ps`.")
    if of_children == size:
        fact = f"It would fit but for this process's own children, which hold {format_size(size)}."
    else:
        fact += f". Of that, its own children hold {format_size(of_children)}."
    return Message(f"{fact} `%gpumem` says how to end them.", in_a_program=fact)


def used_outside_our_pools(size: int) -> Message:
    return Message(
        f"{format_size(size)} of the GPU is used outside this process's pools, probably by other processes. "
        "The driver does not say which."
    )


def _with_advice(fact: str, advice: Message) -> Message:
    return Message(f"{fact}; {advice}.", in_a_program=f"{fact}; {advice.in_a_program}.")


def old_value_alive(name: str, size: int, advice: Message) -> Message:
    return _with_advice(f"The old {name} ({format_size(size)}) was alive while its replacement was built", advice)


def other_librarys_cache(library: str, cache: str, size: int, advice: Message) -> Message:
    return _with_advice(f"{library} cannot use the {cache} ({format_size(size)})", advice)


def graphs_are_kept(name: str, size: int, advice: Message) -> Message:
    return _with_advice(f"{name} keeps {format_size(size)} of autograd graphs", advice)


def delete_first(name: str) -> Message:
    return Message(f"`del {name}` first")


def reset_first(name: str) -> Message:
    return Message(
        f"an output keeps it too, so `%gpureset {name}` first",
        in_a_program=f"an output keeps it too, so `gpumagic.reset({name!r})` first",
    )


def leftovers(size: int, names: Sequence[str], has_garbage: bool) -> Message:
    def fact(garbage: str) -> str:
        holders = [*names, garbage] if has_garbage else names
        return f"Leftovers hold {format_size(size)}: {format_list(holders)}."

    in_a_notebook = fact("garbage (often an earlier error's traceback)")
    return Message(
        f"{in_a_notebook} Run `%gpureset`, then this cell again.",
        in_a_program=f"{fact('garbage')} `gpumagic.reset()` gives that back.",
    )


def fragmentation(size: int, pinned: str, can_compact: bool, can_expand: bool) -> Message:
    fact = f"Fragmentation: {format_size(size)} is free, but in blocks that are {pinned}"
    prevention = " `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` avoids it." if can_expand else ""
    if can_compact:
        magic, function = "`%gpureset --compact` moves those", "`gpumagic.reset(compact=True)` moves those"
    else:
        magic, function = "delete those, then `%gpureset`", "delete those, then `gpumagic.reset()`"
    return Message(f"{fact}; {magic}.{prevention}", in_a_program=f"{fact}; {function}.{prevention}")


def two_steps(leftovers: int, name: str, size: int, advice: Message) -> Message:
    steps = f"for {format_size(leftovers)} of leftovers, and for the old {name} ({format_size(size)})"
    return Message(
        f"It takes two steps: `%gpureset` {steps}, {advice}.",
        in_a_program=f"It takes two steps: `gpumagic.reset()` {steps}, {advice.in_a_program}.",
    )


def enough_for_the_request(others: int, stuck: int, taken: int) -> Message:
    sizes = {"is used by other processes": others, "is free inside partly used blocks": stuck}
    facts = " and ".join(f"{format_size(size)} {what}" for what, size in sizes.items() if size)
    return Message(
        f"{facts}. That would cover this request, but the call had already taken {format_size(taken)}, "
        "and may need much more."
    )


def offloading_is_enough(name: str, size: int, needs_reset: bool) -> Message:
    effect = (
        f"makes room without deleting: it keeps {format_size(size)} in host RAM, where it still works, more slowly."
    )
    text = f"`%gpuoffload {name}` {effect}"
    if needs_reset:
        text += " Run `%gpureset` too, for what the failed call holds."
    return Message(text, in_a_program=f"`gpumagic.offload({name})` {effect}")


def reset_would_free(size: int) -> Message:
    amount = f"about {format_size(size)}" if size > 0 else "nothing"
    # A program's note comes when it has ended, and has given all its memory back.
    return Message(f"A plain `%gpureset` would give back {amount}.", in_a_program="")
