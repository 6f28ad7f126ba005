"""The views of `%gpumem why` and of the note after an out-of-memory error."""

import pytest

from gpumagic._records.diagnosis import Need, Remedy
from gpumagic._records.explanations import Chain, Condition, Explanation, FailedCall, HolderPart, Local, OutOfMemory
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.messages import Code, Message
from gpumagic._render.remedies import remedy_sections
from tests.support.records import MEMORY, MIB, ledger, outside, shown, variable

MODEL = Chain("model", Kind.VARIABLE, "model.w", 8 * MIB)
OPTIMISER = Chain("opt", Kind.VARIABLE, "opt.params[0]", 6 * MIB)
MODULE = Chain("lib.kept", Kind.MODULE, "lib.kept[0]", 6 * MIB)
ALONE = Condition(2 * MIB, ("model",))


def test_why_shows_a_holders_parts_its_other_holders_and_what_frees_it():
    weights = HolderPart("model.w[*]", Role.WEIGHTS, 6 * MIB, 3, "float32 (8,)")
    parts = (weights, HolderPart("model.mean", Role.BUFFERS, MIB, 1, ""), HolderPart("", Role.NONE, MIB, 4, ""))
    conditions = (Condition(6 * MIB, ("model", "opt")), ALONE)
    assert Explanation("model", 8 * MIB, (MODEL, OPTIMISER), conditions, parts=parts, top=1).to_text().splitlines() == [
        "model · 8 MiB",
        "  6 MiB  model.w[*]  trainable weights, 3 × float32 (8,)",
        "  2 MiB  the rest    5 arrays",
        "Kept also by",
        "  6 MiB  opt.params[0]",
        "6 MiB is freed only if both model and opt go.",
        "2 MiB is freed when model goes.",
        "%gpureset model opt frees all of it.",
    ]


def test_a_reset_is_not_promised_to_free_what_a_module_keeps():
    conditions = (Condition(6 * MIB, ("model", "opt", "lib.kept")), ALONE)
    assert shown(Explanation("model", 8 * MIB, (MODEL, OPTIMISER, MODULE), conditions, top=1)) == [
        "model · 8 MiB, kept by",
        "8 MiB model.w",
        "2 more --top 3 lists all",
        "6 MiB is freed only if all of model, opt and lib.kept go.",
        "2 MiB is freed when model goes.",
        "%gpureset model frees 2 MiB.",
    ]


def test_an_incomplete_search_promises_nothing():
    notes = (Message("The search stopped.", Code.SEARCH_INCOMPLETE),)
    assert shown(Explanation("x", 0)) == ["x · holds no GPU memory"]
    assert shown(Explanation("x", 0, notes=notes)) == ["x · no GPU memory found", "The search stopped."]
    assert shown(Explanation("model", 2 * MIB, (MODEL,), (ALONE,), notes))[-1] == "The search stopped."


def test_the_note_leads_with_the_verdict_and_then_ranks_what_was_alive():
    rows = [variable("a", 64), variable("b", 8), variable("tiny", 1), outside(100)]
    locals_ = (Local("x in f", 16 * MIB, "uint8 (4,)", 3), Local("args in call", 4 * MIB, "uint8 (4,)", 1))
    remedies = (
        Remedy("no_grad", Message("`no_grad`: same results"), "", 90 * MIB, False, True, is_advised=True),
        Remedy("chunked_loss", Message("in chunks: slower"), "a = 1", None, False, is_advised=True, shows_code=True),
        Remedy("offload", Message("not shown"), "", MIB, False),
    )
    note = OutOfMemory(
        "PyTorch",
        700 * MIB,
        ledger(*rows, memory=MEMORY),
        52 * MIB,
        (Message("Too big."),),
        FailedCall(52 * MIB, 32 * MIB, locals_, "net.fc", "loss in f"),
        Need(825 * MIB + 1000, 600 * MIB, limit="set_limit"),
        remedies,
    )
    assert shown(note) == [
        "Out of memory on GPU 0 · it needs about 825 MiB, and has 600 MiB under the limit from set_limit",
        "Too big.",
        "fits in about 90 MiB no_grad: same results",
        "no estimate in chunks: slower",
        "To paste, for chunked loss:",
        "a = 1",
        "",
        "PyTorch asked for 700 MiB in net.fc · in use then:",
        "64 MiB a",
        "32 MiB activations saved for backward, most through loss in f",
        "16 MiB x in f uint8 (4,) and 2 more",
        "8 MiB b",
        "4 MiB other locals of the failed call",
        "The traceback holds 52 MiB until you run the same cell again, or %gpureset.",
    ]


@pytest.mark.parametrize(
    ("need", "words"),
    [
        (Need(MIB, None, is_lower_bound=True), "at least 1 MiB"),
        (Need(90 * MIB, 100 * MIB, gap_bytes=30 * MIB), "about 90 MiB, and has 100 MiB, less 30 MiB in gaps"),
        (Need(190 * MIB, 100 * MIB, gap_bytes=30 * MIB), "about 190 MiB, and has 100 MiB"),
    ],
)
def test_the_verdict_has_only_the_figures_that_are_known_and_matter(need, words):
    note = OutOfMemory("CuPy", None, ledger(outside(None), memory=MEMORY), 0, (), need=need)
    assert shown(note) == [f"Out of memory on GPU 0 · it needs {words}"]


def test_the_note_without_a_context():
    assert shown(OutOfMemory("CuPy", None, None, 0, (Message("No room."),))) == ["Out of GPU memory", "No room."]


def test_the_conditions_that_are_not_listed_are_summed():
    conditions = tuple(Condition(size * MIB, (f"v{size}",)) for size in range(7, 0, -1))
    assert "The other 3 MiB is kept by other sets of these holders." in shown(
        Explanation("x", 28 * MIB, (), conditions)
    )


def test_a_remedy_for_work_that_has_fitted_is_not_called_a_need():
    remedy = Remedy("offload", Message("offload it"), "", 90 * MIB, changes_results=False, is_advised=True)
    (section,) = remedy_sections([remedy], None)
    assert section.grid.rows == [("down to about 90 MiB", "offload it")]
