"""Loading a page costs more than most tests do, so they share one wherever a fresh one is not the point."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.server.conftest import HOLDER


def pytest_itemcollected(item):
    # One worker runs all the tests that share a page, or each worker would load its own.
    if "lab" in item.fixturenames:
        item.add_marker(pytest.mark.xdist_group("shared page"))


@contextmanager
def short_folder():
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="gm", ignore_cleanup_errors=True) as name:
        yield Path(name)


def simulated_in(folder):
    return {"GPUMAGIC_SIMULATE": str(folder / "gpu")}


# Not for the whole session: Playwright keeps an event loop running, which other tests must not find.
@pytest.fixture(scope="package")
def browser():
    # Imported late, so that the folder collects without Playwright.
    from tests.support.lab import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def folder():
    with short_folder() as folder:
        yield folder


@pytest.fixture
def simulated(folder):
    return simulated_in(folder)


@pytest.fixture
def cuda_pid(nvidia):
    """Starts a process that has loaded the stand-in driver, so that the server believes the PID."""
    environment = {**os.environ, **nvidia.environment}
    with subprocess.Popen([sys.executable, "-c", HOLDER], env=environment, stdout=subprocess.PIPE) as process:
        yield int(process.stdout.readline())
        process.kill()


@pytest.fixture
def start_lab(browser, folder):
    """Starts a Jupyter of the test's own, and gives a page that has not visited it yet."""
    from tests.support.lab import new_lab

    labs = []

    def start(environment, *flags, **options):
        labs.append(new_lab(browser, folder, environment, *flags, **options))
        return labs[-1]

    yield start
    for lab in labs:
        lab.close()
    assert not [error for lab in labs for error in lab.take_errors()]


@pytest.fixture(scope="package")
def shared_lab(browser, absent):
    from tests.support.lab import new_lab

    with short_folder() as folder, pytest.MonkeyPatch.context() as patch:
        # The fixture that does this for each test comes too late for this server.
        patch.setenv("PYTHONPATH", str(absent / "everywhere"), prepend=os.pathsep)
        lab = new_lab(browser, folder, simulated_in(folder))
        patch.undo()
        yield lab
        lab.close()


@pytest.fixture
def lab(shared_lab, request):
    """Gives JupyterLab on the simulated GPU, with the panel showing, and with no kernel, document or file."""
    lab = shared_lab
    failures = request.session.testsfailed
    if lab.page.url == "about:blank":
        lab.visit()
    lab.show_panel()
    yield lab
    lab.clear(keep_page=request.session.testsfailed == failures)
    assert not lab.take_errors()
