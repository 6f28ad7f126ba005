"""Parking. On the stand-in, as on a real GPU, a CUDA or NVML call in a parked process blocks, or crashes it."""

import gzip
import json
import os
import re
import subprocess
import sys
import threading
import time
import zipfile

import psutil
import pytest

from gpumagic._ipython.panel import PROTOCOL
from tests.support.kernels import MIB, kernel_environment


def ask_panel(kernel, action):
    code = f"__import__('gpumagic._ipython.panel', fromlist='*').answer(get_ipython(), {PROTOCOL}, {action!r}, {{}})"
    return kernel.value(code)


@pytest.mark.all_packages
def test_the_magic_parks_at_the_end_of_its_cell_and_the_next_resumes(any_kernel):
    kernel = any_kernel
    text = kernel.run("%gpupark\na = cp.empty(64 * MIB, 'u1')\ncp.empty(256 * MIB, 'u1');").text
    assert kernel.process_bytes() == 0
    assert "Parked" in text
    assert ("safety copy of the arrays (64 MiB)" in text, "lost" in text) == (True, False)
    assert "It parks when this cell ends" in text
    kernel.run("# only a comment")
    assert "Still parked" in kernel.run("%gpupark").text
    assert "Resumed" in kernel.run("b = cp.empty(MIB, 'u1')").text
    rows = kernel.rows()
    assert (rows["a"]["size_bytes"], rows["b"]["size_bytes"]) == (64 * MIB, MIB)
    assert "not parked" in kernel.run("%gpuresume").text
    assert kernel.value("[__import__('psutil').Process().children(), 'user_expressions' in vars(get_ipython())]") == [
        [],
        False,
    ]


def test_the_cell_magic_parks_before_its_body_which_can_resume(any_kernel):
    kernel = any_kernel
    kernel.run("import gpumagic, sys; a = cp.empty(64 * MIB, 'u1')")
    text = kernel.run("%%gpupark\n!{sys.executable} -m gpumagic ps").text
    assert re.search(rf"parked .* PID {kernel.pid},", text), text
    assert kernel.process_bytes() == 0
    assert "!gpumagic doctor" in kernel.attempt("%%gpupark\n%gpumem doctor").text
    kernel.run("%%gpupark\nfor _ in range(2): gpumagic.resume()")
    assert kernel.process_bytes() > 64 * MIB


def test_without_a_context_there_is_nothing_to_park(any_kernel):
    assert "nothing to park" in any_kernel.run("%gpupark").text
    assert any_kernel.process_bytes() == 0


def test_nothing_in_the_background_freezes_or_resumes_it(moving_kernel):
    kernel, client = moving_kernel, moving_kernel.client
    kernel.run("""
        import gc, gpumagic
        %gpumem on
        monitor = gpumagic.Monitor(interval=0.05)
        a, loose = filled(MIB), cp.cuda.Memory(MIB)
        class Touchy:
            value = property(lambda self: digest(a) and cp.cuda.Memory(8))
            def __repr__(self): return str(self.value)
        touchy = Touchy()
    """)
    before = kernel.value("digest(a)")
    ask_panel(kernel, "track")
    kernel.attempt("def fail(local): 1 / 0\nfail(cp.cuda.Memory(MIB))")
    kernel.run("gc.disable(); cycle = [cp.cuda.Memory(MIB)]; cycle.append(cycle); del cycle\n%gpupark")
    assert client.complete("touchy.value.", reply=True, timeout=20)["content"]["matches"] == []
    assert client.complete("tou", reply=True, timeout=20)["content"]["matches"] == ["touchy"]
    assert "parked" in client.inspect("touchy", reply=True, timeout=20)["content"]["data"]["text/plain"]
    for options in ({"silent": True}, {"store_history": False}):
        assert (
            client.execute("repr(touchy)", reply=True, timeout=20, stop_on_error=False, **options)["content"]["status"]
            == "error"
        )
    reply = client.execute("", silent=True, user_expressions={"x": "touchy"}, reply=True, timeout=20)
    assert reply["content"]["user_expressions"]["x"]["ename"] == "Refused"
    assert "parked" in ask_panel(kernel, "track")["value"]["no_gpu_reason"]
    assert "host RAM" in ask_panel(kernel, "preview")["error"]
    outcome = kernel.run("%%gpupark\ndel loose\ngc.collect()\n%gpumem\n6 * 7")
    assert (outcome.result, "this kernel is parked" in outcome.text) == ("42", True)
    assert kernel.attempt("%%gpupark\n1 / 0").error == "ZeroDivisionError"
    assert kernel.process_bytes() == 0
    assert not ask_panel(kernel, "resume")["value"]["parked"]
    assert kernel.value("digest(a)") == before
    assert ask_panel(kernel, "park")["value"]["parked"]
    assert kernel.process_bytes() == 0
    assert kernel.exit_code_on_shutdown() == 0


def test_an_interrupt_frees_gpu_code_that_was_run_while_parked(moving_kernel):
    kernel = moving_kernel
    # Through ctypes, so that only the interrupt shows that the call is stuck.
    kernel.run("import ctypes; create = ctypes.CDLL('libcuda.so.1').cuStreamCreate; a = filled(MIB)\n%gpupark")
    assert kernel.attempt("%%gpupark\nimport time; print('go', flush=True); time.sleep(60)", "go").status == "error"
    assert kernel.process_bytes() == 0
    timer = threading.Timer(2, kernel.interrupt)
    timer.start()
    outcome = kernel.attempt("%%gpupark\ncreate(ctypes.byref(ctypes.c_void_p()), 0)\ntime.sleep(1)")
    assert (outcome.error, "Resumed, because" in outcome.text) == ("KeyboardInterrupt", True)
    assert kernel.mib("a") == 1


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("import pynvml", "pynvml.nvmlInit(); pynvml.nvmlDeviceGetCount()"),
        ("from cuda.bindings import driver", "driver.cuStreamCreate(0)"),
    ],
    ids=["NVML", "bindings"],
)
def test_a_call_of_the_driver_itself_resumes_a_parked_cell(moving_kernel, imports, call):
    kernel = moving_kernel
    kernel.run(f"{imports}\na = cp.empty(64 * MIB, 'u1')")
    assert "answered" in kernel.run(f"%%gpupark\n{call}\nprint('answered')").text
    assert kernel.process_bytes() > 64 * MIB
    assert kernel.mib("a") == 64


def test_an_interrupt_of_long_host_code_leaves_it_parked(kernel):
    # `sum` does not look for signals.
    kernel.run("import itertools, time; started = time.process_time(); sum(itertools.repeat(1, 10**7));")
    kernel.run("count = int(6 * 10**7 / (time.process_time() - started))\n%gpupark")
    outcome = kernel.attempt("%%gpupark\nprint('go', flush=True); sum(itertools.repeat(1, count)); time.sleep(9)", "go")
    assert (outcome.error, kernel.process_bytes()) == ("KeyboardInterrupt", 0)


def test_waiting_for_the_gpu_while_parked_is_an_error_and_no_crash(moving_kernel):
    kernel = moving_kernel
    kernel.run("from gpumagic._device.bindings import bindings, checked; a = filled(MIB); before = digest(a)")
    wait = "checked(bindings().cuCtxSynchronize())"
    kernel.run("%gpupark")
    outcome = kernel.attempt(f"%%gpupark\n{wait}")
    assert (outcome.error, "used the GPU while parked" in outcome.text) == ("CudaError", True), outcome.text
    kernel.run(f"{wait}; assert digest(a) == before")


def test_a_helper_that_is_ended_leaves_no_zombie_for_the_shutdown_to_wait_for(moving_kernel):
    moving_kernel.run("a = filled(MIB)\n%gpupark")
    (helper,) = psutil.Process(moving_kernel.pid).children()
    helper.terminate()
    helper.wait(20)
    assert moving_kernel.mib("a") == 1


@pytest.mark.parametrize("step", ["take", "restore"])
@pytest.mark.newest_only
def test_a_fault_or_an_interrupt_loses_nothing(moving_kernel, step):
    kernel = moving_kernel
    kernel.run("a = filled(MIB)")
    before = kernel.value("digest(a)")
    for fault in ("error", "interrupt", "signal"):
        kernel.run(f"calls = inject('gpumagic._device.checkpoint.ProcessCheckpoint.{step}', {fault!r})")
        texts = kernel.attempt("%gpupark").text + kernel.attempt("%gpuresume").text
        assert "injected" in texts or "Interrupt" in texts
        kernel.run("pass")
        assert kernel.value("[digest(a), len(calls)]") == [before, 1]


SCRIPT = """
{import_cp}
import gpumagic, gzip, sys, zipfile
a, loose = cp.empty(2**20), cp.cuda.Memory(8)
with gpumagic.measure() as measured:
    report = gpumagic.park()
assert report.parked and report.gpus[0].before_bytes == -measured.report.gpus[0].delta_bytes
assert gpumagic.park().gpus == () and "parked" in gpumagic.snapshot().no_gpu_reason
assert gpumagic.resume().gpus[0].after_bytes == report.host_bytes
unclosed, packed = open(sys.argv[1], "w"), gzip.open(sys.argv[1] + ".gz", "wt")
archive = zipfile.ZipFile(sys.argv[1] + ".zip", "w")
assert "gpumagic.resume()" in gpumagic.park().to_text()
unclosed.write("saved"), packed.write("saved"), archive.writestr("out", "saved")
sys.exit(3)
"""


@pytest.mark.parametrize("kind", ["standin", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_script_parks_resumes_and_exits_while_parked(kind, nvidia, tmp_path):
    code = SCRIPT.format(
        import_cp="import tests.support.standin.cupy_stubs; " * (kind == "standin") + "import cupy as cp"
    )
    environment = kernel_environment(nvidia.environment if kind == "standin" else {})
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "out"], env=environment, capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (3, b"")
    assert (tmp_path / "out").read_text() == "saved"
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"saved"
    assert zipfile.Path(tmp_path / "out.zip", "out").read_text() == "saved"


@pytest.fixture
def kernel(start_kernel):
    kernel = start_kernel("standin")
    kernel.run(f"{kernel.import_cp}\na = cp.empty(2**30, 'u1')")
    return kernel


def test_without_room_it_stays_parked_and_can_be_tried_again(kernel, nvidia):
    kernel.run("%gpupark")
    # It would fit, but not with a margin.
    nvidia.add_process((16 * 1024 - 600 - 1524 - 100) * MIB)
    outcome = kernel.attempt("ran = True")
    assert (outcome.error, "did not run" in outcome.text, "python" in outcome.text) == ("Refused", True, True), (
        outcome.text
    )
    assert kernel.attempt("%gpuresume\nran = True").error == "Refused"
    assert kernel.attempt("%%gpupark\n%unload_ext gpumagic").error == "Refused"
    assert kernel.run("%%gpupark\n'ran' in globals()").result == "False"
    assert kernel.process_bytes() == 0
    nvidia.add_process(0)
    assert kernel.mib("a") == 1024


@pytest.mark.newest_only
def test_room_that_is_not_steady_is_not_trusted(kernel, nvidia):
    kernel.run("%gpupark")
    done = threading.Event()

    def churn():
        while not done.wait(0.07):
            nvidia.add_process(int(time.monotonic() * 8) % 2 * 8 * 2**30)

    threading.Thread(target=churn).start()
    try:
        assert "not steady" in kernel.attempt("%gpuresume").text
    finally:
        done.set()


@pytest.mark.newest_only
def test_the_drivers_failures(kernel, nvidia):
    for call in ("cuStreamCreate", "cuStreamBeginCapture", "cuCheckpointProcessLock", "cuCheckpointProcessCheckpoint"):
        nvidia.fail(call, 304)
        assert re.search("could not park.*every array is unchanged", kernel.attempt("%gpupark").text)
        (nvidia.folder / "fail" / call).unlink()
        assert kernel.mib("a") == 1024
    kernel.run("%gpupark")
    nvidia.fail("cuCheckpointProcessUnlock", 304)
    assert "stays parked" in kernel.attempt("pass").text
    (nvidia.folder / "fail/cuCheckpointProcessUnlock").unlink()
    assert kernel.mib("a") == 1024


@pytest.mark.newest_only
def test_without_host_ram_for_a_safety_copy_it_parks_only_by_force(kernel, nvidia):
    kernel.run("from unittest import mock; mock.patch('gpumagic._device.host.available_bytes', lambda: 2**31).start();")
    outcome = kernel.attempt("%gpupark")
    assert (outcome.error, kernel.process_bytes()) == ("Refused", 1524 * MIB)
    assert all(words in outcome.text for words in ("no safety copy", "%gpupark --offload", "%gpupark --force"))
    assert "Parked" in kernel.run("%gpupark --offload").text
    assert "never risks a value" in kernel.attempt("%gpupark --force --idle 1h").text
    assert "that GPU data is lost" in kernel.run("kept = a\n%gpupark --force").text
    nvidia.fail("cuCheckpointProcessRestore", 2)
    assert all("GPU data is lost" in kernel.attempt(code).text for code in ("pass", "%gpuresume"))
    assert "again later" not in kernel.attempt("pass").text
    outcome = kernel.run("%%gpupark\n1 + 1")
    assert (outcome.result, "data is lost" in outcome.text) == ("2", True)


@pytest.mark.parametrize(("flag", "error"), [("", 2), ("--offload", 2), ("", 801)])
def test_the_values_survive_a_restore_that_fails(start_kernel, nvidia, flag, error):
    kernel = start_kernel("standin")
    kernel.run(f"{kernel.import_cp}\nfrom tests.support.contents import *\nimport numpy")
    kernel.run(
        f"a, b = filled(2**21), filled(999, 1); held = b.data; part = a.reshape(-1, 4)[::-2, 1]\n%gpupark {flag}"
    )
    nvidia.fail("cuCheckpointProcessRestore", error)
    outcome = kernel.attempt("ran = True")
    assert (outcome.error, "values are safe" in outcome.text) == ("Refused", True), outcome.text
    kernel.run("""
        first, second = (numpy.random.default_rng(n).integers(0, 256, x.size, "u1") for n, x in enumerate([a, b]))
        assert (a.get() == first).all() and (cp.asnumpy(b) == second).all() and "ran" not in globals()
        assert (part.get() == first.reshape(-1, 4)[::-2, 1]).all()
    """)
    assert "cannot use the GPU again" in kernel.attempt("cp.empty(2**24)").text


@pytest.mark.newest_only
def test_parking_with_offload_needs_only_the_contexts_room(kernel, nvidia):
    kernel.run("small, mine = cp.empty(2**26, 'u1'), cp.empty(2**22, 'u1')\n%gpuoffload mine")
    assert "only 500 MiB of it needs room" in kernel.run("%gpupark --offload").text
    assert kernel.process_bytes() == 0
    nvidia.add_process((16 * 1024 - 600 - 500 - 700) * MIB)
    assert "1.00 GiB of a stays in host RAM" in kernel.run("pass").text
    assert [row["name"] for row in kernel.ledger()["offloaded"]] == ["a", "mine"]
    nvidia.add_process(0)
    kernel.run("%gpuoffload --undo a\n%gpupark --offload")
    assert "Resumed" in kernel.run("pass").text
    assert (kernel.mib("a"), [row["name"] for row in kernel.ledger()["offloaded"]]) == (1024, ["mine"])


@pytest.mark.newest_only
def test_without_a_checkpoint_it_still_offloads(kernel, nvidia):
    nvidia.fail("cuCheckpointProcessGetState", 801)
    assert "%gpupark --offload" in kernel.attempt("%gpupark").text
    assert "The CUDA context stays, since the driver" in kernel.run("%gpupark --offload").text
    assert kernel.process_bytes() == 500 * MIB
    assert kernel.mib("a") == 1024


@pytest.mark.newest_only
def test_resuming_can_wait_for_room(kernel, nvidia):
    kernel.run("%gpupark")
    nvidia.add_process(15 * 2**30)
    threading.Timer(4, kernel.interrupt).start()
    outcome = kernel.attempt("%gpuresume --wait")
    assert (outcome.error, kernel.process_bytes()) == ("KeyboardInterrupt", 0)
    threading.Timer(4, nvidia.add_process, [0]).start()
    text = kernel.run("%gpuresume --wait").text
    assert re.search(rf"Waiting for room.*PID {os.getpid()}", text), text
    assert kernel.mib("a") == 1024


@pytest.mark.all_packages
@pytest.mark.newest_only
def test_gpu_code_in_a_parked_cell_says_what_it_waits_for_and_goes_on(start_kernel, nvidia, monkeypatch):
    # With this variable, ipykernel does not pass on what other processes write.
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    kernel = start_kernel("standin")
    kernel.run(
        f"{kernel.import_cp}\nfrom tests.support.contents import *\nfrom cuda.bindings import driver; import numpy, os"
    )
    kernel.run("a, b, out = filled(2**20), filled(8), numpy.empty(2**20, 'u1'); before, held = digest(a), b.data")
    kernel.run("import pynvml; pynvml.nvmlInit()")
    kernel.run("%gpupark --offload")
    text = kernel.run("""
        %%gpupark
        copy = lambda: driver.cuMemcpy(out.ctypes.data, b.data.ptr, 8)
        saver = __import__("threading").Thread(target=copy, name="saver")
        monitor = __import__("threading").Thread(target=pynvml.nvmlDeviceGetCount, name="monitor")
        saver.start()
        monitor.start()
        os.system("sleep 5")
    """).text
    assert sorted(re.findall(r"The thread '(\w+)' may be waiting", text)) == ["monitor", "saver"], text
    assert kernel.process_bytes() == 0
    nvidia.add_process(16 * 2**30 - 900 * MIB)
    threading.Timer(7, nvidia.add_process, [0]).start()
    text = kernel.run("""
        %%gpupark
        address = a.data.ptr
        answers = driver.cuMemcpy(out.ctypes.data, a.data.ptr, a.size), driver.cuCtxSynchronize(), a.data.ptr - address
        monitor.join()
        saver.join()  # beside a working thread, the arrays would stay in host RAM
    """).text
    assert all(words in text for words in ("waits until", "parked kernel resumes", "Resumed, because")), text
    assert kernel.value("[int(answers[0][0]), int(answers[1][0]), answers[2], digest(a) == before]") == [0, 0, 0, True]
    assert ("stays in host RAM" in text, kernel.mib("a")) == (False, 1)
    kernel.run("%gpupark --offload")
    text = kernel.run("""
        %%gpupark
        done = __import__("threading").Event()
        __import__("threading").Thread(target=lambda: [a, done.wait(60)]).start()
        driver.cuMemcpy(out.ctypes.data, a.data.ptr, a.size)
    """).text
    assert "stays in host RAM" in text


@pytest.mark.newest_only
def test_refusals(kernel, nvidia):
    def check(words):
        outcome = kernel.attempt("%gpupark")
        assert (outcome.error, words in outcome.text) == ("Refused", True), outcome.text
        assert kernel.process_bytes() > 1024 * MIB

    for name, value, words in (
        ("cuda_version", 12040, "driver 570"),
        ("fail/cuCheckpointProcessGetState", 801, "profiler"),
        ("fail/cuCheckpointProcessGetState", 304, "OPERATING_SYSTEM"),
        ("process_bytes", 0, "no memory figures"),
    ):
        nvidia.write(name, value)
        check(words)
        (nvidia.folder / name).unlink()
    for target, value, words in (
        ("platform.release", "lambda: '6.6-microsoft-standard-WSL2'", "WSL2"),
        ("gpumagic._device.host.available_bytes", "lambda: 2**30", "host RAM"),
        ("sys.executable", "'/bin/false'", "checks for room"),
    ):
        kernel.run(f"from unittest import mock; patch = mock.patch({target!r}, {value}); patch.start();")
        check(words)
        kernel.run("patch.stop();")
    kernel.run("m = cp.cuda.malloc_managed(2**20)")
    check("managed memory")
    assert "Parked" in kernel.run("del m\n%gpupark").text


@pytest.mark.newest_only
def test_it_is_suggested_only_where_it_may_work(kernel):
    def is_suggested(magic):
        return "%gpupark frees all" in kernel.attempt(magic).text

    kernel.run("import cupyx; host = cupyx.empty_pinned(1000)")
    assert (is_suggested("%gpureset"), is_suggested("%gpureset --context")) == (True, True)
    kernel.run("pool = cp.cuda.MemoryPool(cp.cuda.malloc_managed); m = cp.ndarray(8, 'u1', pool.malloc(8))")
    assert (is_suggested("%gpureset"), is_suggested("%gpureset --context")) == (False, False)
    assert is_suggested("%gpureset m")
    kernel.run("""
        from unittest import mock
        import gpumagic
        with mock.patch("gpumagic._device.cupti.tracing"), gpumagic.measure(native=True): pass
    """)
    assert (is_suggested("%gpureset"), is_suggested("%gpureset --context")) == (False, False)


@pytest.mark.newest_only
def test_ps_shows_it_until_it_resumes_or_dies(kernel, nvidia):
    def ps(*flags):
        command = [sys.executable, "-m", "gpumagic", "ps", *flags]
        return subprocess.run(
            command, env=kernel_environment(nvidia.environment), capture_output=True, text=True
        ).stdout

    def listed():
        processes = json.loads(ps("--json"))["gpus"][0]["processes"]
        return [(row["size_bytes"], row["parked_bytes"]) for row in processes if row["pid"] == kernel.pid]

    kernel.run("%gpupark")
    assert listed() == [(0, 1524 * MIB)]
    assert "1.49 GiB to take back" in ps()
    kernel.run("pass")
    assert listed() == [(1524 * MIB, None)]
    kernel.run("%gpupark")
    kernel.close()
    assert listed() == []


def test_parking_inside_a_measured_cell(moving_kernel):
    moving_kernel.run("import gpumagic; a = filled(MIB)")
    assert (
        "this kernel is parked" not in moving_kernel.run("%%gpumem --lines\ngpumagic.park(); gpumagic.resume();").text
    )
    moving_kernel.run("%%gpumem --lines\ngpumagic.park();")
    assert moving_kernel.process_bytes() == 0
    assert moving_kernel.mib("a") == 1


def test_a_thread_or_task_that_can_use_the_gpu_is_named(any_kernel):
    kernel = any_kernel
    kernel.run("""
        import asyncio, threading
        a, go, stop = cp.empty(MIB, "u1"), threading.Event(), asyncio.Event()
        thread = threading.Thread(target=lambda: go.wait() and a.size, name="server"); thread.start()
        async def poll(): await stop.wait(); return a.size
        task = asyncio.get_running_loop().create_task(poll(), name="poller")
        timer = asyncio.get_running_loop().call_later(999, lambda: a.size)
    """)
    for name, end in (
        ("thread 'server'", "go.set(); thread.join()"),
        ("task 'poller'", "stop.set(); await task;"),
        ("a timer", "timer.cancel()"),
    ):
        outcome = kernel.attempt("%gpupark")
        assert (outcome.error, name in outcome.text, kernel.process_bytes() > 0) == ("Refused", True, True)
        kernel.run(end)
    kernel.run("server = await asyncio.start_unix_server(lambda reader, writer: a.size, 'socket')")
    assert "on the event loop" in kernel.attempt("%gpupark").text
    kernel.run("server.close(); await asyncio.sleep(0)\n%gpupark")
    assert kernel.process_bytes() == 0


@pytest.mark.newest_only
def test_a_host_thread_goes_on_building_its_tuple_while_parked(any_kernel):
    any_kernel.run("""
        import threading
        a, go, built = cp.empty(MIB, "u1"), threading.Event(), []
        thread = threading.Thread(target=lambda: built.append(tuple(go.wait(99) for _ in range(16)))); thread.start()
        %gpupark
    """)
    any_kernel.run("%%gpupark\ngo.set(); thread.join(); assert built == [(True,) * 16]")
    assert any_kernel.process_bytes() == 0


@pytest.mark.parametrize("cell", ["resume()", "exit()", "gpuresume()", "gpumagic.resume()", "%gpuresume?\nresume()"])
def test_a_function_of_the_users_resumes_first_whatever_its_name(shell, cell):
    shell.run("""
import types
from gpumagic._setup.runtime import this_runtime
a, seen = mib(1), []
resume = exit = gpuresume = lambda: seen.append(this_runtime().suspension)
gpumagic = types.SimpleNamespace(resume=resume)
%gpupark""")
    shell.run(cell)
    assert shell.user_ns["seen"] == [None]


def test_our_own_resume_is_left_to_do_it_under_any_name(shell):
    shell.run("from gpumagic import resume as back; a = mib(1)\n%gpupark")
    shell.run("back()")
    assert shell.user_ns["_"].gpus
