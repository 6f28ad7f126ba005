"""Whether the memory of the side panel and the server stays flat, with 8 GPUs and 200 processes that come and go.

Run `python -m benchmarks.endurance` in the development environment. It needs no GPU: it reads the stand-in NVML.
"""

import argparse
import os
import platform
import random
import shutil
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path

import psutil
from playwright.sync_api import Browser, expect

from tests.support import standin
from tests.support.kernels import MIB
from tests.support.lab import Lab, chromium, start_jupyter
from tests.support.servers import ROUTE, Server

GPUS = 8
PROCESSES = 200
TABS = 20
SECONDS_PER_POLL = 5
MINUTES_PER_STEP = 5
CELLS = (
    "import tests.support.standin.cupy_stubs, cupy as cp, itertools; turn = itertools.count()",
    "batch = cp.empty((1 + next(turn) % 7) * 2**24, 'u1')",
)
# Each answer moves the page's clock on and asks for the next, as returning to the tab does.
HASTEN = """([route, seconds]) => {
    const [now, parse] = [Date.now, Response.prototype.json];
    let ahead = 0, left = 0, done;
    const ask = () => document.dispatchEvent(new Event('visibilitychange'));
    Date.now = () => now() + ahead;
    Response.prototype.json = async function () {
        const answer = await parse.call(this);
        if (left > 0 && this.url.includes(route)) {
            ahead += 1000 * seconds;
            setTimeout(--left ? ask : done);
        }
        return answer;
    };
    window.poll = count => new Promise(resolve => { [left, done] = [count, resolve]; ask(); });
}"""
# Otherwise the server would answer most of the hastened polls from one reading.
READ_FOR_EACH_POLL = "from gpumagic import _server; _server._FRESH_SECONDS = 0"


class Crowd:
    """Real processes that the stand-in lists."""

    def __init__(self, nvidia: standin.StandIn, libraries: Path) -> None:
        self._nvidia = nvidia
        self._chance = random.Random(0)
        # In a container the server describes only processes that have a library of this name loaded.
        self._marker = shutil.copy(libraries / "libnvidia-ml.so.1", nvidia.folder / "libcuda.so")
        self._members = deque(self._start(number % GPUS) for number in range(PROCESSES))

    def _start(self, row: int) -> tuple[subprocess.Popen[bytes], int]:
        process = subprocess.Popen(["sleep", "7200"], env={**os.environ, "LD_PRELOAD": str(self._marker)})
        self._nvidia.add_process(self._chance.randint(64, 512) * MIB, process.pid, row)
        return process, row

    def _end_oldest(self) -> int:
        process, row = self._members.popleft()
        process.kill()
        process.wait()
        (self._nvidia.folder / f"usage/{row}.{process.pid}").unlink()
        return row

    def stir(self) -> None:
        """On each GPU one process ends, and another starts with another size."""
        for _ in range(GPUS):
            self._members.append(self._start(self._end_oldest()))

    def close(self) -> None:
        while self._members:
            self._end_oldest()


@contextmanager
def busy_machine(server_config: str = "") -> Iterator[tuple[Server, Crowd]]:
    with tempfile.TemporaryDirectory(prefix="gm", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        nvidia = standin.StandIn(standin.build(folder), folder / "nvidia")
        nvidia.set_gpus(GPUS)
        (folder / "jupyter_config_dir").mkdir()
        (folder / "jupyter_config_dir/jupyter_server_config.py").write_text(server_config)
        with closing(Crowd(nvidia, folder)) as crowd, closing(start_jupyter(folder, nvidia.environment)) as server:
            yield server, crowd


def open_tab(browser: Browser, server: Server, number: int) -> Lab:
    lab = Lab(browser.new_page(viewport={"width": 1280, "height": 900}), server)
    lab.visit(f"lab/workspaces/tab{number}")
    lab.show_panel()
    expect(lab.cards).to_have_count(GPUS)
    return lab


def page_figures(lab: Lab) -> list[float]:
    """Gives the script heap in MiB, the DOM nodes and the event listeners, after a collection."""
    tools = lab.page.context.new_cdp_session(lab.page)
    tools.send("HeapProfiler.collectGarbage")
    heap = tools.send("Runtime.getHeapUsage")
    dom = tools.send("Memory.getDOMCounters")
    tools.detach()
    return [heap["usedSize"] / MIB, dom["nodes"], dom["jsEventListeners"]]


def print_heading(unit: str) -> None:
    print(f"\n| {unit} | server RAM | script heap | DOM nodes | listeners |\n|" + " --- |" * 5)


def print_row(moment: int, server: Server, labs: list[Lab]) -> None:
    heap, nodes, listeners = map(max, zip(*map(page_figures, labs), strict=True))
    resident = psutil.Process(server.process.pid).memory_info().rss / MIB
    print(f"| {moment} | {resident:.1f} MiB | {heap:.1f} MiB | {nodes:,} | {listeners:,} |", flush=True)


def a_day(browser: Browser, hours: int) -> None:
    with busy_machine(READ_FOR_EACH_POLL) as (server, crowd):
        lab = open_tab(browser, server, 0)
        lab.open("work.ipynb", *CELLS)
        lab.run(0)
        lab.track()
        lab.page.evaluate(HASTEN, [ROUTE, SECONDS_PER_POLL])
        print_heading("hour")
        for hour in range(1, hours + 1):
            for _ in range(60 // MINUTES_PER_STEP):
                crowd.stir()
                lab.run(1)
                lab.page.evaluate("count => poll(count)", MINUTES_PER_STEP * 60 // SECONDS_PER_POLL)
            expect(lab.row("batch")).to_be_visible()
            if hour == 1 or hour % 3 == 0:
                print_row(hour, server, [lab])
        lab.page.context.close()


def many_tabs(browser: Browser, minutes: int) -> None:
    with busy_machine() as (server, crowd):
        labs = [open_tab(browser, server, number) for number in range(TABS)]
        print_heading("minute")
        for minute in range(1, minutes + 1):
            for _ in range(12):
                crowd.stir()
                time.sleep(5)
            for lab in labs:
                expect(lab.cards).to_have_count(GPUS)
            print_row(minute, server, labs)
        for lab in labs:
            lab.page.context.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=24, help="of simulated time, with one tab")
    parser.add_argument("--minutes", type=int, default=5, help=f"of real time, with {TABS} tabs")
    flags = parser.parse_args()
    with chromium() as browser:
        print(f"{os.cpu_count()} {platform.machine()} cores, JupyterLab {version('jupyterlab')}, {browser.version}")
        if flags.hours:
            a_day(browser, flags.hours)
        if flags.minutes:
            many_tabs(browser, flags.minutes)


if __name__ == "__main__":
    main()
