"""The rules, on hand-made facts."""

from dataclasses import replace

import pytest

from gpumagic._diagnosis.diagnose import conclude
from gpumagic._records.facts import (
    Allocation,
    ArrayInfo,
    Blocks,
    Facts,
    Framework,
    Loop,
    Model,
    Optimiser,
    Request,
    Use,
)
from gpumagic._records.kinds import PeakRole

MIB = 2**20
LAYERS = 10
END = 2 * LAYERS + 2
NET = Model("net", "float32", 100 * MIB, 100 * MIB, blocks=Blocks((".layers",), "Block", LAYERS, is_uniform=True))
ADAM = Optimiser("opt", "AdamW", 100 * MIB, 200 * MIB, can_fuse=True)
TRAINING = Loop(batch_size=32, has_backward=True, builds_graph=True)


def lasting(mib, role=PeakRole.VARIABLES, use=Use.NONE, holder="", **fields):
    return Allocation(0, END, mib * MIB, role, use, holder, **fields)


def passing(time, mib, use=Use.NONE, **fields):
    return Allocation(time, time, mib * MIB, PeakRole.TEMPORARIES, use, is_new=True, **fields)


def activations(mib, **fields):
    fields = {"is_new": True, "is_for_backward": True, "autocast_share": 0.5} | fields
    size = mib * MIB // LAYERS
    return [
        Allocation(layer, END - 1 - layer, size, PeakRole.ACTIVATIONS, layer=layer, end_without_graph=layer, **fields)
        for layer in range(1, LAYERS + 1)
    ]


def step(*more, room=1000, **fields):
    """Gives the facts of a failed training step with 400 MiB of weights, gradients and state."""
    fixed = [
        lasting(100, PeakRole.WEIGHTS, holder="net"),
        lasting(100, PeakRole.GRADIENTS),
        lasting(200, PeakRole.OPTIMISER_STATE, holder="opt"),
    ]
    fields = {"model": NET, "optimiser": ADAM, "loop": TRAINING, "request": Request(20 * MIB)} | fields
    return Facts("PyTorch", [*fixed, *more], room * MIB, **fields)


def arrays(*allocations, room=1000, **fields):
    fields = {"request": Request(20 * MIB), "is_complete": False} | fields
    return Facts("CuPy", allocations, room * MIB, **fields)


def advised(facts):
    return [remedy for remedy in conclude(facts).remedies if remedy.is_advised]


def kinds(facts):
    return {kind for remedy in conclude(facts).remedies for kind in remedy.kind.split("+")}


HEAVY = step(*activations(1000))
SQUARE = ArrayInfo("float32", (8, 4096, 4096), 4)
DOUBLES = ArrayInfo("float64", (8192, 8192), 8)
CACHE = ArrayInfo("float32", (1, 8, 131072, 64), 4)
FIRST_REMEDIES = {
    "checkpointing": HEAVY,
    "no_grad": step(*activations(1000, is_for_backward=False), loop=Loop(batch_size=32, builds_graph=True)),
    "fused_optimiser": step(passing(END, 100, Use.ALL_WEIGHTS), room=450),
    "offload": step(room=350),
    "attention": step(*activations(1000, use=Use.SCORES, array=SQUARE)),
    "chunked_loss": step(passing(LAYERS, 1000, Use.LOGITS), model=replace(NET, vocabulary=64000)),
    "kv_cache": step(lasting(900, PeakRole.KV_CACHE, array=CACHE, is_new=True), used_positions=32),
    "cudnn_benchmark": step(passing(1, 900, Use.CONVOLUTION), loop=replace(TRAINING, tries_convolutions=True)),
    "smaller_batch": step(*activations(1000), model=replace(NET, blocks=None)),
    "detach": step(lasting(700, PeakRole.ACTIVATIONS, Use.KEPT_GRAPH, "losses")),
    "second_copy": step(lasting(100, use=Use.SECOND_WEIGHTS, holder="checkpoint"), room=450),
    "fragmentation": step(*activations(500), request=Request(MIB, stuck_bytes=200 * MIB, would_fit=True)),
    "reset": arrays(lasting(600, use=Use.LEFTOVER, holder="Out[3]"), passing(0, 600)),
    "growth": arrays(lasting(990, use=Use.GROWING, holder="frames", is_new=True), passing(0, 20)),
    "narrower_type": arrays(passing(0, 512, array=DOUBLES), passing(0, 512, array=DOUBLES)),
    "pieces": arrays(passing(0, 4000), request=Request(4000 * MIB)),
}


@pytest.mark.parametrize("kind", FIRST_REMEDIES)
def test_the_first_remedy_mends_the_cause(kind):
    facts = FIRST_REMEDIES[kind]
    first = advised(facts)[0]
    assert first.kind == kind
    assert first.peak_bytes is None or first.peak_bytes <= facts.room_bytes


@pytest.mark.parametrize("facts", FIRST_REMEDIES.values(), ids=FIRST_REMEDIES)
def test_a_conclusion_is_short_and_can_be_followed_anywhere(facts):
    conclusion = conclude(facts)
    assert 1 <= len(conclusion.causes) <= 2
    assert len(advised(facts)) <= 3
    for message in [*conclusion.causes, *(remedy.text for remedy in conclusion.remedies)]:
        assert "`%" not in message.in_a_program
    for remedy in conclusion.remedies:
        compile(remedy.code, remedy.kind, "exec")


@pytest.mark.parametrize(
    ("kind", "facts"),
    [
        ("no_grad", HEAVY),
        ("attention", HEAVY),
        ("fused_optimiser", HEAVY),
        ("checkpointing", replace(HEAVY, loop=replace(TRAINING, is_recomputing=True))),
        ("smaller_batch", replace(HEAVY, loop=replace(TRAINING, batch_size=1))),
        ("mixed_precision", step(*activations(1000, array=ArrayInfo("bfloat16", (32, 64), 2)))),
        ("offload", replace(HEAVY, can_offload=False)),
        ("cudnn_benchmark", step(passing(1, 900, Use.CONVOLUTION))),
        ("chunked_loss", step(passing(LAYERS, 1000, Use.LOGITS))),
        # The request would have fitted, but the whole step does not.
        ("fragmentation", replace(HEAVY, request=Request(MIB, stuck_bytes=200 * MIB, would_fit=True))),
    ],
)
def test_advice_that_does_not_apply_is_not_given(kind, facts):
    assert kind not in kinds(facts)


@pytest.mark.parametrize(("library", "ending"), [("Numba", "with `.copy_to_host()`"), ("RMM", "to the host")])
def test_what_grows_goes_to_the_host_by_its_own_librarys_method(library, ending):
    remedy = advised(replace(FIRST_REMEDIES["growth"], library=library))[0]
    assert remedy.text.endswith(f"{ending}: same results")


@pytest.mark.parametrize(
    ("other", "start"),
    [
        (lasting(1, PeakRole.WORKSPACES, holder="CuPy FFT plans", array=DOUBLES), "make the inputs"),
        (lasting(1, use=Use.LEFTOVER, holder="Out[3]", array=DOUBLES), "make the inputs"),
        (lasting(1, holder="a in _fftn", array=DOUBLES, is_new=True), "make the inputs"),
        (lasting(1, holder="result", array=DOUBLES, is_new=True), "make result and"),
    ],
)
def test_only_a_variable_is_named_as_the_float64_input(other, start):
    def remedy(*more):
        facts = arrays(other, *more, passing(0, 512, array=DOUBLES), passing(0, 512, array=DOUBLES))
        return next(remedy.text for remedy in advised(facts) if remedy.kind == "narrower_type")

    assert remedy().startswith(start)
    assert remedy(lasting(1, holder="weights", array=DOUBLES)).startswith("make weights and")


def test_an_optimisers_state_makes_room_for_other_work():
    facts = step(passing(0, 700), model=None, optimiser=None, loop=Loop())
    assert advised(facts)[0].code == "import gpumagic; gpumagic.offload(opt)"


def test_only_a_complete_step_is_promised_to_fit():
    assert advised(HEAVY)[0].is_enough is True
    assert advised(replace(HEAVY, is_complete=False))[0].is_enough is None


def test_a_guess_chooses_the_remedy_but_is_in_no_figure():
    facts = step(*activations(700), *activations(2000, is_guess=True), model=replace(NET, blocks=None))
    assert conclude(facts).need.size_bytes == 1100 * MIB
    assert "a batch of 4 instead of 32" in advised(facts)[0].text


def test_two_remedies_go_together_where_one_is_not_enough():
    (cause,) = conclude(facts := step(passing(END, 100, Use.ALL_WEIGHTS), room=250)).causes
    assert cause.endswith("= 400 MiB before any batch. No batch size fits.")
    assert (advised(facts)[0].kind, advised(facts)[0].peak_bytes) == ("fused_optimiser+offload", 200 * MIB)


def test_a_remedy_that_falls_short_says_so():
    (first, *_) = advised(step(room=40))
    assert (first.is_enough, first.text.endswith("but not enough")) == (False, True)


def test_a_half_made_optimiser_is_named_and_mended():
    facts = step(room=350, optimiser=replace(ADAM, is_half_made=True))
    assert "opt was left half made" in conclude(facts).causes[-1]
    assert advised(facts)[0].code.startswith("opt.state.clear()")


@pytest.mark.parametrize(
    ("framework", "words"),
    [
        (Framework.TRAINER, "`per_device_train_batch_size=16, gradient_accumulation_steps=8`"),
        (Framework.LIGHTNING, "a batch of 16 instead of 32, with `Trainer(accumulate_grad_batches=8)`"),
    ],
)
def test_a_trainer_gets_its_own_arguments(framework, words):
    facts = replace(HEAVY, loop=replace(TRAINING, framework=framework, accumulation=4))
    assert any(remedy.text.startswith(words) for remedy in advised(facts))


def test_leaving_eval_mode_is_said_to_change_results():
    model = replace(NET, has_checkpointing=True, is_in_eval_mode=True)
    first = advised(replace(HEAVY, model=model))[0]
    assert (first.code, first.changes_results) == ("net.train()", True)


def test_work_that_fits_keeps_all_remedies_and_advises_those_that_matter():
    facts = replace(step(*activations(1000), passing(END, 10, Use.ALL_WEIGHTS)), request=None, room_bytes=None)
    assert "fused_optimiser" in kinds(facts)
    assert [remedy.kind for remedy in advised(facts)] == ["checkpointing", "smaller_batch", "mixed_precision"]
