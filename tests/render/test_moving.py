"""The views of offloading, parking and resuming."""

from dataclasses import replace

import pytest

from gpumagic._records.ledger import Item
from gpumagic._records.messages import Code, Message
from gpumagic._records.moving import GpuOffload, GpuParking, OffloadReport, ParkReport, Stayed
from gpumagic._render.moving import waiting
from tests.support.records import GPU, MIB, ledger, shown, variable

MOVED = GpuOffload(GPU, 164 * MIB, 100 * MIB, (Item("a", 48 * MIB), Item("b", 16 * MIB)), ())
OFFLOAD = OffloadReport(undo=False, dry_run=False, gpus=(MOVED,), seconds=0.5)
PARKED = ParkReport(True, (GpuParking(GPU, 164 * MIB, 0),), 164 * MIB, 2.0, is_safe=True)


def test_offloading_sums_what_moved_and_groups_what_stayed_by_reason():
    stayed = (Stayed("c", 2 * MIB, Message("a graph uses it")), Stayed("d", MIB, Message("a graph uses it")))
    assert shown(replace(OFFLOAD, gpus=(replace(MOVED, stayed=stayed, stuck_bytes=32 * MIB),))) == [
        "Offloaded 64 MiB of a, b to host RAM · GPU 0: 164 MiB → 100 MiB · 0.5 s",
        "Skipped 3 MiB of c, d: a graph uses it.",
        "It still works, more slowly, and at new raw addresses. %gpuoffload --undo brings it back.",
        "32 MiB of it is free only for the same library; %gpureset --compact gives that back to the GPU.",
    ]


@pytest.mark.parametrize(
    ("undo", "dry_run", "line"),
    [
        (False, True, "Would offload 64 MiB of a, b to host RAM · GPU 0"),
        (True, True, "Would bring back 64 MiB of a, b · GPU 0"),
        (True, False, "Brought back 64 MiB of a, b · GPU 0 · 0.5 s"),
    ],
)
def test_a_dry_run_or_an_undo_without_the_drivers_figures_is_a_single_line(undo, dry_run, line):
    assert shown(OffloadReport(undo, dry_run, (replace(MOVED, before_bytes=None, after_bytes=None),), 0.5)) == [line]


def test_arrays_without_room_to_come_back_still_work():
    gpu = replace(MOVED, moved=(), stayed=(Stayed("a", MIB, Message("the GPU is full", Code.NO_ROOM)),))
    lines = shown(replace(OFFLOAD, undo=True, gpus=(gpu,)))
    assert lines[0] == "Brought back nothing · GPU 0"
    assert lines[1:] == ["1 MiB of a stays in host RAM, and works from there: the GPU is full."]


def test_with_nothing_to_move_the_reason_is_given():
    assert shown(OffloadReport(False, False, (), 0)) == ["Nothing of that is left on the GPU."]
    assert shown(OffloadReport(True, False, (), 0)) == ["Nothing of that is in host RAM."]
    assert shown(OffloadReport(False, False, (), 0, "no driver")) == ["No GPU figures: no driver."]
    assert shown(ParkReport(True, (), 0, 0)) == ["Still parked."]
    assert shown(ParkReport(False, (), 0, 0)) == ["This kernel is not parked."]
    assert shown(ParkReport(False, (), 0, 0, "no driver")) == ["No GPU figures: no driver."]


def test_parking_says_what_waits_and_warns_only_without_a_safety_copy():
    assert shown(replace(PARKED, copy_bytes=64 * MIB)) == [
        "Parked, and left GPU 0 · 164 MiB → 0 Bytes · 2.0 s",
        "164 MiB waits in host RAM, beside a safety copy of the arrays (64 MiB). "
        "gpumagic.resume() brings it back, and so does a notebook's next cell.",
    ]
    assert shown(replace(PARKED, is_safe=False))[-1].startswith("Some values have no safety copy.")


def test_offloaded_arrays_wait_too_but_need_no_room_to_resume():
    lines = shown(replace(PARKED, host_bytes=100 * MIB, offload=OFFLOAD))
    assert lines[1].startswith("164 MiB waits in host RAM, and only 100 MiB of it needs room to come back.")


def test_resuming_says_what_stays_offloaded():
    assert shown(ParkReport(False, (GpuParking(GPU, None, 100 * MIB),), 0, 2.0, offloaded_bytes=64 * MIB)) == [
        "Resumed on GPU 0 · 100 MiB · 2.0 s",
        "64 MiB stays in host RAM; %gpuoffload --undo brings it back.",
    ]


def test_a_parked_kernels_table_says_whether_it_has_left_the_gpu():
    ledgers = [ledger(variable("a", 8), variable("b", 4))]
    lines = shown(waiting(ledgers, (), 10, has_left=True))
    assert lines[:2] == [
        "Parked from GPU 0 · 12 MiB waits in host RAM",
        "8 MiB a",
    ]
    assert shown(waiting(ledgers, (), 10, has_left=False))[0] == "Still on GPU 0 · 12 MiB"
