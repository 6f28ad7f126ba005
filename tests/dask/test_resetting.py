"""Resets of real worker processes."""

from tests.support.clusters import named, shares, states
from tests.support.kernels import MIB

# The stand-in cannot plan an FFT, so this goes into CuPy's real plan cache in a plan's place.
PLANS = """
def plan(count):
    import cupy, sys, types
    # A real plan would have imported this, which needs cuFFT.
    sys.modules.setdefault("cupy.cuda.cufft", types.ModuleType("cupy.cuda.cufft"))
    made = types.SimpleNamespace(gpus=None, work_area=mib(count).data)
    cupy.fft.config.get_plan_cache()[(count,)] = made

def plan_on_each_thread(count):
    mib(0)
    distributed.Event(f"thread {count}").set()
    distributed.Event(f"thread {48 - count}").wait()
    plan(count)

def raise_stack():
    from cuda.bindings import driver
    driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE, 2048)
"""


def test_a_reset_frees_every_workers_cache_and_no_result(any_notebook):
    notebook = any_notebook
    notebook.run("""
        def cycle(): garbage = [mib(32)]; garbage.append(garbage)
        import gc; client.run(gc.disable)
        x = on(0, mib, 16); client.publish_dataset(nameless=on(1, mib, 8))
        on(0, cycle); on(0, waste, 64); on(1, waste, 128); None
    """)
    before, held = notebook.process_bytes(), notebook.value("len(client.who_has())")
    assert "%gpureset --dask would give back about 224 MiB" in notebook.run("%gpureset --dask --dry-run").text
    assert notebook.process_bytes() == before
    report = notebook.reset()
    after = notebook.process_bytes()
    assert shares(report, "freed_bytes") == [96 * MIB, 128 * MIB] == [a - b for a, b in zip(before, after, strict=True)]
    assert shares(report, "process_bytes") == after
    assert named(report["steps"])["garbage"]["freed_bytes"] == 32 * MIB
    assert [named(report["still_held"])[name]["size_bytes"] for name in ("x", "mib")] == [16 * MIB, 8 * MIB]
    assert notebook.value("len(client.who_has())") == held
    assert "gave back nothing" in notebook.run("%gpureset --client client --keep-outputs").text


def test_the_plans_of_all_task_threads_are_named_and_freed(start_notebook):
    notebook = start_notebook("standin", n_workers=1, threads_per_worker=2)
    notebook.run(PLANS + "on(0, waste, 0); client.gather(client.map(plan_on_each_thread, [16, 32]))")
    assert named(notebook.snapshot()["rows"])["CuPy FFT plans"]["size_bytes"] == 48 * MIB
    assert notebook.reset("dry_run=True")["freed_bytes"] == 48 * MIB
    (step,) = notebook.reset()["steps"]
    assert (step["name"], step["freed_bytes"]) == ("CuPy FFT plans", 48 * MIB)


def test_beside_a_running_task_only_the_cache_goes(start_notebook):
    notebook = start_notebook("standin")
    notebook.run(PLANS)
    notebook.run("""
        for name in (0, 1):
            on(name, waste, 0); on(name, plan, 16); on(name, waste, 64); on(name, raise_stack)
        task = hold(1)
    """)
    stack = 1024 * 132 * 2048
    assert shares(notebook.reset("dry_run=True, stack=True"), "freed_bytes") == [80 * MIB + stack, 64 * MIB]
    report = notebook.reset("stack=True")
    assert shares(report, "freed_bytes") == [80 * MIB + stack, 64 * MIB]
    assert [(skip["kind"], skip["workers"]) for skip in report["skipped"]] == [("busy", ["1"])]
    assert "on worker 1: a running task may be using them" in notebook.shown
    assert notebook.value("(go_on.set(), task.result())[1]") == "done"
    # No kernel explains this limit, so it may be the user's choice.
    assert shares(notebook.reset(), "freed_bytes") == [0, 16 * MIB]
    assert "%gpureset --dask --stack lowers it" in notebook.shown


def test_a_running_tasks_cuda_graph_keeps_the_cache(start_notebook):
    notebook = start_notebook("standin", n_workers=1)
    notebook.run("""
        def graph(): import cupy; return cupy.cuda.Graph.__new__(cupy.cuda.Graph)
        on(0, waste, 64); task = hold(0, graph)
    """)
    assert notebook.reset()["freed_bytes"] == 0
    assert "a live CUDA graph may use this memory" in notebook.shown


def test_a_worker_whose_cuda_has_failed_is_refused(nvidia, start_notebook):
    notebook = start_notebook("standin")
    notebook.run("on(1, waste, 64); None")
    before = notebook.process_bytes()
    nvidia.fail("cuCtxSynchronize", 700)
    assert states(notebook.reset()) == ["ok", "refused"]
    assert "(CUDA_ERROR_ILLEGAL_ADDRESS). Only client.restart_workers helps.\n" in notebook.shown
    assert notebook.process_bytes() == before


def test_a_computation_survives_being_looked_at_and_reset_all_along(start_notebook):
    notebook = start_notebook("standin", threads_per_worker=2)
    notebook.run("""
        def work(number):
            kept = mib(1 + number % 3)
            return sum(len(tuple(n for n in range(2000))) for _ in range(20)) + number
        on(0, waste, 1); on(1, waste, 1)
        futures, seen = client.map(work, range(600)), set()
        while not seen or not all(future.done() for future in futures):
            with gpumagic.measure(client=client) as measured:
                results = [gpumagic.reset(client=client), gpumagic.snapshot(client=client)]
            seen |= {
                (worker.state, worker.reason) for result in (*results, measured.report) for worker in result.workers
            }
    """)
    assert notebook.value("list(seen)") == [["ok", ""]]
    assert notebook.value("client.gather(futures)") == [40_000 + number for number in range(600)]
