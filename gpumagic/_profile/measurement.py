"""Measures a stretch of code: a snapshot before, the peaks during, and a snapshot after."""

import time
from contextlib import suppress
from dataclasses import replace

from gpumagic._device.processes import resident_bytes
from gpumagic._device.protocols import CudaError
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.watching import Detail, Locator
from gpumagic._process.runtime import Runtime
from gpumagic._profile.peaks import PeakWatch
from gpumagic._profile.sampler import Sampler
from gpumagic._records.devices import Gpu, Host
from gpumagic._records.kinds import Method
from gpumagic._records.ledger import Ledger, size_of_rows
from gpumagic._records.report import Change, GpuReport, Report
from gpumagic._snapshot.counters import read_counters, read_pools
from gpumagic._snapshot.difference import changes, unused
from gpumagic._snapshot.holder_rows import WantsPaths, all_paths, no_paths
from gpumagic._snapshot.take import RawSnapshot, Reader, paths_of_changes, read_host, take_raw_snapshot

_TOO_BRIEF_FOR_HOST_RAM = 0.005  # reading it would be much of what tracking adds to such a cell


class Measurement:
    """Two snapshots and the peaks between them.

    It starts when it is made, from where a `previous` one has just finished if there is one. Unless its report
    `is_kept` for the user to read, only the rows that change get access paths, since no others are shown.
    """

    def __init__(
        self,
        runtime: Runtime,
        namespace: Namespace,
        detail: Detail,
        locate: Locator | None = None,
        previous: "Measurement | None" = None,
        sampler: Sampler | None = None,
        reader: Reader | None = None,
        is_kept: bool = True,
    ) -> None:
        self._runtime = runtime
        self._namespace = namespace
        self._detail = detail
        self._is_kept = is_kept
        self.before: RawSnapshot = previous.after if previous else self._take_snapshot(reader)
        self.after: RawSnapshot = self.before
        self._host: Host = previous._host if previous else read_host(runtime)
        # Where the driver has no figure for the process, the change on the whole GPU stands in.
        gpus = () if self.before.counters.no_gpu_reason or self.before.ledgers else runtime.gpu_monitor.gpus()
        self._memory = {gpu.uuid: runtime.gpu_monitor.memory(gpu) for gpu in gpus}
        self._free: list[int] = []
        ordinals = runtime.driver.contexts() if self.before.ledgers else ()
        with suppress(CudaError):
            self._free = [runtime.driver.free_bytes(ordinal) for ordinal in ordinals]
        self.peaks = PeakWatch(runtime, self.before.counters, self._free, detail, locate, sampler)
        self._still: tuple[GpuReport, ...] | None = None
        self.resume()

    def _is_quick(self) -> bool:
        return self._detail is Detail.CHEAP

    def _take_snapshot(self, reader: Reader | None, old: RawSnapshot | None = None) -> RawSnapshot:
        wants_paths: WantsPaths = all_paths
        if not self._is_kept:
            wants_paths = paths_of_changes(old) if old else no_paths
        quick = self._is_quick()
        return take_raw_snapshot(self._runtime, self._namespace, quick=quick, reader=reader, wants_paths=wants_paths)

    def resume(self) -> None:
        for ledger in self.before.ledgers:
            if ledger.process_bytes is None:
                self._memory[ledger.gpu.uuid] = self._runtime.gpu_monitor.memory(ledger.gpu)
        self.peaks.resume_sampling()
        self._started = time.perf_counter()
        self._ended: float | None = None

    def end_code(self) -> None:
        """Notes that the code has ended. What happens between this and `finish` is not its time."""
        self._ended = time.perf_counter()
        self.peaks.pause_sampling()

    def is_still(self) -> bool:
        """Says whether nothing was allocated or freed since the start."""
        try:
            return self._counters_are_still()
        except CudaError:
            return False

    def _counters_are_still(self) -> bool:
        runtime = self._runtime
        then = self.before.counters
        has_fault = any(gpu_counters.fault for gpu_counters in then.gpus)
        contexts = runtime.driver.contexts() if then.gpus and not has_fault else {}
        offloaded_count = sum(gpu_counters.offloaded_count for gpu_counters in then.gpus)
        if contexts and len(contexts) == len(then.gpus) and len(runtime.offloaded) == offloaded_count:
            now = [read_pools(runtime, ordinal) for ordinal in contexts]
            allocation_count = sum(pool.allocation_count or 0 for pools in now for pool in pools)
            if allocation_count != then.allocation_count:
                return False
            if not all(gpu_counters.pools in now for gpu_counters in then.gpus):
                return False
            # This is much quicker to read than the list of processes, and moves whenever our figure does.
            free_before = self._free
            self._free = list(map(runtime.driver.free_bytes, contexts))
            if free_before == self._free:
                return True
        counters = read_counters(runtime)
        return counters == then and counters.allocation_count == then.allocation_count

    def pause(self, top: int) -> Report | None:
        """Gives a report of no change, after which it can resume. After a change it gives None, and has to finish."""
        seconds = time.perf_counter() - self._started
        has_stayed_low = self.peaks.pause_sampling()
        if not (has_stayed_low and self.is_still()):
            return None
        if not self._still:
            self._still = _no_changes(self.before)
        before = self._host
        if seconds >= _TOO_BRIEF_FOR_HOST_RAM:
            self._host = Host(resident_bytes(), before.pinned_bytes)
        return Report(self._still, before, self._host, seconds, self.before.counters.no_gpu_reason, top)

    def abandon(self) -> None:
        self.peaks.stop()

    def finish(self, top: int, reader: Reader | None = None) -> Report:
        """Takes the second snapshot, and reports the difference."""
        seconds = (self._ended or time.perf_counter()) - self._started
        self.peaks.stop()
        host_before = self._host
        self._host = read_host(self._runtime)
        self.after = self._take_snapshot(reader, self.before)
        old = {ledger.gpu.uuid: ledger for ledger in self.before.ledgers}
        new = {ledger.gpu.uuid: ledger for ledger in self.after.ledgers}
        gpus = tuple(
            self._compare(old.get(uuid) or unused(ledger), new.get(uuid) or unused(ledger))
            for uuid, ledger in {**old, **new}.items()
        )
        return Report(gpus, host_before, self._host, seconds, self.after.counters.no_gpu_reason, top)

    def _compare(self, before: Ledger, after: Ledger) -> GpuReport:
        gpu = after.gpu
        peak = self.peaks.peak(gpu)
        old_ids = self.before.ids_by_row.get(gpu.uuid, {})
        new_ids = self.after.ids_by_row.get(gpu.uuid, {})
        found = sorted(
            changes(before, after, old_ids, new_ids, peak.allocated), key=lambda change: -abs(change.delta_bytes)
        )
        if self._runtime.suspension:
            found = [
                replace(change, status="parked") if self._namespace.can_delete(change.name) else change
                for change in found
            ]
        found = [_with_offloading(change, before, after) for change in found]
        # Arrays outside every pool are seen only in the two snapshots.
        unpooled_before = before.live_bytes - _live_bytes_in_pools(self.before, gpu)
        unpooled_after = after.live_bytes - _live_bytes_in_pools(self.after, gpu)
        is_unpooled_steady = unpooled_before == unpooled_after
        live = max(peak.live_bytes + min(unpooled_before, unpooled_after), before.needed_bytes, after.needed_bytes)
        delta = process = None
        if before.process_bytes is not None and after.process_bytes is not None:
            delta = after.process_bytes - before.process_bytes
            process = max(peak.process_bytes, before.process_bytes, after.process_bytes)
        is_counted = not (self.before.uncounted or self.after.uncounted)
        if process and not is_counted and not (_pooled_bytes(self.before, gpu) or _pooled_bytes(self.after, gpu)):
            # With no pool, what the driver counted for a while and then got back was in use.
            overhead = max((ledger.process_bytes or 0) - ledger.live_bytes for ledger in (before, after))
            live = max(live, process - overhead)
        bound = None
        if peak.bound_bytes is not None and is_counted and is_unpooled_steady:
            bound = max(live, peak.bound_bytes + unpooled_before)
            if process and not peak.allocated:
                # No library that counts has allocated, so what the driver gave out went to one that does not.
                bound += process - (before.process_bytes or 0)
        return GpuReport(
            gpu=gpu,
            before=replace(before, memory=self._memory.get(gpu.uuid, before.memory)),
            after=after,
            delta_bytes=delta,
            changes=tuple(found),
            peak_live_bytes=live,
            peak_live_method="exact" if peak.exact and is_counted and is_unpooled_steady else "sampled",
            peak_process_bytes=process,
            peak_process_method="sampled",
            failed_allocations=max(0, _failures(self.after, gpu) - _failures(self.before, gpu)),
            peak_bound_bytes=bound,
        )


class QuickMeasurement(Measurement):
    """A measurement with an exact peak, whose snapshots do not search the whole heap for holders."""

    def __init__(self, runtime: Runtime, namespace: Namespace) -> None:
        super().__init__(runtime, namespace, Detail.EXACT, is_kept=False)

    def _is_quick(self) -> bool:
        return True


def _with_offloading(change: Change, before: Ledger, after: Ledger) -> Change:
    was = size_of_rows(row for row in before.offloaded if row.name == change.name)
    now = size_of_rows(row for row in after.offloaded if row.name == change.name)
    if (now - was) * change.delta_bytes >= 0:
        return change
    return replace(change, status="offloaded" if now > was else "brought back")


def _failures(raw_snapshot: RawSnapshot, gpu: Gpu) -> int:
    gpu_counters = raw_snapshot.counters.of(gpu)
    pools = gpu_counters.pools if gpu_counters else ()
    # The pools of one library share its count.
    return sum({pool.library: pool.failure_count for pool in pools if pool.failure_count}.values())


def _pooled_bytes(raw_snapshot: RawSnapshot, gpu: Gpu) -> int:
    gpu_counters = raw_snapshot.counters.of(gpu)
    return gpu_counters.pooled_bytes if gpu_counters else 0


def _live_bytes_in_pools(raw_snapshot: RawSnapshot, gpu: Gpu) -> int:
    gpu_counters = raw_snapshot.counters.of(gpu)
    return gpu_counters.live_bytes if gpu_counters else 0


def report_of_now(runtime: Runtime, namespace: Namespace) -> Report:
    """Gives the report of a cell that did nothing."""
    raw_snapshot = take_raw_snapshot(runtime, namespace, quick=True)
    host = read_host(runtime)
    return Report(_no_changes(raw_snapshot), host, host, 0.0, raw_snapshot.counters.no_gpu_reason, runtime.settings.top)


def _no_changes(raw_snapshot: RawSnapshot) -> tuple[GpuReport, ...]:
    """Gives a report of no change for each GPU.

    Equal counters prove that there was no peak only where they count allocations.
    """
    reports = []
    for gpu_counters, ledger in zip(raw_snapshot.counters.gpus, raw_snapshot.ledgers, strict=True):
        is_exact = not raw_snapshot.uncounted and all(pool.allocation_count is not None for pool in gpu_counters.pools)
        method: Method = "exact" if is_exact else "sampled"
        reports.append(
            GpuReport(
                gpu=ledger.gpu,
                before=ledger,
                after=ledger,
                delta_bytes=None if ledger.process_bytes is None else 0,
                changes=(),
                peak_live_bytes=ledger.needed_bytes,
                peak_live_method=method,
                peak_process_bytes=ledger.process_bytes,
                peak_process_method="sampled",
                peak_bound_bytes=ledger.needed_bytes if is_exact else None,
            )
        )
    return tuple(reports)
