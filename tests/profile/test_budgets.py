"""A budget passes only on proof."""

import asyncio
import subprocess
import sys
import threading

import pytest

import gpumagic
from gpumagic._libraries.fallbacks import UnreadableLibrary, with_fallbacks
from gpumagic._libraries.watching import CounterPeakWatch, Counters
from gpumagic._setup.runtime import this_runtime
from gpumagic._simulator.driver import this_driver, this_pool
from gpumagic._simulator.library import SimulatedAllocator, SimulatedLibraries, SimulatedLibrary
from tests.support.kernels import MIB, kernel_environment


@pytest.fixture
def use(cp, monkeypatch):
    """Puts other adapters in place of the simulated GPU's."""
    cp.empty(1)

    def use(*libraries):
        source = type("Source", (SimulatedLibraries,), {"__call__": lambda _: libraries})
        monkeypatch.setattr(this_runtime(), "libraries", source())

    return use


def why_unchecked(work, budget="10MiB", **options):
    with pytest.warns(RuntimeWarning) as caught, gpumagic.measure(budget=budget, **options) as measured:
        work()
    check = measured.report.budget
    assert (check.checked, check.exceeded, "Within" in measured.report.to_text()) == (False, False, False)
    assert any("was not checked" in str(warning.message) for warning in caught)
    return check.unchecked_reason


@pytest.mark.parametrize("peak", [False, True])
@pytest.mark.parametrize("failing", [("pools", "watch", "trace"), ("pools",), ("why_uncounted",), ("watch", "trace")])
def test_counters_that_cannot_be_read_pass_nothing(use, mib, failing, peak):
    methods = dict.fromkeys(failing, lambda *_: {}["renamed"])
    broken = type("Broken", (SimulatedLibrary,), methods)()
    broken.allocator = type("BrokenAllocator", (SimulatedAllocator,), methods)()
    use(with_fallbacks(broken))
    reason = why_unchecked(lambda: mib(1), peak=peak)
    assert ("sampled" if failing == ("watch", "trace") else "cannot read the counters") in reason


def test_a_library_that_cannot_be_read_at_all_passes_nothing(use, mib):
    use(SimulatedLibrary(), UnreadableLibrary(type("Adapter", (SimulatedLibrary,), {"name": "Other"})))
    assert "this version of Other" in why_unchecked(lambda: mib(1))


def test_a_measurement_that_fails_says_that_its_budget_was_not_checked(shell, monkeypatch):
    monkeypatch.setattr("gpumagic._profile.profiler.Measurement", lambda *_, **__: 1 / 0)
    with pytest.warns(RuntimeWarning) as caught:
        shell.run("%%gpumem --budget 1GiB\npass")
    with pytest.warns(RuntimeWarning) as more, gpumagic.measure(budget=1):
        pass
    assert ["was not checked" in str(warning.message) for warning in (*caught, *more)] == [False, True] * 2


class OnlyCounters(SimulatedLibrary):
    """As JAX, with one peak for the life of the process."""

    def __init__(self, peak_bytes):
        self._peak_bytes = peak_bytes

    def watch(self, ordinals, detail, locate):
        pool = this_pool()
        return CounterPeakWatch(lambda _: Counters(pool.live_bytes, self._peak_bytes, pool.allocation_count), ordinals)


def test_an_earlier_peak_is_an_upper_bound(use, mib):
    use(OnlyCounters(100 * MIB))
    assert "only known to lie between" in why_unchecked(lambda: mib(1), "99MiB")
    with gpumagic.measure(budget="100MiB") as measured:
        mib(1)
    assert (measured.report.budget.checked, measured.report.budget.exact) == (True, False)
    assert "the peak was at most 100 MiB" in measured.report.to_text()
    use(OnlyCounters(None))
    assert "could only be sampled" in why_unchecked(lambda: mib(1), "1GiB")


@pytest.mark.parametrize("peak", [False, True])
def test_memory_that_only_an_unknown_library_took_is_not_passed(cp, peak):
    cp.empty(1)
    assert "between 0 Bytes and 64 MiB" in why_unchecked(lambda: this_driver().malloc(64 * MIB), peak=peak)


def test_a_child_counts_only_if_it_uses_the_gpu(mib, tmp_path):
    def child(code):
        environment = kernel_environment({"GPUMAGIC_SIMULATE": str(tmp_path / "gpu")})
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)

    with gpumagic.measure(budget="10MiB") as measured:
        child("pass")
    assert measured.report.budget.checked
    on_gpu = "import time; from gpumagic._simulator import arrays; arrays.empty(1); time.sleep(0.5)"
    assert "used the GPU, and children are only sampled" in why_unchecked(lambda: child(on_gpu), "1GiB")
    with pytest.raises(gpumagic.BudgetExceeded, match="child processes held 200 MiB"), gpumagic.measure(budget="10MiB"):
        child(on_gpu)


@pytest.mark.parametrize(
    ("pool", "submit", "is_checked"),
    [
        ("spawn.Pool(1)", "pool.apply_async(time.sleep, [{}]).get", False),
        ("concurrent.futures.ProcessPoolExecutor(1, spawn)", "pool.submit(time.sleep, {}).result", False),
        ("multiprocessing.pool.ThreadPool(1)", "pool.apply_async(time.sleep, [{}]).get", True),
    ],
)
def test_an_older_pool_counts_while_it_has_a_job_from_the_code(start_kernel, pool, submit, is_checked):
    kernel = start_kernel("simulated")
    kernel.run(f"{kernel.import_cp}\nimport concurrent.futures, multiprocessing.pool, time\nkept = cp.empty(8)")
    kernel.run(f"spawn = multiprocessing.get_context('spawn')\npool = {pool}\n{submit.format(0)}()")
    assert "Within" in kernel.run(f"%%gpumem --budget 1GiB\n{submit.format(0)}()").text
    shown = kernel.run(f"%%gpumem --budget 1GiB\nwait = {submit.format(20)}").text
    assert ("Within" if is_checked else "not checked, since a pool of processes is still at work") in shown
    assert "Within" in kernel.run("%%gpumem --budget 1GiB\npass").text


def test_a_child_that_has_left_the_session_passes_nothing(start_kernel):
    kernel = start_kernel("simulated")
    child = "import time; from gpumagic._simulator import arrays; arrays.empty(1); print(flush=True); time.sleep(3)"
    kernel.run(f"import subprocess, sys\ncommand = ['setsid', '--fork', sys.executable, '-c', {child!r}]")
    cell = """%%gpumem --budget 1GiB
starter = subprocess.Popen(command, stdout=subprocess.PIPE)
starter.wait()
starter.stdout.readline();"""
    assert "not checked, since the detached process" in kernel.run(cell).text


def test_a_thread_counts_if_it_can_have_work_from_the_code(cp):
    cp.empty(1)
    earlier, later = (threading.Timer(99, cp.empty, [1]) for _ in range(2))
    later.name = "late"
    earlier.start()
    try:
        while not earlier.finished._cond._waiters:
            pass
        with gpumagic.measure(budget="10MiB") as measured:
            pass
        assert measured.report.budget.checked
        assert "'late' may go on using the GPU" in why_unchecked(later.start)
    finally:
        for timer in (earlier, later):
            timer.cancel()
            timer.join()


def test_a_task_that_the_code_leaves_behind_counts(cp):
    async def work():
        cp.empty(1)

    async def main():
        return why_unchecked(lambda: asyncio.ensure_future(work()))

    assert "which runs work, may go on using the GPU" in asyncio.run(main())
