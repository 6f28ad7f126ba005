"""Reclaim, Park and Resume in the panel."""

import re

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.support.lab import SETUP, WAIT

FAIL = "def train():\n    acts = mib(256)\n    raise ValueError('mine')\ntrain()"


def test_reclaim_lists_what_it_drops_and_frees_it(lab):
    lab.open("work.ipynb", f"{SETUP}\nkeep = mib(100)", "mib(128)", FAIL, "old = mib(64); del old")
    lab.track()
    for index in range(4):
        lab.run(index)
    expect(lab.panel.locator(".gm-Row .gm-Name")).to_contain_text(["keep", "last traceback", "Out[2]", "cache"])
    before = lab.used_mib

    lab.click("Reclaim…")
    expect(lab.reclaim_box).to_contain_text("Would free about 448 MiB")
    expect(lab.reclaim_box).to_contain_text("This drops Out[2] and the last traceback")
    lab.click("Cancel")
    assert lab.used_mib == before

    lab.command("gpumagic:reclaim")
    lab.click("Reclaim")
    expect(lab.reclaim_box).to_contain_text("Freed 448 MiB")
    assert lab.used_mib == before - 448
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
    before = lab.used_mib
    lab.click("Reclaim")
    assert lab.value("sorted(Out), __import__('sys').last_value") == "([1, 2], ValueError('mine'))"
    assert lab.used_mib == before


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
    listeners = "len(sys.modules['gpumagic._ipython.session'].session_of(get_ipython()).listeners)"
    assert lab.value(listeners) == "1"
    lab.command("gpumagic:untrack")
    expect(lab.track_button).to_be_visible()
    assert lab.value(listeners) == "0"


def test_tracking_and_reclaim_by_keyboard(lab):
    lab.open("work.ipynb", f"{SETUP}\nmib(64)")
    lab.run(0)
    lab.track_button.press("Enter")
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
    box, row, before = lab.panel.get_by_role("group", name="Park"), lab.holder("work.ipynb"), lab.used_mib

    lab.click("Park…")
    expect(box).to_contain_text("safety copy")
    lab.click("Cancel")
    lab.click("Park work.ipynb")
    lab.click("Park")
    expect(row).to_contain_text(f"{before} MiB in host RAM")
    expect(lab.panel.get_by_text("This notebook is parked")).to_be_visible()
    expect(lab.status_item).to_contain_text("parked")
    lab.command("gpumagic:refresh")
    lab.wait_for_queue()
    assert lab.used_mib == 0

    lab.click("Resume")
    expect(lab.row("keep")).to_have_text("100 MiB")
    expect(row).not_to_contain_text("parked")
    assert lab.used_mib == before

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


def test_a_restart_removes_what_reclaim_said(lab):
    lab.open("work.ipynb", f"{SETUP}\nx = mib(200); del x")
    for opener in ("Reclaim…", "Reclaim from work.ipynb"):
        lab.run(0)
        lab.click(opener)
        lab.click("Reclaim")
        expect(lab.reclaim_box).to_contain_text("Freed 200 MiB")
        lab.restart_kernel()
        expect(lab.reclaim_box).to_have_count(0)


def test_reclaim_says_why_cache_stays(lab):
    lab.open("work.ipynb", f"{SETUP}\nx = mib(600); del x\nsmall = mib(64)")
    lab.run(0)
    lab.click("Reclaim…")
    expect(lab.reclaim_box).to_contain_text("Nothing to reclaim")
    expect(lab.reclaim_box.locator(".gm-Row")).to_contain_text(["536 MiB"])
    expect(lab.reclaim_box.locator(".gm-Row")).to_contain_text("pinned by small")


def test_a_request_that_waits_for_a_cell_can_be_cancelled(lab):
    lab.open("work.ipynb", f"{SETUP}\nkeep = mib(8)\nx = mib(128); del x", f"{WAIT}\nos.remove('gate')")
    lab.run(0)
    before = lab.used_mib
    for action in ("Reclaim", "Park"):
        box = lab.panel.get_by_role("group", name=action)
        lab.click(f"{action}…")
        expect(box.get_by_role("button", name=action)).to_be_visible()
        lab.run(1, wait=False)
        lab.click(action)
        expect(box).to_contain_text("The kernel is busy")
        lab.click("Cancel")
        lab.end_wait()
        # Twice, since the panel would answer the kernel's first reply with a second request.
        lab.wait_for_queue()
        lab.wait_for_queue()
        assert lab.used_mib == before
        expect(box).to_have_count(0)


def test_a_double_click_does_not_reach_the_next_row(lab):
    for name, size in (("large.ipynb", 600), ("small.ipynb", 100)):
        lab.server.run(lab.server.open(name), f"{SETUP}\nkeep = mib({size})")
    expect(lab.holder("small.ipynb")).to_contain_text("300 MiB")
    lab.panel.get_by_role("button", name="Reclaim from large.ipynb").dblclick()
    expect(lab.reclaim_box).to_contain_text("Nothing to reclaim")
    lab.click("Close")

    # Where the second click lands depends on how quick the kernel is, so this aims it at the worst place.
    shut_down = lab.panel.get_by_role("button", name="Shut down small.ipynb")
    shut_down.hover()
    lab.page.mouse.down(click_count=2)
    lab.page.mouse.up(click_count=2)
    lab.click("Park small.ipynb")
    expect(lab.panel.get_by_role("button", name="Park", exact=True)).to_be_in_viewport(ratio=0.9)
    expect(lab.dialog).to_have_count(0)


def test_a_row_stays_in_its_place_until_its_result_has_been_read(lab):
    lab.server.run(lab.server.open("first.ipynb"), f"{SETUP}\nx = mib(600); del x")
    lab.server.run(lab.server.open("second.ipynb"), f"{SETUP}\nkeep = mib(100)")
    names = lab.panel.locator(".gm-Holder .gm-Link")
    expect(names).to_have_text(["first.ipynb", "second.ipynb"])
    lab.click("Reclaim from first.ipynb")
    lab.click("Reclaim")
    lab.page.mouse.move(0, 0)
    expect(lab.holder("first.ipynb").locator(".gm-Size").first).to_have_text("200 MiB")
    assert names.all_text_contents() == ["first.ipynb", "second.ipynb"]
    lab.click("Close")
    lab.page.mouse.move(0, 0)
    expect(names).to_have_text(["second.ipynb", "first.ipynb"])

    # No file has that name, as after a closed notebook was renamed.
    names.first.click()
    expect(lab.dialog).to_contain_text("It was renamed, moved or deleted")
    lab.dialog.get_by_role("button").last.click()


def test_escape_cancels_a_command_from_the_palette(lab):
    lab.open("work.ipynb", f"{SETUP}\nmib(64)")
    lab.run(0)
    # The first command has to show the panel, and the second finds it showing.
    lab.command("application:toggle-right-area")
    for action, label in (("Reclaim", "Reclaim GPU Memory"), ("Park", "Park This Notebook")):
        editor, box = lab.cells.first.get_by_role("textbox"), lab.panel.get_by_role("group", name=action)
        editor.click()
        lab.page.keyboard.press("Control+Shift+C")
        lab.page.locator(".lm-CommandPalette-input").fill(label)
        expect(lab.page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text(label)
        lab.page.keyboard.press("Enter")
        expect(box.get_by_role("button", name=action)).to_be_visible()
        expect(box).to_be_focused()
        lab.page.keyboard.press("Escape")
        expect(box).to_have_count(0)
    expect(lab.page.locator(".jp-Cell:focus-within")).to_have_count(1)


def test_an_idle_notebook_shows_its_countdown_and_each_step(lab):
    lab.open(
        "idle.ipynb",
        f"%load_ext gpumagic\n{SETUP}\nkeep = mib(100)\n%gpupark --idle 90m",
        "mib(300)\n%config GpuMagics.idle_reclaim = 1",
        "%gpupark --idle 1s",
        "%gpupark --idle off",
    )
    lab.run(0)
    lab.track()
    row, stale = lab.holder("idle.ipynb"), lab.panel.locator(".gm-mod-stale .gm-Ledger")
    expect(row).to_contain_text(re.compile(r"parks in (8\d|90) min"))
    switch = lab.panel.get_by_role("checkbox", name="Park after 90 min idle")
    switch.uncheck()
    expect(lab.panel.get_by_text("This kernel does not park when idle")).to_be_visible()
    expect(row).not_to_contain_text("parks")
    lab.close_and_reopen("idle.ipynb")
    expect(switch).not_to_be_checked()
    switch.check()
    expect(row).to_contain_text("parks in")
    lab.run(1)
    expect(lab.panel.get_by_text("freed memory while it was idle")).to_be_visible()
    expect(stale).to_be_visible()
    lab.run(2)
    expect(row).to_contain_text("300 MiB in host RAM")
    expect(row).not_to_contain_text("parks")
    lab.run(3)
    expect(lab.cells.nth(3)).to_contain_text("parked this kernel")
    lab.click("Resume")
    expect(lab.row("keep")).to_have_text("100 MiB")
    expect(stale).to_have_count(0)


def test_a_variable_is_offloaded_and_brought_back(lab):
    lab.open("work.ipynb", f"{SETUP}\nkeep, big = mib(8), [mib(100), mib(100)]\nbig[1][5] = 7", "%gpuoffload keep")
    lab.run(0)
    lab.track()
    box, before = lab.panel.get_by_role("group", name="Offload"), lab.used_mib
    in_host_ram = lab.panel.get_by_role("region", name="Offloaded to host RAM")

    lab.click("Offload big")
    expect(box).to_contain_text("addresses change")
    assert lab.used_mib == before
    lab.click("Offload")
    expect(box).to_contain_text("Offloaded 200 MiB of big")
    expect(in_host_ram.locator(".gm-Row")).to_contain_text(["big200 MiB"])
    assert lab.used_mib == before - 200

    lab.run(1)
    expect(in_host_ram).to_contain_text("208 MiB")
    expect(box).to_have_count(0)
    lab.click("Bring back big")
    expect(in_host_ram.locator(".gm-Row")).to_contain_text(["keep8 MiB"])
    expect(in_host_ram).not_to_contain_text("big")
    assert (lab.used_mib, lab.value("int(big[1][5])")) == (before - 8, "7")

    lab.value("globals().pop('keep').size")
    lab.click("Bring back keep")
    expect(box).to_contain_text("There is no variable keep")
