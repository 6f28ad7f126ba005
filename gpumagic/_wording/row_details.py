"""What a row of a ledger, or a step of a reset, is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpumagic._core.units import format_count, format_list, format_size
from gpumagic._records.kinds import Role
from gpumagic._records.messages import Message

if TYPE_CHECKING:
    from gpumagic._records.ledger import RoleBytes

IN_A_CYCLE = Message("unreachable, but in a reference cycle")
GRADIENT_CYCLE = Message("with a gradient that `backward(create_graph=True)` tied in a cycle, which a reset breaks")
HELD_BY_COMPILED_CODE = Message("kept by compiled code, such as a DLPack export, a hook or atexit")
FUNCTION_CACHE = Message("results kept by lru_cache")
CLASS_ATTRIBUTE = Message("a class attribute")
KEPT_FOR_A_THREAD = Message("kept for a thread")
CONTEXT_VARIABLE = Message("a ContextVar's value")
MODULE_GLOBAL = Message("a module's global")
SAVED_FOR_BACKWARD = Message("saved for backward")
REMADE_WHEN_NEEDED = Message("PyTorch makes them again when needed")
HOLDER_NOT_FOUND = Message("live, holder not found")
NOT_IN_THE_DRIVERS_FIGURE = Message("counted above, but left out of the driver's figure")
HEADROOM = Message("goes to cuBLAS, cuDNN and the like when the GPU is full")
OUTSIDE_THE_POOLS = Message("CUDA context, loaded CUDA kernels, native allocations")
FREE_OR_UNNAMED = Message("free, or held by something that was not found")
TENSORS_UNKNOWN = Message("TensorFlow does not show which they are")
UNHELD_TASK_RESULTS = Message("task results that no variable holds")
KEPT_FOR_REUSE = Message("keeps this for reuse")

_RESIDUAL_ROLES = (Role.BUFFERS, Role.STATE, Role.ITSELF, Role.OTHER)


def _shares(roles: Sequence[RoleBytes]) -> str:
    """Lists the roles that have at least a thousandth of the memory, with the weights first."""
    total = sum(share.size_bytes for share in roles)
    shown = [share for share in roles if share.size_bytes * 1000 >= total]
    shown.sort(key=lambda share: (share.role in _RESIDUAL_ROLES, share.role != Role.WEIGHTS, share.role))
    return ", ".join(f"{share.role} {format_size(share.size_bytes)}" for share in shown)


def holder(
    what: str,
    where: str = "",
    roles: Sequence[RoleBytes] = (),
    elsewhere: tuple[int, Sequence[str]] | None = None,
    view_bytes: int | None = None,
    largest: str = "",
) -> Message:
    text = ": ".join(filter(None, [where, what, _shares(roles)]))
    if largest:
        text += f", the largest in {largest}"
    if elsewhere:
        size, names = elsewhere
        owners = names[0] if len(names) == 1 else f"{len(names)} other names"
        text += f"; {format_size(size)} more is counted under {owners}"
    if view_bytes is not None:
        text += f": a view of {format_size(view_bytes)} keeps its whole base"
    return Message(text)


def arrays(count: int, library: str) -> Message:
    return Message(format_count(count, f"{library} array"))


def container(cls: str, contents: str) -> Message:
    return Message(f"{cls} of {contents}")


def local_variables(paths: Sequence[str]) -> Message:
    return Message(", ".join(paths))


def still_held_by(names: Sequence[str], size: int | None = None, variables: Sequence[str] = ()) -> Message:
    text = f"still held by {format_list(names) or 'something else'}"
    if size is not None:
        text = f"{format_size(size)} is {text}"
    return Message(text, variables=variables)


def in_a_closure(variable: str, function: str) -> Message:
    return Message(f"{variable} in the closure of {function}")


def default_argument(function: str) -> Message:
    return Message(f"a default argument of {function}")


def hook(path: str) -> Message:
    return Message(f"a hook in {path}")


def stored_exception(local: str | None) -> Message:
    return Message(f"{local} of a stored exception" if local else "a stored exception")


def suspended_frame(local: str | None, cls: str) -> Message:
    return Message(f"{local or 'a value'}, a suspended {cls}")


def running_local(function: str, thread: str) -> Message:
    return Message(f"local variable of {function}, running in {thread}")


def and_more(count: int, detail: str) -> Message:
    return Message("; ".join(filter(None, [f"and {count:,} more", detail])))


def block_rounding(pool: str) -> Message:
    return Message(f"{pool} does not split a block that is under twice the size asked for")


def set_aside_for_graphs(pool: str) -> Message:
    return Message(f"set aside by {pool} for CUDA graphs")


def set_aside_privately(pool: str) -> Message:
    return Message(f"set aside by {pool} for a MemPool, or for CUDA graphs that share a pool")


def pool_in_use(size: int) -> Message:
    return Message(f"{format_size(size)} of the pool is in use")


def pinned_by(names: Sequence[str]) -> Message:
    return Message(f"pinned by {', '.join(names) or 'live neighbours'}")


def stack_per_thread(limit: int, threads: int) -> Message:
    return Message(f"{format_size(limit)} for each of {threads:,} threads")


def task_results(prefixes: Sequence[str]) -> Message:
    return Message(f"results of {format_list(prefixes)} tasks")


def native_allocations(count: int) -> Message:
    return Message(f"{count:,} outside any pool; their addresses are no longer valid")
