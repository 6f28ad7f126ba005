"""Looking, resetting and parking beside other threads."""

import asyncio
import gc
import logging
import queue
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import gpumagic
from gpumagic._heap.objects import all_instances, all_objects
from gpumagic._process.threads import gpu_threads
from gpumagic._setup.runtime import this_runtime
from tests.conftest import REAL

STRESS = """
    import gpumagic, sys
    from gpumagic._snapshot.take import take_raw_snapshot
    from gpumagic._heap.roots import ScriptNamespace
    from gpumagic._setup.runtime import this_runtime
    magic = get_ipython().run_line_magic
    def tracked(): take_raw_snapshot(this_runtime(), ScriptNamespace({"training": training}), quick=True)
    sys.setswitchinterval(1e-4)
    for _ in range(looks): tracked()
    for command in ["gpumem -q", "gpumem why training.model", "gpureset --keep-outputs"]:
        magic(*command.split(maxsplit=1))
    with gpumagic.measure(lines=True, peak=True): pass
"""


@pytest.mark.parametrize("kind", ["simulated", REAL])
def test_looking_and_resetting_beside_training(start_kernel, kind):
    kernel = start_kernel(kind)
    if kernel.attempt("from tests.support.training import *").error == "ModuleNotFoundError":
        pytest.skip("no PyTorch")
    if kind == "simulated":
        kernel.run(f"{kernel.import_cp}\na = cp.empty(1); count_cpu_tensors(); torch.set_num_threads(1)")
    kernel.run(f"training = Training({'cuda' if kind == 'real' else 'cpu'!r})\n%gpumem on")
    # Unguarded reading of PyTorch's objects crashed on the CPU within a dozen looks.
    kernel.run(f"looks = {150 if kind == 'real' else 60}")
    shown = kernel.run(STRESS).text
    assert "'training'" in shown
    assert kernel.value("[training.stop(), training.steps > 10]") == [[], True]
    assert "gradients" in kernel.run("%gpumem").text


@pytest.fixture
def run_thread(cp):
    """Starts a function that takes an event, and ends it by setting that."""
    done, threads = threading.Event(), []

    def run(function):
        thread = threading.Thread(target=function, args=[done], name="worker")
        threads.append(thread)
        thread.start()
        while sys._current_frames()[thread.ident].f_code.co_name != "wait":
            time.sleep(0.001)
        time.sleep(0.01)
        return done, thread

    yield run
    done.set()
    for thread in threads:
        thread.join()


def found(limit=100_000):
    return [(thread.name, thread.is_blocked) for thread in gpu_threads(this_runtime().libraries(), limit)]


class Holder:
    def __init__(self, value):
        self.value = value

    def wait_then_use(self, done):
        done.wait(30)
        return self.value


def _imports_the_library():
    import gpumagic._simulator.arrays

    return gpumagic


def test_a_thread_can_use_what_it_can_reach(cp, mib, run_thread):
    array, objects = mib(1), numpy.empty(2, object)
    objects[1] = array
    logger = logging.Logger("mine")
    logger.addHandler(Holder(array))
    # An attribute that has the name of a global is not that global.
    run_thread(lambda done: done.wait(30) or logging.getLogger().debug(Holder(done)._imports_the_library))
    assert found() == []
    for count, function in enumerate(
        [
            lambda done: done.wait(30) and array,
            lambda done: done.wait(30) and cp.empty,
            lambda done: done.wait(30) and _imports_the_library(),
            Holder({"deep": [array]}).wait_then_use,
            Holder(logger).wait_then_use,
            Holder(weakref.ref(array)).wait_then_use,
            Holder(weakref.proxy(array)).wait_then_use,
            Holder({"objects": objects[:1]}).wait_then_use,
        ],
        start=1,
    ):
        run_thread(function)
        assert found() == [("worker", False)] * count


def test_a_search_that_was_cut_short_has_not_passed(cp, run_thread):
    run_thread(Holder([[[]] for _ in range(500)]).wait_then_use)
    assert (found(), ("worker", False) in found(limit=100)) == ([], True)


def test_threads_can_allocate_at_once_on_the_simulated_gpu(mib):
    with ThreadPoolExecutor(4) as pool:
        assert [array.nbytes for array in pool.map(mib, [2] * 200)] == [2 * 2**20] * 200


def test_an_executor_counts_only_while_it_has_gpu_work(mib):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(mib, 1).result()
        pool.submit(int).result()
        assert found() == []
        done = threading.Event()
        pool.submit(done.wait, 30)
        pool.submit(mib, 1)
        names = found()
        done.set()
    assert len(names) == 1


def test_a_thread_is_blocked_only_while_nothing_can_wake_it(mib, run_thread):
    first, second, array = queue.Queue(), queue.Queue(), mib(1)
    run_thread(lambda _: second.get() and array)
    run_thread(lambda _: second.put(first.get()))
    alone = found()
    run_thread(lambda done: done.wait(30) and first.put(1))
    assert (alone, found()) == ([("worker", True)], [("worker", False)])


def test_listing_the_heap_spares_a_tuple_that_is_being_built(run_thread):
    built = []
    done, thread = run_thread(lambda done: built.append(tuple(done.wait(30) and n for n in range(16))))
    objects = all_objects()
    done.set()
    thread.join()
    assert built == [tuple(range(16))]
    assert any(listed is built for listed in objects)


LISTING_UNDER_AN_AUDIT_HOOK = """
import sys, threading
from gpumagic._heap.objects import listed_instances, referrers_of

waits, go, built, listings = threading.Event(), threading.Event(), [], []
def items():
    yield items
    waits.set()
    go.wait(30)
thread = threading.Thread(target=lambda: built.append(len(tuple(items()))))
def hook(event, args):
    if listings:
        go.set()
        thread.join()
    elif event in ("gc.get_objects", "gc.get_referrers"):
        listings.append(event)
thread.start()
waits.wait()
sys.addaudithook(hook)
{listing}
go.set()
thread.join()
print(built)
"""


@pytest.mark.parametrize("listing", ["listed_instances([list])", "referrers_of([items], but=dict)"])
def test_an_audit_hook_lets_no_thread_run_while_the_heap_is_listed(listing):
    script = LISTING_UNDER_AN_AUDIT_HOOK.format(listing=listing)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("[1]\n", "")


@pytest.mark.parametrize("freezes", [False, True])
def test_instances_are_found_in_tuples_and_in_a_frozen_heap(monkeypatch, freezes):
    monkeypatch.setattr(Holder, "kept", [([(Holder(1), range(12345))],)], raising=False)
    view = numpy.array([None, ({"deep": (range(23456),)},)], object)[:1]
    shared = (range(34567),)
    for _ in range(60):
        shared = (shared, shared)
    Holder.kept += [view.view(type("Tracked", (numpy.ndarray,), {})), ([], (shared,))]
    del view, shared
    try:
        gc.freeze() if freezes else None
        assert Holder.kept[0][0][0][0] in all_instances([Holder])
        assert {range(12345), range(23456), range(34567)} <= set(all_instances([range]))
    finally:
        gc.unfreeze()


def test_a_reset_beside_a_thread_frees_the_cache_and_leaves_the_stack(mib, run_thread):
    array = mib(1)
    mib(64)
    this_runtime().driver.set_stack_limit(0, 4096)
    run_thread(lambda done: done.wait(30) and array)
    (gpu,) = gpumagic.reset(stack=True).gpus
    assert gpu.freed_bytes == 64 * 2**20
    assert [(skip.kind, skip.reason) for skip in gpu.skipped] == [
        ("stack", "the thread 'worker' may be using this memory")
    ]


def test_a_loop_without_a_selector_does_not_fail_a_reset(mib, monkeypatch):
    """As the proactor loop on Windows."""

    async def reset():
        with monkeypatch.context() as patch:
            patch.setattr(asyncio.get_running_loop(), "_selector", object())
            return gpumagic.reset()

    mib(4)
    assert asyncio.run(reset()).gpus[0].freed_bytes == 4 * 2**20
