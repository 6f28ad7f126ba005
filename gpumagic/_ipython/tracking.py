"""Measures every cell, cheaply. One measurement runs on over all the cells that leave GPU memory alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpumagic._ipython.cells import Cell
from gpumagic._ipython.namespace import ShellNamespace
from gpumagic._libraries.watching import Detail
from gpumagic._process.runtime import Runtime
from gpumagic._profile.life_cycle import LifeCycle, Run
from gpumagic._profile.measurement import Measurement
from gpumagic._profile.sampler import Sampler
from gpumagic._records.report import Report


class _TrackedCell(Run[tuple[Report, Measurement]]):
    """One cell's share of the tracker's measurement, whose hooks stay in for the next cell."""

    def __init__(self, tracker: "Tracker", cell: Cell) -> None:
        self._tracker = tracker
        self._cell = cell

    def finish(self, succeeded: bool) -> tuple[Report, Measurement] | None:
        return self._tracker.finish_cell(self._cell)


class Tracker:
    """The measurement of every cell, for `%gpumem on` and the side panel."""

    def __init__(
        self, runtime: Runtime, namespace: ShellNamespace, measured: Callable[[Cell, Any, Report, Measurement], None]
    ) -> None:
        self._runtime = runtime
        self._namespace = namespace
        self._measured = measured
        self._measurement: Measurement | None = None
        self._sampler: Sampler | None = None
        self._bindings: dict[str, int] = {}

    def track(self, cell: Cell) -> None:
        outcome: list[tuple[Report, Measurement]] = []
        life_cycle = LifeCycle(partial(self._start, cell), outcome.append)

        def finish(result: Any) -> None:
            life_cycle.finish(succeeded=True)
            for report, measurement in outcome:
                self._measured(cell, result, report, measurement)

        cell.at_end.append(finish)
        life_cycle.start()

    def _start(self, cell: Cell) -> _TrackedCell:
        # A thread, a widget or a tool's request may have changed things between cells, and this cell is not to blame.
        if not self._measurement or self._has_changed_since(self._measurement):
            self._restart(None)
        if self._measurement:
            self._measurement.resume()
        return _TrackedCell(self, cell)

    def _has_changed_since(self, measurement: Measurement) -> bool:
        return not (self._names_are_unchanged() and measurement.is_still())

    def stop(self) -> None:
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.finish()
        self._abandon()

    def _abandon(self) -> None:
        measurement, self._measurement = self._measurement, None
        if measurement:
            measurement.abandon()

    def finish_cell(self, cell: Cell) -> tuple[Report, Measurement] | None:
        measurement = self._measurement
        top = self._runtime.settings.top
        if measurement is None or cell.measured is not None:
            self.stop()
            return None
        report = measurement.pause(top) if self._names_are_unchanged() else None
        if not report:
            self._measurement = None
            report = measurement.finish(top)
            self._restart(measurement)
        return report, measurement

    def _names_are_unchanged(self) -> bool:
        """Says whether the holders' names are bound as they were.

        Deleting one of an array's two names moves no counter, but changes who holds it.
        """
        return self._namespace.bindings(self._bindings) == self._bindings

    def _restart(self, previous: Measurement | None) -> None:
        self._abandon()
        if not self._sampler:
            # Each sample takes the GIL from the cell, which is too dear where every cell pays for it.
            self._sampler = Sampler(self._runtime, slowness=10)
        self._measurement = Measurement(self._runtime, self._namespace, Detail.CHEAP, None, previous, self._sampler)
        self._measurement.peaks.pause_sampling()
        names: list[str] = []
        for ledger in self._measurement.before.ledgers:
            for row in ledger.rows:
                if row.part in ("variable", "hidden"):
                    names += (row.name, *row.also_held_by)
        self._bindings = self._namespace.bindings(names)
