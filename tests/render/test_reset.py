"""The view of a reset."""

import pytest

from gpumagic._records.kinds import Kind
from gpumagic._records.messages import Message
from gpumagic._records.reset import Restart, Skipped
from gpumagic._wording import row_advice
from tests.support.records import MIB, cache, gpu_reset, outside, reset, shown, step, variable

STEPS = (step(Kind.TRACEBACK, "last traceback", 8), step(Kind.OUTPUT, "Out[3]", 16))


def test_a_reset_lists_its_largest_step_first_and_what_is_still_held():
    gpu = gpu_reset(*STEPS, held=(variable("a", 4), outside(100)))
    assert reset(gpu, dropped_outputs=("Out[3]",), suggests_parking=True).to_text().splitlines() == [
        "%gpureset gave back 24 MiB on GPU 0 · 128 MiB → 104 MiB · 0.5 s",
        "  16 MiB  Out[3]",
        "   8 MiB  last traceback  %debug can no longer open it",
        "Still held",
        "  100 MiB  outside the pools  %gpupark frees all",
        "    4 MiB  a",
    ]


def test_a_dry_run_forecasts_and_says_how_to_spare_things():
    assert shown(reset(gpu_reset(*STEPS, held=(outside(100),)), dry_run=True, deleted_names=("n",))) == [
        "%gpureset would give back about 24 MiB on GPU 0 · 124 MiB → 100 MiB",
        "16 MiB Out[3] --keep-outputs spares outputs",
        "8 MiB last traceback --keep-traceback spares it",
        "Would stay",
        "100 MiB outside the pools",
        "Would delete n.",
    ]


def test_an_unknown_process_figure_gives_no_before_and_after():
    lines = shown(reset(gpu_reset(*STEPS, held=(outside(None),))))
    assert (lines[0], lines[-1]) == ("%gpureset gave back 24 MiB on GPU 0 · 0.5 s", "unknown outside the pools")


def test_what_went_without_freeing_anything_is_still_named():
    lines = shown(reset(gpu_reset(), deleted_names=("n",), dropped_outputs=("Out[1]",), dropped_traceback=True))
    assert lines == ["%gpureset gave back nothing on GPU 0 · 0.5 s", "Deleted n, Out[1], the last traceback."]


@pytest.mark.parametrize(
    ("dry_run", "names", "advice"),
    [(False, ["b"], "%gpureset b can delete that too"), (True, ["b", "c"], "add b c to delete those too")],
)
def test_other_holders_of_a_deleted_variable_are_offered(dry_run, names, advice):
    gpu = gpu_reset(step(Kind.VARIABLE, "a", 0, "still held", names))
    assert shown(reset(gpu, dry_run=dry_run))[1] == f"0 Bytes a still held; {advice}"


def test_six_rows_are_listed_and_of_seven_the_smallest_two_are_summed():
    rows = [variable(f"v{mib}", mib) for mib in range(1, 8)]
    assert shown(reset(gpu_reset(held=rows[:6])))[-2:] == ["2 MiB v2", "1 MiB v1"]
    assert shown(reset(gpu_reset(held=rows)))[-2:] == ["3 MiB v3", "3 MiB 2 more %gpumem lists them"]


def test_compacting_is_advised_unless_it_was_just_skipped():
    held = (cache(8, advice=row_advice.COMPACT),)
    skipped = (Skipped(Kind.COMPACT, "compacting", Message("a thread is busy")),)
    assert shown(reset(gpu_reset(held=held)))[-1] == "8 MiB CuPy cache %gpureset --compact moves what pins it"
    lines = shown(reset(gpu_reset(held=held, skipped=skipped)))
    assert lines[1:] == ["Skipped compacting: a thread is busy.", "Still held", "8 MiB CuPy cache"]


@pytest.mark.parametrize(
    ("dry_run", "restart", "words"),
    [
        (True, Restart(MIB, 0, 0, False), "The context can be restarted, keeping 1 MiB of CuPy arrays."),
        (False, Restart(MIB, 0, 0, False), "the self-test passed. 1 MiB of CuPy arrays kept their values"),
        (False, Restart(0, 0, 0, False), "Restarted the context. There were no arrays to keep."),
        (False, Restart(0, 0, 0, True), "random state does not survive a restart"),
        (False, Restart(0, 0, 0, True, cuda_lost=True), "This kernel cannot use CUDA again."),
    ],
)
def test_a_restart_says_what_it_kept_and_lost(dry_run, restart, words):
    assert words in shown(reset(gpu_reset(restart=restart), dry_run=dry_run))[-1]


def test_pinned_memory_leads_only_where_no_gpu_memory_came_back():
    assert shown(reset(gpu_reset(), pinned_freed_bytes=MIB))[0] == "%gpureset gave back 1 MiB of pinned host RAM"
    assert shown(reset(gpu_reset(*STEPS), pinned_freed_bytes=MIB))[-1] == "Also gave back 1 MiB of pinned host RAM."


def test_without_a_gpu_deleted_names_are_still_told():
    assert shown(reset(no_gpu_reason="no driver", deleted_names=("a",))) == ["No GPU figures: no driver.", "Deleted a."]


def test_an_unknown_row_makes_the_rest_unknown():
    held = [variable(f"v{size}", size) for size in range(1, 7)]
    lines = shown(reset(gpu_reset(held=(*held, outside(None)))))
    assert lines[-1] == "unknown 2 more %gpumem lists them"
