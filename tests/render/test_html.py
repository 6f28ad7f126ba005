"""The HTML form, in which the user's text must stay text."""

import re
from dataclasses import replace
from html import unescape

import pytest

from gpumagic._records.cluster import ClusterReport, ClusterReset, ClusterSnapshot
from gpumagic._records.devices import Level, Levels, OtherProcess
from gpumagic._records.explanations import Chain, Condition, Explanation, FailedCall, Local, OutOfMemory
from gpumagic._records.fit import Fit, Trial, Verdict
from gpumagic._records.history import CellRecord, History
from gpumagic._records.idle import IdleReport, IdleSettings
from gpumagic._records.kinds import Kind, PeakRole
from gpumagic._records.ledger import PARTS, Item
from gpumagic._records.messages import Message
from gpumagic._records.moving import GpuOffload, GpuParking, OffloadReport, ParkReport
from gpumagic._records.report import NativeSite, PeakLine, Series, Share, SourceLine
from gpumagic._records.status import Check, Diagnosis, KernelStatus
from gpumagic._render import html, idle, live, moving
from gpumagic._render.report import one_line
from gpumagic._render.view import view
from tests.support import records
from tests.support.records import GPU, MIB, breakdown, cache, gpu_report, outside, report, snapshot, variable

MARKUP = "<script>\"&lt;'"
ESCAPED = "&lt;script&gt;&quot;&amp;lt;&#x27;"


def pages_with(name):
    """Gives the HTML of every view, with this name in the places that a user's text can reach."""
    items = (Item(f"{name}[0]", MIB, name),)
    row = variable(name, 1, detail=Message(name), advice=Message(f"`del {name}`"), also_held_by=(name,), items=items)
    ledger = records.ledger(row)
    peak = records.breakdown(Share(name, MIB), place=name, lines=(PeakLine(name, name, MIB),))
    lines = (SourceLine(1, name, functions=items),)
    gpu = records.gpu_report(records.change(row, "new"), breakdown=peak, lines=lines)
    report = records.report(gpu, native=(NativeSite(1, name, name, 1, MIB, 0, 0),))
    steps = (records.step(Kind.VARIABLE, name, 1, name, [name]),)
    reset = records.reset(records.gpu_reset(*steps, held=(row,), moved=items), deleted_names=(name,))
    process = records.process(1, 1, kernel_id="k1", command=name)
    usages = {f"{name}{number}": records.usage(1, 1) for number in range(3)}
    shown = {
        "snapshot": snapshot(row, other_processes=(OtherProcess(1, name, MIB),), offloaded=(row,)),
        "report": report,
        "reset": reset,
        "why": Explanation(name, MIB, (Chain(name, Kind.VARIABLE, name, MIB),), (Condition(MIB, (name,)),)),
        "out of memory": OutOfMemory("CuPy", 1, ledger, 0, (), FailedCall(1, 0, (Local(name, 1, name, 1),), name)),
        "fit": Fit(name, 1, Verdict.FALLS, 1, (Trial(2, False, 0, error=name),)),
        "history": History((CellRecord(1, name, 0.1, 0, "GPU 0", live_bytes=MIB, peak_live_bytes=MIB),)),
        "offload": OffloadReport(False, False, (GpuOffload(GPU, MIB, 0, items, ()),), 0.1),
        "park": ParkReport(True, (GpuParking(GPU, MIB, 0),), MIB, 0.1, why_context_stays=name),
        "status": records.status(process, kernels=(KernelStatus("k1", (name,), "busy", None, True),)),
        "doctor": Diagnosis("1.0", name, (Check(name, "fault", name, name),)),
        "cluster": ClusterSnapshot(*records.cluster(usages, snapshot(), host=name), (row,), top=1),
        "cluster report": ClusterReport(*records.cluster(usages, report), gpu.changes, 0.1),
        "cluster reset": ClusterReset(False, *records.cluster(usages, reset), MIB, steps, (), (row,), 0.1),
    }
    pages = {title: record.to_html() for title, record in shown.items()}
    return pages | {
        "tracking": html.write(one_line(report)),
        "parked": html.write(moving.waiting([ledger], (), 5, has_left=True)),
        "parked why": html.write(moving.holder(name, [row], 5)),
        "idle": html.write(
            idle.news(IdleReport(86400 * 365, 60, 0, refusal=name), None, IdleSettings(0, 60, False, 0))
        ),
        "gauge": live.gauges_html(Levels((Level(replace(GPU, name=name), None, MIB, MIB, 0),))),
        "holders": html.write(live.holders_view([ledger], 5)),
        "reclaim": live.notice_html(live.reclaim_view(reset), is_question=False),
        "saved": live.saved_html(view(snapshot(row)), "table", "widget"),
    }


def test_markup_in_a_users_text_is_escaped_wherever_a_plain_name_would_stand():
    # Of the same length, so that columns are as wide.
    plain = "z" * len(MARKUP)
    pages = pages_with(MARKUP)
    for title, page in pages_with(plain).items():
        assert plain in page, title
        assert pages[title] == page.replace(plain, ESCAPED), title


def test_a_character_that_reverses_text_is_spelled_out():
    assert r">a\u202eb</td>" in snapshot(variable("a\u202eb", 1)).to_html()


def test_a_command_is_code_and_a_size_keeps_its_unit_on_its_line():
    page = snapshot(cache(8, advice=Message("`%gpureset` frees 8 MiB"))).to_html()
    assert "<em><code>%gpureset</code> frees 8&nbsp;MiB</em>" in page


def test_the_bar_gives_each_parts_share_as_text():
    page = snapshot(variable("a", 500), variable("b", 250), cache(1), outside(249)).to_html()
    keys = re.findall(r"</span>([^<]+%)</span>", page)
    assert list(map(unescape, keys)) == ["variables 75%", "cache <1%", "outside the pools 25%"]


@pytest.mark.parametrize(("path", "opens"), [("a", False), ("a['w']", True)])
def test_a_row_opens_only_if_its_items_say_more_than_its_name(path, opens):
    assert ("<details>" in snapshot(variable("a", 1, items=(Item(path, MIB),))).to_html()) is opens


def test_a_peaks_chart_has_its_steps_and_a_mark_at_the_peak():
    series = Series(PeakRole.ACTIVATIONS, (MIB,) * 10 + (3 * MIB,) + (MIB,) * 9)
    peak = breakdown(Share("net", 3 * MIB), timeline=(series,), timeline_steps=(1,) * 10 + (2,) * 10)
    page = report(gpu_report(breakdown=peak)).to_html()
    assert re.findall(r">(step \d|▼ [^<]+)<", page) == ["▼ 3 MiB", "step 1", "step 2"]


def test_a_peaks_roles_share_no_colour_with_another_part_of_the_ledger():
    shared = {(part, role) for part in PARTS for role in PeakRole if html.PART_COLOURS[part] == html.PART_COLOURS[role]}
    assert shared == {("variable", PeakRole.VARIABLES), ("unnamed", PeakRole.UNNAMED)}
