"""Workers and clients that die, hang or lack gpumagic."""

import os
import signal
import time

from tests.support.clusters import ENVIRONMENT, named, states
from tests.support.kernels import MIB

SAMPLERS = "sum('gpumagic' in thread.name for thread in __import__('threading').enumerate())"


def wait_until(condition):
    """The test's own timeout ends it otherwise."""
    while not condition():
        time.sleep(0.1)


def test_a_worker_killed_mid_cell_gets_a_row_and_the_rest_report(any_notebook):
    notebook = any_notebook
    # So that its nanny does not start it again.
    notebook.run("cluster.workers[1].process.on_exit = None; on(1, waste, 8); pid = on(1, os.getpid).result()")
    outcome = notebook.run("""
        %%gpumem --dask -o report --budget 1GiB
        kept = on(0, mib, 64)
        os.kill(pid, signal.SIGKILL)
        "the result"
    """)
    report = notebook.value("report.to_dict()")
    assert outcome.result == "'the result'"
    assert states(report) == ["ok", "left"]
    assert named(report["changes"])["kept"]["delta_bytes"] == report["usage"]["live_bytes"] == 64 * MIB
    assert "1 of 2 workers" in outcome.text
    assert "died or left during the cell" in outcome.text
    assert "was not checked on worker 1" in outcome.text


def test_a_worker_that_its_nanny_restarts_has_left_and_joined(start_notebook):
    notebook = start_notebook(n_workers=1)
    report = notebook.measure("""
        old = address_of(0)
        os.kill(on(0, os.getpid).result(), signal.SIGKILL)
        while set(client.nthreads()) <= {old}: time.sleep(0.05)
        fresh = on(0, mib, 32)
    """)
    assert states(report) == ["left", "joined"]
    assert named(report["changes"])["fresh"]["delta_bytes"] == 32 * MIB
    assert report["usage"]["delta_bytes"] == sum(notebook.process_bytes())
    assert report["usage"]["peak_live_method"] == "sampled"
    assert notebook.shown.count("joined during the cell") == notebook.shown.count("died or left") == 1


def test_a_worker_that_hangs_times_out_and_is_left_with_no_measurement(notebook):
    notebook.run("a = on(0, mib, 16); b = on(1, mib, 16); gpumagic.snapshot(client=client); None")
    _, pid = notebook.on_workers("os.getpid()")
    notebook.run("dask.config.set({'distributed.comm.timeouts.connect': '4s'}); None")
    assert states(notebook.measure(f"os.kill({pid}, signal.SIGSTOP)")) == ["ok", "timed_out"]
    assert "did not answer in 4 s" in notebook.shown
    assert states(notebook.measure("pass")) == ["ok", "timed_out"]
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: notebook.on_workers(SAMPLERS) == [0, 0])
    assert states(notebook.snapshot()) == ["ok", "ok"]


def test_a_worker_without_gpumagic_with_another_version_or_with_a_fault_says_so(start_notebook):
    notebook = start_notebook(n_workers=4)
    notebook.run("""
        def spoil(dask_worker):
            import importlib, sys
            if dask_worker.name == 1:
                sys.modules["gpumagic"] = None
            elif dask_worker.name == 2:
                importlib.import_module("gpumagic").__version__ = "0.0.1"
            elif dask_worker.name == 3:
                importlib.import_module("gpumagic._dask.worker.agent").this_runtime = lambda: 1 / 0
        client.run(spoil); a = on(0, mib, 16)
    """)
    for result in (notebook.reset(), notebook.snapshot(), notebook.measure("pass")):
        assert states(result) == ["ok", "no_gpumagic", "no_gpumagic", "failed"]
        assert result["usage"]["live_bytes"] == 16 * MIB
    for words in ("has no gpumagic; install", "has gpumagic 0.0.1; install", "failed with ZeroDivisionError"):
        assert words in notebook.shown


def test_workers_stop_measuring_for_a_kernel_that_died(start_notebook, start_kernel):
    notebook, other = start_notebook(n_workers=1), start_kernel("simulated", ENVIRONMENT)
    other.run(f"import distributed, time; client = distributed.Client({notebook.value('cluster.scheduler_address')!r})")
    other.client.execute("%%gpumem --dask\ntime.sleep(600)")
    wait_until(lambda: notebook.on_workers(SAMPLERS) == [1])
    os.kill(other.pid, signal.SIGKILL)
    wait_until(lambda: notebook.on_workers(SAMPLERS) == [0])
    assert states(notebook.snapshot()) == ["ok"]


def test_a_cell_that_is_interrupted_or_closes_its_client_keeps_its_outcome(start_notebook):
    notebook = start_notebook(n_workers=1)
    outcome = notebook.attempt("%%gpumem --dask\nprint('now', flush=True); time.sleep(600)", interrupt_on="now")
    assert (outcome.error, "Dask cluster" in outcome.text) == ("KeyboardInterrupt", True)
    outcome = notebook.attempt("%%gpumem --dask\nclient.close(); 42")
    assert (outcome.status, outcome.result) == ("ok", "42")
    assert outcome.text.count("gpumagic could not finish measuring") == 1
    outcome = notebook.attempt("%%gpumem --client client\nprint('it ran')")
    assert (outcome.error, "it ran" in outcome.text) == ("UsageError", False)
    assert "'client' is not connected to a scheduler" in outcome.text
