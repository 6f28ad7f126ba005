"""Says why an allocation failed, and what would make room."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpumagic._device.protocols import Unavailable
from gpumagic._freeing.checks import lack_of_host_ram
from gpumagic._freeing.plan import Request
from gpumagic._heap.roots import Namespace, least_worth_dropping
from gpumagic._libraries.readings import FailedAllocation
from gpumagic._oom.failed_call import Replaced, failed_call, replaced_values, with_causes
from gpumagic._process.runtime import Runtime
from gpumagic._records.explanations import FailedCall, OutOfMemory
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.ledger import Ledger, size_of_rows
from gpumagic._records.messages import Code, Message
from gpumagic._reset.run import run_dry
from gpumagic._reset.survey import take_survey
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.take import RawSnapshot
from gpumagic._snapshot.training import worth_offloading
from gpumagic._wording import oom_causes

_MOST_CONTEXT_BYTES = 2**30
_LEFTOVERS = (Kind.OUTPUT, Kind.FFT_PLANS, Kind.GARBAGE)


def find_failed_allocation(runtime: Runtime, error: BaseException | None) -> FailedAllocation | None:
    """Gives the allocation whose failure the error reports, if any.

    It looks through the error's causes too, since frameworks often raise their own error from the library's.
    """
    for cause in with_causes(error):
        for library in runtime.libraries():
            failed = library.failed_allocation(cause)
            if failed:
                return failed
    return None


def diagnose(
    runtime: Runtime, namespace: Namespace, error: BaseException, failed: FailedAllocation, *, is_trial: bool = False
) -> OutOfMemory:
    """Explains an error. One that `is_trial`, of `--fit`, has had the smallest batch, and keeps no traceback."""
    calls: dict[int | None, FailedCall] = {}
    movable: dict[int | None, list[tuple[str, int]]] = {}

    def read_calls(ownership: Ownership, raw_snapshot: RawSnapshot) -> None:
        for ledger in raw_snapshot.ledgers:
            ordinal = ledger.gpu.cuda_index
            if ordinal is not None:
                calls[ordinal] = failed_call(ownership, error, ordinal)
                movable[ordinal] = worth_offloading(ownership, ordinal)

    request = Request(dry_run=True)
    survey = take_survey(runtime, namespace, request)
    plan, raw_snapshot, forecasts = run_dry(runtime, namespace, request, survey, read_calls)
    gpus = list(zip(raw_snapshot.ledgers, forecasts, strict=True))
    named = [(ledger, forecast) for ledger, forecast in gpus if ledger.gpu.cuda_index == failed.ordinal]
    if not gpus:
        return OutOfMemory(failed.library, failed.size, None, 0, tuple(_without_a_context(runtime)))
    ledger, forecast = min(named or gpus, key=lambda pair: _free_bytes(pair[0]))
    call = calls.get(ledger.gpu.cuda_index, FailedCall())
    replaced = list(replaced_values(runtime, error, ledger, namespace.roots().users_modules))
    # What a trial has made is gone afterwards, and so cannot be offloaded.
    to_offload = [] if plan.graphs or plan.threads or is_trial else movable.get(ledger.gpu.cuda_index, [])
    causes = tuple(_causes(failed, ledger, call, replaced, to_offload, is_trial))
    reclaimable = max(0, forecast.freed_bytes - call.size_bytes) if is_trial else forecast.freed_bytes
    return OutOfMemory(failed.library, failed.size, ledger, reclaimable, causes, call)


def _free_bytes(ledger: Ledger) -> int:
    return ledger.memory.free_bytes if ledger.memory else 0


def _without_a_context(runtime: Runtime) -> Iterator[Message]:
    with suppress(Unavailable):
        for gpu in runtime.gpu_monitor.gpus():
            memory = runtime.gpu_monitor.memory(gpu)
            if memory and memory.used_bytes > memory.free_bytes:
                yield oom_causes.others_fill_the_gpu(size=memory.used_bytes, gpu=gpu.label)


def _causes(
    failed: FailedAllocation,
    ledger: Ledger,
    call: FailedCall,
    replaced: Sequence[Replaced],
    to_offload: Sequence[tuple[str, int]],
    is_trial: bool,
) -> Iterator[Message]:
    asked = failed.size
    memory = ledger.memory
    limit = failed.limit_bytes
    context = size_of_rows(row for row in ledger.rows if row.kind == Kind.OUTSIDE)
    if asked and memory:
        most = memory.used_bytes + memory.free_bytes - min(context, _MOST_CONTEXT_BYTES)
        if asked > most:
            yield oom_causes.larger_than_the_gpu(size=most)
            return
    stuck = [row for row in ledger.rows if row.kind == Kind.STUCK and row.name.startswith(failed.library)]
    cached = size_of_rows(stuck) if failed.cached_bytes is None else failed.cached_bytes
    free = _free_bytes(ledger)
    others = _held_by_others(ledger)
    # Once its fraction has been set, some releases of PyTorch name a limit even if that is the whole GPU.
    is_whole_gpu = memory and limit and limit >= (memory.used_bytes + memory.free_bytes) * 0.99
    if limit and asked and not is_whole_gpu:
        room = max(0, limit - (failed.live_bytes or ledger.live_bytes) - cached)
        if room < asked:
            yield oom_causes.pool_limit(library=failed.library, size=limit, setting=failed.limit_name)
        # What others give back is of use only up to the limit.
        others = min(others, max(0, room - free))
        free = min(free, room)
    if asked:
        missing = max(1, asked - free)
    else:
        total = memory.total_bytes if memory else 0
        missing = max(1, total // 10)
    # A call that was building something up was probably not about to finish, so room for one request is no cure.
    needed = missing + call.size_bytes
    is_pass = bool(call.module or call.activation_bytes)
    to_free = needed if is_pass else missing
    causes = list(_in_other_processes(ledger, others >= needed))
    causes += _in_this_process(failed, ledger, replaced, to_free)
    if min(cached, size_of_rows(stuck)) >= needed:
        pinned = max(stuck, key=lambda row: row.size_bytes or 0).detail
        can_compact = any(row.advice.code is Code.COMPACTING_HELPS for row in stuck)
        causes.append(
            oom_causes.fragmentation(
                size=size_of_rows(stuck),
                pinned=pinned,
                can_compact=can_compact,
                can_expand=failed.can_expand,
            )
        )
    if causes:
        yield from causes
        return
    if is_trial:
        yield oom_causes.NO_VALUE_FITS
    else:
        yield oom_causes.PASS_DOES_NOT_FIT if is_pass else oom_causes.DOES_NOT_FIT
    large_enough = [(name, size) for name, size in to_offload if size >= to_free]
    if large_enough:
        name, size = large_enough[0]
        if not lack_of_host_ram(size):
            yield oom_causes.offloading_is_enough(name=name, size=size, needs_reset=call.size_bytes >= 2**20)
    tenth_of_call = call.size_bytes // 10
    if tenth_of_call > 0 and max(others, cached) >= max(missing, tenth_of_call):
        others = others if others >= missing else 0
        cached = cached if cached >= missing else 0
        yield oom_causes.enough_for_the_request(others=others, stuck=cached, taken=call.size_bytes)


def _held_by_others(ledger: Ledger) -> int:
    if ledger.process_bytes is None and ledger.memory:
        return max(0, ledger.memory.used_bytes - size_of_rows(ledger.rows) - _MOST_CONTEXT_BYTES)
    return sum(process.size_bytes or 0 for process in ledger.other_processes or ())


def _in_other_processes(ledger: Ledger, would_fit: bool) -> Iterator[Message]:
    if would_fit and ledger.process_bytes is None and ledger.memory:
        yield oom_causes.used_outside_our_pools(size=ledger.memory.used_bytes - size_of_rows(ledger.rows))
    elif would_fit:
        children = sum(process.size_bytes or 0 for process in ledger.other_processes or () if process.is_child)
        yield oom_causes.other_processes(size=_held_by_others(ledger), of_children=children)


def _in_this_process(
    failed: FailedAllocation, ledger: Ledger, replaced: Sequence[Replaced], missing: int
) -> Iterator[Message]:
    rows = [row for row in ledger.rows if (row.size_bytes or 0) >= least_worth_dropping(row.kind)]
    leftovers = [row for row in rows if row.kind in _LEFTOVERS]
    size = size_of_rows(leftovers)
    for old in replaced:
        if old.size >= missing:
            yield oom_causes.old_value_alive(old.name, old.size, old.advice)
        elif size < missing <= size + old.size:
            yield oom_causes.two_steps(size, old.name, old.size, old.advice)
    if size >= missing:
        names = [row.name for row in leftovers if row.kind != Kind.GARBAGE]
        yield oom_causes.leftovers(size=size, names=names, has_garbage=len(names) < len(leftovers))
    for row in rows:
        graphs = sum(share.size_bytes for share in row.roles if share.role == Role.AUTOGRAD_GRAPH)
        if graphs >= missing and row.advice.code is Code.KEEPS_A_GRAPH:
            yield oom_causes.graphs_are_kept(name=row.name, size=graphs, advice=row.advice)
        row_size = row.size_bytes or 0
        if row.kind == Kind.CACHE and row_size >= missing and not row.name.startswith(failed.library):
            yield oom_causes.other_librarys_cache(
                library=failed.library, cache=row.name, size=row_size, advice=row.advice
            )
