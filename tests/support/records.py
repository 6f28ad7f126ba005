"""Builds small records by hand, for the tests of their views. The builders take sizes in MiB, and None for unknown."""

from dataclasses import replace

from gpumagic._records.cluster import ClusterGpu, ClusterHost, Share, Usage, Worker
from gpumagic._records.devices import DeviceMemory, Gpu, GpuStats, Host
from gpumagic._records.kinds import Kind, PeakRole, Phase
from gpumagic._records.ledger import LIVE_PARTS, OUTSIDE_THE_POOLS, Ledger, Row, Snapshot, size_of_rows
from gpumagic._records.messages import Message
from gpumagic._records.report import Breakdown, Change, GpuReport, PeakPart, Report
from gpumagic._records.reset import GpuReset, ResetReport, Step
from gpumagic._records.status import GpuStatus, ProcessStatus, Status
from gpumagic._render import text
from gpumagic._render.view import view

MIB = 2**20
GPU = Gpu(0, "GPU-0", "T4")
MEMORY = DeviceMemory(total_bytes=1000 * MIB, used_bytes=400 * MIB, free_bytes=600 * MIB)
HOST = Host(50 * MIB, pinned_bytes=0)


def shown(subject):
    """Gives the lines of text for a record or a list of sections, without the padding between columns."""
    sections = subject if isinstance(subject, list) else view(subject)
    return [" ".join(line.split()) for line in text.write(sections).splitlines()]


def to_bytes(mib):
    return None if mib is None else mib * MIB


def variable(name, mib, **fields):
    return Row("variable", Kind.VARIABLE, name, to_bytes(mib), **fields)


def cache(mib, **fields):
    return Row("cache", Kind.CACHE, "CuPy cache", to_bytes(mib), **fields)


def outside(mib):
    return Row("outside", Kind.OUTSIDE, OUTSIDE_THE_POOLS, to_bytes(mib))


def ledger(*rows, gpu=GPU, **fields):
    """The process's figure is the sum of the rows, and is unknown if a row's is."""
    is_known = all(row.size_bytes is not None for row in rows)
    live = size_of_rows(row for row in rows if row.part in LIVE_PARTS)
    return Ledger(gpu, size_of_rows(rows) if is_known else None, live, rows, **fields)


def snapshot(*rows, top=10, **fields):
    return Snapshot((ledger(*rows, **fields),), HOST, top=top)


def change(row, status, before_mib=0):
    before = before_mib * MIB
    return Change(row.part, row.kind, row.name, status, before, row.size_bytes, row.size_bytes - before)


def gpu_report(*changes, peak_mib=64, **fields):
    """Both ledgers have 100 MiB outside the pools, beside the rows that changed."""
    before = ledger(*(Row(entry.part, entry.kind, entry.name, entry.before_bytes) for entry in changes), outside(100))
    after = ledger(*(Row(entry.part, entry.kind, entry.name, entry.after_bytes) for entry in changes), outside(100))
    delta = after.process_bytes - before.process_bytes
    return replace(GpuReport(GPU, before, after, delta, changes, peak_mib * MIB, "exact", None, "sampled"), **fields)


def report(*gpus, **fields):
    return Report(gpus, HOST, HOST, seconds=1.0, **fields)


def breakdown(*shares, **fields):
    size = sum(share.size_bytes for share in shares)
    parts = (PeakPart(PeakRole.ACTIVATIONS, size, shares),)
    return replace(Breakdown(size, parts, Phase.NONE, None, 0, "", (), (), (), ()), **fields)


def step(kind, name, mib, detail="", variables=()):
    return Step(kind, name, mib * MIB, Message(detail, variables=variables))


def gpu_reset(*steps, held=(), skipped=(), **fields):
    still_held = ledger(*held)
    freed = sum(taken.freed_bytes for taken in steps)
    after = still_held.process_bytes
    before = None if after is None else after + freed
    return GpuReset(GPU, before, after, freed, steps, skipped, still_held, **fields)


def reset(*gpus, dry_run=False, **fields):
    return replace(ResetReport(dry_run, gpus, (), (), False, None, seconds=0.5), **fields)


def process(pid, mib, **fields):
    return replace(ProcessStatus(pid, to_bytes(mib), "python", None, None, None, False, False, None), **fields)


def status(*listed, kernels=(), **fields):
    gpu = replace(GpuStatus(GPU, GPU.label, MEMORY, GpuStats(), listed), **fields)
    return Status("node", 0.0, "580", "", (gpu,), kernels)


def usage(process_mib, live_mib, **fields):
    return Usage(to_bytes(process_mib), live_mib * MIB, cache_bytes=0, **fields)


def cluster(usages, result, missing=(), host="node"):
    """Gives the workers, hosts and usage that begin each record of a cluster. Each name in `usages` has its own GPU."""
    workers = [Worker(name, name, host, "ok", result=result) for name in usages]
    gpus = [
        ClusterGpu(replace(GPU, index=index), used, (Share(name, used),), None, None)
        for index, (name, used) in enumerate(usages.items())
    ]
    total = Usage.total(list(usages.values()))
    return (*workers, *missing), (ClusterHost(host, total, tuple(gpus)),), total
