import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.browser.lab import SETUP


def test_notebook_7(start_lab, simulated):
    lab = start_lab(simulated, app="notebook")
    lab.write("classic.ipynb", f"{SETUP}\nx = mib(128)\nmib(64)")
    lab.visit("notebooks/classic.ipynb")
    lab.wait_for_kernel("classic.ipynb")
    lab.page.get_by_role("menuitem", name="View", exact=True).click()
    lab.page.get_by_role("menuitem", name="GPU Memory", exact=True).click()
    lab.track()
    lab.run(0)
    expect(lab.row("x")).to_have_text("128 MiB")
    expect(lab.share("This notebook")).to_have_text("392 MiB")
    lab.command("gpumagic:reclaim")
    lab.click("Reclaim")
    expect(lab.reclaim_box).to_contain_text("Freed 64 MiB")


def test_the_page_can_ask_for_the_panel_and_tracking(start_lab, simulated, folder):
    config = folder / "jupyter_config_dir/labconfig/page_config.json"
    config.parent.mkdir(parents=True)
    config.write_text('{"gpumagicOpenPanel": "true"}')
    lab = start_lab(simulated)
    lab.write("tour.ipynb", f"{SETUP}\nx = mib(128)")
    lab.visit("lab/tree/tour.ipynb")
    expect(lab.panel.get_by_text("Tracking is on")).to_be_visible()
    lab.wait_for_kernel("tour.ipynb")
    lab.run(0)
    expect(lab.row("x")).to_have_text("128 MiB")
