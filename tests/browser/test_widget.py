"""The live widget, in a real front end."""

import re

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.support.lab import SETUP, WAIT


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


def test_clicks_during_a_cell_are_answered(lab):
    lab.open(
        "work.ipynb", f"%load_ext gpumagic\n{SETUP}\nx = mib(64); del x", "%gpumem watch", f"{WAIT}\nos.remove('gate')"
    )
    lab.run(0)
    lab.run(1)
    widget = lab.cells.nth(1)
    lab.run(2, wait=False)
    expect(widget.get_by_text("A cell is running")).to_be_visible()
    widget.get_by_role("button", name="Reclaim", exact=True).dblclick()
    lab.end_wait()
    expect(widget).to_contain_text("Gave back 64 MiB")
    lab.wait_for_queue()
    expect(widget).to_contain_text("Gave back 64 MiB")
    expect(widget).not_to_contain_text("A cell is running")

    lab.run(2, wait=False)
    expect(widget.get_by_text("A cell is running")).to_be_visible()
    lab.click("Stop watching", within=widget)
    lab.end_wait()
    expect(widget.get_by_text("Not live")).to_be_visible()
    expect(widget.get_by_role("button", name="Stop watching")).to_have_count(0)


def test_a_widget_that_was_saved_live_reopens_as_its_last_figures(lab):
    lab.open("work.ipynb", f"%load_ext gpumagic\n{SETUP}", "%gpumem watch", "late = mib(64)")
    for index in range(3):
        lab.run(index)
    outputs = lab.cells.nth(1).locator(".jp-OutputArea-output").filter(visible=True)
    expect(outputs).to_contain_text(["Stop watching"])
    expect(outputs).to_have_count(1)
    lab.save()

    lab.close_and_reopen("work.ipynb")
    expect(outputs).to_have_count(1)
    expect(outputs).to_contain_text("Stop watching")

    lab.restart_kernel()
    expect(outputs).to_have_count(1)
    expect(outputs).to_contain_text("Not live")
    lab.close_and_reopen("work.ipynb")
    expect(lab.cells.nth(1)).to_contain_text("model not found")
    expect(outputs).to_have_count(1)
    expect(outputs).to_contain_text(re.compile(r"64 MiB\s*late.*figures are from \d{4}-\d\d-\d\d \d\d:\d\d"))
