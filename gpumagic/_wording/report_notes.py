"""The notes below a report, most of which say what it could not show."""

from collections.abc import Sequence

from gpumagic._core.units import format_list, format_size, format_threads, format_times
from gpumagic._records.messages import Code, Message

NO_PROCESS_FIGURE = Message(
    "The driver gives no figure for this process, as happens under WSL2, on Windows and in containers "
    "with a driver before 565. The rows come from the libraries' own counters."
)
NO_DEVICE_FIGURE = Message("The driver does not say how full this GPU is, as happens with unified memory.")
DRIVER_COUNTS_LESS = Message(
    "The driver counts less than the pools hold, so its figure is wrong or memory has just moved."
)
MORE_HOLDERS_POSSIBLE = Message(
    "The search stopped at its limit, so there may be more; see `%config GpuMagics.walk_limit`.",
    Code.SEARCH_INCOMPLETE,
    in_a_program="The search stopped at its limit, so there may be more.",
)
TENSORFLOW_POOL = Message(
    "The free part of TensorFlow's pool is counted under 'outside the pools'. It never shrinks; "
    "set `TF_FORCE_GPU_ALLOW_GROWTH=true` before TensorFlow starts."
)
RMM_POOL_UNKNOWN = Message(
    "What RMM's resource keeps for reuse is counted under 'outside the pools', since only a live buffer shows it."
)
TEMPORARY_RESULT = Message("This expression made a temporary array, which is already freed.")
BY_OLD_ADDRESSES = Message(
    "This follows the addresses that it had when it was last in a report; a newer array may have taken them.",
    Code.SEARCH_INCOMPLETE,
)
STILL_WORKS = Message(
    "It still works, more slowly. `%gpuoffload --undo` brings it back.",
    in_a_program="It still works, more slowly. `gpumagic.offload(undo=True)` brings it back.",
)
ALREADY_FREED = Message("It has been freed.")
NATIVE_MAY_LIST_POOLS = Message("Not every pool could be traced, so --native may list a pool's growth too.")
TASKS_RUNNING = Message(
    "what running tasks use, and hidden holders such as FFT plans, stay unnamed until the tasks are done."
)
COMPILED_CODE = Message("Modules and lines inside `torch.compile` cannot be told apart, so they count as the call.")


def fatal_error(error: str) -> Message:
    fact = f"CUDA has failed for good in this process ({error})."
    return Message(
        f"{fact} Only a kernel restart helps; "
        "save what you need from host memory first. Until then, `%gpureset --context --force` frees the GPU.",
        in_a_program=fact,
        on_a_cluster=f"{fact} Only `client.restart_workers` helps.",
    )


def figures_unknown(reason: str) -> Message:
    return Message(f"Some figures are unknown: {reason}.")


def search_limit(limit: int) -> Message:
    fact = f"The search for holders stopped at its limit of {limit:,} objects. The totals are right"
    return Message(f"{fact}; to name more, raise `%config GpuMagics.walk_limit`.", in_a_program=f"{fact}.")


def unseen_reference(size: int) -> Message:
    return Message(
        f"{format_size(size)} may stay when these holders go, since compiled code refers to it too, "
        "as for a DLPack export or an `atexit` function."
    )


def graphs_unread(version: str) -> Message:
    return Message(
        f"What autograd graphs keep is unnamed: PyTorch {version} shows it only by running their unpack hooks."
    )


def not_read_beside_threads(threads: Sequence[str]) -> Message:
    return Message(
        "Gradients, autograd graphs and garbage were not read, since that can crash while "
        f"{format_threads(threads)} may be using PyTorch.",
        Code.SEARCH_INCOMPLETE,
    )


def uncounted(reason: str) -> Message:
    return Message(f"{reason}. Any cache behind it is unknown, and lies under 'outside the pools' or in another pool.")


def row_summary(detail: str, advice: str) -> Message:
    return Message("; ".join(filter(None, [detail, advice])))


def is_offloaded(size: int) -> Message:
    fact = f"{format_size(size)} of this is in host RAM, and takes no GPU memory"
    return Message(
        f"{fact}; `%gpuoffload --undo` brings it back.",
        in_a_program=f"{fact}; `gpumagic.offload(undo=True)` brings it back.",
    )


def lines_incomplete(limit: int) -> Message:
    return Message(
        "--lines may have missed some allocations. It follows CuPy's ordinary pools on the cell's thread and "
        f"PyTorch's own allocator, for up to {limit:,} allocations."
    )


def native_unavailable(reason: str) -> Message:
    return Message(f"--native traced nothing: {reason}.")


def native_limit(limit: int) -> Message:
    return Message(f"--native stopped after {limit:,} allocations.")


def about_workers(workers: Sequence[str], note: str) -> Message:
    noun = "Workers" if len(workers) > 1 else "Worker"
    return Message(f"{noun} {format_list(workers)}: {note}")


def not_computed_yet(names: Sequence[str]) -> Message:
    return Message(f"Not all computed yet: {format_list(names)}. To count all of it, `distributed.wait` first.")


def errors_were_caught(count: int) -> Message:
    return Message(f"The cell ran out of GPU memory {format_times(count)} and went on, since the error was caught.")


def not_traced(libraries: Sequence[str]) -> Message:
    whose = f" of {format_list(libraries)}" if libraries else ""
    return Message(
        f"--peak could not follow every allocation{whose}. "
        "It follows CuPy's ordinary pools on the cell's thread, and PyTorch's own allocator while you are not "
        "recording its memory history."
    )


def deleted_unseen(cached: int) -> Message:
    fact = "No report saw its last value, so which memory it had is not known."
    if not cached:
        return Message(fact)
    fact += f" It may be in the {format_size(cached)} of cache"
    return Message(f"{fact}, which `%gpureset` gives back.", in_a_program=f"{fact}.")


def one_step_stands_out(step: int, others: int) -> Message:
    return Message(f"Only step {step:,} goes this high. The others peak at {format_size(others)} at most.")


def buffer_in_a_graph(path: str) -> Message:
    return Message(
        f"The buffer {path} is part of an autograd graph, which grows with each update of it. "
        "Update it under `torch.no_grad()`, or from `.detach()`."
    )
