"""What the note after an out-of-memory error says beside the diagnosis."""

from collections.abc import Sequence

from gpumagic._core.units import format_list, format_size, format_size_to_type
from gpumagic._records.messages import Message

WORK_IN_PLACE = Message("work in place, since it is also an input")


def others_fill_the_gpu(size: int, gpu: str) -> Message:
    return Message(f"Other processes hold {format_size(size)} of {gpu}; `gpumagic ps` names them.")


def delete_first(names: Sequence[str]) -> Message:
    return Message(f"`del {', '.join(names)}` first")


def reset_first(names: Sequence[str]) -> Message:
    quoted = ", ".join(map(repr, names))
    return Message(
        f"`%gpureset {' '.join(names)}` first, since an output keeps it too",
        in_a_program=f"`gpumagic.reset({quoted})` first, since an output keeps it too",
    )


def failed_results(names: Sequence[str]) -> Message:
    return Message(f"The failed call's results are in {format_list(names)}. Each use raises again, so make them anew.")


def traceback_holds(size: int) -> Message:
    fact = f"The traceback holds {format_size(size)}"
    return Message(f"{fact} until you run the same cell again, or `%gpureset`.", in_a_program=f"{fact}.")


def _commands(size: int | None) -> tuple[str, str]:
    word = format_size_to_type(size) if size else "on"
    return f"`%gpuspill {word}`", f"`gpumagic run --spill {word}`"


def spilling_would_work(size: int | None) -> Message:
    magic, command = _commands(size)
    fact = "Or run it unchanged, much more slowly,"
    return Message(f"{fact} after {magic}.", in_a_program=f"{fact} with {command}.")


def reserve_is_full(size: int, larger: int | None, is_in_block: bool) -> Message:
    fact = f"The reserve of {format_size(size)} in host RAM had no room either"
    if not larger:
        return Message(f"{fact}, and this machine has too little for one that is large enough.")
    if is_in_block:
        return Message(f'{fact}; `gpumagic.spill("{format_size_to_type(larger)}")` has a larger one.')
    magic, command = _commands(larger)
    return Message(f"{fact}; {magic} makes it larger.", in_a_program=f"{fact}; {command} has a larger one.")


def could_not_spill(library: str, reason: str) -> Message:
    return Message(f"{library} could not spill this, since {reason}.")
