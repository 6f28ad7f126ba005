"""Measures a marked test, and fails it over its budget or for a leak."""

import gc
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import pytest

from gpumagic._errors import BadArgument
from gpumagic._heap.roots import Root, Roots, ScriptNamespace
from gpumagic._profile.life_cycle import LifeCycle
from gpumagic._profile.profiler import Options, Profiler
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import LIVE_PARTS
from gpumagic._records.report import GpuReport, Report
from gpumagic._render import text
from gpumagic._render.breakdown import breakdown_sections
from gpumagic._render.ledger import change_lines
from gpumagic._render.programs import outside_ipython
from gpumagic._render.view import Section
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.counters import read_counters
from gpumagic._snapshot.sites import Source
from gpumagic._units import checked_size, format_size

_LIBRARIES_OWN = (Kind.WORKSPACES, Kind.FFT_PLANS, Kind.ROUNDING, Kind.LIBRARY)


class _TestNamespace(ScriptNamespace):
    """The globals of a test's module, and its fixtures."""

    def __init__(self, item: Any) -> None:
        super().__init__(vars(item.module))
        self._item = item

    def _fixtures(self) -> dict[str, object]:
        # Each of pytest's own leads to the whole session.
        values = self._item.funcargs.items()
        fixtures = {name: value for name, value in values if not type(value).__module__.startswith("_pytest")}
        return fixtures | ({"self": self._item.instance} if self._item.instance else {})

    def roots(self) -> Roots:
        roots = super().roots()
        fixtures = [Root(f"{name} (fixture)", (value,)) for name, value in self._fixtures().items()]
        hosts, modules = [self._item, self._item.session, self._item.config], [self._item.module.__name__]
        return replace(roots, entries=[*roots.entries, *fixtures], hosts=hosts, users_modules=modules)

    def ending_with_the_test(self) -> set[str]:
        definitions = self._item._fixtureinfo.name2fixturedefs
        names = (
            name for name in self._fixtures() if name not in definitions or definitions[name][-1].scope == "function"
        )
        return {f"{name} (fixture)" for name in names}


def add_checks(item: pytest.Item, marker: pytest.Mark | None, forbids_leaks: bool) -> None:
    budget, runtime = _budget_of(marker) if marker else None, this_runtime()
    if reason := read_counters(runtime).no_gpu_reason:
        pytest.skip(f"GPU memory cannot be checked: {reason}".replace("`", ""))

    def run_checked() -> None:
        __tracebackhide__ = True
        namespace = _TestNamespace(item)
        options = Options(runtime.settings.top, peak=budget is not None)
        profiler = cache(lambda: Profiler(runtime, namespace, options, Source("", "", ())))
        reports: list[Report] = []
        # Garbage of earlier tests must not be freed within this one, where it would hide a leak or lower the peak.
        gc.collect()
        with LifeCycle(profiler, reports.append).around():
            type(item).runtest(item)
            gc.collect()
        if not reports:
            pytest.skip("GPU memory was not checked, since gpumagic could not measure this test")
        (report,) = reports
        faults = list(_excesses(report, budget))
        if forbids_leaks:
            faults += _leaks(report, namespace.ending_with_the_test())
        if faults:
            pytest.fail(text.write(list(outside_ipython(faults))), pytrace=False)
        if reason := profiler().why_unchecked(report):
            pytest.skip(f"GPU memory was not checked: {reason}".replace("`", ""))

    vars(item)["runtest"] = run_checked


def _budget_of(marker: pytest.Mark) -> int:
    try:
        if len(sizes := [*marker.args, *marker.kwargs.values()]) != 1:
            raise BadArgument('it takes one size, as in gpu_budget("2GiB")')
        return checked_size(sizes[0], "its argument")
    except BadArgument as error:
        problem = f"gpu_budget: {error}"
    pytest.fail(problem, pytrace=False)


def _excesses(report: Report, budget: int | None) -> Iterator[Section]:
    for gpu in report.gpus:
        if budget is not None and (taken := gpu.peak_live_bytes - gpu.before.live_bytes) > budget:
            title = f"The test took {format_size(taken)} of {gpu.gpu.label}, over its budget of {format_size(budget)}"
            yield Section(
                title, [f"{format_size(gpu.before.live_bytes)} was in use before"] * bool(gpu.before.live_bytes)
            )
            yield from breakdown_sections(gpu.breakdown, gpu.gpu, report.top) if gpu.breakdown else ()


def _leaks(report: Report, ignored: Collection[str]) -> list[Section]:
    return [section for gpu in report.gpus for section in _leak(gpu, ignored, report.top)]


def _leak(gpu: GpuReport, ignored: Collection[str], top: int) -> Sequence[Section]:
    changes = [one for one in gpu.changes if one.part in LIVE_PARTS and one.kind not in _LIBRARIES_OWN]
    # What a fixture only hands to another holder is no leak, and what it gains goes with it.
    if (size := sum(one.delta_bytes for one in changes if one.name not in ignored or one.delta_bytes < 0)) <= 0:
        return ()
    grown = [one for one in changes if one.delta_bytes > 0 and one.name not in ignored]
    return [Section(f"The test left {format_size(size)} in use on {gpu.gpu.label}", lines=change_lines(grown, top))]
