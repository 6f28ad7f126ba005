"""--native, on a small CUDA library that the test builds."""

import pytest

from tests.support.kernels import MIB

pytestmark = pytest.mark.gpu


def sites(kernel):
    found = kernel.value("_report.to_dict()['native']")
    return [(site["line"], site["count"], site["size_bytes"] // MIB, site["unfreed_bytes"] // MIB) for site in found]


def test_it_finds_the_line_that_leaks_and_not_the_pools(torch_kernel, load_library):
    torch_kernel.run(f"{load_library}\nimport cupy as cp; native.tidy(size); warm = mib(2), cp.empty(8)")
    cell = """\
        a, b = cp.empty(128 * MIB, 'u1'), mib(256)
        mib(512).numel(); torch.cuda.empty_cache(); native.tidy(size)
        for step in range(8):
            native.leak(size)
    """
    report = torch_kernel.measure(cell, "--native")
    assert sites(torch_kernel) == [(5, 8, 512, 512), (3, 1, 64, 0)]
    assert "8 allocations, not freed: native.leak(size)" in torch_kernel.shown
    changes = {change["name"]: change["delta_bytes"] / MIB for change in report["changes"]}
    assert changes["outside the pools"] == pytest.approx(512, abs=16)


def test_it_works_before_cuda_has_started_and_does_not_start_it(start_kernel, load_library):
    kernel = start_kernel("real")
    assert "Native allocations · none" in kernel.run("%%gpumem --native\nfrom cuda.bindings import driver").text
    assert kernel.process_bytes() == 0
    kernel.run(load_library)
    kernel.measure("native.leak(size)", "--native")
    assert sites(kernel) == [(2, 1, 64, 64)]


def test_repeat_names_the_line_of_a_native_leak(gpu_kernel, load_library):
    gpu_kernel.run(load_library)
    shown = gpu_kernel.run("%%gpumem --repeat 4 --native\nnative.tidy(size)\nnative.leak(size)").text
    assert "grows 64 MiB per run, outside the pools, at line 3" in shown


def test_the_pool_can_grow_on_autograds_thread(torch_kernel):
    torch_kernel.run("w = torch.ones(16 * MIB, device='cuda', requires_grad=True)")
    torch_kernel.measure("for step in range(50): w.exp().sum().backward(); torch.cuda.empty_cache()", "--native")
    assert sites(torch_kernel) == []


def test_the_cell_runs_when_a_profiler_has_cupti(torch_kernel):
    torch_kernel.measure("a = mib(2)", "--native")
    torch_kernel.run("with torch.profiler.profile() as profile: (a + 1).cpu()")
    assert torch_kernel.value("sum(event.device_type.name == 'CUDA' for event in profile.events())") > 0
    torch_kernel.measure("b = mib(4)", "--native")
    assert "--native traced nothing: a profiler has CUPTI" in torch_kernel.shown
    assert torch_kernel.mib("b") == 4
