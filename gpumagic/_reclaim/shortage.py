"""Says why an allocation failed, and what would make room."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpumagic._device.protocols import Unavailable
from gpumagic._libraries.protocol import Shortage
from gpumagic._measure.machine import Machine
from gpumagic._measure.roots import Namespace, least_worth_dropping
from gpumagic._reclaim.plan import Request
from gpumagic._reclaim.replaced import Replaced, replaced_values
from gpumagic._reclaim.reset import rehearse
from gpumagic._records.explanations import OutOfMemory
from gpumagic._records.ledger import COMPACT_ADVICE, Ledger, size_of_rows
from gpumagic._render.sizes import format_list, format_size

_LONGEST_CAUSE_CHAIN = 8
_LEFTOVERS = {"output": "", "fft_plans": "", "garbage": "garbage (often an earlier error's traceback)"}


def find_shortage(machine: Machine, error: BaseException | None) -> Shortage | None:
    """Frameworks often raise an error of their own from the library's."""
    for _ in range(_LONGEST_CAUSE_CHAIN):
        if error is None:
            break
        if shortage := next(filter(None, (library.shortage(error) for library in machine.libraries())), None):
            return shortage
        error = error.__cause__ or error.__context__
    return None


def diagnose(machine: Machine, namespace: Namespace, error: BaseException, shortage: Shortage) -> OutOfMemory:
    _, census, forecasts = rehearse(machine, namespace, Request(dry_run=True))
    gpus = list(zip(census.ledgers, forecasts, strict=True))
    named = [pair for pair in gpus if pair[0].gpu.cuda_index == shortage.ordinal]
    if not gpus:
        return OutOfMemory(shortage.library, shortage.size, None, 0, tuple(_without_a_context(machine)))
    ledger, forecast = min(named or gpus, key=lambda pair: pair[0].memory.free_bytes if pair[0].memory else 0)
    causes = _causes(shortage, ledger, replaced_values(machine, error, ledger))
    return OutOfMemory(shortage.library, shortage.size, ledger, forecast.freed_bytes, tuple(causes))


def _without_a_context(machine: Machine) -> Iterator[str]:
    with suppress(Unavailable):
        for gpu in machine.sensors.gpus():
            if (memory := machine.sensors.memory(gpu)) and memory.used_bytes > memory.free_bytes:
                yield f"Other processes hold {format_size(memory.used_bytes)} of {gpu.label}; `gpumagic ps` names them."


def _causes(shortage: Shortage, ledger: Ledger, replaced: Iterable[Replaced]) -> list[str]:
    asked, memory = shortage.size, ledger.memory
    if asked and memory and asked > memory.total_bytes:
        return [f"That is more than the whole GPU has ({format_size(memory.total_bytes)}), so check the shapes."]
    causes = []
    free = memory.free_bytes if memory else 0
    stuck = [row for row in ledger.rows if row.kind == "stuck"]
    cached = size_of_rows(stuck)
    if (
        shortage.limit_bytes
        and asked
        and (room := shortage.limit_bytes - ledger.live_bytes - cached) < min(asked, free)
    ):
        causes.append(
            f"{shortage.library} may use only {format_size(shortage.limit_bytes)}, set by `{shortage.limit_name}`."
        )
        free = max(0, room)
    missing = max(1, asked - free) if asked else max(1, (memory.total_bytes if memory else 0) // 10)
    others = sum(process.size_bytes or 0 for process in ledger.other_processes or ())
    if others >= missing and not causes:
        causes.append(f"It would fit but for other processes, which hold {format_size(others)}; see `gpumagic ps`.")
    for name, size, advice in replaced:
        if size >= missing:
            causes.append(f"The old {name} ({format_size(size)}) was alive while its replacement was built; {advice}.")
    leftovers = [row for row in ledger.rows if row.kind in _LEFTOVERS]
    leftovers = [row for row in leftovers if (row.size_bytes or 0) >= least_worth_dropping(row.kind)]
    if (size := size_of_rows(leftovers)) >= missing:
        names = format_list([_LEFTOVERS[row.kind] or row.name for row in leftovers])
        causes.append(f"Leftovers hold {format_size(size)}: {names}. Run `%gpureset`, then this cell again.")
    if cached >= missing:
        remedy = "; delete those, then `%gpureset`"
        if shortage.library == "PyTorch":
            remedy += ". `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` avoids it"
        elif any(row.advice == COMPACT_ADVICE for row in stuck):
            remedy = "; `%gpureset --compact` moves those"
        pinned = max(stuck, key=lambda row: row.size_bytes or 0).detail
        causes.append(f"Fragmentation: {format_size(cached)} is free, but in blocks that are {pinned}{remedy}.")
    for row in ledger.rows:
        if row.kind == "cache" and (row.size_bytes or 0) >= missing and not row.name.startswith(shortage.library):
            causes.append(
                f"{shortage.library} cannot use the {row.name} ({format_size(row.size_bytes)}); {row.advice}."
            )
    return causes or ["The live data does not fit: delete a holder, or use smaller batches or narrower types."]
