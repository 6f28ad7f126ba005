"""A measurement that the user asked for, with whatever its flags add."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from gpumagic._core.errors import BudgetExceeded
from gpumagic._core.units import format_size
from gpumagic._device.protocols import Unavailable
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.tracing import MAX_EVENTS
from gpumagic._libraries.watching import Detail
from gpumagic._process.runtime import Runtime
from gpumagic._process.sites import Source
from gpumagic._profile.breakdown.trace import PeakTrace
from gpumagic._profile.budgets import check_budget, children_over_budget
from gpumagic._profile.life_cycle import Run
from gpumagic._profile.lines import NativeTrace, by_line
from gpumagic._profile.measurement import Measurement
from gpumagic._profile.other_work import OtherWork
from gpumagic._profile.repetition import Runs
from gpumagic._profile.sampler import ChildSamples
from gpumagic._records.messages import Message
from gpumagic._records.report import GpuReport, Report
from gpumagic._snapshot.children import with_owners
from gpumagic._snapshot.counters import read_counters
from gpumagic._wording import report_notes


@dataclass(frozen=True)
class Options:
    """What the flags of `%%gpumem` ask for."""

    top: int
    lines: bool = False
    native: bool = False
    budget: int | None = None
    repeat: int | None = None
    peak: bool = False
    is_kept: bool = True  # False if the report is only shown
    is_a_test: bool = False  # its figures decide a verdict, even with no budget
    ends_process: bool = False  # so no thread goes on after it
    explains_budget: bool = False  # a peak above the budget gets its breakdown and remedies, even without `peak`

    @property
    def detail(self) -> Detail:
        if self.peak and not (self.lines or self.native):
            return Detail.COUNTERS
        if self.native:
            return Detail.EVENTS_AT_END
        return Detail.EVENTS if self.lines or self.budget is not None else Detail.EXACT


class Profiler(Run[Report]):
    """A `Measurement` with what the flags add. It starts when it is made."""

    def __init__(self, runtime: Runtime, namespace: Namespace, options: Options, source: Source) -> None:
        self._runtime = runtime
        self._namespace = namespace
        self._options = options
        self._source = source
        self._runs = Runs(runtime, namespace, options.repeat) if options.repeat else None
        self._report: Report | None = None
        self._notes: list[Message] = []
        self._native: NativeTrace | None = None
        self._other_work: OtherWork | None = None
        self.unchecked_reason = ""  # why its report can pass no check, once it has finished
        # CUPTI takes a little memory itself, which must not be charged to the cell.
        try:
            if options.native and not read_counters(runtime).no_gpu_reason:
                self._native = NativeTrace(runtime, source)
        except Unavailable as error:
            self._notes.append(report_notes.native_unavailable(reason=str(error)))
        trace = PeakTrace(runtime, source, options.budget) if options.peak or options.explains_budget else None
        self._trace = trace
        with ExitStack() as self._hooks:
            if self._native:
                self._hooks.callback(self._native.stop)
            locate = source.locate if options.lines else None
            reader = trace.read_start if trace else None
            self.measurement = Measurement(
                runtime, namespace, options.detail, locate, reader=reader, is_kept=options.is_kept
            )
            self._hooks.callback(self.measurement.abandon)
            self._children = ChildSamples(runtime)
            self.children_bytes_before = self._children.peak_bytes
            self.measurement.peaks.sample_children(self._children)
            if options.is_a_test or options.budget is not None:
                self._other_work = OtherWork(runtime)
                self._hooks.callback(self._other_work.stop)
            if trace:
                self._hooks.callback(trace.stop)
                trace.start()
            self._hooks = self._hooks.pop_all()

    def abandon(self) -> None:
        self._hooks.close()

    def note_run(self) -> None:
        """Notes what a run has left, where the code is repeated. Call it after each run but the last."""
        if self._runs:
            self._runs.note_run()

    def finish(self, succeeded: bool) -> Report:
        options = self._options
        self.measurement.end_code()
        try:
            if succeeded:
                self.note_run()
            if self._native:
                self._native.stop()
            # Before the watches stop, or a thread could do its work and end between the two.
            if self._other_work:
                self._other_work.stop()
                self.unchecked_reason = next(self._other_work.reasons(ends_process=options.ends_process), "")
            if self._trace:
                self._trace.stop()
        finally:
            reader = self._trace.read_end if self._trace else None
            report = self.measurement.finish(options.top, reader=reader)
        if self._trace:
            report = replace(report, gpus=tuple(map(self._with_breakdown, report.gpus)))
            self._notes += self._trace.notes if options.peak else ()
        report = self._with_children(report)
        caught = sum(gpu.failed_allocations for gpu in report.gpus)
        if not succeeded:
            # A cell that fails may have failed of the last one.
            caught -= 1
        if caught > 0:
            self._notes.append(report_notes.errors_were_caught(count=caught))
        if options.lines:
            report = replace(report, gpus=tuple(map(self._with_lines, report.gpus)))
        if self._native:
            report = self._with_native(report, self._native)
        self.unchecked_reason = self._why_uncounted(report) or self.unchecked_reason
        if options.budget is not None:
            check = check_budget(options.budget, report.gpus, self.unchecked_reason, report.children_peak_bytes)
            report = replace(report, budget=check)
        repetition = self._runs.verdict(report) if self._runs else None
        self._report = replace(report, repetition=repetition, notes=tuple(dict.fromkeys(self._notes)))
        return self._report

    def _with_breakdown(self, report: GpuReport) -> GpuReport:
        assert self._trace
        is_wanted = self._options.peak or report.peak_live_bytes > (self._options.budget or 0)
        return self._trace.with_breakdown(report) if is_wanted else report

    def budget_error(self) -> BudgetExceeded | None:
        report = self._report
        if report is None or report.budget is None or not report.budget.exceeded:
            return None
        budget = report.budget.budget_bytes
        if report.children_peak_bytes > budget:
            return BudgetExceeded(children_over_budget(report.children_peak_bytes, budget))
        gpu = max(report.gpus, key=lambda gpu: gpu.peak_live_bytes)
        before_bytes = gpu.before.needed_bytes
        before = f"; {format_size(before_bytes)} was in use before" if before_bytes else ""
        return BudgetExceeded(
            f"memory in use on {gpu.gpu.label} peaked at {format_size(gpu.peak_live_bytes)}, "
            f"{format_size(gpu.peak_live_bytes - budget)} above the budget of {format_size(budget)}{before}"
        )

    def _with_children(self, report: Report) -> Report:
        self._children.take()
        children = with_owners(self._runtime, self._namespace, self._children.children())
        return replace(report, children=children, children_peak_bytes=self._children.peak_bytes)

    def _why_uncounted(self, report: Report) -> str:
        reasons = []
        for snapshot in (self.measurement.before, self.measurement.after):
            reasons += [snapshot.counters.no_gpu_reason, *snapshot.uncounted]
        reasons += ["this process made its own CUDA context" for gpu in report.gpus if gpu.gpu.cuda_index is None]
        return next(filter(None, reasons), "")

    def _with_lines(self, report: GpuReport) -> GpuReport:
        peak = self.measurement.peaks.peak(report.gpu)
        if not peak.has_all_events:
            self._notes.append(report_notes.lines_incomplete(limit=MAX_EVENTS // 2))
            if not peak.events:
                return report
        return replace(report, lines=by_line(self._source, peak.events, report.before.needed_bytes))

    def _with_native(self, report: Report, trace: NativeTrace) -> Report:
        peaks = [self.measurement.peaks.peak(gpu.gpu) for gpu in report.gpus]
        if not trace.is_complete:
            self._notes.append(report_notes.native_limit(limit=MAX_EVENTS))
        if not all(peak.has_all_events for peak in peaks):
            self._notes.append(report_notes.NATIVE_MAY_LIST_POOLS)
        events = (event for peak in peaks for event in peak.events)
        return replace(report, native=trace.sites(events))
