"""Measures a marked test, and fails it over its budget or for a leak."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from logging import LogRecord
from typing import Any
from unittest import TestCase

import pytest

from gpumagic._core.errors import BadArgument, warn_on_fault
from gpumagic._core.units import checked_size, format_size
from gpumagic._heap.roots import Root, Roots, ScriptNamespace
from gpumagic._process.sites import Source
from gpumagic._profile.budgets import NOT_MEASURED, children_over_budget, why_not_within
from gpumagic._profile.life_cycle import LifeCycle
from gpumagic._profile.profiler import Options, Profiler
from gpumagic._pytest import AWAITS_TEARDOWN
from gpumagic._pytest.leaks import Holdings, leaks, read_holdings
from gpumagic._records.report import Report
from gpumagic._render import text
from gpumagic._render.ledger import children_sections
from gpumagic._render.report import breakdown_sections
from gpumagic._render.view import Section, outside_ipython
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.counters import read_counters


class _TestNamespace(ScriptNamespace):
    """The globals of a test's module, and its fixtures."""

    def __init__(self, item: Any) -> None:
        super().__init__(vars(item.module))
        self._item = item
        self._records: list[LogRecord] = []

    @property
    def _instance(self) -> object:
        # pytest 6 has none for a `TestCase`.
        return self._item.instance or getattr(self._item.obj, "__self__", None)

    def _fixtures(self) -> dict[str, object]:
        # Each of pytest's own leads to the whole session.
        values = self._item.funcargs.items()
        fixtures = {name: value for name, value in values if not type(value).__module__.startswith("_pytest")}
        return fixtures | ({"self": self._instance} if self._instance else {})

    def roots(self) -> Roots:
        roots = super().roots()
        fixtures = [Root(f"{name} (fixture)", (value,)) for name, value in self._fixtures().items()]
        hosts = [self._item, self._item.session, self._item.config]
        modules = [self._item.module.__name__]
        return replace(roots, entries=[*roots.entries, *fixtures], hosts=hosts, users_modules=modules)

    def _own_fixtures(self) -> list[str]:
        """Names the fixtures that end with the test. A parameter poses as one, but lasts for the whole session."""
        definitions = self._item._fixtureinfo.name2fixturedefs
        values = self._item.funcargs
        parameters = self._item.callspec.params if hasattr(self._item, "callspec") else {}
        names = [name for name in values if name in definitions and definitions[name][-1].scope == "function"]
        return [name for name in names if name not in parameters or parameters[name] is not values[name]]

    def own_holders(self) -> set[str]:
        """Names the ledger's rows for what ends with the test."""
        return {f"{name} (fixture)" for name in (*self._own_fixtures(), "self")}

    def note_log_records(self) -> None:
        """Notes what the test has logged. pytest keeps each record, which keeps its arguments and its traceback."""
        plugin = self._item.config.pluginmanager.get_plugin("logging-plugin")
        self._records = list(plugin.report_handler.records) if plugin else []

    def may_free_at_teardown(self) -> bool:
        has_fixtures = self._own_fixtures() or "request" in self._item.funcargs
        return bool(has_fixtures or self._records) or self._instance is not None

    def let_go(self) -> None:
        """Drops pytest's references to the fixtures of a test that has ended, which it keeps a while longer."""
        self._item.funcargs.update(dict.fromkeys(self._own_fixtures()))
        attributes = vars(self._instance) if self._instance else {}
        kept = vars(TestCase()) if isinstance(self._instance, TestCase) else {}
        for name in attributes.keys() - kept.keys():
            del attributes[name]
        while self._records:
            record = self._records.pop()
            vars(record).update(msg=vars(record).get("message", ""), args=None, exc_info=None)


def _fail(faults: Iterable[Section]) -> None:
    __tracebackhide__ = True
    sections = list(outside_ipython(faults))
    if sections:
        pytest.fail(text.write(sections), pytrace=False)


def _skip(item: pytest.Item, reason: str) -> None:
    __tracebackhide__ = True
    if reason:
        pytest.skip(f"GPU memory was not checked in {item.name}: {reason}".replace("`", ""))


class _CheckedTest:
    """The steps that take the place of a marked test's `runtest` and `teardown`."""

    def __init__(self, item: pytest.Item, budget: int | None, forbids_leaks: bool) -> None:
        self._item = item
        self._budget = budget
        self._forbids_leaks = forbids_leaks
        self._runtime = this_runtime()
        self._namespace = _TestNamespace(item)
        self._before: Holdings = {}
        self._after: Holdings = {}

    def _holdings(self) -> Holdings | None:
        """Gives what is in use now, if leaks are forbidden. It gives None if that cannot be read."""
        with warn_on_fault("look for leaks"):
            return read_holdings(self._runtime, self._namespace) if self._forbids_leaks else {}
        return None

    def runtest(self) -> None:
        __tracebackhide__ = True
        top = self._runtime.settings.top
        reports: list[Report] = []
        options = Options(top, peak=self._budget is not None, is_a_test=True)
        profiler = cache(lambda: Profiler(self._runtime, self._namespace, options, Source("", "", ())))
        # Garbage of earlier tests must not be freed within this one, where it would hide a leak or lower the peak.
        gc.collect()
        before = self._holdings()
        with LifeCycle(profiler, reports.append).around():
            type(self._item).runtest(self._item)
            gc.collect()
        after = self._holdings()
        if not reports or before is None or after is None:
            _skip(self._item, NOT_MEASURED)
            return
        (report,) = reports
        reasons = [profiler().unchecked_reason]
        if self._budget is not None:
            reasons += [why_not_within(gpu, gpu.before.needed_bytes + self._budget) for gpu in report.gpus]
        reason = next(filter(None, reasons), "")
        excesses = list(_excesses(report, self._budget))
        by_children = report.children_peak_bytes - profiler().children_bytes_before
        if self._budget is not None and by_children > self._budget:
            excesses.append(Section(notes=[children_over_budget(by_children, self._budget)]))
            excesses += children_sections(report.children, top)
        left = leaks(before, after, after, self._namespace.own_holders(), top)
        if left:
            self._namespace.note_log_records()
        _fail(excesses if self._namespace.may_free_at_teardown() else [*excesses, *left])
        _skip(self._item, reason)
        if left:
            self._before = before
            self._after = after
            vars(self._item)[AWAITS_TEARDOWN] = True

    def teardown(self) -> None:
        """Fails the test for what its fixtures' end has not freed, and runs its own `teardown`.

        pytest calls this after the finalisers of the test's own fixtures, and before those of its module's.
        """
        __tracebackhide__ = True
        after = self._after
        self._after = {}
        try:
            if after:
                own_holders = self._namespace.own_holders()
                self._namespace.let_go()
                gc.collect()
                end = read_holdings(self._runtime, self._namespace)
                _fail(leaks(self._before, after, end, own_holders, self._runtime.settings.top))
        finally:
            type(self._item).teardown(self._item)


def add_checks(item: pytest.Item, marker: pytest.Mark | None, forbids_leaks: bool) -> None:
    budget = _budget_of(marker) if marker else None
    reason = read_counters(this_runtime()).no_gpu_reason
    if reason:
        pytest.skip(f"GPU memory cannot be checked: {reason}".replace("`", ""))
    test = _CheckedTest(item, budget, forbids_leaks)
    vars(item).update({"runtest": test.runtest, "teardown": test.teardown, AWAITS_TEARDOWN: False})


def _budget_of(marker: pytest.Mark) -> int:
    try:
        sizes = [*marker.args, *marker.kwargs.values()]
        if len(sizes) != 1:
            raise BadArgument('it takes one size, as in gpu_budget("2GiB")')
        return checked_size(sizes[0], "its argument")
    except BadArgument as error:
        problem = f"gpu_budget: {error}"
    pytest.fail(problem, pytrace=False)


def _excesses(report: Report, budget: int | None) -> Iterator[Section]:
    if budget is None:
        return
    for gpu in report.gpus:
        before_bytes = gpu.before.needed_bytes
        taken = gpu.peak_live_bytes - before_bytes
        if taken <= budget:
            continue
        title = f"The test took {format_size(taken)} of {gpu.gpu.label}, over its budget of {format_size(budget)}"
        facts = [f"{format_size(before_bytes)} was in use before"] if before_bytes else []
        yield Section(title, facts)
        if gpu.breakdown:
            yield from breakdown_sections(gpu.breakdown, gpu.gpu, report.top)
