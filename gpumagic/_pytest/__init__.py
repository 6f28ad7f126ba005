"""The pytest plugin. pytest imports it at every start, so the checks are imported only for a marked test."""

import pytest

_MARKERS = {
    "gpu_budget": "(size): fail the test if it takes more than this much GPU memory at its peak",
    "gpu_no_leak": ": fail the test if it leaves GPU memory in use",
}


def pytest_configure(config: pytest.Config) -> None:
    for name, description in _MARKERS.items():
        config.addinivalue_line("markers", name + description)


def pytest_runtest_setup(item: pytest.Item) -> None:
    budget, no_leak = map(item.get_closest_marker, _MARKERS)
    if budget or no_leak:
        from gpumagic._pytest.checks import add_checks

        add_checks(item, budget, forbids_leaks=bool(no_leak))
