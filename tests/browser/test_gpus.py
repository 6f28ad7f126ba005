"""The figures that come from the server."""

import signal
import subprocess
import sys

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.support.kernels import MIB
from tests.support.lab import SETUP, WAIT

CONTEXT = 200  # MiB, on the simulated GPU


def test_two_notebooks_are_told_apart(lab):
    for name, size in (("small.ipynb", 100), ("large.ipynb", 600)):
        lab.open(name, f"{SETUP}\nx = mib({size})")
        lab.run(0)

    expect(lab.panel.locator(".gm-Holder .gm-Link")).to_have_text(["large.ipynb", "small.ipynb"])
    expect(lab.cards).to_contain_text("simulated")
    expect(lab.share("This notebook")).to_have_text(f"{600 + CONTEXT} MiB")
    expect(lab.share("Other notebooks")).to_have_text(f"{100 + CONTEXT} MiB")
    expect(lab.share("Free")).to_have_text("2.93 GiB")
    expect(lab.status_item).to_have_text("simulated GPU 0: 1.07 GiB / 4.00 GiB")

    lab.click("small.ipynb")
    lab.wait_for_kernel("small.ipynb")
    expect(lab.share("This notebook")).to_have_text(f"{100 + CONTEXT} MiB")

    lab.click("Shut down large.ipynb")
    lab.click("Cancel", within=lab.dialog)
    assert len(lab.server.status()["kernels"]) == 2
    lab.click("Shut down large.ipynb")
    lab.click("Shut Down", within=lab.dialog)
    expect(lab.panel.locator(".gm-Holder .gm-Link")).to_have_text(["small.ipynb"])
    expect(lab.share("Other notebooks")).to_have_text("0 B")


def test_figures_move_during_a_busy_cell(lab):
    steps = """
import os, time
kept = []
for gate in ("first", "second"):
    kept.append(mib(256))
    while not os.path.exists(gate):
        time.sleep(0.05)
"""
    lab.open("busy.ipynb", SETUP + steps)
    lab.run(0, wait=False)
    expect(lab.share("This notebook")).to_have_text(f"{256 + CONTEXT} MiB")
    (lab.server.folder / "work/first").touch()
    expect(lab.share("This notebook")).to_have_text(f"{512 + CONTEXT} MiB")
    expect(lab.holder("busy.ipynb").get_by_text("busy", exact=True)).to_be_visible()

    lab.click("Track this notebook")
    expect(lab.panel).to_contain_text("The kernel is busy")
    (lab.server.folder / "work/second").touch()
    expect(lab.row("kept")).to_have_text("512 MiB")


def test_names_like_html_stay_text(lab):
    name = "<img src=x onerror=alert(1)>.ipynb"
    lab.open(name, f"{SETUP}\nglobals()['<b>bold</b>'] = mib(64)")
    lab.track()
    lab.run(0)
    expect(lab.holder(name)).to_be_visible()
    expect(lab.row("<b>bold</b>")).to_have_text("64 MiB")
    lab.click(f"Shut down {name}")
    expect(lab.dialog).to_contain_text(name)
    expect(lab.page.locator("#gpumagic-panel, .jp-Dialog").locator("img, b")).to_have_count(0)
    lab.click("Cancel", within=lab.dialog)


def test_a_child_counts_with_its_kernel_and_a_stopped_process_is_flagged(lab, request):
    hold = f"{SETUP}\nx = mib(56); input()"
    script = subprocess.Popen([sys.executable, "-c", hold], env=lab.server.environment, stdin=subprocess.PIPE)
    request.addfinalizer(script.communicate)
    request.addfinalizer(script.kill)
    start_child = f"import subprocess, sys\nchild = subprocess.Popen([sys.executable, '-c', {hold!r}], stdin=-1)"
    lab.open("parent.ipynb", f"{SETUP}\nx = mib(100)\n{start_child}", "child.kill()")
    lab.run(0)
    expect(lab.holder("parent.ipynb").locator(".gm-Size")).to_have_text(["556 MiB", "300 MiB", "256 MiB"])
    expect(lab.share("Other processes")).to_have_text("256 MiB")
    lab.track()
    children = lab.panel.get_by_role("region", name="Child processes")
    expect(children.locator(".gm-Size")).to_have_text(["256 MiB", "256 MiB"])
    lab.run(1)
    expect(children).to_have_count(0)

    script.send_signal(signal.SIGSTOP)
    row = lab.panel.locator(".gm-Holder", has_text=f"PID {script.pid}")
    expect(row.locator(".gm-Flag")).to_have_text("stopped")
    command = lab.server.process_row(script.pid, stopped=True)["end_command"]
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    lab.click(f"Copy {command}")
    assert lab.page.evaluate("navigator.clipboard.readText()") == command


def test_eight_gpus_fit_250_pixels_with_the_notebooks_own_first(start_lab, nvidia, cuda_pid):
    nvidia.set_gpus(8, mig_instances=3)
    nvidia.add_process(15_000 * MIB, cuda_pid, row=2)
    nvidia.add_process(1024 * MIB, cuda_pid, row=9)
    lab = start_lab(nvidia.environment)
    lab.visit()
    lab.show_panel()
    lab.set_panel_width(250)
    assert lab.panel.bounding_box()["width"] == 250

    labels = [*(f"GPU {index}" for index in range(7)), *(f"GPU 7 MIG {slot}" for slot in range(3))]
    expect(lab.cards.locator("strong")).to_have_text(labels)
    expect(lab.cards.locator(".gm-Flag")).to_have_text(["95%"])
    expect(lab.status_item).to_have_text("GPU 2: 14.65 GiB / 16.00 GiB (nearly full)")
    expect(lab.panel.locator(".gm-Holder")).to_contain_text(f"PID {cuda_pid}")

    for index, vitals in ((0, "12% utilised · 41 °C · 76 of 300 W"), (8, "Utilisation unknown")):
        lab.cards.nth(index).get_by_role("button").press("Enter")
        expect(lab.cards.nth(index)).to_contain_text(vitals)
    expect(lab.cards.nth(8).get_by_role("img").first).to_have_accessible_name(
        "Other processes 1.00 GiB, Free 14.41 GiB"
    )
    cut_off = """nodes => nodes.filter(node => {
        const frame = node.closest('.gm-Name') ?? node.closest('.gm-Section-body');
        return node.getBoundingClientRect().right > frame.getBoundingClientRect().right;
    }).map(node => node.textContent)"""
    assert lab.panel.locator(".gm-Size, .gm-Flag, strong, .gm-Section-body button").evaluate_all(cut_off) == []

    lab.open("work.ipynb", "import ctypes, os; driver = ctypes.CDLL('libcuda.so.1')")
    lab.run(0)
    nvidia.add_process(512 * MIB, int(lab.value("os.getpid()")), row=6)
    expect(lab.cards.first.locator("strong")).to_have_text("GPU 6")
    expect(lab.share("This notebook").first).to_have_text("512 MiB")
    expect(lab.share("This notebook").first).to_be_in_viewport()


def test_a_hidden_panel_is_not_drawn(lab):
    lab.open("quiet.ipynb", f"{SETUP}\nx = mib(312)")
    lab.track()
    lab.command("application:toggle-right-area")
    expect(lab.panel).to_be_hidden()
    before = lab.panel.inner_html()
    lab.run(0)
    expect(lab.status_item).to_contain_text("512 MiB")
    assert lab.panel.inner_html() == before

    lab.status_item.click()
    expect(lab.row("x")).to_have_text("312 MiB")
    expect(lab.share("This notebook")).to_have_text("512 MiB")


def test_settings_apply_at_once(lab):
    lab.open("some.ipynb", f"{SETUP}\nx = mib(824)")
    lab.run(0)
    expect(lab.cards.locator(".gm-Card-title .gm-Size")).to_have_text("25%")
    expect(lab.cards.locator(".gm-Flag")).to_have_count(0)
    lab.command("settingeditor:open", query="GPU Memory")
    lab.page.locator(".jp-PluginList-entry", has_text="GPU Memory").click()
    lab.page.locator("input[id$='panel_warningPercent']").fill("20")
    expect(lab.cards.locator(".gm-Flag")).to_have_text("25%")
    lab.page.locator("input[id$='panel_showInStatusBar']").click()
    expect(lab.status_item).to_be_hidden()

    lab.page.locator("input[id$='panel_warningPercent']").fill("90")
    lab.page.locator("input[id$='panel_showInStatusBar']").click()
    expect(lab.status_item).to_be_visible()
    expect(lab.cards.locator(".gm-Flag")).to_have_count(0)


def test_notebooks_of_one_name_are_told_apart_before_a_shutdown(lab):
    idle, busy = (lab.server.open(f"{folder}/train.ipynb") for folder in ("idle", "busy"))
    lab.server.run(idle, f"{SETUP}\nx = mib(100)")
    lab.server.run(busy, f"{SETUP}\nx = mib(200)\n{WAIT}", wait=False)
    expect(lab.holder("busy/train.ipynb")).to_contain_text("400 MiB")
    lab.click("Shut down idle/train.ipynb")
    expect(lab.dialog).to_contain_text("All variables of idle/train.ipynb will be lost. It holds 300 MiB")
    expect(lab.dialog).not_to_contain_text("A cell is running")
    lab.click("Cancel", within=lab.dialog)
    lab.click("Shut down busy/train.ipynb")
    expect(lab.dialog).to_contain_text("A cell is running, and will be stopped. All variables of busy/train.ipynb")
    lab.click("Cancel", within=lab.dialog)
