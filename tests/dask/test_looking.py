"""Snapshots and measured cells, on real worker processes."""

from tests.support.clusters import named, shares, states
from tests.support.kernels import MIB

PERSIST = """
import dask.array as da, numpy as np
def chunks(name, count, size):
    return da.map_blocks(lambda: mib(size), chunks=((1,) * count,), meta=np.empty(0, "u1"), token=name)
"""


def test_the_figures_agree_with_the_driver_and_results_go_to_their_variables(any_notebook):
    notebook = any_notebook
    notebook.run(PERSIST)
    notebook.run("""
        lazy = None
        x = chunks("load", 8, 16).persist(); wait(x)
        lazy = x[::-1]
        jobs = {"big": [on(1, mib, 512)]}
        client.publish_dataset(shared=on(0, lambda: mib(32)))
        on(0, waste, 64); None
    """)
    snapshot = notebook.snapshot()
    rows, outside = named(snapshot["rows"]), notebook.process_bytes()
    assert shares(snapshot, "process_bytes") == outside
    assert sum(row["size_bytes"] for row in rows.values()) == snapshot["usage"]["process_bytes"] == sum(outside)
    ((gpu,),) = [host["gpus"] for host in snapshot["hosts"]]
    assert gpu["memory"]["used_bytes"] == gpu["usage"]["process_bytes"]
    assert gpu["other_processes"] == []
    held = {name: (row["kind"], row["size_bytes"] // MIB, row["prefixes"]) for name, row in rows.items()}
    assert held["x"] == ("variable", 128, ["load"])
    assert held["jobs"] == ("variable", 512, ["mib"])
    assert held["lambda"] == ("task", 32, ["lambda"])
    assert rows["x"]["also_held_by"] == ["lazy"]
    assert snapshot["usage"]["cache_bytes"] == 64 * MIB
    assert (snapshot["standout"]["worker"], snapshot["standout"]["holder"]) == ("1", "jobs")
    assert "%gpureset --dask gives this back" in notebook.shown


def test_a_cell_reports_each_workers_peak_and_what_changed(any_notebook):
    notebook = any_notebook
    # The workers import their array library only within this cell.
    report = notebook.measure("old = on(0, mib, 32); kept = on(1, mib, 64); on(1, waste, 256); None")
    assert shares(report, "peak_live_bytes") == [32 * MIB, 320 * MIB]
    assert shares(report, "peak_live_method") == ["exact", "exact"]
    assert (report["usage"]["peak_live_bytes"], report["usage"]["peak_live_method"]) == (352 * MIB, "sum")
    assert shares(report, "delta_bytes") == notebook.process_bytes()
    assert report["standout"]["worker"] == "1"
    report = notebook.measure("del old; new = on(0, mib, 128)")
    changes = named(report["changes"])
    assert (changes["old"]["status"], changes["old"]["delta_bytes"]) == ("freed", -32 * MIB)
    assert (changes["new"]["status"], changes["new"]["delta_bytes"]) == ("new", 128 * MIB)
    assert sum(change["delta_bytes"] for change in changes.values()) == report["usage"]["delta_bytes"]
    assert named(notebook.measure("del new")["changes"])["new"]["status"] == "freed"
    samplers = "[thread.name for thread in __import__('threading').enumerate() if 'gpumagic sampler' in thread.name]"
    assert notebook.on_workers(samplers) == [[], []]


def test_the_cell_is_a_plain_cell_and_a_budget_holds_for_each_worker(notebook):
    outcome = notebook.run("%%gpumem --dask --budget 100MiB\na = on(0, mib, 64); b = on(1, mib, 64)\n6 * 7")
    assert outcome.result == "42"
    assert "Within the budget of 100 MiB for each worker." in outcome.text
    outcome = notebook.attempt("%%gpumem --dask -q --budget 100MiB\non(1, waste, 64);")
    assert outcome.error == "BudgetExceeded"
    assert "worker 1 on simulated GPU 0 of 127.0.0.1 peaked at 128 MiB, 28 MiB above" in outcome.text
    assert "Dask cluster" not in outcome.text
    outcome = notebook.attempt("%%gpumem --dask --budget 1MiB\n1 / 0")
    assert (outcome.error, "Dask cluster" in outcome.text) == ("ZeroDivisionError", True)
    # As an exported notebook runs it.
    outcome = notebook.run("get_ipython().run_cell_magic('gpumem', '--client client', 'c = on(0, mib, 8)\\n5')")
    assert (outcome.result, "+8 MiB  c " in outcome.text) == ("5", True)
    assert notebook.attempt("get_ipython().run_cell_magic('gpumem', '--dask --budget 1MiB', '5')").error == (
        "BudgetExceeded"
    )


def test_the_functions_take_a_client_nest_and_name_locals(notebook):
    notebook.run("""
        def work():
            with gpumagic.measure(client=client) as outer:
                first = on(0, mib, 16)
                with gpumagic.measure(client=client) as inner:
                    second = on(0, mib, 32)
            return outer.report, inner.report, gpumagic.snapshot(client=client)
        outer, inner, snapshot = work()
    """)
    grown = "{change.name: change.delta_bytes // MIB for change in %s.changes if change.part == 'variable'}"
    assert notebook.value(grown % "outer") == {"first": 16, "second": 32}
    assert notebook.value(grown % "inner") == {"second": 32}
    assert notebook.value("[row.name for row in snapshot.rows[:2]]") == ["second", "first"]
    outcome = notebook.attempt("with gpumagic.measure(client=client, budget='8MiB'): on(0, waste, 16)")
    assert outcome.error == "BudgetExceeded"


def test_an_old_output_is_named_with_a_command_that_frees_it(notebook):
    notebook.run("on(0, mib, 64)")
    row = notebook.snapshot()["rows"][0]
    assert (row["kind"], row["size_bytes"]) == ("output", 64 * MIB)
    assert notebook.reset()["usage"]["live_bytes"] == 64 * MIB
    notebook.run(row["advice"].split("`")[1])
    assert notebook.snapshot()["usage"]["live_bytes"] == 0


def test_looking_keeps_nothing_alive_and_starts_no_gpu(start_notebook):
    notebook = start_notebook("standin")
    assert states(notebook.measure("pass")) == ["ok", "ok"]
    assert notebook.shown.count("is not using a GPU") == 2
    notebook.reset()
    assert notebook.process_bytes() == [0, 0]
    assert notebook.on_workers("'cupy' in __import__('sys').modules") == [False, False]
    notebook.run("import gc; client.run(gc.disable); gc.disable(); a = on(0, mib, 64)")
    notebook.measure("pass")
    notebook.snapshot()
    notebook.reset("dry_run=True")
    notebook.run("del a")
    assert notebook.snapshot()["usage"]["live_bytes"] == 0


def test_actors_and_what_tasks_left_in_modules_are_named(notebook):
    notebook.run("""
        class Model:
            def __init__(self): self.weights = mib(48)
        def leak(): import json; json.forgotten = mib(24)
        model = client.submit(Model, actor=True, workers=[0]).result()
        on(1, leak); None
    """)
    rows = named(notebook.snapshot()["rows"])
    assert (rows["model"]["size_bytes"], rows["json.forgotten"]["size_bytes"]) == (48 * MIB, 24 * MIB)


def test_beside_a_running_task_the_heap_is_never_listed(start_notebook):
    """Listing it would break a task that is in the middle of building a tuple."""
    notebook = start_notebook("standin", n_workers=1)
    notebook.run("""
        def count_listings():
            import gc
            gc.listings, original = [], gc.get_objects
            gc.get_objects = lambda *arguments: gc.listings.append(1) or original(*arguments)
        client.run(count_listings); None
    """)
    report = notebook.measure("task = hold(0, lambda: mib(64))")
    assert (report["workers"][0]["running_tasks"], report["usage"]["peak_live_bytes"]) == (1, 64 * MIB)
    assert "1 task running" in notebook.shown
    assert "Not all computed yet: task." in notebook.shown
    notebook.measure("pass")
    notebook.snapshot()
    notebook.reset()
    assert notebook.on_workers("__import__('gc').listings") == [[]]
    assert notebook.value("(go_on.set(), task.result())[1]") == "done"


def test_workers_in_one_process_are_counted_once(start_notebook):
    notebook = start_notebook(processes=False, n_workers=3, host=None)
    report = notebook.measure("a = on(0, mib, 16); b = on(2, mib, 32); on(1, waste, 64); None")
    assert states(report) == ["ok", "shared", "shared"]
    assert report["usage"]["process_bytes"] == notebook.kernel.process_bytes()
    assert [named(report["changes"])[name]["delta_bytes"] for name in "ab"] == [16 * MIB, 32 * MIB]
    assert "one process with workers 1, 2" in notebook.shown
    assert notebook.reset()["freed_bytes"] == 64 * MIB


def test_workers_on_gpus_of_their_own_are_listed_by_the_number_in_nvidia_smi(nvidia, start_notebook):
    nvidia.set_gpus(3)
    notebook = start_notebook("standin")
    # As dask-cuda does it: each worker's cuda:0 is another card.
    notebook.run("""
        client.run(lambda dask_worker: os.environ.update(CUDA_VISIBLE_DEVICES=str(2 - dask_worker.name)))
        a = on(0, mib, 16); b = on(1, mib, 32); on(0, waste, 64); on(1, waste, 128); None
    """)
    nvidia.add_process(100 * MIB, row=1)
    (host,) = notebook.snapshot()["hosts"]
    assert [(gpu["gpu"]["index"], gpu["shares"][0]["worker"]) for gpu in host["gpus"]] == [(1, "1"), (2, "0")]
    assert [gpu["usage"]["live_bytes"] for gpu in host["gpus"]] == [32 * MIB, 16 * MIB]
    assert "other processes 100 MiB" in notebook.shown
    outcome = notebook.attempt("%gpureset --dask --device 7")
    assert (outcome.error, "'7' is not a GPU" in outcome.text) == ("UsageError", True)
    assert notebook.reset("device=2")["freed_bytes"] == 64 * MIB
    assert notebook.reset("device='cuda:0'")["freed_bytes"] == 128 * MIB
