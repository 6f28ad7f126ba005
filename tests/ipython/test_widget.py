"""The widget in a real kernel, driven through its comms as a front end drives it."""

import html
import queue
import re
import time
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.kernels import MIB, TIMEOUT

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
OUR_THREADS = "[t.name for t in __import__('threading').enumerate() if t.name.startswith('gpumagic')]"


class FrontEnd:
    """Keeps the state of the widgets, from all that the kernel publishes."""

    def __init__(self, kernel):
        self.kernel, self.client = kernel, kernel.client
        self.models, self.displays, self.printed, self.updates, self._idle = {}, [], "", 0, set()

    def _receive(self, timeout):
        try:
            message = self.client.get_iopub_msg(timeout=timeout)
        except queue.Empty:
            return
        kind, content = message["msg_type"], message["content"]
        if kind == "comm_open":
            self.models[content["comm_id"]] = content["data"]["state"]
        elif kind == "comm_msg":
            self.models[content["comm_id"]].update(content["data"].get("state", {}))
            self.updates += 1
        elif kind == "comm_close":
            del self.models[content["comm_id"]]
        elif kind in ("display_data", "update_display_data"):
            self.displays.append(content["data"])
        elif kind == "stream":
            self.printed += content["text"]
            assert "gpumagic could not" not in self.printed
        elif kind == "error":
            assert content["ename"] == "ZeroDivisionError", content["evalue"]
        elif kind == "status" and content["execution_state"] == "idle":
            self._idle.add(message["parent_header"].get("msg_id"))

    def until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, self.text + self.printed
            self._receive(0.1)

    def send(self, kind, content, subshell=None):
        message = self.client.session.msg(kind, content)
        if subshell:
            message["header"]["subshell_id"] = subshell
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def start(self, code, subshell=None):
        return self.send("execute_request", {"code": code, "silent": False, "stop_on_error": False}, subshell)

    def finish(self, request):
        self.until(lambda: request in self._idle)

    def run(self, code):
        self.finish(self.start(code))

    def hold(self, how="time.sleep(0.02)", first="", subshell=None):
        """Starts a cell that runs until the function that this returns is called."""
        flag = Path(self.kernel.folder, uuid4().hex)
        wait = f"while not os.path.exists({str(flag)!r}): {how}"
        request = self.start(f"import asyncio, os, time\n{first}\nprint({flag.name!r}, flush=True)\n{wait}", subshell)
        self.until(lambda: flag.name in self.printed)
        return lambda: (flag.touch(), self.finish(request))

    def subshell(self):
        if "kernel subshells" not in self.kernel.features:
            pytest.skip("this ipykernel has no subshells")
        self.client.control_channel.send(self.client.session.msg("create_subshell_request", {}))
        return self.client.get_control_msg(timeout=TIMEOUT)["content"]["subshell_id"]

    @property
    def markup(self):
        return " ".join(model["value"] for model in self.models.values() if model["_model_name"] == "HTMLModel")

    @property
    def text(self):
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.markup)).split())

    def shows(self, text):
        self.until(lambda: text in self.text)

    def _buttons(self):
        return {
            model["description"]: comm
            for comm, model in self.models.items()
            if model["_model_name"] == "ButtonModel"
            and self.models[model["layout"].removeprefix("IPY_MODEL_")]["display"] != "none"
        }

    def click(self, label):
        self.until(lambda: label in self._buttons())
        data = {"method": "custom", "content": {"event": "click"}}
        self.send("comm_msg", {"comm_id": self._buttons()[label], "data": data})


def front_end(kernel):
    kernel.run(f"{kernel.import_cp}\nimport gpumagic\ndef mib(n): return cp.empty(n * 2**20, 'u1')")
    kernel.folder = kernel.value("__import__('os').getcwd()")
    kernel.features = kernel.client.kernel_info(reply=True, timeout=TIMEOUT)["content"].get("supported_features", ())
    return FrontEnd(kernel)


@pytest.fixture
def page(start_kernel):
    return front_end(start_kernel("simulated"))


def test_the_bar_moves_mid_cell_and_the_holders_after_it(page):
    page.run("old = mib(32)")
    page.run("%gpumem watch")
    page.shows("32 MiB old")
    release = page.hold(first="new = mib(64)")
    page.shows("in use 96 MiB")
    assert "64 MiB new" not in page.text
    release()
    page.shows("64 MiB new")


def test_it_sends_nothing_while_nothing_changes(page):
    page.run("a = mib(8); monitor = gpumagic.Monitor(interval=0.05)")
    page.shows("in use 8 MiB")
    before = page.updates
    page.run("import time; time.sleep(1)")
    assert page.updates == before


@pytest.mark.parametrize("kind", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_reclaim_lists_what_it_drops_before_it_does(start_kernel, kind):
    page = front_end(start_kernel(kind))
    page.run("keep = mib(16); monitor = gpumagic.Monitor()")
    page.run("class Shown:\n    def __init__(self): self.array = mib(64)\nShown()")
    page.run("def train():\n    acts = mib(128)\n    1 / 0\ntrain()")
    page.shows("in use 208 MiB")
    before = page.kernel.process_bytes()
    page.click("Reclaim")
    page.shows("This drops Out[4] and the last traceback.")
    page.click("Cancel")
    page.until(lambda: "This drops" not in page.text)
    assert page.kernel.process_bytes() == before

    page.click("Reclaim")
    page.click("Drop and reclaim")
    page.shows("Gave back 192 MiB")
    assert before - page.kernel.process_bytes() == 192 * MIB
    assert "16 MiB keep" in page.text
    assert "in use 16 MiB" in page.text


def test_reclaim_asks_again_after_another_cell(page):
    page.run("%gpumem watch")
    page.run("def train(n):\n    acts = mib(n)\n    1 / 0\ntrain(64)")
    page.click("Reclaim")
    page.shows("Would give back about 64 MiB")
    page.run("train(128)")
    before = page.kernel.process_bytes()
    page.click("Drop and reclaim")
    page.shows("Would give back about 192 MiB")
    assert page.kernel.process_bytes() == before


@pytest.mark.parametrize("cell", ["blocking", "awaiting", "beside another", "on a subshell", "that made the widget"])
def test_reclaim_waits_for_a_running_cell(page, cell):
    make = "mib(64); monitor = gpumagic.Monitor()"
    # Whether a click gets past a running cell depends on ipykernel's version, so this makes sure that one does.
    click = "import threading; threading.Thread(target=monitor.children[-1].children[0].click).start()"
    if cell == "beside another":
        click += "; import asyncio; asyncio.get_running_loop().call_soon(get_ipython().run_cell, 'pass')"
    page.run("pass" if cell == "that made the widget" else make)
    release = page.hold(
        "time.sleep(0.02)" if cell in ("blocking", "on a subshell") else "await asyncio.sleep(0.02)",
        first=f"{make}; {click}" if cell == "that made the widget" else click,
        subshell=page.subshell() if cell == "on a subshell" else None,
    )
    page.shows("Waiting for the running cell")
    # A wrong reclaim would need a moment to show.
    time.sleep(0.5)
    during = page.kernel.process_bytes()
    release()
    page.shows("Gave back 64 MiB")
    assert during - page.kernel.process_bytes() == 64 * MIB


@pytest.mark.parametrize("how", ["Stop watching", "monitor.close(); monitor.close()", "%unload_ext gpumagic"])
def test_closing_leaves_the_last_figures_and_nothing_else(page, how):
    hooks = "sum(map(len, get_ipython().events.callbacks.values()))"
    before = page.kernel.value(hooks)
    page.run("monitor = gpumagic.Monitor(); display(monitor)")
    assert {WIDGET_VIEW, "text/html", "text/plain"} == set(page.displays[-1])
    page.run("late = mib(8)")
    page.click(how) if how == "Stop watching" else page.run(how)
    page.until(lambda: not page.models)
    assert WIDGET_VIEW not in page.displays[-1]
    assert re.search(r"8 MiB +late", page.displays[-1]["text/plain"])
    page.until(lambda: not page.kernel.value(OUR_THREADS))
    assert page.kernel.value(hooks) == before - (4 if "unload" in how else 0)


def test_a_saved_notebook_has_the_figures_of_the_last_change(page):
    page.run("%gpumem watch")
    page.run("late = mib(8)")
    assert re.search(r"8 MiB +late.*figures are from 2", page.displays[-1]["text/plain"], re.DOTALL)
    updates = len(page.displays)
    page.run("pass")
    assert len(page.displays) == updates


def test_watching_again_replaces_the_widget(page):
    page.run("a, b = mib(8), mib(4)\n%gpumem watch")
    page.run("%gpumem watch --top 1")
    assert [model["_model_name"] for model in page.models.values()].count("VBoxModel") == 1
    assert "4 MiB 1 more" in page.text
    assert page.kernel.value(OUR_THREADS).count("gpumagic widget") == 1


def test_it_loads_the_extension_and_sees_the_rest_of_its_cell(start_kernel):
    page = front_end(start_kernel("simulated", load=False))
    page.run("monitor = gpumagic.Monitor(); globals()['<img src=x>'] = mib(8)")
    page.shows("8 MiB <img src=x>")
    assert "<img" not in page.markup


def test_it_says_why_there_is_no_gpu(start_kernel, nvidia):
    nvidia.set_gpus(0)
    page = FrontEnd(start_kernel("standin"))
    page.run("%gpumem watch")
    assert "No GPU figures: the NVIDIA driver lists no GPU" in page.text


def test_it_needs_a_notebook(shell):
    assert "Refused: The live widget needs a notebook" in shell.run("%gpumem watch")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("gpumagic.Monitor(top=-1)", "top must be a whole number"),
        ("gpumagic.Monitor(interval=0)", "interval must be from 0.05"),
        ("gpumagic.Monitor(interval='1')", "interval must be from 0.05"),
        ("%gpumem watch -o name", "'watch' takes only --top"),
    ],
)
def test_bad_arguments_are_named(shell, code, message):
    assert message in shell.run(code)
