"""Installs the project as users do, outside the checkout, and runs the demo from there."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.support.kernels import ROOT
from tests.support.lab import Lab, chromium
from tests.support.servers import TOKEN, Server

# One worker runs them all, since they share an environment.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.xdist_group("packaging")]
PANEL = "share/jupyter/labextensions/gpumagic"
BUILT = "build/labextensions/gpumagic"
# Its build is a copy of one source file. The test of a git URL runs the real npm.
STUB_NPM = f"""#!/bin/sh
mkdir -p node_modules && touch node_modules/.package-lock.json
if [ "$*" = "run build" ]; then
    rm -rf {BUILT} && mkdir -p {BUILT} && cp labextension/src/panel.tsx {BUILT}/panel.js
fi
"""


def run(*command, path=None, cwd=None, check=True):
    environment = {**os.environ, "PYTHONPATH": "", "PATH": path or os.environ["PATH"]}
    done = subprocess.run(command, env=environment, cwd=cwd, text=True, capture_output=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def without_node(tmp_path_factory):
    """A PATH with every program but Node's."""
    folder = tmp_path_factory.mktemp("bin")
    for directory in filter(os.path.isdir, os.get_exec_path()):
        for program in os.scandir(directory):
            link = folder / program.name
            if program.name not in ("node", "nodejs", "npm", "npx") and not link.is_symlink():
                link.symlink_to(program.path)
    assert not shutil.which("npm", path=folder)
    return str(folder)


@pytest.fixture
def with_stub_npm(without_node, tmp_path):
    npm = tmp_path / "stub/npm"
    npm.parent.mkdir()
    npm.write_text(STUB_NPM)
    npm.chmod(0o755)
    return f"{npm.parent}{os.pathsep}{without_node}"


@pytest.fixture(scope="module")
def shared_venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "venv"
    run(sys.executable, "-m", "venv", folder)
    return folder


@pytest.fixture
def venv(shared_venv):
    """Without gpumagic. The dependencies of an earlier test's install stay, since JupyterLab is slow to install."""
    yield shared_venv
    run(shared_venv / "bin/pip", "uninstall", "--yes", "gpumagic", cwd=shared_venv)
    assert not (shared_venv / PANEL).exists()


@pytest.fixture
def checkout(tmp_path):
    """A repository of the working tree's files, with nothing built."""
    folder = tmp_path / "checkout"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "--no-verify", "--message=All files")):
        run(*git, *arguments, cwd=folder)
    return folder


def git_url(checkout):
    # An older pip takes no URL without a host.
    return f"gpumagic[lab] @ git+file://localhost{checkout}"


def install(venv, requirement, path=None):
    run(venv / "bin/pip", "install", "--no-compile", requirement, path=path, cwd=venv)


def build(source, folder, *flags, path=None):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, *flags, source, path=path)
    return next(folder.glob("*.whl"))


def panel_code(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if PANEL in name and name.endswith(".js"))


def check_demo(venv, folder, path, has_panel):
    folder.mkdir()
    flags = ("--no-browser", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={TOKEN}")
    command = [venv / "bin/gpumagic", "demo", "--simulate", "--expose-app-in-browser", *flags]
    server = Server(folder, {"PYTHONPATH": "", "PATH": f"{venv / 'bin'}{os.pathsep}{path}"}, command)
    try:
        server.wait_until_up()
        assert server.status()["gpus"][0]["gpu"]["simulated"]
        with chromium() as browser:
            lab = Lab(browser.new_page(), server)
            lab.visit("")
            (tour,) = folder.glob("*.ipynb")
            lab.wait_for_kernel(tour.name)
            assert str(venv) in lab.value("__import__('gpumagic').__file__")
            if has_panel:
                expect(lab.cards).to_contain_text("simulated GPU 0")
                expect(lab.panel.get_by_text("Tracking is on")).to_be_visible()
            else:
                expect(lab.panel).to_have_count(0)
    finally:
        server.close()


def test_a_wheel_needs_no_node_and_is_never_stale(checkout, venv, without_node, with_stub_npm, tmp_path):
    # The panel that scripts/check built. The hook builds another if that is missing or stale.
    if (ROOT / BUILT).exists():
        shutil.copytree(ROOT / BUILT, checkout / BUILT)
    # This makes a source archive, and the wheel from that.
    wheel = build(checkout, tmp_path / "first")
    install(venv, f"{wheel}[lab]", without_node)
    check_demo(venv, tmp_path / "home", without_node, has_panel=True)

    shutil.unpack_archive(next(wheel.parent.glob("*.tar.gz")), tmp_path / "source", filter="data")
    source = next((tmp_path / "source").iterdir())
    assert panel_code(build(source, tmp_path / "second", "--wheel", path=without_node)) == panel_code(wheel)

    file = checkout / "labextension/src/panel.tsx"
    file.write_text(file.read_text().replace("Who holds it", "A changed title"))
    assert not panel_code(build(checkout, tmp_path / "third", "--wheel", path=without_node))
    assert b"A changed title" in panel_code(build(checkout, tmp_path / "fourth", path=with_stub_npm))
    with tarfile.open(next(tmp_path.glob("fourth/*.tar.gz"))) as archive:
        assert not [name for name in archive.getnames() if "node_modules" in name]


def test_a_git_url_with_node_builds_the_panel(checkout, venv, without_node, tmp_path):
    install(venv, git_url(checkout))
    check_demo(venv, tmp_path / "home", without_node, has_panel=True)


def test_a_git_url_without_node_installs_all_but_the_panel(checkout, venv, without_node, tmp_path):
    install(venv, git_url(checkout), without_node)
    assert not (venv / PANEL).exists()
    assert "Node" in run(venv / "bin/gpumagic", "doctor", path=without_node, cwd=tmp_path, check=False)
    check_demo(venv, tmp_path / "home", without_node, has_panel=False)
