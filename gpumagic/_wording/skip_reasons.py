"""Why a reset or a move left something alone."""

from collections.abc import Sequence

from gpumagic._core.units import format_list, format_size, format_threads
from gpumagic._records.messages import Code, Message

GRAPH_MAY_USE = Message("a live CUDA graph may use this memory; delete the graph first")
TASK_MAY_USE = Message("a running task may be using them; reset again when it is done")
POINTER_IS_HELD = Message("something other than an array holds its pointer")
MEMORY_IS_HELD = Message("something other than an array holds its memory")
ADDRESS_IS_HELD = Message("a CUdeviceptr has its address")
ADDRESS_IS_WRAPPED = Message("another array was made from its address")
EXPORTED = Message("it was exported, as through DLPack")
READ_BY_TEXTURE = Message("a texture reads it")
SHARED_OR_BORROWED = Message("it is shared with another process, or borrowed from another array")
IN_A_PRIVATE_POOL = Message("it lies in the private pool of a CUDA graph or a `MemPool`")
USED_BY_COMPILED_CODE = Message("compiled code holds it and may know its address, as after an export through DLPack")
ON_AN_EXTERNAL_STREAM = Message("it belongs to a stream that is not PyTorch's own, and could not come back on it")
NOT_MOVABLE = Message("only memory that a PyTorch tensor or a CuPy array owns can move")
NO_ROOM = Message(
    "there is no room on the GPU, or under its pool's limit; `%gpuoffload --undo` tries again",
    Code.NO_ROOM,
    in_a_program="there is no room on the GPU, or under its pool's limit; `gpumagic.offload(undo=True)` tries again",
)


def threads_may_use(threads: Sequence[str]) -> Message:
    return Message(f"{format_threads(threads)} may be using this memory")


def stack_may_be_chosen(limit: int, size: int) -> Message:
    def with_command(command: str) -> str:
        doubt = f"you may have chosen its limit, now {format_size(limit)}"
        return f"{doubt}; `{command}` lowers it and frees {format_size(size)}"

    return Message(
        with_command("%gpureset --stack"),
        in_a_program=with_command("gpumagic.reset(stack=True)"),
        on_a_cluster=with_command("%gpureset --dask --stack"),
    )


def held_elsewhere(name: str) -> Message:
    fact = "something else holds its memory too"
    return Message(f"{fact}; `%gpumem why {name}` names it", in_a_program=fact, on_a_cluster=fact)


def cannot_move(reason: str, size: int) -> Message:
    return Message(f"{reason}, so it still pins {format_size(size)}")


def shared_with_library(library: str) -> Message:
    return Message(f"a {library} array shares it")


def compiled_into_a_kernel(library: str) -> Message:
    return Message(f"a {library} kernel has its address compiled in")


def may_hold_any_address(obstacle: str) -> Message:
    return Message(f"{obstacle}, which may be using the memory of any array")


def pool_is_kept(names: Sequence[str]) -> Message:
    return Message(f"it can only go as a whole, and is kept by {format_list(names, most=8)}")
