"""A real LocalCluster, started from a real kernel."""

from textwrap import dedent

# Distributed's own look at the GPUs asks for more than the stand-in driver has.
ENVIRONMENT = {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False", "DASK_TEMPORARY_DIRECTORY": "."}
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}

_START = """
import os, signal, time
import dask, distributed, gpumagic
from distributed import wait
MIB = 2**20

def mib(count):
    {import_cp}
    return cp.empty(count * MIB, "u1")

def waste(count):
    mib(count)

def address_of(name):
    return next(address for address, worker in client.scheduler_info()["workers"].items() if worker["name"] == name)

def on(name, function, *arguments):
    "Runs a task on this worker, and gives its finished future."
    future = client.submit(function, *arguments, workers=[name], pure=False)
    wait(future)
    assert future.status == "finished", future.exception()
    return future

def hold(name, function=lambda: None):
    "Starts a task that runs on this worker until `go_on.set()`."
    def run():
        kept = function()
        distributed.Event("running").set()
        distributed.Event("go on").wait()
        return "done"
    future = client.submit(run, workers=[name], pure=False)
    distributed.Event("running").wait()
    return future

cluster = distributed.LocalCluster(silence_logs=50, **{options!r})
client = distributed.Client(cluster)
go_on = distributed.Event("go on")
"""


class Notebook:
    def __init__(self, kernel, **options):
        self.kernel = kernel
        self.run = kernel.run
        self.attempt = kernel.attempt
        self.value = kernel.value
        options = {"n_workers": 2, "threads_per_worker": 1, **LOCAL, **options}
        kernel.run(_START.format(import_cp=kernel.import_cp, options=options))

    def on_workers(self, expression):
        """Evaluates the expression on each worker, and lists the values in the order of the workers' names."""
        found = self.value(f"list(client.run(lambda dask_worker: (dask_worker.name, {expression})).values())")
        return [value for _, value in sorted(found)]

    def process_bytes(self):
        """Gives each worker's GPU memory, as seen from outside."""
        return list(map(self.kernel.outside, self.on_workers("os.getpid()")))

    def snapshot(self, flags=""):
        self.shown = self.run(f"%gpumem --dask -o _result {flags}").text
        return self.value("_result.to_dict()")

    def measure(self, code, flags=""):
        self.shown = self.run(f"%%gpumem --dask -o _result {flags}\n{dedent(code)}").text
        return self.value("_result.to_dict()")

    def reset(self, keywords=""):
        self.shown = self.run(f"_result = gpumagic.reset(client=client, {keywords}); print(_result)").text
        return self.value("_result.to_dict()")


def named(entries):
    return {entry["name"]: entry for entry in entries}


def states(result):
    return [worker["state"] for worker in result["workers"]]


def shares(result, field):
    return [share["usage"][field] for host in result["hosts"] for gpu in host["gpus"] for share in gpu["shares"]]
