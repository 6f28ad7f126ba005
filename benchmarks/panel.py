"""What the side panel costs beside jupyterlab-nvdashboard, and how soon it shows an allocation.

Run `python -m benchmarks.panel` in the development environment. It needs no GPU: both read the stand-in NVML.
"""

import argparse
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil
from playwright.sync_api import Browser, expect

from tests.support import standin
from tests.support.kernels import MIB, ROOT
from tests.support.lab import Lab, chromium, start_jupyter
from tests.support.servers import ROUTE

PEER = "jupyterlab-nvdashboard==0.15.0"
COUNT_CHANGES = """() => {
    window.changes = 0;
    const panel = document.getElementById('gpumagic-panel');
    const all = {subtree: true, childList: true, attributes: true, characterData: true};
    if (panel) new MutationObserver(records => window.changes += records.length).observe(panel, all);
}"""
WHEN_SHOWN = """(figure, text) => {
    window.shownAt = new Promise(resolve => new MutationObserver((_, observer) => {
        if (figure.textContent === text) {
            observer.disconnect();
            requestAnimationFrame(() => resolve(Date.now() / 1000));
        }
    }).observe(figure, {subtree: true, childList: true, characterData: true}));
}"""


class Bench:
    def __init__(self, browser: Browser, folder: Path, gpus: int, seconds: int) -> None:
        self._browser = browser
        self._folder = folder
        self._seconds = seconds
        self._nvidia = standin.StandIn(standin.build(folder), folder / "nvidia")
        self._nvidia.set_gpus(gpus)
        self._peer = folder / "peer"
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", self._peer, PEER]
        subprocess.run(install, check=True, capture_output=True)

    @contextmanager
    def lab(self, extension: str | None, **settings: object) -> Iterator[Lab]:
        """Starts a fresh server and page with only this extension, and one notebook whose kernel holds memory."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        config = folder / "jupyter_config_dir"
        (config / "labconfig").mkdir(parents=True)
        ours = extension == "gpumagic"
        peers = extension == "nvdashboard"
        enabled = {"ServerApp": {"jpserver_extensions": {"gpumagic": ours, "jupyterlab_nvdashboard": peers}}}
        (config / "jupyter_server_config.json").write_text(json.dumps(enabled))
        (config / "labconfig/page_config.json").write_text(json.dumps({"disabledExtensions": {"gpumagic": not ours}}))
        environment = dict(self._nvidia.environment)
        if peers:
            environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(self._peer)])
            environment["JUPYTER_PATH"] = str(self._peer / "share/jupyter")
        server = start_jupyter(folder, environment, settings={"gpumagic:panel": settings})
        page = self._browser.new_page(viewport={"width": 1280, "height": 900})
        try:
            lab = Lab(page, server)
            lab.visit()
            lab.open("work.ipynb", "import ctypes; driver = ctypes.CDLL('libcuda.so.1')")
            lab.run(0)
            self._pid = int(lab.value("__import__('os').getpid()"))
            self._allocate(512)
            yield lab
        finally:
            page.context.close()
            server.close()

    def _allocate(self, mib: int) -> None:
        draft = self._nvidia.folder / "draft"
        draft.write_text(str(mib * MIB))
        draft.replace(self._nvidia.folder / f"usage/0.{self._pid}")

    def _cpu_seconds(self, lab: Lab) -> tuple[float, float]:
        browser = 0.0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                browser += sum(process.cpu_times()[:2]) if "chrom" in process.name() else 0
        return sum(psutil.Process(lab.server.process.pid).cpu_times()[:2]), browser

    def measure(self, name: str, lab: Lab) -> None:
        """Prints a row of what the page costs. Memory changes each second, so there is always something to draw."""
        # A blinking cursor would be counted as the extension's work.
        lab.page.evaluate("document.activeElement.blur()")
        lab.page.wait_for_timeout(10_000)
        lab.page.evaluate(COUNT_CHANGES)
        lab.page.evaluate("performance.clearResourceTimings(); performance.setResourceTimingBufferSize(100000)")
        started = time.monotonic()
        before = self._cpu_seconds(lab)
        for second in range(self._seconds):
            self._allocate(512 + 64 * (second % 20))
            time.sleep(1)
        after = self._cpu_seconds(lab)
        elapsed = time.monotonic() - started
        server, browser = ((new - old) / elapsed for old, new in zip(before, after, strict=True))
        urls = lab.page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
        requests = sum(ROUTE in url for url in urls)
        changes = lab.page.evaluate("changes")
        print(f"| {name} | {server:.2%} | {browser:.1%} | {requests} | {changes} |", flush=True)

    def delays(self, lab: Lab, count: int) -> Iterator[float]:
        """Gives the seconds from each change of the driver's figure to the frame that shows it."""
        chance = random.Random(0)
        for mib in range(100, 100 + count):
            lab.share("This notebook").evaluate(WHEN_SHOWN, f"{mib} MiB")
            time.sleep(chance.uniform(0, 1.5))
            self._allocate(mib)
            allocated = time.time()
            yield lab.page.evaluate("shownAt") - allocated


def compare(bench: Bench) -> None:
    print("| | server CPU | browser CPU | status requests | changes to the panel |\n| --- | --- | --- | --- | --- |")
    with bench.lab(None) as lab:
        bench.measure("JupyterLab alone", lab)
    for name, button in (("timeline", "GPU Resources"), ("memory bar", "GPU Memory")):
        with bench.lab("nvdashboard") as lab:
            lab.page.get_by_title("GPU Dashboards", exact=True).first.click()
            lab.page.locator(".gpu-dashboard-button", has_text=button).click()
            expect(lab.page.locator(".recharts-surface").first).to_be_visible()
            bench.measure(f"nvdashboard, {name}", lab)
            if name == "timeline":
                lab.command("docmanager:open", path="work.ipynb")
                bench.measure("nvdashboard, timeline hidden", lab)
    with bench.lab("gpumagic", showInStatusBar=False) as lab:
        lab.show_panel()
        lab.command("application:toggle-right-area")
        bench.measure("gpumagic, hidden, status bar item off", lab)
    with bench.lab("gpumagic") as lab:
        lab.show_panel()
        lab.command("application:toggle-right-area")
        bench.measure("gpumagic, hidden", lab)
    with bench.lab("gpumagic") as lab:
        lab.show_panel()
        expect(lab.share("This notebook")).to_have_text("512 MiB")
        bench.measure("gpumagic, showing", lab)
        delays = list(bench.delays(lab, 40))
    print(f"\nAn allocation shows after {statistics.median(delays):.2f} s (median), {max(delays):.2f} s at most.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=30, help="how long each row is measured")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gm", ignore_cleanup_errors=True) as folder, chromium() as browser:
        software = f"JupyterLab {version('jupyterlab')}, Chromium {browser.version}, {PEER}"
        print(f"{os.cpu_count()} {platform.machine()} cores, stand-in GPUs: {flags.gpus}, {software}\n")
        compare(Bench(browser, Path(folder), flags.gpus, flags.seconds))


if __name__ == "__main__":
    main()
