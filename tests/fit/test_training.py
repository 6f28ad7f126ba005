"""--fit on real training code, on the GPU and on an imitation of PyTorch's allocator."""

from importlib.util import find_spec
from textwrap import dedent

import pytest

from tests.profile.test_training import GPT2, MODEL
from tests.support.kernels import MIB

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="no PyTorch")


@pytest.fixture
def kernel(training_kernel):
    return training_kernel


LIMIT = """
    def limit(mib):
        total = 4096 * 2**20 if DEVICE == 'cpu' else torch.cuda.mem_get_info()[1]
        cuda.set_per_process_memory_fraction((mib * 2**20 + (DEVICE != 'cpu') * 2**27) / total)
"""
TRAINING = """
    import random, numpy
    from torch import nn
    def begin():
        global net, opt, schedule, scaler, average, generator, losses, total
        torch.manual_seed(0); random.seed(0); numpy.random.seed(0)
        net = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.LazyLinear(8)).to(DEVICE)
        opt = torch.optim.AdamW(net.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 1e-2, total_steps=12)
        scaler = torch.amp.GradScaler(DEVICE, growth_interval=2)
        average, total = torch.zeros(512, device=DEVICE), torch.zeros((), device=DEVICE)
        generator, losses = torch.Generator(DEVICE).manual_seed(1), []
    def step(bs):
        global total
        opt.zero_grad()
        batch = torch.randn(bs, 64, device=DEVICE, generator=generator) * random.random() * numpy.random.rand()
        loss = net(batch).square().mean()
        scaler.scale(loss).backward(); scaler.step(opt); scaler.update(); schedule.step()
        average.lerp_(net[0].bias.detach(), 0.1); losses.append(loss.item()); total += loss.detach()
    def train(steps):
        for _ in range(steps): step(16)
    def outcome():
        gradients = [weight.grad.tolist() for weight in net[3].parameters() if weight.grad is not None]
        train(4)
        sums = [tensor.double().sum().item() for tensor in (average, total, *net.state_dict().values())]
        return [gradients, losses, scaler.get_scale(), schedule.get_last_lr(), sums]
    bs = 16
"""


@pytest.mark.parametrize("steps_before", [0, 3])
def test_training_goes_on_as_if_it_had_never_run(kernel, steps_before):
    kernel.run(f"{TRAINING}{LIMIT}\n    begin(); train({steps_before}); expected = outcome(); limit(8)")
    changes = "net[0].half().float(); net[1].requires_grad_(False).eval(); total = total * net[0].bias.sum()"
    for ending in (changes, "if bs > 99: raise KeyboardInterrupt"):
        kernel.run(f"begin(); train({steps_before})")
        shown = kernel.attempt(f"%%gpumem --fit bs --step 16 --max 4096 -o fit\nstep(bs)\n{ending}").text
        assert "could not" not in shown, shown
        assert kernel.value("fit.runs") > 1, shown
        assert kernel.value("outcome() == expected"), ending


def test_the_answer_runs_and_a_larger_value_does_not(kernel):
    kernel.run(f"{MODEL}{LIMIT}\n    bs = 2**11; limit(40); fraction = cuda.get_per_process_memory_fraction()")
    assert "out of memory" in kernel.run("%%gpumem --fit bs -o fit\nstep(bs)").text
    assert kernel.value("[len(opt.state), cuda.get_per_process_memory_fraction() / fraction]") == [0, pytest.approx(1)]
    kernel.run("for _ in range(5): step(fit.value)")
    assert kernel.attempt("for _ in range(5): step(int(fit.value / 0.85))").error == "OutOfMemoryError"


def test_gradients_that_the_cell_frees_take_no_room(kernel):
    kernel.run("""
        weight, bs = torch.ones(2**20, device=DEVICE, requires_grad=True), 1
        flat = torch.full([8], 3.0, device=DEVICE)
        other = torch.ones(4, device=DEVICE, requires_grad=True); other.grad = flat[4:]
        (weight * 2).sum().backward()
    """)
    in_use = "cuda.memory_stats_as_nested_dict(0)['allocated_bytes']['all']['current'] >> 20"
    cell = f"weight.grad = other.grad = None; flat.zero_(); print('in use', {in_use})"
    assert kernel.run(f"%%gpumem --fit bs --max 2\n{cell}").text.count("in use 4\n") == 6
    state = "[weight.grad.mean().item(), other.grad.tolist(), other.grad.data_ptr() - flat.data_ptr()]"
    assert kernel.value(state) == [2, [3] * 4, 16]


def test_hooks_views_sparse_state_and_a_waiting_graph(kernel):
    kernel.run("""
        table, bs = torch.nn.Embedding(50, 4, sparse=True).to(DEVICE), 2
        opt = torch.optim.SGD(table.parameters(), 0.1, momentum=0.9)
        def step(bs):
            opt.zero_grad(); loss = table(torch.arange(bs, device=DEVICE)).square().sum(); loss.backward(); opt.step()
            return loss
        step(bs)
        scale = torch.ones(3, device=DEVICE, requires_grad=True); waiting = (scale * scale).sum()
        row = torch.zeros(2, 3, device=DEVICE)[0]
        def state():
            sparse = [opt.state[table.weight]['momentum_buffer'], table.weight.grad]
            return [row.tolist(), row.requires_grad, *(tensor.to_dense().tolist() for tensor in sparse)]
        before = state()
    """)
    cell = "scale.register_hook(lambda gradient: 0 * gradient); row[0] = step(bs)\nwith torch.no_grad(): scale += 1"
    kernel.run(f"%%gpumem --fit bs --max 4\n{cell}")
    kernel.run("waiting.backward()")
    assert kernel.value("[state() == before, scale.grad.tolist()]") == [True, [2, 2, 2]]


def test_modes_and_the_attributes_of_tensors(kernel):
    kernel.run("""
        script, bs = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())).to(DEVICE), 2
        frozen = torch.jit.freeze(torch.jit.script(torch.nn.Linear(4, 4).eval()))
        weight = torch.ones(4, device=DEVICE); weight.uses = 0
    """)
    cell = """
        torch.set_grad_enabled(False); script.eval(); weight.uses += 1; weight.new = 1
        script(torch.ones(bs, 4, device=DEVICE));
    """
    assert "bs = 4 fits" in kernel.run(f"%%gpumem --fit bs --max 4{dedent(cell)}").text
    state = "[torch.is_grad_enabled(), [module.training for module in script.modules()], vars(weight)]"
    assert kernel.value(state) == [True, [True] * 3, {"uses": 0}]


def test_compiled_code_works_in_every_trial_and_afterwards(kernel):
    kernel.run("""
        double, bs = torch.compile(lambda x: x * 2, backend='eager'), 2
        def step(bs): return double(torch.ones(bs, device=DEVICE)).sum().item()
        step(bs)
    """)
    kernel.run("%%gpumem --fit bs --max 64 -o fit\nstep(bs)")
    assert kernel.value("[fit.value, step(2), step(33)]") == [64, 4, 66]


def test_an_optimiser_that_seldom_steps_gets_its_turn(kernel):
    kernel.run("""
        critic, generator = (torch.optim.SGD([torch.ones(1, device=DEVICE, requires_grad=True)]) for _ in 'ab')
        bs = 1
    """)
    cell = "for number in range(1, 10**6):\n    critic.step()\n    if number % 4 == 0: generator.step(); print(number)"
    assert [line for line in kernel.run(f"%%gpumem --fit bs --max 1\n{cell}").text.split("\n") if line.isdigit()] == [
        "4",
        "8",
    ]


def test_a_loop_ends_after_three_steps(kernel):
    kernel.run(MODEL + "    bs = 4")
    cell = "for number in range(10**6):\n    try: print('step', number); step(bs)\n    except Exception: pass"
    shown = kernel.run(f"%%gpumem --fit bs --budget 30MiB --max 8 -o fit\n{cell}").text
    assert ("step 2" in shown, "step 3" in shown, "ended after three optimiser steps" in shown) == (True, False, True)
    kernel.run("for _ in range(4): step(4)")


def test_data_that_runs_out_bounds_the_value_also_in_torchscript(kernel):
    kernel.run("""
        data, bs = torch.randn(2000, 64, device=DEVICE), 512
        positions = torch.jit.script(torch.nn.Embedding(700, 64).to(DEVICE))
    """)
    for cell, most in (
        ("data[torch.arange(bs, device=DEVICE)]", 2000),
        ("positions(torch.arange(bs).to(DEVICE))", 700),
    ):
        shown = kernel.run(f"%%gpumem --fit bs --step 100 --max 4000 -o fit\n{cell}.sum().item()").text
        assert kernel.value("fit.value") == most, shown
    kernel.run("torch.jit.script(torch.nn.Embedding(3, 3).to(DEVICE))(torch.tensor([2], device=DEVICE)).sum().item()")


@pytest.mark.gpu
def test_after_an_assertion_on_the_gpu_the_weights_can_be_saved(torch_kernel):
    torch_kernel.run("net, bs = torch.nn.Linear(8, 8).cuda(), 2; expected = net.weight.tolist()")
    cell = "net.weight.data += 1; mib(bs); torch._assert_async(torch.tensor(bs < 10, device='cuda'))"
    assert "CUDA failed for good" in torch_kernel.attempt(f"%%gpumem --fit bs\n{cell}").text
    torch_kernel.run("import io; torch.save(net.state_dict(), io.BytesIO())")
    assert torch_kernel.value("net.weight.tolist() == expected")


@pytest.mark.gpu
def test_the_seed_holds_if_a_trial_starts_cuda(torch_kernel):
    torch_kernel.run("torch.manual_seed(3); bs = 1; assert not torch.cuda.is_initialized()")
    torch_kernel.run("%%gpumem --fit bs --max 2\ntorch.manual_seed(4); torch.rand(bs * MIB, device='cuda');")
    torch_kernel.run("first = torch.rand(4, device='cuda').tolist(); torch.manual_seed(3);")
    assert torch_kernel.value("torch.rand(4, device='cuda').tolist() == first")


def test_where_the_optimisers_step_hides_the_activations(kernel):
    kernel.run("""
        from torch import nn
        layers = [layer for _ in range(8) for layer in (nn.Linear(512, 512), *(nn.Tanh() for _ in range(12)))]
        net, bs = nn.Sequential(*layers).to(DEVICE), 4
        opt = torch.optim.AdamW(net.parameters(), foreach=True)
        def step(bs):
            out = net(torch.ones(bs, 512, device=DEVICE))
            out.mean().backward()
            opt.step()
            opt.zero_grad()
            return out.detach()
        step(4);
    """)
    budget = kernel.measure("step(4)")["peak_live_bytes"] + 2 * MIB
    shown = kernel.run(f"%%gpumem --fit bs --budget {budget}B -o fit\nout = step(bs)").text
    assert kernel.measure("out = step(fit.value); out = step(fit.value)")["peak_live_bytes"] <= budget, shown
    assert kernel.measure("out = step(int(fit.value * 1.15))")["peak_live_bytes"] > budget, shown


@pytest.mark.all_packages
@pytest.mark.skipif(not find_spec("transformers"), reason="no transformers")
def test_a_trainer_goes_on_as_if_it_had_never_run(kernel, tmp_path):
    kernel.run(f"""{GPT2}{LIMIT}
    import copy
    rows = [dict.fromkeys(['input_ids', 'labels'], tokens) for tokens in torch.randint(4000, (512, 32))]
    def trainer_of(model, bs=8):
        quiet = dict(report_to=[], disable_tqdm=True, save_strategy='no')
        settings = T.TrainingArguments({str(tmp_path)!r}, max_steps=6, per_device_train_batch_size=bs, **quiet)
        return T.Trainer(model=model, args=settings, train_dataset=rows)
    expected = trainer_of(copy.deepcopy(model)).train().training_loss
    trainer, bs = trainer_of(model), 8; limit(80)""")
    shown = kernel.run("%%gpumem --fit bs -o fit\ntrainer_of(model, bs).train()").text
    assert ("ended after three optimiser steps" in shown, kernel.value("fit.verdict")) == (True, "found"), shown
    kernel.run("%%gpumem --fit trainer.args.per_device_train_batch_size --max 9\ntrainer.train()")
    kernel.run("loss = trainer.train().training_loss")
    assert kernel.value("loss") == pytest.approx(kernel.value("expected"), rel=1e-5)


@pytest.mark.all_packages
@pytest.mark.skipif(not find_spec("lightning"), reason="no Lightning")
def test_lightning_goes_on_as_if_it_had_never_run(kernel):
    kernel.run(f"""{MODEL}{LIMIT}
    import copy, lightning
    class Task(lightning.LightningModule):
        def __init__(self): super().__init__(); self.net, self.batch_size = copy.deepcopy(net).cpu(), 8
        def training_step(self, x): return self.net(x).log_softmax(1).square().mean()
        def train_dataloader(self): return torch.utils.data.DataLoader(data, self.batch_size, shuffle=True)
        def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
    data = torch.randn(2**14, 128); del opt
    def begin():
        torch.manual_seed(0)
        return lightning.Trainer(max_steps=6, barebones=True, accelerator=DEVICE), Task()
    trainer, task = begin(); trainer.fit(task); expected = task.net.head.bias.tolist()
    trainer, task = begin(); limit(90)""")
    shown = kernel.run("%%gpumem --fit task.batch_size -o fit\ntrainer.fit(task)").text
    assert ("ended after three optimiser steps" in shown, kernel.value("fit.verdict")) == (True, "found"), shown
    kernel.run("trainer.fit(task)")
    assert kernel.value("task.net.head.bias.tolist()") == pytest.approx(kernel.value("expected"), abs=1e-6)
