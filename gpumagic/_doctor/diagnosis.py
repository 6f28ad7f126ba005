"""Runs all the checks."""

import sys
from collections.abc import Callable, Iterable

from gpumagic._doctor import jupyter, packages
from gpumagic._doctor.driver import check_driver
from gpumagic._records.diagnosis import Check, Diagnosis
from gpumagic._setup.reading import read_once


def diagnose() -> Diagnosis:
    reading = read_once()
    checks = [
        *_guarded("driver", lambda: check_driver(reading)),
        *_guarded(
            "bindings", lambda: [packages.check_nvml_bindings(), packages.check_cuda_bindings(reading.driver_version)]
        ),
        *_guarded("array libraries", lambda: packages.check_libraries(reading.driver_version)),
        *_guarded("server extension", lambda: [jupyter.check_server_extension()]),
        *_guarded("side panel", lambda: [jupyter.check_panel()]),
        *_guarded("widget", lambda: [jupyter.check_widget()]),
    ]
    return Diagnosis(sys.modules["gpumagic"].__version__, sys.executable, tuple(checks))


def _guarded(subject: str, checks: Callable[[], Iterable[Check]]) -> list[Check]:
    """The doctor is called to broken environments, where one check must not take the others with it."""
    try:
        return list(checks())
    except Exception as error:
        finding = f"could not be checked ({type(error).__name__}: {error})"
        return [Check(subject, "fault", finding, "look for a broken package with `pip check`")]
