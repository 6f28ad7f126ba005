"""The checks that come before anything is freed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from gpumagic._core.errors import Refused
from gpumagic._core.units import format_size, format_threads
from gpumagic._device import host
from gpumagic._device.protocols import DEFAULT_STACK_LIMIT, CudaError, Stack
from gpumagic._heap.objects import all_instances, tracked_instances
from gpumagic._libraries.cuda_classes import BINDINGS, graph_classes
from gpumagic._libraries.moving import Mover
from gpumagic._libraries.protocol import Finder
from gpumagic._libraries.readings import Pool
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import GpuThread, gpu_tasks, gpu_threads
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger
from gpumagic._snapshot.counters import GpuCounters, read_counters, read_pools
from gpumagic._wording import report_notes

_HOST_RAM_MARGIN = 256 * 2**20
_END_CAPTURE = "End the capture first, with `stream.end_capture()` in CuPy or `graph.capture_end()` in PyTorch."


def require_working_cuda(runtime: Runtime, *, wait: bool, find: Finder = all_instances) -> None:
    for gpu_counters in failed_gpus(runtime, wait=wait, find=find):
        raise Refused(report_notes.fatal_error(error=gpu_counters.fault))


def failed_gpus(runtime: Runtime, *, wait: bool, find: Finder = all_instances) -> Iterator[GpuCounters]:
    """Gives the counters of the GPUs whose context is proven dead.

    With `wait`, queued work finishes first, and so shows any error it has.
    """
    if runtime.suspension:
        raise Refused("This process's GPU data is in host RAM. `%gpuresume` or `gpumagic.resume()` brings it back.")
    for gpu_counters in read_counters(runtime).gpus:
        ordinal = gpu_counters.gpu.cuda_index
        if ordinal is None:
            continue
        fault = gpu_counters.fault or _fatal_error(runtime, ordinal, wait, find)
        if fault:
            yield replace(gpu_counters, fault=fault)


def _fatal_error(runtime: Runtime, ordinal: int, wait: bool, find: Finder) -> str:
    """Names the context's fatal error, if any. Raises `Refused` if the context is alive, but cannot be worked on."""
    driver = runtime.driver
    try:
        with driver.use_device(ordinal):
            streams = [stream for library in runtime.libraries() for stream in library.cuda_objects.streams(find)]
        if driver.is_capturing(ordinal, filter(None, streams)):
            raise Refused(f"A CUDA graph is being captured, and this would spoil it. {_END_CAPTURE}")
        if wait:
            driver.synchronize(ordinal)
    except CudaError as error:
        if "CAPTURE" in str(error):
            raise Refused(f"A CUDA graph capture is open, and has failed. No array is harmed. {_END_CAPTURE}") from None
        if not (error.is_fatal and _fails_again(runtime, ordinal)):
            raise Refused(f"CUDA answered {error} when asked to finish its work, so nothing was touched.") from None
        return str(error)
    return ""


def _fails_again(runtime: Runtime, ordinal: int) -> bool:
    try:
        runtime.driver.synchronize(ordinal)
    except CudaError as error:
        return error.is_fatal
    return False


def refuse_beside(threads: Sequence[GpuThread], task: str) -> None:
    if threads:
        names = [thread.name for thread in threads]
        them = "them" if len(threads) > 1 else "it"
        reason = f"{format_threads(names)} may be using the GPU ({names[0]!r} can reach {threads[0].reaches})"
        raise Refused(f"Cannot {task}: {reason}. Let {them} end, then try again.")


def graph_types(runtime: Runtime) -> dict[str, Sequence[type]]:
    """Gives the classes of CUDA graphs by library. One of CUDA's own bindings can replay any library's work."""
    classes = {library.name: library.cuda_objects.graph_types() for library in runtime.libraries()}
    if runtime.driver.contexts():
        classes["cuda-bindings"] = graph_classes(*BINDINGS)
    return classes


def libraries_with_graphs(runtime: Runtime, going: Collection[int] = (), find: Finder = all_instances) -> set[str]:
    """Names the libraries that have a live CUDA graph, other than the graphs whose ids are in `going`.

    A graph replays raw addresses, which may lie in any cache, plan or workspace.
    """
    classes = graph_types(runtime)
    all_classes = list(chain.from_iterable(classes.values()))
    graphs = [graph for graph in find(all_classes) if id(graph) not in going]
    return {name for name, own_classes in classes.items() if tracked_instances(own_classes, graphs)}


def movers_of(runtime: Runtime) -> list[Mover]:
    return list(filter(None, (library.mover(runtime.offloaded) for library in runtime.libraries())))


def checkpoint_obstacle(runtime: Runtime, ledgers: Sequence[Ledger]) -> str:
    """Says why the driver cannot park this process, or gives nothing if it can."""
    if runtime.tracing_natively:
        return "native allocations are being traced; park outside the measured block"
    for library in runtime.libraries():
        if library.threads.poll_the_gpu and library.has_used_gpu() is not False:
            problem = f"{library.name} polls the GPU from its own thread, and would not survive"
            return f"{problem}. Only a kernel restart frees all"
    obstacle = runtime.driver.checkpoint().obstacle()
    if obstacle:
        return obstacle
    for ledger in ledgers:
        if ledger.process_bytes is None or ledger.memory is None:
            return f"the driver gives no memory figures for {ledger.gpu.label}, so resuming could not check for room"
    if any(row.kind == Kind.MANAGED for ledger in ledgers for row in ledger.rows):
        return "it has managed memory, which the driver cannot save; delete it, then run `%gpureset`"
    return ""


def may_park(runtime: Runtime, ledgers: Sequence[Ledger]) -> bool:
    """Says whether parking would be accepted just now."""
    libraries = runtime.libraries()
    limit = runtime.settings.walk_limit
    return not (
        runtime.has_traced_natively
        or lack_of_host_ram(sum(ledger.process_bytes or 0 for ledger in ledgers))
        or gpu_threads(libraries, limit)
        or any(gpu_tasks(libraries, limit))
        or (ledgers and checkpoint_obstacle(runtime, ledgers))
    )


def safe_stack_limit(runtime: Runtime, ordinal: int, stack: Stack, code: Iterable[str]) -> int:
    """Gives the highest noted limit that no loaded CUDA kernel explains, and that the user may thus have chosen."""
    if stack.limit <= DEFAULT_STACK_LIMIT:
        return stack.limit
    module_types = [cls for library in runtime.libraries() for cls in library.cuda_objects.module_types]
    handles = [module.ptr for module in all_instances(module_types) if module.ptr]
    needs = runtime.driver.stack_needs(ordinal, handles)
    chosen = [limit for limit in (*runtime.stack_limits.get(ordinal, ()), stack.limit) if limit not in needs]
    limit = max([*chosen, DEFAULT_STACK_LIMIT])
    # A kernel may have raised the user's limit further before we first saw it.
    if limit == DEFAULT_STACK_LIMIT and any("SetLimit" in cell for cell in code):
        return stack.limit
    return limit


def lack_of_host_ram(size: int) -> str:
    """Says why `size` more bytes would not fit in host RAM, or gives nothing if they would."""
    needed = size + _HOST_RAM_MARGIN
    available = host.available_bytes()
    if not size or needed <= available:
        return ""
    return f"it needs {format_size(needed)} of host RAM, and this process can have {format_size(available)} more"


def release_pools(runtime: Runtime, ordinal: int, allowed: Callable[[Pool], bool] = lambda _: True) -> None:
    with runtime.driver.use_device(ordinal):
        for pool in read_pools(runtime, ordinal):
            if pool.release and allowed(pool):
                pool.release()


def clear_caches(runtime: Runtime, ordinal: int, kind: Kind) -> None:
    with runtime.driver.use_device(ordinal):
        caches = [cache for library in runtime.libraries() for cache in library.caches.on_device(ordinal)]
        for cache in caches:
            if cache.kind == kind:
                cache.clear()
