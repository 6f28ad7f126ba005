"""The wording of every detail, piece of advice, reason and note in a record. Commands stand between backticks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpumagic._core.units import format_count, format_list, format_size, format_threads, format_times
from gpumagic._records.kinds import Role
from gpumagic._records.ledger import RoleBytes
from gpumagic._records.messages import Code, Message

Wording = str | Callable[..., str]  # a template for `str.format`, or a function of the arguments


def _holder(
    what: str,
    where: str = "",
    roles: Sequence[RoleBytes] = (),
    elsewhere: tuple[int, Sequence[str]] | None = None,
    view_bytes: int | None = None,
    largest: str = "",
) -> str:
    total = sum(share.size_bytes for share in roles)
    ordered = sorted(roles, key=lambda share: (share.role in _RESIDUAL_ROLES, share.role != Role.WEIGHTS, share.role))
    shown = [share for share in ordered if share.size_bytes * 1000 >= total]
    shares = ", ".join(f"{share.role} {format_size(share.size_bytes)}" for share in shown)
    text = ": ".join(filter(None, [where, what, shares]))
    if largest:
        text += f", the largest in {largest}"
    if elsewhere:
        size, names = elsewhere
        text += f"; {format_size(size)} more is counted under "
        text += names[0] if len(names) == 1 else f"{len(names)} other names"
    return text if view_bytes is None else f"{text}: a view of {format_size(view_bytes)} keeps its whole base"


def _still_held_by(names: Sequence[str], size: int | None = None, variables: Sequence[str] = ()) -> str:
    """Names what still holds the memory. `variables` is not worded here: the view of a reset reads it."""
    subject = "" if size is None else f"{format_size(size)} is "
    holders = format_list(names) or "something else"
    return f"{subject}still held by {holders}"


_RESIDUAL_ROLES = (Role.BUFFERS, Role.STATE, Role.ITSELF, Role.OTHER)
_DETAILS: dict[Code, Wording] = {
    Code.NAME: "{text}",
    Code.HOLDER: _holder,
    Code.ARRAYS: lambda count, library: format_count(count, f"{library} array"),
    Code.CONTAINER: "{cls} of {contents}",
    Code.LOCALS: lambda paths: ", ".join(paths),
    Code.STILL_HELD_BY: _still_held_by,
    Code.IN_A_CYCLE: "unreachable, but in a reference cycle",
    Code.GRADIENT_CYCLE: "with a gradient that `backward(create_graph=True)` tied in a cycle, which a reset breaks",
    Code.HELD_BY_COMPILED_CODE: "kept by compiled code, such as a DLPack export, a hook or atexit",
    Code.IN_A_CLOSURE: "{variable} in the closure of {function}",
    Code.DEFAULT_ARGUMENT: "a default argument of {function}",
    Code.HOOK: "a hook in {path}",
    Code.FUNCTION_CACHE: "results kept by lru_cache",
    Code.STORED_EXCEPTION: lambda local: f"{local} of a stored exception" if local else "a stored exception",
    Code.SUSPENDED_FRAME: lambda local, cls: f"{local or 'a value'}, a suspended {cls}",
    Code.CLASS_ATTRIBUTE: "a class attribute",
    Code.KEPT_FOR_A_THREAD: "kept for a thread",
    Code.CONTEXT_VARIABLE: "a ContextVar's value",
    Code.MODULE_GLOBAL: "a module's global",
    Code.RUNNING_LOCAL: "local variable of {function}, running in {thread}",
    Code.SAVED_FOR_BACKWARD: "saved for backward",
    Code.AND_MORE: lambda count, detail: "; ".join(filter(None, [f"and {count:,} more", detail])),
    Code.BLOCK_ROUNDING: "{pool} does not split a block that is under twice the size asked for",
    Code.REMADE_WHEN_NEEDED: "PyTorch makes them again when needed",
    Code.HOLDER_NOT_FOUND: "live, holder not found",
    Code.SET_ASIDE_FOR_GRAPHS: "set aside by {pool} for CUDA graphs",
    Code.SET_ASIDE_PRIVATELY: "set aside by {pool} for a MemPool, or for CUDA graphs that share a pool",
    Code.POOL_IN_USE: lambda size: f"{format_size(size)} of the pool is in use",
    Code.PINNED_BY: lambda names: f"pinned by {', '.join(names) or 'live neighbours'}",
    Code.NOT_IN_THE_DRIVERS_FIGURE: "counted above, but left out of the driver's figure",
    Code.STACK_PER_THREAD: lambda limit, threads: f"{format_size(limit)} for each of {threads:,} threads",
    Code.OUTSIDE_THE_POOLS: "CUDA context, loaded CUDA kernels, native allocations",
    Code.FREE_OR_UNNAMED: "free, or held by something that was not found",
    Code.TENSORS_UNKNOWN: "TensorFlow does not show which they are",
    Code.TASK_RESULTS: lambda prefixes: f"results of {format_list(prefixes)} tasks",
    Code.UNHELD_TASK_RESULTS: "task results that no variable holds",
    Code.KEPT_FOR_REUSE: "keeps this for reuse",
    Code.NATIVE_ALLOCATIONS: "{count:,} outside any pool; their addresses are no longer valid",
}

_ADVICE: dict[Code, Wording] = {
    Code.RESET_FREES: "`%gpureset` gives this back",
    Code.RESET_DROPS: "`%gpureset` drops it",
    Code.RESET_KEEPS_SMALL_OUTPUTS: "`%gpureset` keeps outputs under 1 MiB",
    Code.RESET_FREES_STACK: "`%gpureset` gives this back if a CUDA kernel raised it",
    Code.COMPACT: "`%gpureset --compact` moves what pins it",
    Code.ONLY_REUSABLE: "the pool can reuse it, but not give it back",
    Code.DELETE_GRAPHS: "delete the graphs, then `%gpureset`",
    Code.DELETE_POOL: "delete the MemPool or the graphs that use it, then `%gpureset`",
    Code.RESET_COMPILER: "`torch.compiler.reset()`, then `%gpureset`",
    Code.SEARCH_FURTHER: "`%gpumem` searches further",
    Code.TRACE_LINES: "`%%gpumem --lines` shows where it is made",
    Code.WAIT_FOR_THREADS: "look again when the other threads are idle",
    Code.DETACH: "keep `.item()` or `.detach()` to let the graph go",
    Code.NO_GRAD: "if no backward pass follows, make it under `torch.no_grad()`",
    Code.COPY_VIEW: "use `{method}`",
    Code.DELETE_DERIVED: "delete what was made from it",
    Code.REMOVE_HOOK: "call `.remove()` on the hook's handle",
    Code.CLEAR_FUNCTION_CACHE: "`{path}.cache_clear()`",
    Code.FREED_WITH: "freed when {path} goes",
    Code.KEEP_ERROR_TEXT: "keep `str({path})` instead",
    Code.CLOSE_GENERATOR: "`{path}.close()`",
    Code.CLEAR_ATTRIBUTE: "clear `{path}`",
    Code.CLEAR_GLOBAL: "clear `{path}` if its module can do without",
    Code.SET_CONTEXT_VARIABLE: "set it to something else",
    Code.FREED_WITH_THREAD: "freed when the thread ends",
    Code.FREED_ON_RETURN: "freed when that function returns",
    Code.JAX_PREALLOCATES: (
        "`%gpureset --compact` gives it back once no JAX array is left; "
        "`XLA_PYTHON_CLIENT_PREALLOCATE=false`, set before JAX starts, keeps it small"
    ),
    Code.JAX_NEVER_SHRINKS: "JAX keeps it for reuse; `%gpureset --compact` gives it back once no JAX array is left",
    Code.RMM_NEVER_SHRINKS: (
        "RMM never shrinks its pool; choose a smaller `initial_pool_size`, or `CudaAsyncMemoryResource`"
    ),
    Code.FREED_WITH_TASKS: "they go when no task or client needs them",
    Code.DELETE_OUTPUT: "`%xdel _{number}` lets them go",
    Code.FREED_BY_NEXT_ERROR: "they go with the next error",
}


def _stack_may_be_chosen(limit: int, size: int, command: str = "%gpureset") -> str:
    return (
        f"you may have chosen its limit, now {format_size(limit)}; "
        f"`{command} --stack` lowers it and frees {format_size(size)}"
    )


_REASONS_TO_SKIP: dict[Code, Wording] = {
    Code.GRAPH_MAY_USE: "a live CUDA graph may use this memory; delete the graph first",
    Code.THREADS_MAY_USE: lambda threads: f"{format_threads(threads)} may be using this memory",
    Code.TASK_MAY_USE: "a running task may be using them; reset again when it is done",
    Code.STACK_MAY_BE_CHOSEN: _stack_may_be_chosen,
    Code.HELD_ELSEWHERE: "something else holds its memory too; `%gpumem why {name}` names it",
    Code.CANNOT_MOVE: lambda reason, size: f"{reason}, so it still pins {format_size(size)}",
    Code.POINTER_IS_HELD: "something other than an array holds its pointer",
    Code.MEMORY_IS_HELD: "something other than an array holds its memory",
    Code.ADDRESS_IS_HELD: "a CUdeviceptr has its address",
    Code.ADDRESS_IS_WRAPPED: "another array was made from its address",
    Code.EXPORTED: "it was exported, as through DLPack",
    Code.READ_BY_TEXTURE: "a texture reads it",
    Code.SHARED_WITH_LIBRARY: "a {library} array shares it",
    Code.SHARED_OR_BORROWED: "it is shared with another process, or borrowed from another array",
    Code.IN_A_PRIVATE_POOL: "it lies in the private pool of a CUDA graph or a `MemPool`",
    Code.USED_BY_COMPILED_CODE: "compiled code holds it and may know its address, as after an export through DLPack",
    Code.ON_AN_EXTERNAL_STREAM: "it belongs to a stream that is not PyTorch's own, and could not come back on it",
    Code.COMPILED_INTO_A_KERNEL: "a {library} kernel has its address compiled in",
    Code.MAY_HOLD_ANY_ADDRESS: "{obstacle}, which may be using the memory of any array",
    Code.NOT_MOVABLE: "only memory that a PyTorch tensor or a CuPy array owns can move",
    Code.NO_ROOM: "there is no room on the GPU, or under its pool's limit; `%gpuoffload --undo` tries again",
    Code.POOL_IS_KEPT: lambda names: f"it can only go as a whole, and is kept by {format_list(names, most=8)}",
}

_NOTES: dict[Code, Wording] = {
    Code.FATAL_ERROR: (
        "CUDA has failed for good in this process ({error}). Only a kernel restart helps; "
        "save what you need from host memory first. Until then, `%gpureset --context --force` frees the GPU."
    ),
    Code.FIGURES_UNKNOWN: "Some figures are unknown: {reason}.",
    Code.NO_PROCESS_FIGURE: (
        "The driver gives no figure for this process, as happens under WSL2, on Windows and in containers "
        "with a driver before 565. The rows come from the libraries' own counters."
    ),
    Code.NO_DEVICE_FIGURE: "The driver does not say how full this GPU is, as happens with unified memory.",
    Code.DRIVER_COUNTS_LESS: (
        "The driver counts less than the pools hold, so its figure is wrong or memory has just moved."
    ),
    Code.SEARCH_LIMIT: (
        "The search for holders stopped at its limit of {limit:,} objects. "
        "The totals are right; to name more, raise `%config GpuMagics.walk_limit`."
    ),
    Code.MORE_HOLDERS_POSSIBLE: (
        "The search stopped at its limit, so there may be more; see `%config GpuMagics.walk_limit`."
    ),
    Code.UNSEEN_REFERENCE: lambda size: (
        f"{format_size(size)} may stay when these holders go, since compiled code refers to it too, "
        "as for a DLPack export or an `atexit` function."
    ),
    Code.GRAPHS_UNREAD: (
        "What autograd graphs keep is unnamed: PyTorch {version} shows it only by running their unpack hooks."
    ),
    Code.NOT_READ_BESIDE_THREADS: lambda threads: (
        "Gradients, autograd graphs and garbage were not read, since that can crash while "
        f"{format_threads(threads)} may be using PyTorch."
    ),
    Code.UNCOUNTED: "{reason}. Any cache behind it is unknown, and lies under 'outside the pools' or in another pool.",
    Code.TENSORFLOW_POOL: (
        "The free part of TensorFlow's pool is counted under 'outside the pools'. It never shrinks; "
        "set `TF_FORCE_GPU_ALLOW_GROWTH=true` before TensorFlow starts."
    ),
    Code.RMM_POOL_UNKNOWN: (
        "What RMM's resource keeps for reuse is counted under 'outside the pools', since only a live buffer shows it."
    ),
    Code.ROW_SUMMARY: lambda detail, advice: "; ".join(filter(None, [detail, advice])),
    Code.TEMPORARY_RESULT: "This expression made a temporary array, which is already freed.",
    Code.BY_OLD_ADDRESSES: (
        "This follows the addresses that it had when it was last in a report; a newer array may have taken them."
    ),
    Code.ALREADY_FREED: "It has been freed.",
    Code.IS_OFFLOADED: lambda size: (
        f"{format_size(size)} of this is offloaded to host RAM, and takes no GPU memory; "
        "`%gpuoffload --undo` brings it back."
    ),
    Code.LINES_INCOMPLETE: (
        "--lines may have missed some allocations. It follows CuPy's ordinary pools on the cell's thread and "
        "PyTorch's own allocator, for up to {limit:,} allocations."
    ),
    Code.NATIVE_UNAVAILABLE: "--native traced nothing: {reason}.",
    Code.NATIVE_LIMIT: "--native stopped after {limit:,} allocations.",
    Code.NATIVE_MAY_LIST_POOLS: "Not every pool could be traced, so --native may list a pool's growth too.",
    Code.ABOUT_WORKERS: lambda workers, note: f"Worker{'s' * (len(workers) > 1)} {format_list(workers)}: {note}",
    Code.TASKS_RUNNING: (
        "what running tasks use, and hidden holders such as FFT plans, stay unnamed until the tasks are done."
    ),
    Code.NOT_COMPUTED_YET: lambda names: (
        f"Not all computed yet: {format_list(names)}. To count all of it, `distributed.wait` first."
    ),
    Code.ERRORS_WERE_CAUGHT: lambda count: (
        f"The cell ran out of GPU memory {format_times(count)} and went on, since the error was caught."
    ),
    Code.NOT_TRACED: lambda libraries: (
        f"--peak could not follow every allocation{f' of {format_list(libraries)}' if libraries else ''}. "
        "It follows CuPy's ordinary pools on the cell's thread, and PyTorch's own allocator while you are not "
        "recording its memory history."
    ),
    Code.COMPILED_CODE: "Modules and lines inside `torch.compile` cannot be told apart, so they count as the call.",
}

_TO_LOWER_A_PEAK: dict[Code, Wording] = {
    Code.FIT_THE_BATCH: lambda size: (
        f"{format_size(size)} of this is made anew in each pass. `%%gpumem --fit NAME` finds the batch size that fits."
    ),
    Code.CHECKPOINT_ACTIVATIONS: (
        "Gradient checkpointing (`torch.utils.checkpoint`) keeps fewer activations, at the cost of time."
    ),
    Code.CLEAR_GRADIENTS_FIRST: lambda size: (
        f"{format_size(size)} of gradients is left from an earlier step. "
        "Unless you accumulate them, call `zero_grad()` before the forward pass."
    ),
    Code.FUSE_THE_OPTIMISER: lambda size: (
        f"The optimiser takes {format_size(size)} to update all weights at once. "
        "`foreach=False` avoids that, as does `fused=True` where the optimiser has it."
    ),
    Code.USE_NO_GRAD: lambda size: (
        f"{format_size(size)} is kept for a backward pass that this cell never ran. "
        "If none follows, use `with torch.no_grad():`."
    ),
    Code.PASSES_PILE_UP: lambda size: (
        f"{format_size(size)} is left from forward passes that no backward pass used. "
        "Evaluate under `torch.no_grad()`, and keep `.item()` of each loss."
    ),
    Code.WORK_IN_PIECES: lambda size: (
        f"{format_size(size)} of this is temporary. Working in pieces or in place needs less at once."
    ),
    Code.OFFLOAD_THE_STATE: lambda name, size: (
        f"`%gpuoffload {name}` takes {format_size(size)} off this peak, by keeping the optimiser's state in host RAM. "
        "Steps are then slower."
    ),
}


def _leftovers(size: int, names: Sequence[str], has_garbage: bool) -> str:
    if has_garbage:
        names = [*names, "garbage (often an earlier error's traceback)"]
    return f"Leftovers hold {format_size(size)}: {format_list(names)}. Run `%gpureset`, then this cell again."


def _fragmentation(size: int, pinned: Message, can_compact: bool, can_expand: bool) -> str:
    remedy = "`%gpureset --compact` moves those" if can_compact else "delete those, then `%gpureset`"
    if can_expand:
        remedy += ". `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` avoids it"
    return f"Fragmentation: {format_size(size)} is free, but in blocks that are {pinned}; {remedy}."


def _enough_for_the_request(others: int, stuck: int, taken: int) -> str:
    sizes = {"is used by other processes": others, "is free inside partly used blocks": stuck}
    facts = " and ".join(f"{format_size(size)} {what}" for what, size in sizes.items() if size)
    return (
        f"{facts}. That would cover "
        f"this request, but the call had already taken {format_size(taken)}, and may need much more."
    )


def _offloading_is_enough(name: str, size: int, needs_reset: bool) -> str:
    text = (
        f"`%gpuoffload {name}` makes room without deleting: it keeps {format_size(size)} in host RAM, "
        "where it still works, more slowly."
    )
    if needs_reset:
        text += " Run `%gpureset` too, for what the failed call holds."
    return text


_OUT_OF_MEMORY_CAUSES: dict[Code, Wording] = {
    Code.OTHERS_FILL_THE_GPU: lambda size, gpu: (
        f"Other processes hold {format_size(size)} of {gpu}; `gpumagic ps` names them."
    ),
    Code.LARGER_THAN_THE_GPU: lambda size: (
        f"That is more than the whole GPU has for arrays ({format_size(size)}), so check the shapes."
    ),
    Code.POOL_LIMIT: lambda library, size, setting: f"{library} may use only {format_size(size)}, set by `{setting}`.",
    Code.OTHER_PROCESSES: lambda size: (
        f"It would fit but for other processes, which hold {format_size(size)}; see `gpumagic ps`."
    ),
    Code.OLD_VALUE_ALIVE: lambda name, size, advice: (
        f"The old {name} ({format_size(size)}) was alive while its replacement was built; {advice}."
    ),
    Code.WORK_IN_PLACE: "it is also an input, so work in place",
    Code.DELETE_FIRST: "`del {name}` first",
    Code.RESET_FIRST: "an output keeps it too, so `%gpureset {name}` first",
    Code.LEFTOVERS: _leftovers,
    Code.FRAGMENTATION: _fragmentation,
    Code.OTHER_LIBRARYS_CACHE: lambda library, cache, size, advice: (
        f"{library} cannot use the {cache} ({format_size(size)}); {advice}."
    ),
    Code.USED_OUTSIDE_OUR_POOLS: lambda size: (
        f"{format_size(size)} of the GPU is used outside this process's pools, probably by other processes. "
        "The driver does not say which."
    ),
    Code.TWO_STEPS: lambda leftovers, name, size, advice: (
        f"It takes two steps: `%gpureset` for {format_size(leftovers)} of leftovers, "
        f"and for the old {name} ({format_size(size)}), {advice}."
    ),
    Code.GRAPHS_ARE_KEPT: lambda name, size, advice: f"{name} keeps {format_size(size)} of autograd graphs; {advice}.",
    Code.ENOUGH_FOR_THE_REQUEST: _enough_for_the_request,
    Code.DOES_NOT_FIT: "The live data does not fit: delete a holder, or use smaller batches or narrower types.",
    Code.OFFLOADING_IS_ENOUGH: _offloading_is_enough,
    Code.PASS_DOES_NOT_FIT: (
        "The model's activations do not fit. After `%gpureset`, `%%gpumem --fit NAME` finds the batch size that does, "
        "and `%%gpumem --peak` shows what a smaller one needs, by module and line."
    ),
}

# For a Dask worker, where some commands take --dask and others do not apply.
_ON_A_CLUSTER: dict[Code, Wording] = {
    Code.RESET_FREES: "`%gpureset --dask` gives this back",
    Code.RESET_FREES_STACK: "`%gpureset --dask` gives this back if a CUDA kernel raised it",
    Code.DELETE_GRAPHS: "delete the graphs, then `%gpureset --dask`",
    Code.DELETE_POOL: "delete the MemPool or the graphs that use it, then `%gpureset --dask`",
    Code.RESET_COMPILER: "`torch.compiler.reset()` on the worker, then `%gpureset --dask`",
    Code.STACK_MAY_BE_CHOSEN: lambda limit, size: _stack_may_be_chosen(limit, size, "%gpureset --dask"),
    Code.HELD_ELSEWHERE: "something else holds its memory too",
    Code.JAX_PREALLOCATES: "set `XLA_PYTHON_CLIENT_PREALLOCATE=false` before JAX starts",
    Code.JAX_NEVER_SHRINKS: "JAX keeps it for reuse",
    Code.FATAL_ERROR: "CUDA has failed for good in this process ({error}). Only `client.restart_workers` helps.",
    **dict.fromkeys((Code.COMPACT, Code.SEARCH_FURTHER, Code.TRACE_LINES, Code.RESET_KEEPS_SMALL_OUTPUTS), ""),
}


def _leftovers_in_a_program(size: int, names: Sequence[str], has_garbage: bool) -> str:
    if has_garbage:
        names = [*names, "garbage"]
    return f"Leftovers hold {format_size(size)}: {format_list(names)}. `gpumagic.reset()` gives that back."


def _fragmentation_in_a_program(size: int, pinned: Message, can_compact: bool, can_expand: bool) -> str:
    text = f"Fragmentation: {format_size(size)} is free, but in blocks that are {pinned}."
    if can_expand:
        text += " `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` avoids it."
    return text


def _other_cache_in_a_program(library: str, cache: str, size: int, advice: Message) -> str:
    remedy = "`gpumagic.reset()` gives it back" if advice.code is Code.RESET_FREES else in_a_program(advice)
    return f"{library} cannot use the {cache} ({format_size(size)}); {remedy}."


# For a script or a test, which has no magics.
_IN_A_PROGRAM: dict[Code, Wording] = {
    Code.DELETE_GRAPHS: "delete the graphs",
    Code.DELETE_POOL: "delete the MemPool or the graphs that use it",
    Code.RESET_COMPILER: "`torch.compiler.reset()`",
    Code.JAX_PREALLOCATES: "set `XLA_PYTHON_CLIENT_PREALLOCATE=false` before JAX starts",
    Code.JAX_NEVER_SHRINKS: "JAX keeps it for reuse",
    Code.FATAL_ERROR: "CUDA has failed for good in this process ({error}).",
    Code.SEARCH_LIMIT: "The search for holders stopped at its limit of {limit:,} objects. The totals are right.",
    Code.FIT_THE_BATCH: lambda size: f"{format_size(size)} of this is made anew in each pass.",
    Code.LEFTOVERS: _leftovers_in_a_program,
    Code.FRAGMENTATION: _fragmentation_in_a_program,
    Code.OTHER_LIBRARYS_CACHE: _other_cache_in_a_program,
    Code.TWO_STEPS: lambda leftovers, name, size, advice: (
        f"It takes two steps: `gpumagic.reset()` for {format_size(leftovers)} of leftovers, "
        f"and for the old {name} ({format_size(size)}), {advice}."
    ),
    Code.PASS_DOES_NOT_FIT: "The model's activations do not fit, so use smaller batches.",
    # The local variables of a program's main function count as temporary too.
    Code.WORK_IN_PIECES: "",
}


def in_a_program(message: Message) -> str:
    return _fill_in(_IN_A_PROGRAM[message.code], message.arguments) if message.code in _IN_A_PROGRAM else message


def _fill_in(wording: Wording, arguments: Mapping[str, Any]) -> str:
    return wording.format(**arguments) if isinstance(wording, str) else wording(**arguments)


def _on_a_cluster(message: Message) -> str:
    return _fill_in(_ON_A_CLUSTER[message.code], message.arguments) if message.code in _ON_A_CLUSTER else message


WORDINGS = _DETAILS | _ADVICE | _REASONS_TO_SKIP | _NOTES | _TO_LOWER_A_PEAK | _OUT_OF_MEMORY_CAUSES
WORDINGS |= {Code.ON_A_CLUSTER: _on_a_cluster}


def word(code: Code, arguments: Mapping[str, Any]) -> str:
    return _fill_in(WORDINGS[code], arguments)
