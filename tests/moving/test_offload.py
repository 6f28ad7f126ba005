"""%gpuoffload with CuPy, and with the simulated arrays where they behave alike."""

import re

import pytest

from tests.conftest import newest_only
from tests.moving.test_compact import OBSTACLES, STEPS_BACK, STEPS_OUT
from tests.support.kernels import MIB


def offloaded(kernel):
    return {row["name"]: round(row["size_bytes"] / MIB) for row in kernel.ledger()["offloaded"]}


def test_a_holder_moves_out_and_back_and_the_ledger_adds_up(any_kernel):
    kernel = any_kernel
    kernel.run("d = {'a b': cp.empty(64 * MIB, 'u1'), 1: [cp.empty(32 * MIB, 'u1')]}; other = cp.empty(8 * MIB, 'u1')")
    before = kernel.process_bytes()
    assert "Would offload 96 MiB of d" in kernel.run("%gpuoffload --dry-run d").text
    assert kernel.process_bytes() == before
    text = kernel.run("%gpuoffload d['a b'], d[ 1 ]  # a comment").text
    assert all(words in text for words in ("Offloaded 96 MiB of d['a b'], d[ 1 ]", "more slowly", "--undo")), text
    assert before - kernel.process_bytes() == pytest.approx(96 * MIB, abs=2 * MIB)
    assert (offloaded(kernel), "d" in kernel.rows(), kernel.mib("other")) == ({"d": 96}, False, 8)
    assert "Offloaded to host RAM · 96 MiB" in kernel.shown
    assert "96 MiB of this is in host RAM" in kernel.run("%gpumem why d").text
    assert "Nothing of that is left" in kernel.run("%gpuoffload d").text
    assert "Brought back 32 MiB of d[1]" in kernel.run("%gpuoffload --undo d[1]").text
    assert "Offloaded 40 MiB of d, other" in kernel.run("%gpuoffload --ALL").text
    assert "freed 8 MiB of offloaded or spilled arrays" in kernel.run("%gpureset other").text
    assert offloaded(kernel) == {"d": 96}
    kernel.run("%gpuoffload --undo")
    assert (offloaded(kernel), kernel.mib("d")) == ({}, 96)


def test_reports_do_not_call_it_freed(shell):
    shell.run("a = mib(8)\n%gpumem on")
    assert re.search(r"-8 MiB  a +offloaded", shell.run("%%gpumem\ngpumagic.offload(a);"))
    assert re.search(r"\+8 MiB  a +brought back", shell.run("%%gpumem\n%gpuoffload --undo"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "name what to offload"),
        ("a --all", "but not both"),
        ("a nothing", "'nothing' gives NameError"),
        ("a number", "number holds no GPU memory"),
        ("a[", "SyntaxError"),
        ("a --und", "did you mean --undo"),
    ],
)
def test_bad_input_moves_nothing(shell, line, words):
    shell.run("a, number = mib(8), 3")
    assert words in shell.run(f"%gpuoffload {line}")
    assert "Offloaded" not in shell.run("%gpumem")


def test_the_function_takes_objects_and_not_names(shell):
    shell.run("a = mib(8); report = gpumagic.offload(a, [mib(2)])")
    (gpu,) = shell.user_ns["report"].to_dict()["gpus"]
    assert [(item["path"], item["size_bytes"] // MIB) for item in gpu["moved"]] == [("a", 8), ("list (argument 2)", 2)]
    assert "did you mean --all?" in shell.run("%gpuoffload all")
    assert "not their names" in shell.run("gpumagic.offload('a')")


def test_it_works_on_a_full_gpu_and_the_note_suggests_it(shell):
    shell.run("old, mid = mib(2000), mib(1000)")
    assert "needs at least 3.42 GiB  %gpuoffload old" in shell.run("new = mib(2500)")
    shell.run("%gpuoffload old mid\nnew = mib(2500)")
    text = shell.run("%gpuoffload --undo")
    assert ("Brought back 1000 MiB of mid" in text, "1.95 GiB of old stays in host RAM" in text) == (True, True), text


def test_the_note_gives_both_steps_where_the_failed_call_holds_memory(shell):
    shell.run("data = mib(2000)\ndef step(): first = mib(1200); mib(1200)")
    assert re.search(r"%gpuoffload data(?s:.*)same cell again, or %gpureset", shell.run("step()"))
    assert "OutOfMemory" not in shell.run("%gpuoffload data\n%gpureset\nstep()")
    assert "too large by itself" in shell.run("mib(4000)")


def test_the_simulated_pool_is_compacted(shell):
    shell.run("mib(512); small = cp.arange(9); part = small[3:]")
    assert "--compact" in shell.run("%gpumem")
    assert "gave back 512 MiB" in shell.run("%gpureset --compact")
    assert shell.run("part += 1; print(small.get()[2:4])") == "[2 4]\n"


ARRAYS = "a, many = filled(9 * MIB + 1), [filled(1000 + n, n) for n in range(50)]; part = a[7:]; all = [a, part, *many]"


def test_views_follow_and_host_ram_comes_back(moving_kernel):
    kernel = moving_kernel
    kernel.run(f"import psutil; rss = lambda: psutil.Process().memory_info().rss / MIB\n{ARRAYS}")
    before = kernel.value("digest(*all)")
    kernel.run("%gpuoffload part many")
    assert kernel.value("[digest(*all), part.data.ptr - a.data.ptr]") == [before, 7]
    kernel.run("%gpuoffload --undo\nlarge = [cp.empty(9 * MIB + 512, 'u1') for _ in range(40)]\n%gpumem -q")
    start = kernel.value("rss()")
    for way_back in ("%gpuoffload --undo", "del large"):
        kernel.run("%gpuoffload large")
        assert kernel.value("rss()") - start == pytest.approx(360, rel=0.05)
        kernel.run(way_back)
        # The stand-in's GPU memory is host RAM too.
        assert kernel.value("rss()") - start < 18 + 360 * ("undo" in way_back and "standin" in kernel.import_cp)
    assert kernel.value("digest(*all)") == before


def test_the_functions_own_arguments_are_not_taken_for_exports(moving_kernel):
    moving_kernel.run("""
        import gpumagic
        a, b, c = filled(MIB), filled(MIB), filled(MIB)
        def move(local): return gpumagic.offload(local, b)
        move(a), gpumagic.offload(c[5:]); None
    """)
    assert offloaded(moving_kernel) == {"a": 1, "b": 1, "c": 1}


def test_what_something_else_refers_to_is_skipped_both_ways(moving_kernel):
    kernel = moving_kernel
    kernel.run("a, b = filled(MIB), filled(MIB); other = Native(a)")
    text = kernel.run("%gpuoffload a b").text
    assert ("Offloaded 1 MiB of b" in text, "Skipped 1 MiB of a: it was exported" in text) == (True, True), text
    kernel.run("other = cp.cuda.UnownedMemory(b.data.ptr, 8, None, 0)")
    assert "Skipped 1 MiB of b: another array" in kernel.run("%gpuoffload --undo").text
    assert "some arrays are offloaded" in kernel.attempt("%gpureset --context other").text
    kernel.run(OBSTACLES["unknown class"][0])
    assert "new[0] is a cupy.cuda.memory.View, which may hold" in kernel.run("%gpuoffload a").text
    assert offloaded(kernel) == {"b": 1}


@pytest.mark.newest_only
def test_refusals(moving_kernel):
    kernel, (worker, words, end) = moving_kernel, OBSTACLES["thread"]
    kernel.run(f"idx = filled(MIB)\n{worker}")
    outcome = kernel.attempt("%gpuoffload idx")
    assert (outcome.error, words in outcome.text) == ("Refused", True)
    kernel.run(f"{end}\nfrom unittest import mock; mock.patch('gpumagic._device.host.available_bytes', int).start();")
    outcome = kernel.attempt("%gpuoffload idx")
    assert (outcome.error, "of host RAM" in outcome.text, offloaded(kernel)) == ("Refused", True, {})


def test_a_pools_limit_holds_on_the_way_back(moving_kernel):
    moving_kernel.run("a, b = filled(8 * MIB), filled(2 * MIB)\n%gpuoffload --all")
    text = moving_kernel.run("cp.get_default_memory_pool().set_limit(size=4 * MIB)\n%gpuoffload --undo").text
    assert ("8 MiB of a stays" in text, offloaded(moving_kernel)) == (True, {"a": 8})


@pytest.mark.parametrize("fault", [newest_only("error"), newest_only("interrupt"), "signal"])
def test_a_fault_at_any_step_leaves_every_array_whole(moving_kernel, fault):
    kernel = moving_kernel
    kernel.run(ARRAYS)
    before = kernel.value("digest(*all)")
    for steps, first, second in ((STEPS_OUT, "--undo", "--all"), (STEPS_BACK, "--all", "--undo")):
        for target, after in steps:
            kernel.run(f"%gpuoffload {first}\ncalls = inject({target!r}, {fault!r}, {after})")
            outcome = kernel.attempt(f"%gpuoffload {second}")
            assert (outcome.status, "whole and usable" in outcome.text) == ("error", True), outcome.text
            assert kernel.value(f"[digest(*all), len(calls) > {after}]") == [before, True]
    kernel.run("%gpuoffload --undo")
    assert (kernel.value("digest(*all)"), offloaded(kernel)) == (before, {})


def test_a_forked_child_leaves_the_pages_alone(moving_kernel):
    moving_kernel.run("import os; a = filled(4 * MIB); before = digest(a)\n%gpuoffload a")
    moving_kernel.run("""
        child = os.fork()
        if not child: del a; os._exit(7)
        assert os.waitpid(child, 0)[1] == 7 << 8
    """)
    assert moving_kernel.value("digest(a) == before")


@pytest.mark.gpu
def test_cuda_kernels_use_it_and_it_keeps_its_stream(gpu_kernel):
    gpu_kernel.run("""
        stream = cp.cuda.Stream(non_blocking=True)
        with stream:
            x = cp.arange(2**20, dtype="f8").reshape(1024, 1024)
        stream.synchronize()
        work = lambda: [(x @ x).get(), cp.fft.fft(x).get(), cp.sort(-x).get()]
        before = work()
        %gpuoffload x
        assert all((old == new).all() for old, new in zip(before, work()))
        %gpureset
        %gpuoffload --undo
        del x
        pool = cp.get_default_memory_pool()
        pool.free_all_blocks(stream)
        assert pool.total_bytes() == 0
    """)


def test_nothing_moves_beside_a_graph_of_cudas_bindings(moving_kernel):
    moving_kernel.run("from cuda.bindings import driver; a, graphs = filled(4 * MIB), {1: driver.CUgraph()}")
    assert "a live CUDA graph may use" in moving_kernel.run("%gpuoffload a").text
    assert "Offloaded 4 MiB" in moving_kernel.run("del graphs\n%gpuoffload a").text
