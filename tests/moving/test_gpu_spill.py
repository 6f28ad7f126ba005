"""%gpuspill with PyTorch and CuPy on a real GPU."""

import json
import random
import re
import subprocess
import sys
import time

import psutil
import pytest

from tests.moving.test_spill import in_host_ram
from tests.support.kernels import MIB, kernel_environment

pytestmark = pytest.mark.gpu
ONE_LONG_BATCH = "[512] * 5 + [16384] + [512] * 5"


@pytest.fixture
def kernel(torch_kernel):
    torch_kernel.run("from tests.support.spilling import *")
    return torch_kernel


def test_one_long_batch_spills_with_the_same_results(kernel):
    kernel.run(f"want = train({ONE_LONG_BATCH}); need = torch.cuda.max_memory_allocated(); torch.cuda.empty_cache()")
    kernel.run("limit(600); fraction = torch.cuda.get_per_process_memory_fraction()")
    assert "%gpuspill" in kernel.attempt(f"train({ONE_LONG_BATCH})").text
    kernel.run("%gpuspill 2GiB\n%gpureset")
    assert kernel.value(
        "[torch.cuda.get_per_process_memory_fraction(), torch.cuda.max_memory_allocated()] == [fraction, need]"
    )
    text = kernel.run(f"assert train({ONE_LONG_BATCH}) == want").text
    assert re.search(
        r"full in step 6, and up to \d+.* MiB spilled to host RAM. The cell needed .* and had 600 MiB", text
    ), text
    assert "Every step" not in text
    assert kernel.process_bytes() < (600 + 900) * MIB
    for flags in ("", "--peak"):
        report = kernel.measure(f"train({ONE_LONG_BATCH});", flags)
        assert report["peak_live_bytes"] == pytest.approx(kernel.value("need"), rel=0.02)
    assert "other libraries" not in kernel.shown
    held = kernel.value("resident_mib()")
    kernel.run("%gpuspill off")
    assert held - kernel.value("resident_mib()") > 2000
    assert kernel.value("torch.cuda.get_per_process_memory_fraction() == fraction")
    assert kernel.value("torch.cuda.memory_reserved()") <= 600 * MIB
    assert not kernel.value("torch.cuda.memory._snapshot()['allocator_settings']['expandable_segments']")
    assert kernel.attempt(f"train({ONE_LONG_BATCH})").error == "OutOfMemoryError"


def test_a_steady_excess_says_what_to_do(kernel):
    kernel.run("limit(600)\n%gpuspill 2GiB")
    text = kernel.run(
        "import time; net, opt = build()\nfor _ in range(12): step(net, opt, 16384); time.sleep(0.1)"
    ).text
    assert re.search(r"Every step is spilling about .* and takes .* s\. Interrupt.*--peak", text), text
    assert "in 12 steps, first in step 1" in text


def test_work_that_fitted_does_not_spill(kernel):
    kernel.run("batches = [3000, 1900, 3400, 2500, 3700, 2200, 3900, 3100, 4096, 2800, 4000] * 2")
    kernel.run("train([4096] * 2); limit(torch.cuda.max_memory_allocated() / MIB * 1.3); torch.cuda.empty_cache()")
    kernel.run("want = train(batches)\n%gpuspill 1GiB")
    assert kernel.run("assert train(batches) == want").text == ""
    kernel.run("%gpureset\nlimit(1000); mib(600);")
    assert kernel.run("mib(900);").text == ""


def test_it_may_come_first_and_starts_no_cuda(start_kernel):
    kernel = start_kernel("real")
    kernel.run("%gpuspill 2GiB")
    kernel.run("from tests.support.spilling import *\nimport cupy")
    assert (kernel.process_bytes(), kernel.value("torch.cuda.is_initialized()")) == (0, False)
    kernel.run("%%gpumem --peak -o report\nlimit(100); big = torch.ones(100 * MIB, device='cuda')")
    assert kernel.value("[report.gpus[0].peak_live_bytes, torch.cuda.max_memory_allocated()]") == [400 * MIB] * 2
    assert in_host_ram(kernel) == {"big": 400}


def test_a_model_that_is_too_large_stays_usable_and_comes_back(kernel):
    kernel.run("net, _ = build(4096, 8); x = torch.ones(1, 4096, device='cuda'); del _")
    kernel.run("want = net(x).detach().cpu(); net.cpu(); torch.cuda.empty_cache(); limit(400)\n%gpuspill 2GiB")
    assert "stays in host RAM" in kernel.run("net.to('cuda');").text
    spilled = in_host_ram(kernel)["net"]
    assert spilled + kernel.mib("net") == 512
    assert kernel.measure("pass")["peak_live_bytes"] > 512 * MIB
    held = kernel.value("resident_mib()")
    assert "is in host RAM" in kernel.run("%gpuspill off").text
    assert held - kernel.value("resident_mib()") > 2000 - spilled - 50
    assert kernel.value("torch.equal(net(x).cpu(), want)")
    assert kernel.attempt("mib(300)").error == "OutOfMemoryError"
    kernel.run("%gpureset\n%gpuspill 1GiB")
    assert "of net is back on the GPU" in kernel.run("limit(0)").text
    assert (in_host_ram(kernel), kernel.value("torch.equal(net(x).cpu(), want)")) == ({}, True)
    kernel.run("%unload_ext gpumagic")
    assert kernel.value("torch.cuda.memory_reserved()") < 1000 * MIB


def test_many_small_tensors_spill(kernel):
    kernel.run("limit(100)\n%gpuspill 2GiB")
    text = kernel.run("parts = [torch.full([2**16], number, device='cuda') for number in range(500)]").text
    assert "spilled to host RAM" in text
    assert kernel.value("[int(part[-1]) for part in parts] == list(range(500))")
    assert in_host_ram(kernel)["parts"] + kernel.mib("parts") == 250


def test_an_export_keeps_its_address_and_its_values(kernel):
    kernel.run("import cupy; limit(100)\n%gpuspill 1GiB")
    kernel.run("a = torch.arange(50 * MIB, device='cuda'); view = cupy.from_dlpack(a)")
    kernel.run("limit(0)")
    kernel.run("%gpuspill off")
    kernel.run("a += 1")
    assert kernel.value("[int(view[-1]), a.data_ptr() == view.data.ptr]") == [50 * MIB, True]
    assert in_host_ram(kernel) == {"a": 400}


def test_the_error_says_what_cannot_spill(kernel):
    kernel.run("limit(100); side = torch.cuda.Stream()\n%gpuspill 2GiB")
    on_side = "with torch.cuda.stream(side): mib(200)"
    assert "a stream that had no part of the reserve" in kernel.attempt(on_side).text
    assert "spilled to host RAM" in kernel.run(on_side).text
    assert "graph was being captured" in kernel.attempt("with torch.cuda.graph(torch.cuda.CUDAGraph()): mib(200)").text


def test_a_graph_replays_beside_it(kernel):
    kernel.run("limit(200)\n%gpuspill 1GiB")
    kernel.run("big = torch.ones(100 * MIB, device='cuda'); graph = torch.cuda.CUDAGraph(); big.sum()")
    kernel.run("import time\nwith torch.cuda.graph(graph): total = big.sum(); time.sleep(0.5)")
    kernel.run("limit(0)")
    kernel.run("%gpuspill off")
    kernel.run("big *= 2; graph.replay()")
    assert kernel.value("total.item()") == 200 * MIB


def test_the_async_backend_is_named(start_kernel):
    kernel = start_kernel("real", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    kernel.run("import torch; a = torch.ones(8, device='cuda')")
    assert "PyTorch cannot spill, since it uses the async backend" in kernel.run("%gpuspill on").text


def test_compiled_training_spills(kernel):
    kernel.run("compiled = lambda net: torch.compile(net, backend='aot_eager', dynamic=True)")
    kernel.run(f"want = train({ONE_LONG_BATCH}, compiled); torch.cuda.empty_cache(); limit(600)\n%gpuspill 2GiB")
    assert "in step 6" in kernel.run(f"assert train({ONE_LONG_BATCH}, compiled) == want").text


def test_trainer_and_generate_spill(kernel):
    pytest.importorskip("accelerate")
    kernel.run("""
        import transformers
        def work():
            torch.manual_seed(0)
            sizes = dict(vocab_size=4000, hidden_size=256, intermediate_size=1024, num_hidden_layers=4)
            config = transformers.LlamaConfig(**sizes, num_attention_heads=4, attn_implementation="eager")
            model = transformers.LlamaForCausalLM(config)
            data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4000, (32, 512))]
            arguments = transformers.TrainingArguments("out", max_steps=3, save_strategy="no", dataloader_num_workers=1)
            loss = transformers.Trainer(model, arguments, train_dataset=data).train().training_loss
            prompts = torch.randint(4000, (64, 512), device="cuda")
            return loss, model.generate(prompts, max_new_tokens=3, do_sample=False)[:, -3:].tolist()
        want = work()
    """)
    kernel.run("%gpureset\nlimit(400)\n%gpuspill 4GiB")
    assert "spilled to host RAM" in kernel.run("assert work() == want").text


def test_lightning_spills(kernel):
    pytest.importorskip("lightning")
    kernel.run("""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, _ = build()
            def training_step(self, rows):
                return self.net(torch.randn(int(rows), 1024, device="cuda")).square().mean()
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        def work():
            model = Model()
            trainer = lightning.Trainer(max_epochs=1, devices=1, barebones=True)
            trainer.fit(model, torch.utils.data.DataLoader([512, 16384, 512]))
            return digest(model.parameters())
        want = work()
    """)
    kernel.run("%gpureset\nlimit(600)\n%gpuspill 2GiB")
    assert "in step 2" in kernel.run("assert work() == want").text


def test_moves_work_beside_it_and_an_idle_kernel_returns_the_reserve(kernel):
    kernel.run("limit(300)\n%gpuspill 2GiB")
    kernel.run("parts = [torch.randn(25 * MIB, device='cuda') for _ in range(4)]; want = digest(parts)")
    for command in ("%gpureset --compact", "%gpuoffload parts", "%gpuoffload --undo", "%gpupark", "%gpupark --offload"):
        kernel.run(command)
        assert "spilled" in kernel.run("assert digest(parts) == want; mib(500);").text, command
        assert in_host_ram(kernel)["parts"] + kernel.mib("parts") == 400
    held = kernel.value("resident_mib()")
    kernel.run("%config GpuMagics.idle_reclaim = '1s'")
    deadline = time.monotonic() + 30
    while held - psutil.Process(kernel.pid).memory_info().rss // MIB < 1500:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert "spilled" in kernel.run("assert digest(parts) == want; mib(500);").text


def test_moves_work_beside_the_headroom(kernel):
    kernel.run("%gpuspill 1GiB")
    kernel.run("parts = [torch.randn(25 * MIB, device='cuda') for _ in range(4)]; want = digest(parts)")
    assert kernel.mib("headroom for spilling") == 256
    kernel.run("%gpuoffload parts")
    assert in_host_ram(kernel) == {"parts": 400}
    for command in ("%gpuoffload --undo", "%gpureset --compact", "%gpupark"):
        assert "Cannot" not in kernel.run(command).text
        kernel.run("assert digest(parts) == want")
    assert (kernel.mib("parts"), kernel.mib("headroom for spilling")) == (400, 256)


def test_a_spill_is_seen_although_the_cell_resets_the_peak(kernel):
    kernel.run("limit(100)\n%gpuspill 1GiB")
    for _ in range(3):
        assert "spilled to host RAM" in kernel.run("mib(200); torch.cuda.reset_peak_memory_stats()").text


def test_a_search_leaves_out_what_spilled_earlier(kernel):
    kernel.run("limit(260); rows = 4\n%gpuspill 1GiB")
    kernel.run("big = mib(300)")
    text = kernel.run("%%gpumem --fit rows --step 4 --min 4 -o fit\nmib(8 * rows);").text
    assert kernel.value("fit.value") in (24, 28), text
    assert "The GPU was full" not in text


def test_cupy_gives_the_same_results(gpu_kernel):
    kernel = gpu_kernel
    kernel.run("""
        image = cp.random.default_rng(0).random((4096, 4096), dtype='f4')
        def work():
            with cp.cuda.Stream():
                smooth = cp.abs(cp.fft.ifft2(cp.fft.fft2(image)))
                return [float(cp.sort(smooth, axis=None)[12345]), float((smooth @ image[:, :64]).sum())]
        want = work(); cp.fft.config.get_plan_cache().clear()
        pool = cp.get_default_memory_pool(); pool.free_all_blocks(); pool.set_limit(200 * MIB)
    """)
    kernel.run("%gpuspill 2GiB")
    assert "spilled to host RAM" in kernel.run("assert work() == work() == want").text


def test_a_script_spills_under_run(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"from tests.support.spilling import *\nlimit(600)\ntrain({ONE_LONG_BATCH})")
    command = [sys.executable, "-m", "gpumagic", "run", "--spill", "2GiB", "--peak", "--json", tmp_path / "out", script]
    done = subprocess.run(command, env=kernel_environment({}), capture_output=True, text=True)
    assert (done.returncode, "full in step 6" in done.stderr, "could not" in done.stderr) == (0, True, False), (
        done.stderr
    )
    report = json.loads((tmp_path / "out").read_text())
    assert report["gpus"][0]["peak_live_bytes"] == pytest.approx(report["spilled"]["needed_bytes"], rel=0.02)


@pytest.mark.parametrize("optimiser", ["AdamW(net.parameters(), fused=True)", "SGD(net.parameters(), 0.01, 0.9)"])
def test_state_is_offloaded_as_the_first_step_makes_it(kernel, optimiser):
    kernel.run(f"""
        def start():
            net, _ = build(2048, 16)
            return net, torch.optim.{optimiser}
        def steps():
            for _ in range(3):
                net(torch.ones(8, 2048, device="cuda")).sum().backward(); opt.step(); opt.zero_grad()
            return digest(net.parameters())
        net, opt = start(); want = steps(); net, opt = start(); torch.cuda.empty_cache()
        limit(700 if "Adam" in "{optimiser}" else 0)
    """)
    assert "goes to host RAM as it is made" in kernel.run("%gpuoffload opt").text
    assert kernel.value("steps() == want")
    assert in_host_ram(kernel) == {"opt": 512 if "Adam" in optimiser else 256}
    assert kernel.value("all(type(state) is dict for state in opt.state.values())")


@pytest.mark.whole_gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_libraries_load_late_on_a_full_gpu(start_kernel, library):
    kernel = start_kernel("real")
    kernel.run("%gpuspill 4GiB")
    kernel.run({
        "torch": "import torch as xp; ones = lambda *shape: xp.ones(shape, device=0); free = xp.cuda.mem_get_info",
        "cupy": "import cupy as xp; ones = lambda *shape: xp.ones(shape, 'f4'); free = xp.cuda.runtime.memGetInfo",
    }[library])  # fmt: skip
    text = kernel.run("""
        ones(1)
        parts = [ones((free()[0] - 2**30) // 4), *(ones(2**22) for _ in range(100)), *(ones(2**16) for _ in range(400))]
        square = ones(256, 256).cumsum(0) ** 0.5
        results = [square @ square, xp.fft.fft2(square), xp.linalg.svd(square)[1], parts[-401].sum()]
        assert float(results[-1]) == 2**22
    """).text
    assert "spilled to host RAM" in text
    kernel.ledger()
    assert "back on the GPU" in kernel.run("del parts[0]").text
    assert in_host_ram(kernel) == {}
    assert ("headroom for spilling" in kernel.rows()) == (library == "torch")


@pytest.mark.timeout(500)
def test_two_hundred_rounds_change_no_bit(kernel):
    kernel.run("soak = Soak()\nfor _ in range(200): soak.round()\nwant = soak.digest(); del soak")
    kernel.run("%gpureset\nsoak = Soak(); limit(400)\n%gpuspill 1GiB")
    choices = random.Random(0).choices(["nothing", "interrupt", "off", "park"], [85, 7, 5, 3], k=200)
    sizes = []
    spills = 0
    for number, choice in enumerate(choices):
        spills += "spilled to host RAM" in kernel.run("soak.round()").text
        if choice == "interrupt":
            assert kernel.attempt("soak.busy()", interrupt_on="busy").error == "KeyboardInterrupt"
        elif choice == "park":
            kernel.run("%gpupark")
        elif choice == "off":
            kernel.run("%gpuspill off\n%gpuspill 1GiB")
        if number % 50 == 49:
            kernel.run("%gpureset\nlimit(0)\n%gpuspill off")
            sizes.append(kernel.value("resident_mib()"))
            kernel.run("limit(400)\n%gpuspill 1GiB")
    print(sizes, spills, {choice: choices.count(choice) for choice in choices})
    assert kernel.value("soak.digest() == want")
    assert spills > 30
    assert sizes[-1] - sizes[0] < 32
