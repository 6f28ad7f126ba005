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


def pytest_configure(config: pytest.Config) -> None:
    for name, description in _MARKERS.items():
        config.addinivalue_line("markers", name + description)


def pytest_runtest_setup(item: pytest.Item) -> None:
    budget, no_leak = map(item.get_closest_marker, _MARKERS)
    if budget or no_leak:
        from gpumagic._pytest.checks import add_checks

        add_checks(item, budget, forbids_leaks=bool(no_leak))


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
