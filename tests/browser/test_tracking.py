"""The active notebook's ledger, and what turns it on and off."""

import json
import sys

import psutil
import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.support.lab import SETUP, WAIT
from tests.support.servers import eventually


def test_a_marker_finds_its_cell(lab):
    lab.open("long.ipynb", SETUP, "weights = mib(256)", *["pass\n" * 12] * 8, "del weights")
    lab.track()
    for index in (0, 1, 2, 10):
        lab.run(index)
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(10)")
    target = lab.cells.filter(has_text="weights = mib(256)")
    expect(target).not_to_be_in_viewport()
    expect(lab.panel.locator(".gm-Marker")).to_have_count(2)

    lab.click("Go to Cell [2] · +456 MiB · weights · +256 MiB in use")
    expect(target).to_be_in_viewport()
    expect(target).to_contain_class("jp-mod-active")
    lab.click("Go to Cell [4] · −256 MiB · weights · into the cache")  # noqa: RUF001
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

    lab.restart_kernel()
    expect(lab.panel).to_contain_text("Tracking is on")
    expect(lab.share("This notebook")).to_have_text("0 B")
    lab.run(1)
    expect(lab.row("second")).to_have_text("32 MiB")
    expect(lab.share("This notebook")).to_have_text("232 MiB")

    psutil.Process(int(lab.value("__import__('os').getpid()"))).kill()
    lab.dialog.get_by_role("button").last.click()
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
    expect(lab.track_button).to_be_visible()
    assert lab.value(hooks) == before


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


def test_unloading_ends_what_the_panel_began(lab):
    lab.open("work.ipynb", "%unload_ext gpumagic")
    hooks = "sum(map(len, get_ipython().events.callbacks.values())), list(vars(get_ipython().extension_manager))"
    before = lab.value(hooks)
    lab.track()
    lab.run(0)
    expect(lab.track_button).to_be_visible()
    expect(lab.cells.first.locator(".jp-OutputArea-child")).to_have_count(0)
    assert lab.value(hooks) == before


def test_two_tabs_agree_on_tracking(lab):
    lab.open("work.ipynb", f"{SETUP}\nfirst = mib(64)", "second = mib(32)")
    lab.track()
    lab.run(0)
    other = lab.new_tab()
    other.visit("lab/workspaces/other/tree/work.ipynb")
    other.show_panel()
    expect(other.row("first")).to_have_text("64 MiB")

    lab.command("gpumagic:untrack")
    expect(other.track_button).to_be_visible()
    expect(other.row("first")).to_have_count(0)

    lab.run(1)
    other.track()
    expect(lab.row("second")).to_have_text("32 MiB")

    lab.restart_kernel()
    for tab in (lab, other):
        expect(tab.panel).to_contain_text("The kernel holds no GPU memory yet")


def test_a_reopened_notebook_is_tracked_as_it_was_left(lab):
    lab.open("kept.ipynb", f"{SETUP}\nx = mib(128)")
    lab.track()
    lab.run(0)
    lab.save()

    def is_layout_saved():
        layout = lab.server.json("GET", "lab/api/workspaces/default")["data"].get("layout-restorer:data", {})
        return layout.get("right", {}).get("current") and "kept.ipynb" in layout["main"].get("current", "")

    eventually(is_layout_saved)
    lab.visit()
    expect(lab.row("x")).to_be_visible()
    expect(lab.row("x")).to_have_text("128 MiB")

    # The kernel restarts while no page is there to see it.
    kernel_id = lab.server.json("GET", "api/sessions")[0]["kernel"]["id"]
    lab.page.goto("about:blank")
    lab.server.json("POST", f"api/kernels/{kernel_id}/restart", {})
    lab.visit()
    expect(lab.panel).to_contain_text("Tracking is on")
    lab.wait_for_kernel("kept.ipynb")
    lab.run(0)

    lab.command("gpumagic:untrack")
    lab.close_and_reopen("kept.ipynb")
    assert lab.value("len(get_ipython().magics_manager.registry['GpuMagics'].hooks.session.listeners)") == "0"
    lab.track()
    lab.close_and_reopen("kept.ipynb")
    expect(lab.row("x")).to_have_text("128 MiB")
