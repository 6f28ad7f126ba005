"""Tells a leak from a warm-up, by what each of several runs leaves behind."""

from collections import Counter
from collections.abc import Sequence

from gpumagic._device.processes import resident_bytes
from gpumagic._heap.roots import Namespace, least_worth_dropping
from gpumagic._process.runtime import Runtime
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Item, Ledger
from gpumagic._records.report import GpuReport, Growth, Repetition, Report
from gpumagic._snapshot.take import take_raw_snapshot

HOST = "Host RAM"
_HOST_NOISE_PER_RUN = 2**17
_HOLDERS = 3


def _growth_per_run(series: Sequence[int]) -> int:
    """Gives the bytes that each run leaks, or zero.

    A leak grows in both halves of the series. A one-off step, such as a late warm-up, does not.
    """
    middle = series[len(series) // 2]
    is_leak = series[0] < middle and (middle < series[-1] or len(series) == 2)
    return (series[-1] - series[0]) // (len(series) - 1) if is_leak else 0


def _holders(ledger: Ledger) -> Counter[str]:
    # Only the last run is displayed, or can fail, so outputs and the traceback would look like growth.
    rows = (row for row in ledger.rows if row.part != "cache" and row.kind not in (Kind.OUTPUT, Kind.TRACEBACK))
    sizes: Counter[str] = Counter()
    for row in rows:
        sizes[row.name] += row.size_bytes or 0
    return sizes


class Runs:
    """The runs of a cell under `--repeat`."""

    def __init__(self, runtime: Runtime, namespace: Namespace, planned: int) -> None:
        self._runtime = runtime
        self._namespace = namespace
        self._warm_up = max(1, min(planned // 5, 10))
        self.completed = 0
        self._totals: dict[str, list[int]] = {}
        self._first: dict[str, Counter[str]] = {}
        self._last: dict[str, Counter[str]] = {}

    def note_run(self) -> None:
        self.completed += 1
        if self.completed < self._warm_up:
            return
        ledgers = take_raw_snapshot(self._runtime, self._namespace, quick=True).ledgers
        self._last = {ledger.gpu.label: _holders(ledger) for ledger in ledgers}
        for place, sizes in self._last.items():
            self._first.setdefault(place, sizes)
            self._totals.setdefault(place, []).append(sizes.total())
        self._totals.setdefault(HOST, []).append(resident_bytes())

    def verdict(self, report: Report) -> Repetition:
        growth = []
        for gpu in report.gpus:
            series = self._totals.get(gpu.gpu.label, [])
            if len(series) > 1:
                growth.append(self._growth_on(gpu, series))
        series = self._totals.get(HOST, [])
        if len(series) > 1:
            per_run = _growth_per_run(series)
            growth.append(Growth(HOST, per_run if per_run >= _HOST_NOISE_PER_RUN else 0))
        return Repetition(self.completed, self._warm_up, tuple(growth))

    def _growth_on(self, gpu: GpuReport, series: Sequence[int]) -> Growth:
        label = gpu.gpu.label
        per_run = _growth_per_run(series)
        # The quick snapshot between runs does not look for hidden holders, but the report's does.
        hidden = [change.name for change in gpu.changes if change.part == "hidden" and change.delta_bytes >= per_run]
        names = {row.name for row in gpu.after.rows}
        grown = self._last.get(label, Counter()) - self._first[label]
        holders = []
        for name, size in grown.most_common(_HOLDERS if per_run else 0):
            holder = hidden[0] if hidden and name not in names else name
            holders.append(Item(holder, size // (len(series) - 1)))
        one_off = 0 if per_run else max(0, series[-1] - series[0])
        # Only the last run is displayed here, but IPython keeps the result each time that the cell is run.
        for change in gpu.changes:
            is_new_output = change.kind == Kind.OUTPUT and change.status == "new"
            if is_new_output and change.delta_bytes >= least_worth_dropping(change.kind):
                per_run += change.delta_bytes
                holders.append(Item(change.name, change.delta_bytes))
        return Growth(label, per_run, tuple(holders), one_off)
