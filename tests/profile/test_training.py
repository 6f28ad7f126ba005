"""--peak and the out-of-memory note on real training code, on the GPU and on an imitation of PyTorch's allocator."""

import re
from importlib.util import find_spec

import pytest

from tests.profile.test_peak import roles
from tests.support.kernels import MIB

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="no PyTorch")

MODEL = """
    from torch import nn
    from torch.utils.checkpoint import checkpoint
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(128), nn.Linear(128, 128)
            self.mlp = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
        def forward(self, x):
            x = x + self.mix(self.norm(x))
            return x + self.mlp(x)
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(128, 2048)
            self.saves_memory, self.seen = False, []
        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=False) if self.saves_memory else layer(x)
            return self.head(x)
    torch.manual_seed(0)
    net = Net().to(DEVICE)
    opt = torch.optim.AdamW(net.parameters(), foreach=True)
    def step(bs, model=net):
        loss = model(torch.ones(bs, 128, device=DEVICE)).log_softmax(1).mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
"""


@pytest.fixture
def kernel(training_kernel):
    return training_kernel


def peak(kernel, code):
    report = kernel.measure(code, "--peak")
    assert (report["peak_live_bytes"], report["peak_live_method"]) == (report["breakdown"]["size_bytes"], "exact")
    moments = zip(*(series["sizes_bytes"] for series in report["breakdown"]["timeline"]), strict=True)
    assert max(map(sum, moments)) == report["peak_live_bytes"]
    return report["breakdown"]


def modules(breakdown):
    return {share["name"]: (share["size_bytes"] / MIB, share["count"]) for share in breakdown["modules"]}


def test_the_roles_agree_with_memtracker(kernel):
    # On a GPU, summing up the bias's gradient takes a buffer inside one operation, where MemTracker cannot see it.
    kernel.run(MODEL + "    net.head.bias = None; step(1)")
    breakdown = peak(kernel, "for _ in range(3): step(2048)")
    assert breakdown["size_bytes"] == pytest.approx(kernel.value("cuda.max_memory_allocated()"), rel=0.01)
    assert (breakdown["phase"], breakdown["steps"], breakdown["growth"]) == ("backward", 3, [])
    assert modules(breakdown)["net.layers.*.mlp"] == (pytest.approx(33, abs=1), 4)
    assert "loss.backward()" in [line["source"] for line in breakdown["lines"]]
    assert "checkpoint each" in kernel.shown
    kernel.run("""
        from torch.distributed._tools.mem_tracker import MemTracker
        tracker = MemTracker()
        tracker.track_external(net, opt)
        with tracker: step(2048)
        theirs = max(tracker.get_tracker_snapshot('peak').values(), key=lambda sizes: sizes['Total'])
    """)
    theirs = kernel.value("{getattr(kind, 'name', kind): size / 2**20 for kind, size in theirs.items()}")
    names = {"weights": "PARAM", "optimiser state": "OPT", "activations": "ACT", "temporaries": "TEMP"}
    assert {name: roles(breakdown)[name] for name in names} == pytest.approx(
        {name: theirs[kind] for name, kind in names.items()}, rel=0.05
    )


def test_each_kind_of_peak_gets_its_own_advice(kernel):
    kernel.run(MODEL)
    breakdown = peak(kernel, "net.saves_memory = True; step(2048); net.saves_memory = False")
    assert "net.layers.*.mlp" not in modules(breakdown)
    assert "checkpointing" not in kernel.shown

    kernel.run("wide = nn.Linear(2048, 4096, bias=False, device=DEVICE)")
    breakdown = peak(
        kernel,
        """
        adam = torch.optim.Adam(wide.parameters(), foreach=True)
        for _ in range(2): wide(torch.ones(2048, device=DEVICE)).sum().backward(); adam.step(); adam.zero_grad()
        """,
    )
    found = roles(breakdown)
    assert (breakdown["phase"], found["gradients"], round(found["temporaries"])) == ("optimiser", 32, 32)
    assert "adam (64 MiB)" in kernel.shown
    assert "Adam's step takes 32 MiB more" in kernel.shown

    kernel.run("del adam, wide")
    peak(kernel, "out = net(torch.ones(4096, 128, device=DEVICE))")
    assert "torch.no_grad()" in kernel.shown
    assert "grows" not in kernel.shown

    kernel.run("del out\ndef evaluate(): return sum(net(torch.ones(512, 128, device=DEVICE)).mean() for _ in range(8))")
    assert peak(kernel, "step(512); evaluate().item(); step(512)")["step"] is None
    assert "kept for a backward pass, and none follows" in kernel.shown
    assert "checkpointing" not in kernel.shown


def test_growth_is_named_and_a_buffer_of_the_latest_few_is_not_growth(kernel):
    kernel.run(MODEL)
    loop = "for _ in range(8): step(4); {}.append(torch.empty(2**20, device=DEVICE))"
    (growth,) = peak(kernel, loop.format("net.seen"))["growth"]
    assert (growth["holder"], growth["bytes_per_step"]) == ("net.seen", 4 * MIB)
    assert "grows 4 MiB per step, in net.seen; full near step" in kernel.shown
    (growth,) = peak(kernel, f"def train(kept):\n    {loop.format('kept')}\ntrain([])")["growth"]
    assert (growth["holder"], growth["place"], growth["bytes_per_step"]) == ("", "line 3 in train()", 4 * MIB)
    kernel.run("losses = []")
    loop_of_one_line = (
        "for _ in range(6): losses.append(net.head(torch.ones(512, 128, device=DEVICE)).softmax(1).sum())"
    )
    (growth,) = peak(kernel, loop_of_one_line)["growth"]
    assert growth["bytes_per_step"] == pytest.approx(4.25 * MIB, rel=0.01)
    assert peak(kernel, f"import collections; few = collections.deque(maxlen=3)\n{loop.format('few')}")["growth"] == []


def test_it_changes_no_result_and_compiles_nothing_again(kernel):
    weights = "[float(weight.detach().double().sum()) for weight in net.parameters()]"
    kernel.run(MODEL + "    for _ in range(2): step(64)")
    plain = kernel.value(weights)
    kernel.run(MODEL)
    peak(kernel, "for _ in range(2): step(64)")
    assert kernel.value(weights) == plain
    kernel.run("fast = torch.compile(net, backend='aot_eager', fullgraph=True); step(2048, fast)")
    kernel.run("torch._dynamo.config.error_on_recompile = True")
    breakdown = peak(kernel, "step(2048, fast)")
    # For each row, each of the four blocks keeps three arrays of 128 floats and two of 512.
    kept_mib = 2048 * 4 * (3 * 128 + 2 * 512) * 4 / MIB
    assert (breakdown["phase"], roles(breakdown)["activations"] >= kept_mib) == ("backward", True), kernel.shown
    assert "inside torch.compile cannot be told apart" in kernel.shown
    peak(kernel, "fast(torch.ones(2048, 128, device=DEVICE));")
    assert "no backward pass used" not in kernel.shown


@pytest.mark.parametrize("can_skip_entries", [True, False])
def test_a_history_that_wraps_around_and_one_that_is_the_users(kernel, can_skip_entries):
    if not can_skip_entries:
        kernel.run("record = cuda.memory._record_memory_history")
        kernel.run("cuda.memory._record_memory_history = lambda *arguments: record(*arguments)")
    kernel.run("""
        import threading
        from gpumagic._libraries.torch.history import AllocatorHistory
        from gpumagic._libraries.torch.history import HistoryTracer
        from gpumagic._setup.runtime import this_runtime
        AllocatorHistory.usual_events, x = 2000, torch.empty(1, device=DEVICE)
        has_room, is_filling = threading.Event(), HistoryTracer.is_filling
        HistoryTracer.is_filling = lambda tracer: is_filling(tracer) or has_room.set()
        def wait_for_room():
            for _ in range(2):  # the first answer may be from before the last allocations
                has_room.clear()
                assert has_room.wait(20)
    """)
    # The sampler holds this lock for as long as a busy driver takes to answer.
    code = """
        with this_runtime().exclusive:
            for number in range(4000):
                torch.empty(2**24 if number == 2345 else 1 + number % 3 * 999, device=DEVICE)
                if number % 250 == 0:
                    wait_for_room()
    """
    assert roles(peak(kernel, code))["temporaries"] == 64
    kernel.run("cuda.memory._record_memory_history('all', None, 'python', 100)")
    assert kernel.measure("torch.empty(2**20, device=DEVICE);", "--peak")["breakdown"] is None
    assert "while you are not recording its memory history" in kernel.shown
    actions = kernel.value("[entry['action'] for entry in cuda.memory._snapshot()['device_traces'][0]]")
    assert {"alloc", "free_requested", "free_completed"} <= set(actions)


def test_beside_threads_that_train_and_load(kernel):
    kernel.run(
        MODEL
        + "    from tests.support.training import Training\n    torch.set_num_threads(1); other = Training(DEVICE)"
    )
    for _ in range(3):
        kernel.run("%%gpumem --peak -o report\nstep(512)")
        assert roles(kernel.value("report.to_dict()")["gpus"][0]["breakdown"])["activations"] > 10
    assert kernel.value("[other.stop(), other.steps > 3]") == [[], True]


def test_the_note_splits_the_failed_call(kernel):
    kernel.run(
        MODEL
        + """
    def fail(*_):
        raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of'
            ' 79 GiB. 50.00 MiB allowed; Of the allocated memory 44.00 MiB is allocated by PyTorch, and 4.00 MiB is'
            ' reserved by PyTorch but unallocated.')
    class Failing(nn.Module):
        def forward(self, hidden): fail()
    net.layers[3].mlp[1] = Failing()"""
    )
    note = kernel.attempt("step(2048)").text.partition("Out of memory on")[2]
    assert "PyTorch asked for 20 MiB in net.layers.3.mlp.1" in note
    assert "MiB  activations " in note
    assert re.search(r"in forward +torch float32 \(2048, 512\)", note), note
    assert "has 50 MiB under the limit" in note
    assert "The activations do not fit" in note
    kernel.run("%gpureset\nlosses = [net.layers[0](torch.ones(2048, 128, device=DEVICE)).mean() for _ in range(9)]")
    note = kernel.attempt("try: step(8)\nexcept Exception as error: raise ValueError from error").text
    assert "in net.layers.3.mlp.1" in note
    assert re.search(r"losses keeps [\d.]+ MiB of autograd graphs.\n.*\.item", note), note


GPT2 = """
    import transformers as T
    config = T.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=4000, bos_token_id=0, eos_token_id=0)
    model = T.GPT2LMHeadModel(config).to(DEVICE)
"""


@pytest.mark.all_packages
@pytest.mark.skipif(not (find_spec("transformers") and find_spec("peft")), reason="no transformers or peft")
def test_a_trainer_with_lora_and_generation(kernel):
    kernel.run(
        GPT2
        + """
    import peft
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=['c_attn'], fan_in_fan_out=True))
    rows = [{'input_ids': torch.arange(128), 'labels': torch.arange(128)}] * 16
    settings = T.TrainingArguments('out', num_train_epochs=1, report_to=[], disable_tqdm=True, save_strategy='no')
    trainer = T.Trainer(model=model, args=settings, train_dataset=rows)"""
    )
    breakdown = peak(kernel, "trainer.train();")
    assert (breakdown["steps"], breakdown["lines"][0]["source"]) == (2, "trainer.train();")
    assert any("cross_entropy" in line["source"] for line in breakdown["lines"][0]["library_lines"])
    assert modules(breakdown)["model.base_model.model.transformer.h.*.mlp"][1] == 2
    breakdown = peak(kernel, "model.eval().generate(torch.ones(8, 99, dtype=int, device=DEVICE), max_new_tokens=5);")
    assert (breakdown["phase"], breakdown["steps"], breakdown["growth"]) == ("forward", 0, [])


@pytest.mark.all_packages
@pytest.mark.skipif(not find_spec("lightning"), reason="no Lightning")
def test_lightning_runs_the_step_inside_the_optimiser(kernel):
    kernel.run(
        MODEL
        + """
    import lightning
    class Task(lightning.LightningModule):
        def __init__(self): super().__init__(); self.net = net
        def training_step(self, x):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == 'cuda'):
                return self.net(x).log_softmax(1).mean()
        def configure_optimizers(self): return opt
    trainer = lightning.Trainer(max_epochs=1, barebones=True, accelerator=DEVICE)
    batches = torch.utils.data.DataLoader(torch.ones(3 * 2048, 128), batch_size=2048)"""
    )
    breakdown = peak(kernel, "trainer.fit(Task(), batches)")
    assert (breakdown["phase"], breakdown["steps"]) == ("backward", 3)
    assert roles(breakdown)["optimiser state"] == pytest.approx(2 * roles(breakdown)["weights"], rel=0.05)
    assert any(name.endswith("net.layers.*.mlp") for name in modules(breakdown))


@pytest.mark.parametrize("flag", ["--peak", "--lines"])
def test_deep_stacks_make_the_history_shorter(kernel, flag):
    kernel.run("""
        import gpumagic._libraries.torch.history, threading
        from gpumagic._libraries.torch.history import HistoryTracer
        gpumagic._libraries.torch.history.MOST_FRAMES, lengths = 400_000, []
        has_room, is_filling, snapshot = threading.Event(), HistoryTracer.is_filling, cuda.memory._snapshot
        HistoryTracer.is_filling = lambda tracer: is_filling(tracer) or has_room.set()
        def noting_length():
            taken = snapshot()
            lengths.append(len(taken["device_traces"][0]))
            return taken
        cuda.memory._snapshot, x = noting_length, torch.empty(1, device=DEVICE)
        def deep(levels):
            if levels:
                return deep(levels - 1)
            for number in range(5000):
                torch.empty(2**24 if number == 4321 else 1 + number % 7 * 999, device=DEVICE)
                if number % 100 == 0:
                    has_room.clear()
                    assert has_room.wait(20)
    """)
    report = kernel.measure("deep(200)", flag)
    assert (report["peak_live_bytes"] // MIB, "could not follow" in kernel.shown, "missed" in kernel.shown) == (
        64,
        False,
        False,
    )
    assert report["breakdown"] or report["lines"]
    # There are 10,000 events, and 400,000 frames are those of two thousand.
    assert kernel.value("max(lengths)") < 5000


@pytest.mark.gpu
def test_checkpointing_that_stops_amid_an_operation(torch_kernel):
    torch_kernel.run("""
        from torch.utils.checkpoint import checkpoint
        weight = torch.ones(2**20, device="cuda", requires_grad=True)
        def block(x): return x + torch.nn.functional.dropout(x * x, 0.1)
    """)
    for flags in ("--peak", "--lines", "--budget 1GiB"):
        torch_kernel.measure("checkpoint(block, weight, use_reentrant=False).sum().backward()", flags)
    assert torch_kernel.value("torch.utils.checkpoint._enable_checkpoint_early_stop in (None, True)")
