"""What the panel does through the kernel."""

import json
import sys

import psutil
import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.browser.lab import SETUP, WAIT
from tests.kernels import MIB

FAIL = "def train():\n    acts = mib(256)\n    raise ValueError('mine')\ntrain()"


def used_mib(lab):
    return sum(int(file.read_text()) for file in (lab.server.folder / "gpu").glob("*.bytes")) // MIB


def test_reclaim_lists_what_it_drops_and_frees_it(lab):
    lab.open("work.ipynb", f"{SETUP}\nkeep = mib(100)", "mib(128)", FAIL, "old = mib(64); del old")
    lab.track()
    for index in range(4):
        lab.run(index)
    expect(lab.panel.locator(".gm-Row .gm-Name")).to_contain_text(["keep", "last traceback", "Out[2]", "cache"])
    before = used_mib(lab)

    lab.click("Reclaim…")
    expect(lab.reclaim_box).to_contain_text("Would free about 448 MiB")
    expect(lab.reclaim_box).to_contain_text("This drops Out[2] and the last traceback")
    lab.click("Cancel")
    assert used_mib(lab) == before

    lab.command("gpumagic:reclaim")
    lab.click("Reclaim")
    expect(lab.reclaim_box).to_contain_text("Freed 448 MiB")
    assert used_mib(lab) == before - 448
    expect(lab.row("Out[2]")).to_have_count(0)
    expect(lab.row("keep")).to_have_text("100 MiB")
    lab.run(1)
    expect(lab.reclaim_box).to_have_count(0)


def test_reclaim_asks_again_when_there_is_more_to_lose(lab):
    lab.open("work.ipynb", f"{SETUP}\nmib(128)", "mib(64)", FAIL)
    lab.run(0)
    lab.click("Reclaim…")
    expect(lab.reclaim_box).to_contain_text("This drops Out[1].")
    lab.run(1)
    lab.run(2)
    lab.click("Reclaim")
    expect(lab.reclaim_box).to_contain_text("Out[1], Out[2] and the last traceback")
    expect(lab.reclaim_box).to_contain_text("nothing was touched")

    # The list reads the same, but this is another traceback.
    lab.run(2)
    before = used_mib(lab)
    lab.click("Reclaim")
    assert lab.value("sorted(Out), __import__('sys').last_value") == "([1, 2], ValueError('mine'))"
    assert used_mib(lab) == before


def test_reclaim_from_a_closed_notebook_that_is_busy_and_then_fails(lab):
    session = lab.server.open("closed.ipynb")
    lab.server.run(session, f"{SETUP}\nx = mib(512); del x")
    lab.server.run(session, f"{WAIT}\n1 / 0", wait=False)
    lab.page.set_viewport_size({"width": 1280, "height": 768})
    lab.click("Reclaim from closed.ipynb")
    expect(lab.reclaim_box).to_contain_text("The kernel is busy")
    expect(lab.reclaim_box).to_contain_text("closed.ipynb")
    expect(lab.reclaim_box.get_by_role("button", name="Cancel")).to_be_in_viewport(ratio=0.9)
    lab.end_wait()
    expect(lab.reclaim_box).to_contain_text("No variable, output or traceback is dropped")
    lab.click("Reclaim")
    expect(lab.reclaim_box).to_contain_text("Freed 512 MiB")
    expect(lab.holder("closed.ipynb").locator(".gm-Size").first).to_have_text("200 MiB")


def test_actions_leave_no_trace(lab):
    lab.open("work.ipynb", f"{SETUP}\nimport sys\nx = mib(64); del x", "raise KeyError('mine')", "%load_ext gpumagic")
    lab.run(0)
    lab.run(1)
    state = "sorted(globals()), In, Out, get_ipython().execution_count, sys.last_value, id(sys.last_traceback)"
    before = lab.value(state)
    lab.track()
    lab.click("Reclaim…")
    lab.click("Reclaim")
    expect(lab.reclaim_box).to_contain_text("Freed 64 MiB")
    assert lab.value(state) == before

    lab.run(2)
    expect(lab.cells.nth(2).locator(".jp-OutputArea-child")).to_have_count(0)
    listeners = "len(sys.modules['gpumagic._ipython.extension'].session_of(get_ipython()).listeners)"
    assert lab.value(listeners) == "1"
    lab.command("gpumagic:untrack")
    expect(lab.panel.get_by_role("button", name="Track this notebook")).to_be_visible()
    assert lab.value(listeners) == "0"


def test_a_marker_finds_its_cell(lab):
    lab.open("long.ipynb", SETUP, "weights = mib(256)", *["pass\n" * 12] * 8, "del weights")
    lab.track()
    for index in (0, 1, 2, 10):
        lab.run(index)
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(10)")
    target = lab.cells.filter(has_text="weights = mib(256)")
    expect(target).not_to_be_in_viewport()
    expect(lab.panel.locator(".gm-Marker")).to_have_count(2)

    lab.click("Go to Cell [2] · +256 MiB · weights")
    expect(target).to_be_in_viewport()
    expect(target).to_contain_class("jp-mod-active")
    lab.click("Go to Cell [4] · −256 MiB · weights")  # noqa: RUF001
    expect(lab.cells.filter(has_text="del weights")).to_be_in_viewport()


def test_many_variables_are_summed_after_the_largest(lab):
    lab.open("many.ipynb", f"{SETUP}\nglobals().update({{f'v{{n}}': mib(n) for n in range(1, 16)}})")
    lab.track()
    lab.run(0)
    expect(lab.row("v15")).to_have_text("15 MiB")
    expect(lab.row("5 more")).to_have_text("15 MiB")


def test_tracking_survives_a_restart_and_a_crash(lab):
    lab.open("work.ipynb", f"{SETUP}\nfirst = mib(64)", f"{SETUP}\nsecond = mib(32)")
    lab.track()
    lab.run(0)
    expect(lab.row("first")).to_have_text("64 MiB")

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(lab.panel).to_contain_text("Tracking is on")
    expect(lab.share("This notebook")).to_have_text("0 B")
    lab.run(1)
    expect(lab.row("second")).to_have_text("32 MiB")
    expect(lab.share("This notebook")).to_have_text("232 MiB")

    psutil.Process(int(lab.value("__import__('os').getpid()"))).kill()
    lab.page.locator(".jp-Dialog").get_by_role("button").last.click()
    expect(lab.panel).to_contain_text("Tracking is on")
    lab.run(0)
    expect(lab.row("first")).to_have_text("64 MiB")


def test_kernels_that_cannot_be_looked_into_say_why(lab):
    launch = "from ipykernel.kernelapp import launch_new_instance; launch_new_instance()"
    for name, language, code in (
        ("bare", "python", f"import sys; sys.modules['gpumagic'] = None; {launch}"),
        ("other", "julia", launch),
    ):
        spec = {"argv": [sys.executable, "-c", code, "-f", "{connection_file}"], "language": language}
        file = lab.server.folder / f"jupyter_data_dir/kernels/{name}/kernel.json"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps({**spec, "display_name": name}))
    lab.page.evaluate("jupyterapp.serviceManager.kernelspecs.refreshSpecs()")

    lab.open("bare.ipynb", "import sys\nraise KeyError('mine')", kernel="bare")
    lab.run(0)
    lab.click("Track this notebook")
    expect(lab.panel.get_by_role("alert")).to_contain_text("does not have gpumagic")
    assert lab.value("sys.last_value") == "KeyError('mine')"

    lab.open("other.ipynb", "", kernel="other")
    lab.click("Reclaim…")
    expect(lab.reclaim_box).to_contain_text("not an IPython kernel")


def test_tracking_follows_a_reload_and_ends_with_an_unload(lab):
    cells = "%reload_ext gpumagic\nfirst = mib(64)", "second = mib(32)", "%unload_ext gpumagic"
    lab.open("work.ipynb", f"%load_ext gpumagic\n{SETUP}", *cells)
    hooks = "len(get_ipython().events.callbacks['post_run_cell'])"
    before = lab.value(hooks)
    lab.track()
    lab.run(0)
    lab.run(1)
    expect(lab.row("first")).to_have_text("64 MiB")
    lab.run(2)
    expect(lab.row("second")).to_have_text("32 MiB")
    expect(lab.panel.locator(".gm-Marker")).to_have_count(1)

    lab.run(3)
    expect(lab.panel.get_by_role("button", name="Track this notebook")).to_be_visible()
    assert lab.value(hooks) == before


def test_the_widget_and_the_panel_see_each_others_reclaim(lab):
    lab.open("work.ipynb", f"{SETUP}\nkeep = mib(8)\nmib(64)", "%gpumem watch", "mib(32)")
    lab.track()
    lab.run(0)
    lab.run(1)
    widget = lab.cells.nth(1)
    expect(widget).to_contain_text("Out[1]")
    lab.click("Reclaim…")
    lab.click("Reclaim")
    expect(widget).not_to_contain_text("Out[1]")

    lab.run(2)
    expect(lab.row("Out[3]")).to_have_text("32 MiB")
    lab.click("Reclaim", within=widget)
    lab.click("Drop and reclaim", within=widget)
    expect(lab.row("Out[3]")).to_have_count(0)
    expect(lab.row("keep")).to_have_text("8 MiB")
    expect(lab.panel.locator(".gm-Marker")).to_have_count(2)


def test_the_ledger_looks_stale_during_a_long_cell(lab):
    lab.open("work.ipynb", f"{SETUP}\nfirst = mib(64)", f"second = mib(32)\n{WAIT}")
    lab.track()
    lab.run(0)
    lab.run(1, wait=False)
    stale = lab.panel.locator(".gm-mod-stale .gm-Ledger")
    expect(stale).to_contain_text("first")
    expect(lab.panel).to_contain_text("Updates when the cell ends")
    lab.end_wait()
    expect(lab.row("second")).to_have_text("32 MiB")
    expect(stale).to_have_count(0)


def test_tracking_and_reclaim_by_keyboard(lab):
    lab.open("work.ipynb", f"{SETUP}\nmib(64)")
    lab.run(0)
    lab.panel.get_by_role("button", name="Track this notebook").press("Enter")
    expect(lab.row("Out[1]")).to_have_text("64 MiB")
    lab.page.keyboard.press("Tab")
    opener = lab.panel.get_by_role("button", name="Reclaim…")
    expect(opener).to_be_focused()
    lab.page.keyboard.press("Enter")
    expect(lab.reclaim_box).to_contain_text("Would free")
    lab.page.keyboard.press("Escape")
    expect(lab.reclaim_box).to_have_count(0)
    expect(opener).to_be_focused()


def test_park_and_resume(lab):
    lab.open("work.ipynb", f"{SETUP}\nkeep = mib(100)", "more = mib(50)", "%gpupark")
    lab.run(0)
    lab.track()
    box, row, before = lab.panel.get_by_role("group", name="Park"), lab.holder("work.ipynb"), used_mib(lab)

    lab.click("Park…")
    expect(box).to_contain_text("the GPU data is lost")
    lab.click("Cancel")
    lab.click("Park work.ipynb")
    lab.click("Park")
    expect(row).to_contain_text(f"{before} MiB in host RAM")
    expect(lab.panel.get_by_text("This notebook is parked")).to_be_visible()
    lab.command("gpumagic:refresh")
    lab.page.wait_for_timeout(1000)
    assert used_mib(lab) == 0

    lab.click("Resume")
    expect(lab.row("keep")).to_have_text("100 MiB")
    expect(row).not_to_contain_text("parked")
    assert used_mib(lab) == before

    lab.run(2)
    expect(row).to_contain_text("parked")
    lab.run(1)
    expect(lab.row("more")).to_have_text("50 MiB")


def test_a_resume_without_room_says_who_has_it(lab):
    closed, other = lab.server.open("closed.ipynb"), lab.server.open("other.ipynb")
    lab.server.run(closed, f"{SETUP}\nkeep = mib(1024)")
    lab.click("Park closed.ipynb")
    lab.click("Park")
    expect(lab.holder("closed.ipynb")).to_contain_text("parked")
    lab.server.run(other, f"{SETUP}\nfill = mib(3000)")
    lab.click("Resume closed.ipynb")
    expect(lab.panel.get_by_role("group", name="Park")).to_contain_text("stays parked, with its data safe")
    lab.server.run(other, "del fill\n%load_ext gpumagic\n%gpureset")
    lab.click("Resume closed.ipynb")
    expect(lab.holder("closed.ipynb").locator(".gm-Size").first).to_have_text("1.20 GiB")
