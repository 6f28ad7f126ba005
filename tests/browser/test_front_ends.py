import re

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from gpumagic._cli.demo import name_of_copy
from tests.support.lab import SETUP, WAIT


def test_notebook_7(start_lab, simulated):
    lab = start_lab(simulated, app="notebook")
    lab.write("classic.ipynb", f"{SETUP}\nx = mib(128)\nmib(64)", f"{WAIT}\nprint(6 * 7)")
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

    lab.run(1, wait=False)
    lab.click("classic.ipynb")
    lab.end_wait()
    expect(lab.cells.nth(1).locator(".jp-OutputArea-output")).to_have_text("42")
    assert len(lab.page.context.pages) == 1

    lab.save()
    lab.visit("notebooks/classic.ipynb")
    lab.show_panel()
    expect(lab.row("x")).to_have_text("128 MiB")


def test_the_demo_opens_the_panel_and_fits_its_width(start_lab, simulated, folder):
    config = folder / "jupyter_config_dir/labconfig/page_config.json"
    config.parent.mkdir(parents=True)
    config.write_text('{"gpumagicDemo": "first"}')
    lab = start_lab(simulated)
    name = name_of_copy(simulated=True)
    long_line = f"%%gpumem --lines\ny = mib(300); del y  #{' and so on' * 20}"
    lab.write(name, f"{SETUP}\nx = mib(128)", long_line, f"{'long_' * 20} = mib(1)\n%gpumem")
    lab.visit(f"lab/tree/{name}")
    expect(lab.panel.get_by_text("Tracking is on")).to_be_visible()
    lab.wait_for_kernel(name)
    lab.run(0)
    expect(lab.row("x")).to_have_text("128 MiB")

    names = lab.panel.get_by_text(name, exact=True)
    expect(names).to_have_count(2)
    assert names.evaluate_all("nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length") == 0
    lab.run(1)
    report = lab.cells.nth(1).locator(".jp-OutputArea-output")
    expect(report).to_contain_text("300 MiB")
    assert report.evaluate("node => node.scrollWidth <= node.clientWidth")
    lab.run(2)
    description = lab.cells.nth(2).get_by_text("CUDA context, loaded")
    assert description.bounding_box()["height"] < 5 * 19, "a long name has squeezed the descriptions"
    # Only a space of the ordinary kind lets a line end.
    assert not re.search(r"\d [KMG]iB", report.locator("div:has(> b)").first.text_content())

    lab.command("gpumagic:untrack")
    expect(lab.track_button).to_be_visible()
    lab.save()
    lab.visit(f"lab/tree/{name}")
    lab.show_panel()
    lab.wait_for_kernel(name)
    lab.wait_for_queue()
    expect(lab.track_button).to_be_visible()
