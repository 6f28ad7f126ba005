"""JupyterHub, set up as the administrator's page says. The tests share one hub, and the last one ends its servers."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from gpumagic._device.parked_registry import machine_lock
from tests.browser.conftest import short_folder, simulated_in
from tests.support.hub import PASSWORD, USERS, Hub
from tests.support.kernels import MIB, ROOT, TIMEOUT
from tests.support.lab import SETUP, VIEWPORT, Lab
from tests.support.servers import ROUTE, TOKEN, eventually, processes_of
from tests.support.snippets import snippets_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]


@pytest.fixture(scope="module")
def hub(absent):
    with short_folder() as folder:
        path = os.pathsep.join([str(ROOT), str(absent / "everywhere")])
        hub = Hub(folder, {**simulated_in(folder), "PYTHONPATH": path}, snippets_of("docs/idle.md")[0])
        try:
            hub.wait_until_up()
            with ThreadPoolExecutor() as pool:
                hub.servers = list(pool.map(hub.spawn, USERS))
            yield hub
        finally:
            hub.close()


def start_notebook(server, name, mib):
    """Its session and its PID. It never loads the extension."""
    session = server.open(name, kernel={"name": "shared"})
    return session, int(server.run(session, f"{SETUP}\nkeep = mib({mib})\nimport os; print(os.getpid())"))


def test_a_route_takes_only_its_own_users_token(hub):
    first, second = hub.servers
    assert all(server.status()["gpus"] for server in hub.servers)
    assert [first.request("GET", ROUTE, token=token)[0] for token in (second.info["token"], "")] == [403, 403]


def test_the_panel_shows_the_systems_countdown_and_no_other_users_notebook(hub, browser):
    first, second = hub.servers
    _, other = start_notebook(second, "private.ipynb", 300)
    session, _ = start_notebook(first, "train.ipynb", 100)
    with browser.new_context(viewport=VIEWPORT) as context:
        page = context.new_page()
        lab = Lab(page, first)
        page.goto(f"http://127.0.0.1:{hub.info['port']}/user/first/lab")
        page.get_by_label("Username").fill("first")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_label("Password").press("Enter")
        page.wait_for_function("window.jupyterapp?.commands.hasCommand('gpumagic:show')")
        page.evaluate("jupyterapp.restored.then(() => {})")
        lab.show_panel()
        row = lab.holder("train.ipynb")
        expect(row).to_contain_text(re.compile(r"parks in (5\d|60) min"))
        expect(lab.panel).to_contain_text(f"PID {other}")
        expect(lab.panel).not_to_contain_text("private")
        lab.click("Park train.ipynb")
        lab.click("Park")
        expect(row).to_contain_text("300 MiB in host RAM")
        assert not lab.take_errors()
    assert "train.ipynb" in first.run(session, "import sys\n!{sys.executable} -m gpumagic ps")


def test_a_users_profile_comes_first_and_the_culler_ends_a_parked_kernel(hub):
    server = hub.servers[1]
    profile = server.folder / ".ipython/profile_default"
    profile.mkdir(parents=True, exist_ok=True)
    (profile / "ipython_config.py").write_text("c.InteractiveShellApp.extensions = []\nc.GpuMagics.idle_park = '2s'")
    with machine_lock("idle", TIMEOUT):
        session, pid = start_notebook(server, "forgotten.ipynb", 100)
        eventually(lambda: (processes_of(server.status()).get(pid, {}).get("idle") or {}).get("parks_in_seconds") == 0)
        route = f"api/kernels/{session['kernel']['id']}"
        before = server.json("GET", route)["last_activity"]
    server.process_row(pid, parked_bytes=300 * MIB)
    eventually(lambda: (processes_of(server.status())[pid]["idle"] or {}).get("has_freed"))
    assert server.json("GET", route)["last_activity"] == before
    process = psutil.Process(pid)
    command = [sys.executable, "-m", "jupyterhub_idle_culler", f"--url={hub.api_url}", "--timeout=3", "--cull-every=1"]
    with subprocess.Popen(command, env={**os.environ, "JUPYTERHUB_API_TOKEN": TOKEN}) as culler:
        try:
            # The polling of an open panel does not prevent it.
            eventually(lambda: server.request("GET", ROUTE) and hub.server_of("second") is None)
        finally:
            culler.kill()
    eventually(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
