"""The view of a snapshot."""

from gpumagic._records.devices import Host, OtherProcess
from gpumagic._records.ledger import Snapshot
from gpumagic._records.messages import Message
from tests.support.records import HOST, MEMORY, MIB, cache, outside, shown, snapshot, variable


def test_a_snapshot_lists_holders_then_the_cache_then_the_rest():
    model = variable("model", 64, detail=Message("dict of 2 arrays"), also_held_by=("opt",))
    rows = [model, outside(100), cache(8, advice=Message("`%gpureset` frees it"), estimated=True)]
    assert snapshot(*rows, memory=MEMORY).to_text().splitlines() == [
        "GPU 0 T4 · this process 172 MiB · in use 64 MiB · 600 MiB free",
        "   64 MiB  model              dict of 2 arrays; also held by opt",
        "   ~8 MiB  CuPy cache         %gpureset frees it",
        "  100 MiB  outside the pools",
        "Host RAM 50 MiB",
    ]


def test_top_sums_the_holders_that_it_cuts_and_never_cuts_the_cache():
    lines = shown(snapshot(variable("a", 8), variable("b", 4), variable("c", 2), cache(1), top=1))
    assert lines[1:-1] == ["8 MiB a", "6 MiB 2 more b, c; --top 3 lists all", "1 MiB CuPy cache"]


def test_figures_that_the_driver_withholds_are_unknown_and_not_zero():
    others = (OtherProcess(7, "python", 30 * MIB), OtherProcess(8, None, None))
    assert shown(snapshot(outside(None), other_processes=others))[:-1] == [
        "GPU 0 T4 · this process unknown · in use 0 Bytes",
        "unknown outside the pools",
        "Other processes hold unknown: python 7 (30 MiB), PID 8 (unknown)",
    ]


def test_other_processes_are_summed():
    others = (OtherProcess(7, "python", 30 * MIB), OtherProcess(8, "Xorg", 5 * MIB))
    assert "Other processes hold 35 MiB: python 7 (30 MiB), Xorg 8 (5 MiB)" in shown(snapshot(other_processes=others))


def test_offloaded_arrays_are_listed_apart():
    lines = shown(snapshot(variable("a", 8), offloaded=(variable("b", 4), variable("c", 2))))
    assert lines[1:5] == ["8 MiB a", "Offloaded to host RAM · 6 MiB · not counted above", "4 MiB b", "2 MiB c"]


def test_pinned_memory_is_shown_from_a_mebibyte_or_if_unknown():
    lines = [shown(Snapshot((), Host(50 * MIB, pinned)))[-1] for pinned in (MIB - 1, MIB, None)]
    assert lines == [
        "Host RAM 50 MiB",
        "Host RAM 50 MiB · of it pinned 1 MiB",
        "Host RAM 50 MiB · of it pinned unknown",
    ]


def test_an_unused_gpu_is_told_from_a_missing_one():
    assert shown(Snapshot((), HOST))[0] == "This process is not using a GPU. gpumagic ps shows who is."
    assert shown(Snapshot((), HOST, "there is no driver")) == ["No GPU figures: there is no driver.", "Host RAM 50 MiB"]


def test_another_notebook_is_named_in_place_of_its_pid():
    others = (OtherProcess(7, "python", 2 * MIB, "train.ipynb"), OtherProcess(8, "python", MIB))
    lines = shown(snapshot(outside(1), other_processes=others))
    assert "Other processes hold 3 MiB: train.ipynb (2 MiB), python 8 (1 MiB)" in lines
