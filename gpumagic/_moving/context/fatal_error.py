"""Hands the memory of a context that has had a sticky error back to the GPU's other users."""

import sys
from collections.abc import Sequence

from gpumagic._core.errors import Refused
from gpumagic._core.interrupts import uninterrupted
from gpumagic._core.units import format_list, format_size
from gpumagic._device import context
from gpumagic._device.host import contents_kept, pinned_mappings
from gpumagic._device.mappings import Mapping
from gpumagic._freeing.checks import lack_of_host_ram
from gpumagic._freeing.plan import Request
from gpumagic._heap.objects import all_instances, keep_for_good
from gpumagic._heap.roots import Namespace
from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import LIVE_PARTS
from gpumagic._records.messages import Message
from gpumagic._records.reset import GpuReset, Restart, Step
from gpumagic._snapshot.counters import GpuCounters, read_counters
from gpumagic._snapshot.difference import unused
from gpumagic._snapshot.take import read_host, take_raw_snapshot


def _never_free(runtime: Runtime, pinned: Sequence[Mapping]) -> None:
    def is_pinned(address: int) -> bool:
        return any(mapping.start <= address < mapping.end for mapping in pinned)

    if not pinned:
        return
    for library in runtime.libraries():
        keep_for_good(library.cuda_objects.pinned_objects(all_instances, is_pinned))


def destroy_failed_context(
    runtime: Runtime, namespace: Namespace, request: Request, failed: Sequence[GpuCounters]
) -> list[GpuReset]:
    faults = {gpu_counters.gpu.uuid: gpu_counters.fault for gpu_counters in failed}
    all_ledgers = take_raw_snapshot(runtime, namespace, quick=True).ledgers
    ledgers = [ledger for ledger in all_ledgers if ledger.gpu.uuid in faults]
    holders = {ledger.gpu.uuid: [row.name for row in ledger.rows if row.part in LIVE_PARTS] for ledger in ledgers}
    if not request.force:
        names = [name for names in holders.values() for name in names]
        lost = f"What it held ({format_list(names, most=10)}) cannot be read any more, and this" if names else "This"
        size = sum(ledger.process_bytes or ledger.live_bytes for ledger in ledgers)
        raise Refused(
            f"CUDA has failed for good in this process ({failed[0].fault}). {lost} kernel cannot use CUDA again. "
            f"`%gpureset --context --force` gives its {format_size(size)} back to the GPU's other users; "
            "host variables stay."
        )
    if sys.platform != "linux" and read_host(runtime).pinned_bytes != 0:
        raise Refused("Pinned host memory would be destroyed with the context. Save it, then restart the kernel.")
    pinned = pinned_mappings()
    lack = lack_of_host_ram(sum(mapping.end - mapping.start for mapping in pinned))
    if lack:
        raise Refused(f"Pinned host memory has to be copied before the context is destroyed, but {lack}.")
    if not request.dry_run:
        with runtime.exclusive, uninterrupted(), contents_kept(pinned):
            for ledger in ledgers:
                context.destroy(ledger.gpu.cuda_index or 0)
        _never_free(runtime, pinned)
    counters = read_counters(runtime)
    results = []
    for ledger in ledgers:
        after = 0
        if not request.dry_run:
            gpu_counters = counters.of(ledger.gpu)
            if gpu_counters is not None:
                after = gpu_counters.process_bytes or 0
        freed = (ledger.process_bytes or ledger.live_bytes) - after
        detail = Message(format_list(holders[ledger.gpu.uuid]))
        step = Step(Kind.CONTEXT, "the failed context", freed, detail)
        restart = Restart(0, 0, 0, lost_random_state=False, cuda_lost=True)
        results.append(
            GpuReset(ledger.gpu, ledger.process_bytes, after, freed, (step,), (), unused(ledger), (), restart)
        )
    return results
