"""The wording of what an idle kernel will do, and has done."""

import re
from datetime import datetime

import pytest

from gpumagic._records.idle import IdleReport, IdleSettings, IdleStatus
from gpumagic._records.moving import GpuParking, ParkReport
from gpumagic._render.idle import countdown, news, plan
from tests.support.records import GPU, MIB, shown

LONG_AGO = datetime(2020, 3, 5, 14, 30).timestamp()


def test_the_plan_names_the_step_the_wait_and_the_condition():
    assert plan(IdleSettings(0, 0, False, 0)) == "This kernel does not park when idle."
    assert plan(IdleSettings(60, 0, False, 0)).endswith("when idle. It still empties its caches after 1 minute.")
    assert plan(IdleSettings(60, 1800, True, 80)) == (
        "This kernel offloads and parks whenever it has been idle for 30 minutes if the GPU is over 80% full. "
        "The next cell resumes it. `%gpupark --idle off` ends that."
    )


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (IdleStatus(300, 0, False, "", ""), ["parks in 5 minutes"]),
        (IdleStatus(0, 80, False, "", ""), ["parks soon if the GPU is over 80% full"]),
        (IdleStatus(None, 0, False, "", "a thread"), ["kept on the GPU by a thread"]),
        (IdleStatus(None, 0, False, "no room", ""), ["could not park"]),
        (IdleStatus(None, 0, True, "", ""), []),
    ],
)
def test_the_countdown_says_when_a_kernel_parks_or_why_not(status, words):
    assert list(countdown(status)) == words


@pytest.mark.parametrize(
    ("fields", "deed"),
    [
        (
            {"freed_bytes": MIB},
            "emptied this kernel's caches, which freed 1 MiB of GPU memory. All variables are intact.",
        ),
        ({"freed_bytes": 0, "refusal": "A thread\n is busy."}, "left this kernel on the GPU. A thread is busy."),
    ],
)
def test_the_news_says_what_was_done_and_when(fields, deed):
    (line,) = shown(news(IdleReport(LONG_AGO, 1800, **fields), None, IdleSettings(60, 1800, False, 0)))
    assert re.fullmatch(rf"On 5 Mar at 14:30 .+, after 30 minutes idle, gpumagic {re.escape(deed)}", line)


def test_a_newcomer_is_told_what_parking_is_who_set_it_and_how_to_stop_it():
    resumed = ParkReport(False, (GpuParking(GPU, 0, MIB),), 0, seconds=2.0)
    settings = IdleSettings(0, 60, False, 0, source="/etc/all.py", own_file="/home/own.py")
    deed, remedy = shown(news(IdleReport(LONG_AGO, 60, MIB, parked=True), resumed, settings))
    assert deed.endswith(
        "gpumagic parked this kernel: it moved 1 MiB of GPU memory to host RAM, so that others could use the GPU. "
        "All variables are intact. Resumed in 2.0 s."
    )
    assert remedy == (
        "That is set in /etc/all.py. %gpupark --idle off stops it for this kernel. "
        'To stop it for good, add c.GpuMagics.idle_park = "off" to /home/own.py.'
    )
