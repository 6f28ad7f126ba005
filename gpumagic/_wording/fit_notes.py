"""What `--fit` says of the room, and of what it can and cannot put back."""

from collections.abc import Sequence

from gpumagic._core.units import format_count, format_list, format_size
from gpumagic._records.messages import Message

_SAVE_THE_VALUES = (
    "This kernel cannot use CUDA again, but the arrays have the values that they had before this cell, in host RAM: "
    "`torch.save` and CuPy's `.get()` work. Save them, then restart the kernel. `--max` keeps --fit below that value."
)
_SAVE_THE_REST = "This kernel cannot use CUDA again. Save what you can, then restart it."
TRACEBACK_DROPPED = Message("The traceback of the last out-of-memory error was dropped, to free its memory.")


def _listed(names: Sequence[str]) -> str:
    return format_list([f"`{name}`" for name in names], most=8)


def cuda_failed(name: str, value: int, error: str, is_rescued: bool) -> Message:
    outcome = _SAVE_THE_VALUES if is_rescued else _SAVE_THE_REST
    return Message(f"CUDA failed for good with {name} = {value:,} ({error}). {outcome}")


def no_room_for_a_copy(lack: str) -> Message:
    return Message(
        f"--fit copies the arrays in order to put them back afterwards, but {lack}. The cell has not run. "
        "Delete what it does not need; a NumPy array with `flags.writeable = False` needs no copy."
    )


def not_put_back(names: Sequence[str]) -> Message:
    examples = f", such as {_listed(names)}" if names else ""
    return Message(f"Not put back: files, iterators and other packages' objects{examples}.")


def used_by_threads(names: Sequence[str]) -> Message:
    return Message(f"Not put back, since another thread uses them: {_listed(names)}.")


def too_large_to_save(names: Sequence[str]) -> Message:
    return Message(f"Not all was put back in {format_list(names)}, for there are more items than `walk_limit`.")


def borrowed_memory(count: int) -> Message:
    return Message(f"Not put back: {format_count(count, 'array')} with borrowed memory that may have been freed.")


def leftovers_take_room(names: Sequence[str], size: int) -> Message:
    fact = f"{format_size(size)} of the room went to {format_list(names)}."
    return Message(f"{fact} `%gpureset` gives that back.", in_a_program=fact)


def old_values_take_room(names: Sequence[str], size: int) -> Message:
    return Message(
        f"{format_size(size)} of the room went to the old {format_list(names)}, which had to be put back. "
        f"After `del {', '.join(names)}`, a larger value may fit."
    )


def results_take_room(names: Sequence[str], size: int) -> Message:
    return Message(
        f"As in a loop, each run began with the {format_list(names)} of the run before, "
        f"which held {format_size(size)}. If the cell ends with `del {', '.join(names)}`, a larger value may fit."
    )


def left_for_others(size: int) -> Message:
    return Message(f"Other processes use this GPU, so {format_size(size)} of its free memory was left for them.")


def state_is_back(name: str, value: int) -> Message:
    return Message(f"{name} is {value:,} again. Variables, arrays, optimisers and random states are as they were.")
