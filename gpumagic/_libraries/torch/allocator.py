"""PyTorch's caching allocator."""

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import repeat
from operator import contains
from pathlib import Path
from typing import Any, NamedTuple

from gpumagic._libraries.readings import Layout, Pool, Remainder, Segment
from gpumagic._records.kinds import Kind
from gpumagic._wording import row_advice, row_details

NAME = "PyTorch"
_KIB, _MIB = 2**10, 2**20
LIVE = "active_allocated"
_LARGE_PAGE, _SMALL_PAGE = 20 * _MIB, 2 * _MIB


class InHostRam(NamedTuple):
    """What the allocator counts for one device, but has in a reserve in host RAM."""

    reserved_bytes: int = 0
    live_bytes: int = 0
    pool_ids: Sequence[tuple[int, int]] = ()
    headroom_bytes: int = 0  # of the GPU, which is held for as long as there is room


def has_started(torch: Any) -> bool:
    """Says whether PyTorch has started CUDA. Until then, some of the allocator's functions crash the process."""
    return bool(torch.cuda.is_initialized())


def statistics(torch: Any, ordinal: int) -> Any:
    return torch.cuda.memory_stats_as_nested_dict(ordinal)


def count_of_events(counters: Any) -> int:
    """Gives the number of allocations and frees that these `statistics` have counted."""
    counts = counters["allocation"]["all"]
    return int(counts["allocated"] + counts["freed"])


def is_native(torch: Any) -> bool:
    """Says whether PyTorch uses its own caching allocator. The other backends keep no list of blocks and no history."""
    return bool(torch.cuda.get_allocator_backend() == "native")


def has_counters(torch: Any) -> bool:
    """Says whether the allocator has counters. A pluggable allocator, such as RMM's, has none."""
    return torch.cuda.get_allocator_backend() in ("native", "cudaMallocAsync")


def _is_caching_switched_off(torch: Any, cells: Sequence[str]) -> bool:
    is_on = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", None)
    if is_on:
        return not is_on()
    # Older releases cannot be asked whether caching is on, so there a call of the switch has to be looked for.
    return any(map(contains, cells, repeat("caching_allocator_enable(")))


def why_uncounted(torch: Any, cells: Sequence[str]) -> str:
    if not has_counters(torch):
        return "PyTorch uses a pluggable allocator, which has no counters"
    is_switched_off = _is_caching_switched_off(torch, cells)
    if is_native(torch) and (is_switched_off or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0"):
        return "PyTorch's caching has been turned off, and without it PyTorch counts nothing"
    return ""


def limit_bytes(torch: Any, ordinal: int, total_bytes: int) -> int | None:
    """Gives the most that the user lets the allocator take of a device, or None if they have set no limit."""
    if not (has_started(torch) and has_counters(torch)):
        return None
    fraction = torch.cuda.get_per_process_memory_fraction(ordinal)
    return int(fraction * total_bytes) if fraction < 1 else None


@contextmanager
def limited(torch: Any, ordinal: int, fraction: float) -> Iterator[None]:
    original = torch.cuda.get_per_process_memory_fraction(ordinal)
    torch.cuda.set_per_process_memory_fraction(min(original, fraction), ordinal)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(original, ordinal)


def read_pool(torch: Any, ordinal: int, in_host_ram: InHostRam) -> Pool:
    counters = statistics(torch, ordinal)
    reserved = counters["reserved_bytes"]["all"]["current"] - in_host_ram.reserved_bytes
    live = counters["allocated_bytes"]["all"]["current"] - in_host_ram.live_bytes
    layout = partial(_layout, torch, ordinal, in_host_ram.pool_ids) if is_native(torch) else None
    allocation_count = counters["allocated_bytes"]["all"]["allocated"] if is_native(torch) else None
    release = torch.cuda.empty_cache
    failure_count = counters.get("num_ooms", 0)
    pool = Pool(NAME, NAME, ordinal, reserved, live, release, layout, allocation_count, failure_count)
    pool.spilled_bytes = in_host_ram.live_bytes
    pool.headroom_bytes = in_host_ram.headroom_bytes
    if layout:
        pool.has_exact_peak = True
        pool.packing_bytes = _LARGE_PAGE + _SMALL_PAGE
    return pool


def _workspace_sizes() -> list[int]:
    """Lists the sizes that cuBLAS's workspaces can have. A thread has one of each.

    Nothing marks a workspace, so it is known by its size and by having no tensor.
    """
    chosen = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    chosen_bytes = sum(int(kib) * int(count) * _KIB for kib, count in chosen)
    sizes = [chosen_bytes] if chosen else [32 * _MIB, 8320 * _KIB]
    light_kib = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
    light_bytes = int(light_kib) * _KIB if light_kib.isdigit() else _MIB
    return [*sizes, light_bytes]


def _workspaces(blocks: Mapping[tuple[int, int], list[int]], sizes: Sequence[int]) -> list[list[int]]:
    """Groups the addresses, which come by stream and size, by kind of workspace.

    Where two kinds have one size, each gets half of the blocks.
    """
    kinds = ((addresses, sizes.count(size)) for (_, size), addresses in blocks.items())
    return [addresses[start::count] for addresses, count in kinds for start in range(count)]


def _has_run_backward() -> bool:
    """Says whether autograd may have started its thread for each GPU."""
    try:
        return any(map(_is_autograds, os.listdir("/proc/self/task")))  # noqa: PTH208
    except OSError:
        return True


@lru_cache(maxsize=1024)
def _is_autograds(thread_id: str) -> bool:
    return Path("/proc/self/task", thread_id, "comm").read_bytes().startswith(b"pt_autograd")


def _compilers_pools(ordinal: int) -> list[Any]:
    """Lists the id of the pool of the CUDA graphs that `torch.compile` has made, if there is one."""
    try:
        manager = sys.modules["torch._inductor.cudagraph_trees"].local.tree_manager_containers[ordinal].tree_manager
        return [tuple(manager.cuda_graphs_thread_pool)]
    except (AttributeError, KeyError):
        return []


def _set_aside(ordinal: int, free: Mapping[tuple[int, int], int]) -> list[tuple[Remainder, int]]:
    """Adds up the free bytes, which come by the id of their private pool, for each kind of pool."""
    sizes = Counter[Remainder]()
    for pool, size in free.items():
        detail = row_details.set_aside_for_graphs(NAME)
        if pool in _compilers_pools(ordinal):
            name = "torch.compile's graph pool"
            advice = row_advice.RESET_COMPILER
        elif pool[0]:  # only a graph's own pool has this number
            name = "CUDA graph pools"
            advice = row_advice.DELETE_GRAPHS
        else:
            name = "private pools"
            detail = row_details.set_aside_privately(NAME)
            advice = row_advice.DELETE_POOL
        sizes[Remainder("cache", Kind.GRAPH_POOL, name, detail, advice)] += size
    return list(sizes.items())


def segments_of(torch: Any) -> Any:
    # A snapshot with traces copies the user's whole memory history, and adds an entry to it.
    if "include_traces" in torch.cuda.memory_snapshot.__code__.co_varnames:
        return torch.cuda.memory_snapshot(include_traces=False)
    return torch.cuda.memory_snapshot()


def can_expand(torch: Any) -> bool:
    """Says whether expandable segments would apply, and are off."""
    if not (has_started(torch) and is_native(torch)):
        return False
    return not any(segment["is_expandable"] for segment in segments_of(torch))


def _pages(segment: Any) -> Iterator[Segment]:
    """Gives the pages in use of an expandable segment, which gives its free pages back one by one."""
    page = _LARGE_PAGE if segment["segment_type"] == "large" else _SMALL_PAGE
    live: Counter[int] = Counter()
    start = 0
    for block in segment["blocks"]:
        end = start + block["size"]
        if block["state"] == LIVE:
            for offset in range(start - start % page, end, page):
                live[offset] += min(end, offset + page) - max(start, offset)
        start = end
    return (Segment(segment["address"] + offset, min(page, start - offset), size) for offset, size in live.items())


def _layout(torch: Any, ordinal: int, reserve_ids: Sequence[tuple[int, int]]) -> Layout:
    found = [segment for segment in segments_of(torch) if segment["device"] == ordinal]
    found = [segment for segment in found if segment["segment_pool_id"] not in reserve_ids]
    addresses = []
    sizes = []
    workspace_sizes = _workspace_sizes()
    candidates: dict[tuple[int, int], list[int]] = defaultdict(list)
    segments: list[Segment] = []
    private: Counter[tuple[int, int]] = Counter()
    for segment in found:
        for block in segment["blocks"]:
            if block["state"] == LIVE:
                addresses.append(block["address"])
                sizes.append(block["size"])
                if block["requested_size"] in workspace_sizes:
                    candidates[segment["stream"], block["requested_size"]].append(block["address"])
        if any(segment["segment_pool_id"]):
            private[segment["segment_pool_id"]] += segment["total_size"] - segment["allocated_size"]
        elif segment["is_expandable"]:
            segments += _pages(segment)
        elif segment["allocated_size"]:
            segments.append(Segment(segment["address"], segment["total_size"], segment["allocated_size"]))
    workspaces = _workspaces(candidates, workspace_sizes)
    own_threads = int(any(group[1:] for group in workspaces) and _has_run_backward())
    return Layout(addresses, sizes, segments, workspaces, _set_aside(ordinal, private), own_threads=own_threads)
