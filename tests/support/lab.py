"""Drives JupyterLab in Chromium, as a user does."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from urllib.parse import quote

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.support.kernels import MIB, ROOT
from tests.support.servers import TOKEN, Server

TIMEOUT_MS = 90_000
VIEWPORT = {"width": 1280, "height": 900}
SETUP = "from gpumagic._simulator import arrays as cp\ndef mib(count): return cp.empty(count * 2**20, 'u1')"
WAIT = "import os, time\nwhile not os.path.exists('gate'): time.sleep(0.05)"
_QUIET = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
}

expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Put Chromium or Chrome on the PATH, or its path in CHROMIUM."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()


def start_jupyter(folder, environment, *flags, app="jupyterlab", settings=None):
    """Serves the panel that `npm run build` made last, whatever is installed."""
    assert (ROOT / "build/labextensions/gpumagic").exists(), "Run `npm ci && npm run build` first."
    for plugin, values in {**_QUIET, **(settings or {})}.items():
        file = folder / f"jupyter_config_dir/lab/user-settings/{plugin.replace(':', '/')}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    (folder / "work").mkdir(exist_ok=True)
    command = [
        *(sys.executable, "-m", app, "--allow-root", "--no-browser", "--ip=127.0.0.1"),
        *([] if any(flag.startswith("--port=") for flag in flags) else ["--port=0"]),
        f"--IdentityProvider.token={TOKEN}",
        f"--ServerApp.root_dir={folder / 'work'}",
        "--ServerApp.base_url=/user/someone/",
        "--LabApp.extension_manager=readonly",
        "--expose-app-in-browser",
        # Sockets in the file system, since parallel tests would race for ports.
        "--KernelManager.transport=ipc",
        *flags,
    ]
    server = Server(folder, {"JUPYTER_PATH": str(ROOT / "build"), **environment}, command)
    try:
        server.wait_until_up()
    except BaseException:
        server.close()
        raise
    return server


def new_lab(browser, folder, environment, *flags, **options):
    server = start_jupyter(folder, environment, *flags, **options)
    return Lab(browser.new_context(viewport=VIEWPORT).new_page(), server)


class Lab:
    def __init__(self, page, server, errors=None):
        self.page = page
        self.server = server
        self._errors = [] if errors is None else errors
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: self._errors.append(error.stack or ""))
        self.panel = page.locator("#gpumagic-panel")
        self.cards = self.panel.locator(".gm-Card")
        self.reclaim_box = self.panel.get_by_role("group", name="Reclaim")
        self.track_button = self.panel.get_by_role("button", name="Track this notebook")
        self.dialog = page.locator(".jp-Dialog")
        self.status_item = page.locator(".gm-StatusItem")
        self.cells = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-Cell")

    @property
    def used_mib(self):
        """Reads how much of the simulated GPU is in use, without asking Jupyter."""
        return sum(int(file.read_text()) for file in (self.server.folder / "gpu").glob("*.bytes")) // MIB

    def take_errors(self):
        """Gives what the panel has raised in any tab, since this was last called."""
        errors = [error for error in self._errors if "extensions/gpumagic" in error]
        self._errors.clear()
        return errors

    def new_tab(self):
        return Lab(self.page.context.new_page(), self.server, self._errors)

    def close(self):
        self.page.context.close()
        self.server.close()

    def stop_server(self):
        """Stops the server under the open page, and closes JupyterLab's own dialog about that for good."""
        self.server.close()
        # Otherwise the dialog would come at JupyterLab's next poll, over whatever the test is doing.
        self.page.evaluate("jupyterapp.serviceManager.sessions.refreshRunning().catch(() => {})")
        self.dialog.get_by_text("Do not show this message again").click()
        self.click("Close", self.dialog)
        expect(self.dialog).to_have_count(0)

    def clear(self, keep_page):
        """Leaves nothing of a test to the next. After a failure, the page may be in any state."""
        for page in self.page.context.pages:
            if page is not self.page:
                page.close()
        self.page.unroute_all(behavior="ignoreErrors")
        self.page.set_viewport_size(VIEWPORT)
        keep_page = keep_page and not self.dialog.count()
        if keep_page:
            self.close_documents()
        else:
            self.page.goto("about:blank")
            self.server.request("DELETE", "lab/api/workspaces/default")
        for session in self.server.json("GET", "api/sessions"):
            self.server.json("DELETE", f"api/sessions/{session['id']}")
        for file in [*self.server.folder.glob("work/*"), *self.server.folder.glob("gpu/*.bytes")]:
            shutil.rmtree(file) if file.is_dir() else file.unlink()
        if keep_page:
            self.page.evaluate("jupyterapp.serviceManager.sessions.refreshRunning()")
            self.show_panel()
            expect(self.panel.get_by_text("No process holds GPU memory.")).to_be_visible()

    def close_documents(self):
        """Closes every document, without the question about unsaved changes. Their kernels run on."""
        self.page.evaluate(
            """[...jupyterapp.shell.widgets('main')]
                .filter(widget => !widget.content?.hasClass('jp-Launcher'))
                .forEach(widget => widget.dispose())"""
        )

    def visit(self, path="lab"):
        info = self.server.info
        self.page.goto(f"http://127.0.0.1:{info['port']}{info['base_url']}{quote(path)}?token={TOKEN}")
        self.page.wait_for_function("window.jupyterapp !== undefined")
        self.page.evaluate("jupyterapp.restored.then(() => {})")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

    def show_panel(self):
        self.command("gpumagic:show")
        expect(self.panel).to_be_visible()

    def write(self, name, *cells, kernel="python3"):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
        notebook.metadata.kernelspec = {"name": kernel, "display_name": kernel}
        file = self.server.folder / "work" / name
        file.parent.mkdir(exist_ok=True)
        nbformat.write(notebook, file)

    def open(self, name, *cells, kernel="python3"):
        self.write(name, *cells, kernel=kernel)
        self.reopen(name)

    def reopen(self, name):
        self.command("docmanager:open", path=name)
        self.wait_for_kernel(name)

    def close_and_reopen(self, name):
        self.close_documents()
        self.reopen(name)

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def restart_kernel(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def wait_for_kernel(self, name):
        self.page.wait_for_function(
            """name => {
                const session = jupyterapp.shell.currentWidget?.sessionContext;
                return session?.path === name && session.isReady && session.kernelDisplayStatus === 'idle';
            }""",
            arg=name,
        )

    def run(self, index, wait=True):
        self.page.evaluate(
            """async ([index, wait]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.deselectAll();
                notebook.activeCellIndex = index;
                const done = jupyterapp.commands.execute('notebook:run-cell');
                if (wait) await done;
            }""",
            [index, wait],
        )

    def end_wait(self):
        """Lets a cell that runs `WAIT` go on."""
        (self.server.folder / "work/gate").touch()

    def wait_for_queue(self):
        """Waits until the kernel has dealt with all that this page has asked of it."""
        self.page.evaluate(
            "jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestKernelInfo().then(() => {})"
        )

    def value(self, expression):
        """Evaluates the expression outside any cell, and gives its repr."""
        answer = self.page.evaluate(
            """async value => {
                const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
                const reply = await kernel.requestExecute({code: '', silent: true, user_expressions: {value}}).done;
                return reply.content.user_expressions.value;
            }""",
            expression,
        )
        assert answer["status"] == "ok", answer
        return answer["data"]["text/plain"]

    def click(self, name, within=None):
        (within or self.panel).get_by_role("button", name=name, exact=True).click()

    def track(self):
        self.track_button.click()
        expect(self.panel.locator(".gm-Ledger").or_(self.panel.get_by_text("Tracking is on")).first).to_be_visible()

    def share(self, label):
        """Finds a figure in the legend of the one open card."""
        return self.panel.locator(".gm-Legend > div").filter(has=self.page.get_by_text(label, exact=True)).locator("dd")

    def holder(self, name):
        return self.panel.locator(".gm-Holder").filter(has=self.page.get_by_text(name, exact=True))

    def row(self, name):
        """Finds a figure in the active notebook's ledger."""
        return self.panel.locator(".gm-Row").filter(has=self.page.get_by_title(name, exact=True)).locator(".gm-Size")

    def set_panel_width(self, width):
        box = self.panel.bounding_box()
        self.page.mouse.move(box["x"] - 1, 400)
        self.page.mouse.down()
        self.page.mouse.move(box["x"] - 1 + box["width"] - width, 400, steps=2)
        self.page.mouse.up()
