"""How to get back the memory of a row."""

from gpumagic._records.messages import Code, Message

RESET_FREES = Message(
    "`%gpureset` gives this back",
    Code.RESET_HELPS,
    in_a_program="`gpumagic.reset()` gives this back",
    on_a_cluster="`%gpureset --dask` gives this back",
)
RESET_DROPS = Message("`%gpureset` drops it", in_a_program="`gpumagic.reset()` drops it")
RESET_KEEPS_SMALL_OUTPUTS = Message(
    "`%gpureset` keeps outputs under 1 MiB",
    in_a_program="`gpumagic.reset()` keeps outputs under 1 MiB",
    on_a_cluster="",
)
RESET_FREES_STACK = Message(
    "`%gpureset` gives this back if a CUDA kernel raised it",
    in_a_program="`gpumagic.reset()` gives this back if a CUDA kernel raised it",
    on_a_cluster="`%gpureset --dask` gives this back if a CUDA kernel raised it",
)
COMPACT = Message(
    "`%gpureset --compact` moves what pins it",
    Code.COMPACTING_HELPS,
    in_a_program="`gpumagic.reset(compact=True)` moves what pins it",
    on_a_cluster="",
)
ONLY_REUSABLE = Message("the pool can reuse it, but not give it back")
DELETE_GRAPHS = Message(
    "delete the graphs, then `%gpureset`",
    in_a_program="delete the graphs",
    on_a_cluster="delete the graphs, then `%gpureset --dask`",
)
DELETE_POOL = Message(
    "delete the MemPool or the graphs that use it, then `%gpureset`",
    in_a_program="delete the MemPool or the graphs that use it",
    on_a_cluster="delete the MemPool or the graphs that use it, then `%gpureset --dask`",
)
RESET_COMPILER = Message(
    "`torch.compiler.reset()`, then `%gpureset`",
    in_a_program="`torch.compiler.reset()`",
    on_a_cluster="`torch.compiler.reset()` on the worker, then `%gpureset --dask`",
)
SEARCH_FURTHER = Message(
    "`%gpumem` searches further", in_a_program="`gpumagic.snapshot()` searches further", on_a_cluster=""
)
TRACE_LINES = Message(
    "`%%gpumem --lines` shows where it is made",
    in_a_program="`gpumagic.measure(lines=True)` shows where it is made",
    on_a_cluster="",
)
WAIT_FOR_THREADS = Message("look again when the other threads are idle")
DETACH = Message("keep `.item()` or `.detach()` to let the graph go", Code.KEEPS_A_GRAPH)
NO_GRAD = Message("if no backward pass follows, make it under `torch.no_grad()`", Code.KEEPS_A_GRAPH)
DELETE_DERIVED = Message("delete what was made from it")
REMOVE_HOOK = Message("call `.remove()` on the hook's handle")
SET_CONTEXT_VARIABLE = Message("set it to something else")
FREED_WITH_THREAD = Message("freed when the thread ends")
FREED_ON_RETURN = Message("freed when that function returns")
JAX_PREALLOCATES = Message(
    "`%gpureset --compact` gives it back once no JAX array is left; "
    "`XLA_PYTHON_CLIENT_PREALLOCATE=false`, set before JAX starts, keeps it small",
    in_a_program="set `XLA_PYTHON_CLIENT_PREALLOCATE=false` before JAX starts",
    on_a_cluster="set `XLA_PYTHON_CLIENT_PREALLOCATE=false` before JAX starts",
)
JAX_NEVER_SHRINKS = Message(
    "JAX keeps it for reuse; `%gpureset --compact` gives it back once no JAX array is left",
    in_a_program="JAX keeps it for reuse",
    on_a_cluster="JAX keeps it for reuse",
)
RMM_NEVER_SHRINKS = Message(
    "RMM never shrinks its pool; choose a smaller `initial_pool_size`, or `CudaAsyncMemoryResource`"
)
FREED_WITH_TASKS = Message("they go when no task or client needs them")
FREED_BY_NEXT_ERROR = Message("they go with the next error")


def copy_view(method: str) -> Message:
    return Message(f"use `{method}`")


def clear_function_cache(path: str) -> Message:
    return Message(f"`{path}.cache_clear()`")


def freed_with(path: str) -> Message:
    return Message(f"freed when {path} goes")


def keep_error_text(path: str) -> Message:
    return Message(f"keep `str({path})` instead")


def close_generator(path: str) -> Message:
    return Message(f"`{path}.close()`")


def clear_attribute(path: str) -> Message:
    return Message(f"clear `{path}`")


def clear_global(path: str) -> Message:
    return Message(f"clear `{path}` if its module can do without")


def delete_output(number: str) -> Message:
    return Message(f"`%xdel _{number}` lets them go", in_a_program=f"deleting `Out[{number}]` lets them go")


def end_process(path: str) -> Message:
    return Message(f"`{path}.kill()` ends it")


def end_pool(path: str) -> Message:
    return Message(f"`{path}.terminate()` ends it")


def end_executor(path: str) -> Message:
    return Message(f"`{path}.shutdown()` ends it, once its jobs are done")


def end_loader(path: str) -> Message:
    return Message(f"`del {path}` ends it, unless something else keeps the loader")


def end_by_command(command: str, is_worker: bool) -> Message:
    effect = "ends it, and breaks any pool that it works for" if is_worker else "ends it"
    return Message(f"`!{command}` {effect}", in_a_program=f"`{command}` {effect}")
