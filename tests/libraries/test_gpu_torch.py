"""PyTorch on a real GPU."""

import pytest

from tests.support.kernels import MIB

pytestmark = pytest.mark.gpu

ADAM_STEP = """
    model = torch.nn.Linear(8192, 8192, bias=False, device='cuda'); opt = torch.optim.Adam(model.parameters())
    model.weight.sum().backward(); opt.step()
"""


def peak(report):
    return round(report["peak_live_bytes"] / MIB), report["peak_live_method"]


def test_cublas_workspaces(torch_kernel):
    torch_kernel.run("""
        layer = torch.nn.Linear(1024, 1024, device='cuda'); layer(torch.ones(8, 1024, device='cuda')).sum().backward()
        del layer; torch.cuda.empty_cache()
    """)
    held = torch_kernel.value("torch.cuda.memory_allocated()")
    assert held >= 16 * MIB
    assert torch_kernel.rows()["cuBLAS workspaces"]["size_bytes"] == held
    assert torch_kernel.reset() >= held / MIB
    assert torch_kernel.value("torch.cuda.memory_reserved()") == 0
    assert torch_kernel.value("(torch.ones(4, 4, device='cuda') @ torch.ones(4, 4, device='cuda')).sum().item()") == 64


def test_a_hidden_tensor_is_not_taken_for_a_workspace(torch_kernel):
    torch_kernel.run("import json; json.kept = mib(32)")
    assert torch_kernel.mib("json.kept") == 32
    assert "cuBLAS" not in torch_kernel.shown


def test_an_optimiser_keeps_a_deleted_model(torch_kernel):
    torch_kernel.run(ADAM_STEP)
    assert (torch_kernel.mib("model"), torch_kernel.mib("opt")) == (512, 512)
    torch_kernel.run("del model")
    assert torch_kernel.mib("opt") == 1024
    assert "Adam: weights 256 MiB, gradients 256 MiB, state 512 MiB" in torch_kernel.shown
    cache = torch_kernel.mib("PyTorch cache")
    assert torch_kernel.reset() == cache
    assert torch_kernel.mib("opt") == 1024
    assert torch_kernel.reset("opt") == 1024


def test_the_traceback_of_an_out_of_memory_error(torch_kernel):
    torch_kernel.run("def train():\n    acts = mib(1024)\n    mib(2**22)")
    assert torch_kernel.attempt("train()").error == "OutOfMemoryError"
    assert torch_kernel.mib("last traceback") == 1024
    assert torch_kernel.reset() == 1024


def test_a_small_tensor_pins_a_large_block(torch_kernel):
    torch_kernel.run("mib(1024).numel(); small = mib(2)")
    assert torch_kernel.mib("PyTorch cache, stuck") == 1022
    assert "pinned by small" in torch_kernel.shown
    assert torch_kernel.reset() == 0


def test_the_peak_is_exact_below_the_record_and_leaves_the_users_counter(torch_kernel):
    assert peak(torch_kernel.measure("keep = mib(16); mib(512).numel()")) == (528, "exact")
    assert peak(torch_kernel.measure("[mib(64), mib(32)].clear(); mib(2).numel()")) == (112, "exact")
    assert torch_kernel.value("torch.cuda.max_memory_allocated()") == 528 * MIB
    assert not torch_kernel.value("torch._C._cuda_isHistoryEnabled()")


def test_every_reading_of_the_peaks_stays_the_users(torch_kernel):
    readings = "[torch.cuda.memory_stats(), torch.accelerator.memory_stats(), torch.cuda.memory_summary()]"
    torch_kernel.run("import gpumagic; reader = torch._C._cuda_memoryStats; mib(512).numel(); torch.cuda.empty_cache()")
    before = torch_kernel.value(readings)
    torch_kernel.run(f"%%gpumem\nwith gpumagic.measure(): inside = {readings}")
    assert torch_kernel.value("inside") == torch_kernel.value(readings) == before
    torch_kernel.run("%unload_ext gpumagic\nmib(8).numel(); assert torch.cuda.max_memory_reserved() == 512 * MIB")
    torch_kernel.run("torch.cuda.reset_peak_memory_stats(); mib(4).numel()")
    assert torch_kernel.value("[torch.cuda.max_memory_allocated(), torch._C._cuda_memoryStats is reader]") == [
        4 * MIB,
        True,
    ]


def test_the_peak_is_exact_in_the_cell_that_imports_torch(start_kernel):
    report = start_kernel("real").measure("import torch\ntorch.empty(2**26, device='cuda').numel()")
    assert peak(report) == (256, "exact")


def test_the_users_memory_history_is_left_alone(torch_kernel):
    actions = "[entry['action'] for entry in torch.cuda.memory._snapshot()['device_traces'][0]]"
    torch_kernel.run("mib(512).numel()")
    torch_kernel.measure("mib(8).numel(); torch.cuda.memory._record_memory_history(stacks='python'); a = mib(4)")
    assert peak(torch_kernel.measure("mib(64).numel(); mib(2).numel()")) == (68, "exact")
    assert torch_kernel.value("torch._C._cuda_isHistoryEnabled()")
    assert torch_kernel.value(actions).count("alloc") == 3


def test_the_peak_of_two_libraries_together(torch_kernel):
    torch_kernel.run("import cupy as cp; a = cp.empty(2 * MIB, 'u1'); b = mib(2)")
    report = torch_kernel.measure("""
        mib(256).numel(); cp.empty(200 * MIB, 'u1').size
        [mib(150), cp.empty(150 * MIB, 'u1')].clear()
    """)
    assert peak(report) == (304, "exact")
    # PyTorch's history begins only at CuPy's first allocation or free, which its own peak may come before.
    report = torch_kernel.measure("""
        mib(400).numel(); kept, was_on = mib(100), torch._C._cuda_isHistoryEnabled()
        cp.empty(200 * MIB, 'u1').size
    """)
    assert (peak(report), torch_kernel.value("was_on")) == ((404, "exact"), False)
    assert peak(torch_kernel.measure("more = mib(50); cp.empty(200 * MIB, 'u1').size")) == (354, "exact")
    assert peak(torch_kernel.measure("del a; mib(64).numel(); del kept; cp.empty(MIB, 'u1').size")) == (216, "exact")
    assert not torch_kernel.value("torch._C._cuda_isHistoryEnabled()")


def test_the_history_is_given_back_once_a_long_cupy_loop_has_made_it_useless(torch_kernel):
    torch_kernel.run("import cupy as cp; a = cp.empty(2 * MIB, 'u1'); b = mib(2)")
    report = torch_kernel.measure("""
        was_on = [cp.empty(1).size and torch._C._cuda_isHistoryEnabled() for _ in range(2000)]
        mib(256).numel()
    """)
    assert (report["peak_live_method"], torch_kernel.value("[was_on[0], was_on[-1]]")) == ("sampled", [True, False])
    assert report["peak_live_bytes"] >= 256 * MIB


def test_a_long_cupy_loop_on_another_thread_leaves_no_hook(torch_kernel):
    torch_kernel.run("import cupy as cp, threading; a = cp.empty(2 * MIB, 'u1'); b = mib(2)")
    torch_kernel.measure("""
        thread = threading.Thread(target=lambda: [cp.empty(1).size for _ in range(2000)])
        cp.empty(1); thread.start(); thread.join()
    """)
    assert not torch_kernel.value("len(cp.cuda.memory_hook.get_memory_hooks()) or torch._C._cuda_isHistoryEnabled()")


def test_a_report_sees_the_cache_come_unstuck_though_the_counters_stay(torch_kernel):
    torch_kernel.run("mib(256); box = [mib(64)]")
    torch_kernel.run("%%gpumem\npass")
    cell = "%%gpumem\nbox.clear(); torch.cuda.empty_cache(); box.append(mib(64)); mib(192);"
    assert "-192 MiB  PyTorch cache, stuck" in torch_kernel.run(cell).text


def test_pinned_memory(torch_kernel):
    torch_kernel.run("a = mib(2); torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True).numel()")
    assert "of it pinned 64 MiB" in torch_kernel.run("%gpumem").text
    assert "64 MiB of pinned host RAM" in torch_kernel.run("%gpureset").text


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocator_settings(start_kernel, setting):
    kernel = start_kernel("real", {"PYTORCH_CUDA_ALLOC_CONF": setting})
    kernel.run("import torch; keep = torch.ones(2**26, device='cuda'); torch.ones(2**27, device='cuda').numel()")
    assert kernel.mib("keep") == 256
    assert kernel.reset() == pytest.approx(512, abs=32)
    assert peak(kernel.measure("torch.ones(2**28, device='cuda').numel()")) == (1280, "exact")


def test_losses_keep_their_autograd_graphs(torch_kernel):
    torch_kernel.run("""
        w = torch.ones(16 * MIB, device='cuda', requires_grad=True)
        losses = [w.tanh().mean() for _ in range(8)]
    """)
    assert (torch_kernel.mib("w"), torch_kernel.mib("losses")) == (64, 512)
    assert "autograd graph 512 MiB; keep .item()" in torch_kernel.shown
    assert torch_kernel.reset() == 0


def test_why_names_the_model_and_its_optimiser(torch_kernel):
    torch_kernel.run(ADAM_STEP)
    shown = torch_kernel.run("%gpumem why model.weight").text
    assert "512 MiB is freed only if both model and opt go." in shown
    assert "opt.param_groups[0]['params'][0]" in shown


@pytest.mark.parametrize("share", ["cp.from_dlpack(t)", "cp.asarray(t)", "cp.from_dlpack(t[1000:])"])
def test_a_tensor_shared_with_cupy_counts_once(torch_kernel, share):
    torch_kernel.run(f"import cupy as cp; t = mib(256); c = {share}")
    assert torch_kernel.rows()["t"]["also_held_by"] == ["c"]
    torch_kernel.run("del t")
    assert torch_kernel.mib("c") == 256
    assert torch_kernel.ledger()["live_bytes"] == torch_kernel.value("torch.cuda.memory_allocated()") == 256 * MIB
    assert torch_kernel.reset() == 0


def test_a_cupy_array_shared_with_torch_counts_once(torch_kernel):
    torch_kernel.run("import cupy as cp; t = torch.from_dlpack(cp.ones(256 * MIB, 'u1'))")
    assert torch_kernel.mib("t") == 256
    assert torch_kernel.ledger()["live_bytes"] == 256 * MIB


def test_lines_include_what_backward_allocates(torch_kernel):
    torch_kernel.run("w = torch.ones(16 * MIB, device='cuda', requires_grad=True)\ndef forward(): return w.exp()")
    lines = torch_kernel.measure("y = forward()\nmib(256).numel()\ny.sum().backward()", "--lines")["lines"]
    assert [round(line["kept_bytes"] / MIB) for line in lines] == [64, 0, 64]
    assert round(lines[1]["peak_bytes"] / MIB) == 384
    assert "64 MiB in forward (line 2 of its cell)" in torch_kernel.shown
    assert not torch_kernel.value("torch._C._cuda_isHistoryEnabled()")


def test_lines_in_the_cell_that_starts_torch(start_kernel):
    lines = start_kernel("real").measure("import torch\na = torch.ones(2**24, device='cuda')", "--lines")["lines"]
    assert [line["kept_bytes"] for line in lines] == [0, 64 * MIB]


def test_lines_and_budgets_read_the_users_history_and_leave_it_on(torch_kernel):
    torch_kernel.run("mib(512).numel(); torch.cuda.memory._record_memory_history(stacks='python'); a = mib(4)")
    report = torch_kernel.measure("mib(64).numel()\nb = mib(8)", "--lines --budget 1GiB")
    assert [line["kept_bytes"] for line in report["lines"]] == [0, 8 * MIB]
    assert peak(report) == (68, "exact")
    actions = torch_kernel.value("[entry['action'] for entry in torch.cuda.memory._snapshot()['device_traces'][0]]")
    assert actions.count("alloc") == 3


def test_the_note_after_an_out_of_memory_error_names_fragmentation(torch_kernel):
    torch_kernel.run("""
        torch.cuda.set_per_process_memory_fraction(1200 * MIB / torch.cuda.mem_get_info()[1])
        mib(1024).numel(); first, gap, last = mib(256), mib(400), mib(16); del gap
    """)
    note = torch_kernel.attempt("mib(512)").text.partition("Out of memory on")[2]
    assert "PyTorch asked for 512 MiB" in note
    assert "set_per_process_memory_fraction" in note
    assert "Fragmentation: 752 MiB is free, but in partly used blocks that are pinned by first, last" in note


def test_why_skips_the_heap_only_when_the_counts_add_up(torch_kernel):
    torch_kernel.run(ADAM_STEP + "    import gc, json; get_objects, gc.get_objects = gc.get_objects, None")
    assert "only if both model and opt go" in torch_kernel.run("%gpumem why model").text
    for kept in ("model.weight", "model.weight.detach()", "model.weight.grad"):
        torch_kernel.run(f"gc.get_objects = get_objects; json.kept = {kept}")
        assert "all of model, opt and json.kept go" in torch_kernel.run("%gpumem why model").text


def test_the_compilers_fake_tensors_and_other_odd_ones_are_read_quietly(torch_kernel):
    torch_kernel.run("""
        import json
        from torch._subclasses import FakeTensorMode
        model = torch.compile(torch.nn.Linear(1024, 1024, bias=False, device='cuda'), backend='aot_eager')
        loss = model(torch.ones(4096, 1024, device='cuda')).relu().sum()
        with FakeTensorMode(): fake = torch.empty(2**28, device='cuda')
        with torch.inference_mode(): frozen = mib(16)
        jagged = torch.nested.nested_tensor([torch.ones(MIB, device='cuda')] * 2, layout=torch.jagged)
        sparse = torch.eye(1024, device='cuda').to_sparse()
        json.kept = mib(64)
    """)
    found = {name: round(row["size_bytes"] / MIB) for name, row in torch_kernel.rows().items()}
    assert found.items() >= {"model": 4, "loss": 32, "frozen": 16, "jagged": 8, "sparse": 0, "json.kept": 64}.items()
    assert "fake" not in found
    assert "Warning" not in torch_kernel.shown + torch_kernel.run("%gpumem why json.kept\n%gpureset").text
    torch_kernel.run("loss.backward()")


@pytest.mark.parametrize(
    "reset",
    [
        "torch.cuda.reset_peak_memory_stats()",
        "torch.accelerator.reset_peak_memory_stats()",
        "torch.cuda.reset_accumulated_memory_stats(); torch.cuda.reset_peak_memory_stats()",
    ],
)
@pytest.mark.parametrize("record", [0, 1024])
def test_the_peak_is_exact_when_the_cell_resets_the_counters(torch_kernel, reset, record):
    torch_kernel.run(f"keep = mib(2); mib({record}); original = torch._C._cuda_resetPeakMemoryStats")
    report = torch_kernel.measure(f"for size in (256, 512, 32):\n    mib(size); {reset}\nmib(8);")
    assert (report["peak_live_bytes"], report["peak_live_method"]) == (514 * MIB, "exact")
    assert torch_kernel.value("torch.cuda.max_memory_allocated()") == 10 * MIB
    assert torch_kernel.value("original is torch._C._cuda_resetPeakMemoryStats")


@pytest.mark.parametrize(
    ("environment", "setup"),
    [
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, ""),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, ""),
        ({}, "torch.cuda.memory.caching_allocator_enable(False)"),
    ],
)
def test_a_peak_that_the_counters_miss_is_not_called_exact(start_kernel, environment, setup):
    kernel = start_kernel("real", environment)
    kernel.run(f"import time, torch; torch.cuda.init(); {setup}")
    kernel.run("def use(mib, seconds=0): t = torch.empty(mib * 2**18, device='cuda'); time.sleep(seconds)\nuse(1024)")
    assert kernel.measure("use(512)")["peak_live_method"] == "sampled"
    assert kernel.attempt("%%gpumem --budget 400MiB\nuse(512, 2)").error == "BudgetExceeded"
    kernel.run("import gpumagic\n%gpumem on")
    kernel.run("use(512)")
    assert kernel.value("gpumagic.history()[-1].peak_live_method") == "sampled"


def test_a_pluggable_allocator(start_kernel):
    kernel = start_kernel("real")
    if kernel.attempt("import torch; from rmm.allocators.torch import rmm_torch_allocator").status == "error":
        pytest.skip("no RMM")
    kernel.run("torch.cuda.memory.change_current_allocator(rmm_torch_allocator)\n%gpumem on")
    kernel.run("x = torch.zeros(2**26, device='cuda'); torch.hidden = x[: 2**24].clone()")
    assert (kernel.mib("x"), kernel.mib("torch.hidden")) == (256, 64)
    assert "pluggable allocator" in kernel.shown
    report = kernel.measure("y = x + 1", "--budget 1GiB --lines")
    assert (report["changes"][0]["name"], report["peak_live_method"]) == ("y", "sampled")
    assert "was not checked" in kernel.shown
    assert "kept by" in kernel.run("%gpumem why y").text
    before = kernel.process_bytes()
    kernel.run("%gpureset y")
    assert before - kernel.process_bytes() == 256 * MIB


def test_a_budget_beside_children(torch_kernel):
    torch_kernel.run("import subprocess, sys; mib(1);")
    loading = "for batch in torch.utils.data.DataLoader(torch.ones(8), 2, num_workers=2, pin_memory=True): batch.cuda()"
    assert "Within the budget" in torch_kernel.run(f"%%gpumem --budget 64MiB\n{loading}").text
    child = "subprocess.run([sys.executable, '-c', 'import cupy; cupy.empty(2**26)']);"
    assert "children are only sampled" in torch_kernel.run(f"%%gpumem --budget 8GiB\n{child}").text
