import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.server.conftest import HOLDER


# Not for the whole session: Playwright keeps an event loop running, which other tests must not find.
@pytest.fixture(scope="module")
def browser():
    # Imported late, so that the folder collects without Playwright.
    from tests.browser.lab import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def folder():
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="gm", ignore_cleanup_errors=True) as name:
        yield Path(name)


@pytest.fixture
def simulated(folder):
    return {"GPUMAGIC_SIMULATE": str(folder / "gpu")}


@pytest.fixture
def cuda_pid(nvidia):
    """A process that has loaded the stand-in driver, so that the server believes the PID."""
    environment = {**os.environ, **nvidia.environment}
    with subprocess.Popen([sys.executable, "-c", HOLDER], env=environment, stdout=subprocess.PIPE) as process:
        yield int(process.stdout.readline())
        process.kill()


@pytest.fixture
def start_lab(browser, folder):
    """Starts Jupyter and gives a page that has not visited it yet. The panel must raise nothing in it."""
    from tests.browser.lab import Lab, start_jupyter

    labs, errors = [], []

    def start(environment, *flags, **options):
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.on("pageerror", lambda error: errors.append(error.stack or ""))
        labs.append(Lab(page, start_jupyter(folder, environment, *flags, **options)))
        return labs[-1]

    yield start
    for lab in labs:
        lab.page.context.close()
        lab.server.close()
    assert not [error for error in errors if "extensions/gpumagic" in error]


@pytest.fixture
def lab(start_lab, simulated):
    """JupyterLab on the simulated GPU, with the panel showing."""
    lab = start_lab(simulated)
    lab.visit()
    lab.show_panel()
    return lab
