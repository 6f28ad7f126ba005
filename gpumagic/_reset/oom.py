"""Says why an allocation failed, and what would make room."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpumagic._device.protocols import Unavailable
from gpumagic._heap.roots import Namespace, least_worth_dropping
from gpumagic._libraries.protocol import FailedAllocation
from gpumagic._records.explanations import OutOfMemory
from gpumagic._records.ledger import Kind, Ledger, size_of_rows
from gpumagic._records.messages import Code, Message
from gpumagic._reset.plan import Request
from gpumagic._reset.replaced import Replaced, replaced_values
from gpumagic._reset.run import run_dry
from gpumagic._snapshot.runtime import Runtime

_LONGEST_CAUSE_CHAIN = 8
_LEFTOVERS = (Kind.OUTPUT, Kind.FFT_PLANS, Kind.GARBAGE)


def find_failed_allocation(runtime: Runtime, error: BaseException | None) -> FailedAllocation | None:
    """Looks through the error's causes too, since frameworks often raise their own error from the library's."""
    for _ in range(_LONGEST_CAUSE_CHAIN):
        if error is None:
            break
        if failed := next(filter(None, (library.failed_allocation(error) for library in runtime.libraries())), None):
            return failed
        error = error.__cause__ or error.__context__
    return None


def diagnose(runtime: Runtime, namespace: Namespace, error: BaseException, failed: FailedAllocation) -> OutOfMemory:
    _, raw_snapshot, forecasts = run_dry(runtime, namespace, Request(dry_run=True))
    gpus = list(zip(raw_snapshot.ledgers, forecasts, strict=True))
    named = [pair for pair in gpus if pair[0].gpu.cuda_index == failed.ordinal]
    if not gpus:
        return OutOfMemory(failed.library, failed.size, None, 0, tuple(_without_a_context(runtime)))
    ledger, forecast = min(named or gpus, key=lambda pair: pair[0].memory.free_bytes if pair[0].memory else 0)
    causes = tuple(
        _causes(failed, ledger, replaced_values(runtime, error, ledger, namespace.roots().users_modules))
    ) or (Message(Code.DOES_NOT_FIT),)
    return OutOfMemory(failed.library, failed.size, ledger, forecast.freed_bytes, causes)


def _without_a_context(runtime: Runtime) -> Iterator[Message]:
    with suppress(Unavailable):
        for gpu in runtime.gpu_monitor.gpus():
            if (memory := runtime.gpu_monitor.memory(gpu)) and memory.used_bytes > memory.free_bytes:
                yield Message(Code.OTHERS_FILL_THE_GPU, size=memory.used_bytes, gpu=gpu.label)


def _causes(failed: FailedAllocation, ledger: Ledger, replaced: Iterable[Replaced]) -> Iterator[Message]:
    asked, memory, library, limit = failed.size, ledger.memory, failed.library, failed.limit_bytes
    if asked and memory and asked > memory.total_bytes:
        yield Message(Code.LARGER_THAN_THE_GPU, size=memory.total_bytes)
        return
    free, is_limited = memory.free_bytes if memory else 0, False
    stuck = [row for row in ledger.rows if row.kind == Kind.STUCK]
    cached = size_of_rows(stuck)
    if limit and asked and (room := limit - ledger.live_bytes - cached) < min(asked, free):
        yield Message(Code.POOL_LIMIT, library=library, size=limit, setting=failed.limit_name)
        free, is_limited = max(0, room), True
    missing = max(1, asked - free) if asked else max(1, (memory.total_bytes if memory else 0) // 10)
    others = sum(process.size_bytes or 0 for process in ledger.other_processes or ())
    if others >= missing and not is_limited:
        yield Message(Code.OTHER_PROCESSES, size=others)
    yield from (Message(Code.OLD_VALUE_ALIVE, **one._asdict()) for one in replaced if one.size >= missing)
    rows = [row for row in ledger.rows if (row.size_bytes or 0) >= least_worth_dropping(row.kind)]
    leftovers = [row for row in rows if row.kind in _LEFTOVERS]
    if (size := size_of_rows(leftovers)) >= missing:
        names = [row.name for row in leftovers if row.kind != Kind.GARBAGE]
        yield Message(Code.LEFTOVERS, size=size, names=names, has_garbage=len(names) < len(leftovers))
    if cached >= missing:
        pinned, can_expand = max(stuck, key=lambda row: row.size_bytes or 0).detail, library == "PyTorch"
        can_compact = not can_expand and any(row.advice.code is Code.COMPACT for row in stuck)
        yield Message(Code.FRAGMENTATION, size=cached, pinned=pinned, can_compact=can_compact, can_expand=can_expand)
    for row in rows:
        if row.kind == Kind.CACHE and (size := row.size_bytes or 0) >= missing and not row.name.startswith(library):
            yield Message(Code.OTHER_LIBRARYS_CACHE, library=library, cache=row.name, size=size, advice=row.advice)
