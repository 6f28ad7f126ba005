"""Makes the note after an out-of-memory error: it finds the room, has the facts gathered, and has them judged."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpumagic._device.protocols import Unavailable
from gpumagic._diagnosis.diagnose import conclude
from gpumagic._freeing.checks import lack_of_host_ram
from gpumagic._freeing.plan import Request as ResetRequest
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import FailedAllocation
from gpumagic._moving.spilling.switch import largest_reserve, usual_reserve
from gpumagic._oom.facts import Gathering
from gpumagic._oom.failed_call import failed_call, failed_results, frames_of, replaced_value, with_causes
from gpumagic._oom.request import array_asked_for
from gpumagic._oom.sorting import Failure
from gpumagic._process.runtime import Runtime
from gpumagic._records.diagnosis import Conclusion
from gpumagic._records.explanations import FailedCall, OutOfMemory
from gpumagic._records.facts import UNBOUNDED, Facts, Request
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Ledger, size_of_rows
from gpumagic._records.messages import NOTHING, Code, Message
from gpumagic._reset.run import run_dry
from gpumagic._reset.survey import take_survey
from gpumagic._snapshot.counters import GpuCounters
from gpumagic._snapshot.ownership import Ownership
from gpumagic._snapshot.take import RawSnapshot
from gpumagic._wording import oom_notes

_MOST_CONTEXT_BYTES = 2**30
_WORTH_ENLARGING = 1.2
_MORE_THAN_MISSING = 1.3  # for the gaps in a reserve, and its part for small requests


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


@dataclass
class _Findings:
    """What is read while the snapshot has the user's objects."""

    ledger: Ledger
    facts: Facts
    call: FailedCall
    limit: str
    failed_results: list[str]


class _Reserve(NamedTuple):
    """The reserve of host RAM that the failed code had."""

    size: int  # 0 if it could not spill
    is_of_block: bool = False  # a `with gpumagic.spill()`


def _reserve_of(runtime: Runtime, error: BaseException) -> _Reserve:
    failed_id, size = runtime.failed_block or (0, 0)
    if failed_id in map(id, with_causes(error)):
        return _Reserve(size, is_of_block=True)
    return _Reserve(runtime.spilling.size if runtime.spilling and not runtime.is_spilling_paused else 0)


def _free_bytes(ledger: Ledger) -> int:
    return ledger.memory.free_bytes if ledger.memory else 0


def _held_by_others(ledger: Ledger) -> int:
    if ledger.process_bytes is None and ledger.memory:
        return max(0, ledger.memory.used_bytes - size_of_rows(ledger.rows) - _MOST_CONTEXT_BYTES)
    return sum(process.size_bytes or 0 for process in ledger.other_processes or ())


class _Room:
    """What a library could have had in use on a GPU, with all else that is live there."""

    def __init__(self, failed: FailedAllocation, counters: GpuCounters, ledger: Ledger) -> None:
        own = [pool for pool in counters.pools if pool.library == failed.library]
        self.own_live_bytes = sum(pool.needed_bytes for pool in own)
        cached = sum(pool.reserved_bytes - pool.live_bytes for pool in own)
        self.size = ledger.live_bytes + cached + _free_bytes(ledger) if ledger.memory else None
        self.limit = ""
        self._under_limit: int | None = None
        if failed.limit_bytes:
            limited = failed.limit_bytes + ledger.needed_bytes - self.own_live_bytes
            self._under_limit = max(0, limited - (self.size or limited))
            if self.size is None or limited < self.size:
                self.size = limited
                self.limit = failed.limit_name

    def usable(self, size: int) -> int:
        """Says how much of some memory that is given back would be of use."""
        return size if self._under_limit is None else min(size, self._under_limit)


def _request(failed: FailedAllocation, ledger: Ledger) -> Request:
    rows = [row for row in ledger.rows if row.kind == Kind.STUCK and row.name.startswith(failed.library)]
    return Request(
        failed.size,
        stuck_bytes=size_of_rows(rows) if failed.cached_bytes is None else failed.cached_bytes,
        pinned_by=max(rows, key=lambda row: row.size_bytes or 0).detail if rows else NOTHING,
        can_expand=failed.can_expand,
        can_compact=any(row.advice.code is Code.COMPACTING_HELPS for row in rows),
    )


def _gone_bytes(failed: FailedAllocation, ledger: Ledger, room: _Room) -> int:
    """Says how much was alive at the failure, and has been freed since."""
    if failed.live_bytes is not None:
        return max(0, failed.live_bytes - room.own_live_bytes)
    # A pool empties its cache before it gives up, unless the request can never fit.
    if not failed.size or failed.size > (room.size or 0):
        return 0
    rows = [row for row in ledger.rows if row.kind == Kind.CACHE and row.name.startswith(failed.library)]
    return size_of_rows(row for row in rows if row.advice.code is Code.RESET_HELPS)


def _read(
    ownership: Ownership, snapshot: RawSnapshot, error: BaseException, failed: FailedAllocation, library: Library
) -> _Findings | None:
    gpus = list(zip(snapshot.counters.gpus, snapshot.ledgers, strict=True))
    named = [(counters, ledger) for counters, ledger in gpus if ledger.gpu.cuda_index == failed.ordinal]
    if not gpus:
        return None
    counters, ledger = min(named or gpus, key=lambda pair: _free_bytes(pair[1]))
    ordinal = ledger.gpu.cuda_index or 0
    # Without a reserve, what has spilled earlier competes for no room, just as what is offloaded.
    counts_spilled = bool(_reserve_of(ownership.runtime, error).size)
    uncounted_bytes = 0 if counts_spilled else ledger.spilled_bytes
    room = _Room(failed, counters, ledger)
    frames = frames_of(error)
    array = array_asked_for(library, frames, failed.size)
    listed_bytes = ownership.allocations.size_of(ownership.allocations.on_device(ordinal))
    old_value = replaced_value(ownership.runtime, error, ledger, ownership.roots.users_modules)
    failure = Failure(
        library,
        ordinal,
        frames,
        # An error that gives no size may have been for any, so it is taken to be a little more than was free.
        failed.size or _free_bytes(ledger) + 1,
        array,
        _gone_bytes(failed, ledger, room),
        max(0, ledger.live_bytes - listed_bytes),
        ownership.runtime.live_at_start.get(ordinal, 0) - uncounted_bytes,
        old_value,
        counts_spilled,
    )
    request = replace(_request(failed, ledger), array=array)
    had_bytes = ledger.needed_bytes - uncounted_bytes + failure.gone_bytes
    request = replace(request, would_fit=had_bytes + failure.size <= (room.size or 0))
    caches = [row for row in ledger.rows if row.kind == Kind.CACHE and not row.name.startswith(failed.library)]
    cache = max(caches, key=lambda row: row.size_bytes or 0, default=None)
    facts = replace(
        Gathering(ownership, failure).facts(room.size, request),
        others_bytes=room.usable(_held_by_others(ledger)),
        children_bytes=sum(process.size_bytes or 0 for process in ledger.other_processes or () if process.is_child),
        is_others_certain=ledger.process_bytes is not None,
        other_cache=cache and replace(cache, size_bytes=room.usable(cache.size_bytes or 0)),
        old_value_advice=old_value.advice if old_value else NOTHING,
    )
    return _Findings(
        ledger, facts, failed_call(ownership, error, ordinal), room.limit, failed_results(ownership, library)
    )


def diagnose(
    runtime: Runtime, namespace: Namespace, error: BaseException, failed: FailedAllocation, *, is_trial: bool = False
) -> OutOfMemory:
    """Explains an error. One that `is_trial`, of `--fit`, has had the smallest batch, and keeps no traceback."""
    library = next(library for library in runtime.libraries() if library.name == failed.library)
    found: list[_Findings | None] = []

    def read(ownership: Ownership, snapshot: RawSnapshot) -> None:
        found.append(_read(ownership, snapshot, error, failed, library))

    request = ResetRequest(dry_run=True)
    plan, _, forecasts = run_dry(runtime, namespace, request, take_survey(runtime, namespace, request), read)
    (findings,) = found
    if findings is None:
        return OutOfMemory(failed.library, failed.size, None, 0, tuple(_without_a_context(runtime)))
    ledger = findings.ledger
    can_offload = not (plan.graphs or plan.threads or lack_of_host_ram(ledger.live_bytes))
    facts = replace(findings.facts, can_offload=can_offload, has_smallest_batch=is_trial)
    conclusion = conclude(facts, findings.limit)
    causes = list(conclusion.causes)
    if findings.failed_results:
        causes.append(oom_notes.failed_results(names=findings.failed_results))
    freed = next(forecast.freed_bytes for forecast in forecasts if forecast.gpu == ledger.gpu)
    return OutOfMemory(
        failed.library,
        failed.size,
        ledger,
        max(0, freed - findings.call.size_bytes) if is_trial else freed,
        tuple(causes),
        findings.call,
        conclusion.need,
        conclusion.remedies,
        str(facts.request.array) if facts.request and facts.request.array else "",
        _spilling_note(runtime, library, error, facts, conclusion),
    )


def _spilling_note(
    runtime: Runtime, library: Library, error: BaseException, facts: Facts, conclusion: Conclusion
) -> Message:
    """Offers spilling where it would work, or says why it has not."""
    obstacle = library.spiller.obstacle()
    asked = (facts.request.size or 0) if facts.request else 0
    least = conclusion.need.size_bytes - (facts.room_bytes or 0)
    wanted = int(max(conclusion.missing_bytes, asked) * _MORE_THAN_MISSING)
    largest = largest_reserve(runtime)
    reserve, is_in_block = _reserve_of(runtime, error)
    if reserve:
        reason = obstacle or library.spiller.why_failed()
        if reason:
            return oom_notes.could_not_spill(library=library.name, reason=reason)
        larger = min(largest, max(wanted, 2 * reserve))
        would_help = larger >= max(least, reserve * _WORTH_ENLARGING)
        return oom_notes.reserve_is_full(size=reserve, larger=larger if would_help else None, is_in_block=is_in_block)
    is_unbounded = any(allocation.use in UNBOUNDED for allocation in facts.allocations)
    if obstacle or conclusion.missing_bytes > largest or (is_unbounded and wanted > largest):
        return NOTHING
    return oom_notes.spilling_would_work(size=None if wanted <= usual_reserve(runtime) else min(wanted, largest))


def _without_a_context(runtime: Runtime) -> Iterator[Message]:
    with suppress(Unavailable):
        for gpu in runtime.gpu_monitor.gpus():
            memory = runtime.gpu_monitor.memory(gpu)
            if memory and memory.used_bytes > memory.free_bytes:
                yield oom_notes.others_fill_the_gpu(size=memory.used_bytes, gpu=gpu.label)
