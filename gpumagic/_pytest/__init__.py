"""The pytest plugin. pytest imports it at every start, so the checks are imported only for a marked test."""

# pytest 6 does not export the classes that the annotations name.
from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

_MARKERS = {
    "gpu_budget": "(size): fail the test if it takes more than this much GPU memory at its peak",
    "gpu_no_leak": ": fail the test if it leaves GPU memory in use",
}
# Set on a test, and on its reports, if only the end of its fixtures can show whether it has leaked.
AWAITS_TEARDOWN = "gpumagic_awaits_teardown"
_MARKER_COUNT = "gpumagic_marker_count"  # set on a test when its set-up begins


def pytest_configure(config: pytest.Config) -> None:
    for name, description in _MARKERS.items():
        config.addinivalue_line("markers", name + description)


def _markers_of(item: pytest.Item) -> list[pytest.Mark | None]:
    """Gives the closest marker of each kind. pytest itself would put a function's before its parameter's."""
    of_parameters = {mark.name: mark for mark in item.callspec.marks} if hasattr(item, "callspec") else {}
    return [of_parameters.get(name) or item.get_closest_marker(name) for name in _MARKERS]


def pytest_runtest_setup(item: pytest.Item) -> None:
    budget, no_leak = _markers_of(item)
    vars(item)[_MARKER_COUNT] = _count_markers(item)
    if budget or no_leak:
        from gpumagic._pytest.checks import add_checks

        add_checks(item, budget, forbids_leaks=bool(no_leak))


def _count_markers(item: pytest.Item) -> int:
    return sum(mark.name in _MARKERS for mark in item.iter_markers())


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if _count_markers(item) != vars(item).get(_MARKER_COUNT, 0):
        advice = "Put it on the test, or add it in pytest_collection_modifyitems."
        pytest.fail(f"A marker of gpumagic's was added too late to be checked. {advice}", pytrace=False)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    if vars(item).get(AWAITS_TEARDOWN):
        setattr(outcome.get_result(), AWAITS_TEARDOWN, True)


def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    """Shows one verdict for such a test, after its teardown, and not a pass followed by an error."""
    if not getattr(report, AWAITS_TEARDOWN, False) or hasattr(report, "wasxfail"):
        return None
    if report.when == "call":
        return "", "", ""
    return ("passed", ".", "PASSED") if report.passed else ("failed", "F", "FAILED")
