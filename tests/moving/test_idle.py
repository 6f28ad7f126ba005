"""Idle kernels. A test waits for what the timer does, or for its next checks, and never for a fixed time."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from queue import Empty

import pytest

from gpumagic._core.errors import BadArgument
from gpumagic._core.units import parse_duration
from gpumagic._device.parked_registry import idle_processes, machine_lock, parked_processes
from gpumagic._ipython.panel import PROTOCOL
from tests.conftest import newest_only
from tests.support.kernels import MIB, ROOT, TIMEOUT, kernel_environment
from tests.support.servers import eventually

TIMER = "get_ipython().magics_manager.registry['GpuMagics'].hooks.session.idle_timer"
# Notes each check in a file, since a parked or busy kernel cannot be asked.
COUNT_CHECKS = f"""
def count_checks(timer, file):
    check = type(timer)._check
    def counted(self):
        check(self)
        with open(file, "a") as counts: counts.write(".")
    type(timer)._check = counted
count_checks({TIMER}, {{!r}})
"""


def is_parked(kernel):
    return kernel.pid in parked_processes() and kernel.process_bytes() == 0


def wait_until_parked(kernel):
    eventually(lambda: is_parked(kernel))


def wait_for_status(kernel, condition):
    return eventually(lambda: idle_processes().get(kernel.pid), until=lambda status: status and condition(status))


@pytest.fixture
def arm(tmp_path):
    """Sets a timer of one second. What it gives waits until the kernel has had twice that to act."""

    def start(kernel, line="%gpupark --idle 1s"):
        file = tmp_path / f"{kernel.pid}.checks"
        file.touch()
        kernel.run(f"{line}\n{COUNT_CHECKS.format(str(file))}")

        def wait_for_checks():
            goal = file.stat().st_size + 9
            eventually(lambda: file.stat().st_size >= goal or is_parked(kernel))

        return wait_for_checks

    return start


@pytest.fixture
def kernel(start_kernel):
    kernel = start_kernel("simulated")
    kernel.run(f"{kernel.import_cp}\ndef mib(count): return cp.empty(count * 2**20, 'u1')\na = mib(64)")
    return kernel


def messages_waiting(kernel):
    messages = []
    try:
        while True:
            messages.append(kernel.client.get_iopub_msg(timeout=0.5))
    except Empty:
        return messages


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"30m": 1800, "90 s": 90, "2H": 7200, "1.5h": 5400, "1h30m": 5400, "1 hour, 5 min": 3900, " Off": 0}.items(),
)
def test_times_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("30", "30s, 30m or 30h"),
        ("0s", "less than a second"),
        *((text, "not a time") for text in ("", "-5m", "3ms", "1h30")),
    ],
)
def test_a_bad_time_is_named(text, words):
    with pytest.raises(BadArgument, match=words):
        parse_duration(text)


def test_a_terminal_has_no_timer(shell):
    assert "needs a Jupyter kernel" in shell.run("%gpupark --idle 30m")


@pytest.mark.parametrize("flags", ["", newest_only("--offload")])
def test_it_parks_each_time_in_silence_and_the_next_cell_says_so(moving_kernel, flags):
    kernel = moving_kernel
    kernel.run("a = filled(MIB); before = digest(a)\n(lambda out: lambda: out)(filled(2 * MIB))")
    kernel.attempt("1 / 0")
    panel = f"__import__('gpumagic._ipython.panel', fromlist='*').answer(get_ipython(), {PROTOCOL}, 'track', {{}})"
    assert kernel.value(panel)["value"]["ledgers"]
    assert "idle for 1 second" in kernel.run(f"%gpupark --idle 1 s {flags}").text
    for _ in range(2):
        wait_until_parked(kernel)
        assert messages_waiting(kernel) == []
        outcome = kernel.run("assert digest(a) == before and len(Out) == 1 and __import__('sys').last_value")
        addresses = "The arrays have new raw addresses. " if flags else ""
        deed = f"gpumagic parked this kernel: .* intact. {addresses}"
        line = rf"^At \d\d:\d\d \S+, after .* idle, {deed}Resumed in [\d.]+ s\.$"
        assert (bool(re.search(line, outcome.text, re.MULTILINE)), len(outcome.html)) == (True, 1), outcome.text
    assert "does not park" in kernel.run("%gpupark --idle off").text
    assert "idle" not in kernel.run("pass").text


def test_a_profile_arms_a_kernel_that_never_loads_the_extension(start_kernel, tmp_path):
    profile = tmp_path / "ipython/profile_default"
    profile.mkdir(parents=True)
    (profile / "ipython_config.py").write_text(
        "c.InteractiveShellApp.extra_extensions.append('gpumagic')\n"
        "c.GpuMagics.idle_reclaim = 1\nc.GpuMagics.idle_park = '2h'"
    )
    kernel = start_kernel("simulated", {"IPYTHONDIR": str(profile.parent)}, load=False)
    kernel.attempt(f"{kernel.import_cp}\ndef fail(local): 1 / 0\nfail(cp.empty(2**24, 'u1'))")
    kernel.run("[cp.empty(2**23, 'u1'), cp.empty(2**28, 'u1')][0]")
    status = wait_for_status(kernel, lambda status: status.has_freed)
    assert 3600 < status.parks_in_seconds < 7200
    assert "emptied this kernel's caches" in kernel.run("pass").text
    rows = kernel.rows()
    assert (rows["last traceback"]["size_bytes"], rows["Out[2]"]["size_bytes"]) == (16 * MIB, 8 * MIB)
    assert "still empties its caches" in kernel.run("%gpupark --idle off").text
    for cell in ("%config GpuMagics.top = 5", "%reload_ext gpumagic"):
        assert kernel.run(f"{cell}\n%config GpuMagics.idle_park").result == "0.0"


def test_the_way_to_stop_it_for_good_works(start_kernel, tmp_path):
    shared = tmp_path / "ipython_kernel_config.py"
    shared.write_text("c.InteractiveShellApp.extra_extensions.append('gpumagic')\nc.GpuMagics.idle_park = 1\n")
    # IPython reads the system's folders from this module.
    (tmp_path / "sitecustomize.py").write_text(
        f"import IPython.core.application as module\nmodule.SYSTEM_CONFIG_DIRS[:] = [{str(tmp_path)!r}]"
    )
    environment = {"IPYTHONDIR": str(tmp_path / "home"), "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    kernel = start_kernel("simulated", environment, load=False)
    kernel.run(f"{kernel.import_cp}\nx = cp.empty(2**20, 'u1')")
    eventually(lambda: is_parked(kernel))
    text = kernel.run("%gpupark --idle off\npass").text
    assert f"That is set in {shared}." in text
    line, file = re.search(r"for good, add (.+) to (\S+)\.$", text, re.MULTILINE).groups()
    Path(file).write_text(line)
    assert start_kernel("simulated", environment, load=False).run("%config GpuMagics.idle_park").result == "0.0"


def test_a_bad_setting_costs_only_itself(shell):
    shell.extension_manager.unload_extension("gpumagic")
    shell.config.GpuMagics.update(idle_park="60", top=3)
    with pytest.warns(RuntimeWarning, match="idle_park: '60' could mean 60s, 60m or 60h"):
        shell.extension_manager.load_extension("gpumagic")
    magics = shell.magics_manager.registry["GpuMagics"]
    assert (magics.idle_park, magics.top) == (0, 3)


@pytest.mark.all_packages
def test_a_profiles_bad_setting_is_in_the_kernels_log(start_kernel, tmp_path, capfd):
    (tmp_path / "profile_default").mkdir()
    (tmp_path / "profile_default/ipython_config.py").write_text(
        "c.InteractiveShellApp.extra_extensions.append('gpumagic')\nc.GpuMagics.idle_park = '60'"
    )
    kernel = start_kernel("simulated", {"IPYTHONDIR": str(tmp_path)}, load=False)
    assert kernel.run("%config GpuMagics.idle_park").result == "0.0"
    assert "WARNING | GpuMagics.idle_park: '60' could mean" in capfd.readouterr().err


def test_the_flag_leaves_a_configured_offload_on(kernel):
    kernel.run("%gpupark --idle 1h --offload")
    assert "kernel parks" in kernel.run("%gpupark --idle 2h").text
    kernel.run("%config GpuMagics.idle_offload = True")
    assert "kernel offloads and parks" in kernel.run("%gpupark --idle 1h").text


def test_bad_input_changes_nothing_and_unloading_ends_the_timer(kernel):
    handler = "repr(get_ipython().kernel.shell_handlers['comm_msg'])"
    before = kernel.value(handler)
    for code, words in (
        ("%gpupark --idle 30", "30s, 30m or 30h"),
        ("%gpupark --idle", "expected at least one"),
        ("%%gpupark --idle 1h\npass", "one percent sign"),
        ("%config GpuMagics.idle_park = 'soon'", "idle_park: 'soon' is not a time"),
        ("%config GpuMagics.idle_park = True", "idle_park must be a time"),
    ):
        assert words in kernel.attempt(code).text
        assert kernel.value(f"{TIMER} is None")
    kernel.run("%gpupark --idle 1h")
    eventually(lambda: kernel.pid in idle_processes())
    kernel.run("%unload_ext gpumagic")
    assert (kernel.value(handler), kernel.pid in idle_processes()) == (before, False)


WORK = {
    "thread": (
        "import threading; stop = threading.Event()\n"
        "def train():\n    while not stop.wait(0.01): a.size\n"
        "threading.Thread(target=train).start()",
        "stop.set()",
    ),
    "task": (
        "import asyncio\nasync def poll():\n    while a.size: await asyncio.sleep(0.01)\n"
        "task = asyncio.ensure_future(poll())",
        "task.cancel()",
    ),
    "child": (
        "import subprocess, sys\n"
        "code = 'from gpumagic._simulator import arrays; a = arrays.empty(8); print(flush=True); input()'\n"
        "child = subprocess.Popen([sys.executable, '-c', code], stdin=-1, stdout=-1); child.stdout.readline()",
        "child.communicate(b'\\n')",
    ),
}


@pytest.mark.parametrize("work", [newest_only("thread"), "task", newest_only("child")])
def test_it_is_not_idle_while_anything_of_its_own_uses_the_gpu(kernel, arm, work):
    start, stop = WORK[work]
    kernel.run(f"mib(128);\n{start}")
    before = kernel.process_bytes()
    arm(kernel)()
    assert kernel.process_bytes() == before
    assert work in idle_processes()[kernel.pid].busy_with
    # Not by a cell, which would start the count again by itself.
    kernel.value(f"bool({stop})")
    wait_until_parked(kernel)


def test_a_cell_that_awaits_is_not_idle(kernel, arm, tmp_path):
    wait_for_checks, gate = arm(kernel, "%gpupark --idle 1h"), str(tmp_path / "gate")
    kernel.run("import asyncio, os")
    kernel.client.execute(f"%gpupark --idle 1s\nwhile not os.path.exists({gate!r}): await asyncio.sleep(0.01)")
    wait_for_checks()
    assert (is_parked(kernel), kernel.pid in idle_processes()) == (False, False)
    (tmp_path / "gate").touch()
    wait_until_parked(kernel)


def ask_control(kernel, kind, **content):
    kernel.client.control_channel.send(kernel.client.session.msg(kind, content))
    return kernel.client.get_control_msg(timeout=TIMEOUT)["content"]


def new_subshell(kernel):
    """What a message's header needs to go there. Nothing before ipykernel 7."""
    if not kernel.value("bool(getattr(get_ipython().kernel, '_supports_kernel_subshells', False))"):
        return {}
    return {"subshell_id": ask_control(kernel, "create_subshell_request")["subshell_id"]}


@pytest.mark.all_packages
@pytest.mark.newest_only
def test_it_is_not_idle_while_the_debugger_is_on(kernel, arm):
    def debug(command, **arguments):
        reply = ask_control(kernel, "debug_request", type="request", seq=1, command=command, arguments=arguments)
        assert reply["success"], reply

    debug("initialize", adapterID="python3")
    debug("attach")
    arm(kernel)()
    assert not is_parked(kernel)
    debug("disconnect", restart=False, terminateDebuggee=False)
    wait_until_parked(kernel)


@pytest.mark.parametrize("shell_name", ["main", "subshell"])
def test_a_cell_or_an_interrupt_during_the_parking_does_no_harm(kernel, tmp_path, shell_name):
    request = kernel.client.session.msg("execute_request", {"code": "b = mib(8)", "silent": False})
    if shell_name == "subshell":
        request["header"] |= new_subshell(kernel) or pytest.skip("this ipykernel has no subshells")
    kernel.run(f"""
        import pathlib, time
        from gpumagic._simulator.driver import SimulatedDriver
        def slow_take(self, take=SimulatedDriver.take, folder=pathlib.Path({str(tmp_path)!r})):
            SimulatedDriver.take = take
            (folder / "began").touch()
            while not (folder / "gate").exists(): time.sleep(0.01)
            take(self)
        SimulatedDriver.take = slow_take
        %gpupark --idle 1s
    """)
    eventually((tmp_path / "began").exists)
    kernel.interrupt()
    kernel.client.shell_channel.send(request)
    if shell_name == "subshell":
        assert kernel.client.get_iopub_msg(timeout=TIMEOUT)["content"] == {"execution_state": "busy"}
    (tmp_path / "gate").touch()
    assert kernel.client.get_shell_msg(timeout=TIMEOUT)["content"]["status"] == "ok"
    assert "parked this kernel" in str(messages_waiting(kernel))
    assert kernel.mib("b") == 8


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["--idle 2s", ""])
def test_a_widgets_callback_that_uses_the_real_gpu_loses_nothing(gpu_kernel, flags):
    gpu_kernel.run("""
        import ipywidgets
        a, button, seen = cp.arange(5), ipywidgets.Button(), []
        button.on_click(lambda _: seen.append(int(a.sum())))
    """)
    click = {"method": "custom", "content": {"event": "click"}}
    message = gpu_kernel.client.session.msg("comm_msg", {"comm_id": gpu_kernel.value("button.model_id"), "data": click})
    gpu_kernel.run(f"%gpupark {flags}")
    wait_until_parked(gpu_kernel)
    gpu_kernel.client.shell_channel.send(message)
    gpu_kernel.run("%gpupark --idle off\nassert int(a.sum()) == 10")
    assert gpu_kernel.value("seen") == [10]


def test_a_widget_resumes_it_but_a_page_that_loads_does_not(kernel):
    kernel.run("""
        import ipywidgets
        from gpumagic._setup.runtime import this_runtime
        button, seen = ipywidgets.Button(), []
        button.on_click(lambda _: seen.append(a.size and this_runtime().suspension is None))
    """)
    # JupyterLab sends a widget's messages to a subshell, if it can.
    comm_id, header = kernel.value("button.model_id"), new_subshell(kernel)
    others = Path(kernel.value("__import__('os').environ['GPUMAGIC_SIMULATE']"), f"{os.getpid()}.bytes")

    def send(**data):
        message = kernel.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
        message["header"] |= header
        kernel.client.shell_channel.send(message)
        answers = []
        while {"execution_state": "idle"} not in answers:
            answer = kernel.client.get_iopub_msg(timeout=TIMEOUT)
            answers += [answer["content"]] * (answer["parent_header"].get("msg_id") == message["msg_id"])
        return str(answers)

    kernel.run("%gpupark --idle 1s")
    wait_until_parked(kernel)
    send(method="request_state")
    assert is_parked(kernel)
    others.write_text(str(4000 * MIB))
    assert "callback runs once there is room" in send(method="custom", content={"event": "click"})
    others.unlink()
    eventually(lambda: not is_parked(kernel))
    wait_until_parked(kernel)
    send(method="custom", content={"event": "click"})
    wait_until_parked(kernel)
    assert kernel.run("seen").result == "[True, True]"


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        ("import atexit\ndef save(): a.get()\natexit.register(save)", "the exit handler save"),
        pytest.param(
            "import atexit, contextlib\nend = contextlib.ExitStack()\nend.callback(a.get)\natexit.register(end.close)",
            "the exit handler ExitStack.close",
            marks=pytest.mark.newest_only,
        ),
        pytest.param(
            "import atexit\ndef save(array): pass\natexit.register(save, a)",
            "the exit handler save",
            marks=pytest.mark.newest_only,
        ),
        pytest.param(
            "class Saver:\n    def __del__(self): a.get()\nsaver = Saver()",
            "the finaliser Saver.__del__",
            marks=pytest.mark.newest_only,
        ),
        pytest.param(
            "import signal\nsignal.signal(signal.SIGTERM, lambda *_: a.get())",
            "the handler of SIGTERM",
            marks=pytest.mark.newest_only,
        ),
    ],
)
def test_it_stays_on_the_gpu_if_its_shutdown_would_need_that(kernel, arm, setup, name):
    kernel.run(setup)
    arm(kernel)
    wait_for_status(kernel, lambda status: status.refusal)
    assert (is_parked(kernel), f"{name} may use the GPU" in kernel.run("pass").text) == (False, True)


def test_exit_code_that_leaves_the_gpu_alone_is_no_obstacle(kernel):
    kernel.run("""
        import atexit, ipywidgets, tempfile
        slider, folder = ipywidgets.IntSlider(), tempfile.TemporaryDirectory()
        slider.observe(lambda _: a.size)
        atexit.register(lambda: print("done"))
        %gpupark --idle 1s
    """)
    wait_until_parked(kernel)


@pytest.mark.newest_only
def test_after_a_refusal_it_empties_the_caches_and_waits_for_a_cell(start_kernel, nvidia):
    kernel = start_kernel("standin", preload=["tests.support.standin.preload"])
    kernel.run(f"{kernel.import_cp}\na = cp.empty(2**20, 'u1'); cp.empty(2**28, 'u1');")
    before = kernel.process_bytes()
    nvidia.fail("cuCheckpointProcessGetState", 801)
    kernel.run("%gpupark --idle 1s")
    status = wait_for_status(kernel, lambda status: status.refusal)
    assert (status.parks_in_seconds, before - kernel.process_bytes()) == (None, 256 * MIB)
    assert kernel.value(f"{TIMER}._timeout is None")
    assert "could not park" in ps(nvidia)
    (nvidia.folder / "fail/cuCheckpointProcessGetState").unlink()
    assert re.search("caches, which freed 256 MiB .* Cannot park .*profiler", kernel.run("pass").text)
    wait_until_parked(kernel)


@pytest.mark.newest_only
def test_where_the_driver_cannot_park_it_still_offloads(start_kernel, nvidia):
    kernel = start_kernel("standin", preload=["tests.support.standin.preload"])
    kernel.run(f"{kernel.import_cp}\na = cp.empty(2**26, 'u1')")
    before = kernel.process_bytes()
    nvidia.fail("cuCheckpointProcessGetState", 801)
    kernel.run("%gpupark --idle 1s --offload")
    eventually(lambda: getattr(idle_processes().get(kernel.pid), "has_freed", False))
    text = kernel.run("%gpupark --idle off\n%gpumem").text
    assert re.search("arrays to host RAM, which freed 64 MiB .* The CUDA context stays, since .*profiler", text), text
    assert re.search(r"Still on GPU 0 · 500 MiB\n.*\nOffloaded to host RAM · 64 MiB\n +64 MiB +a ", text), text
    assert (kernel.mib("a"), kernel.process_bytes()) == (64, before)


@pytest.mark.newest_only
@pytest.mark.parametrize(
    "patch",
    [
        "'psutil.virtual_memory', lambda: types.SimpleNamespace(total=100 * 2**30, available=10 * 2**30)",
        # Enough to park, but not for a safety copy as well.
        "'gpumagic._device.host.available_bytes', lambda: 2**30 + 600 * 2**20",
    ],
    ids=["machine", "cgroup"],
)
def test_it_does_not_park_without_host_ram_to_spare(kernel, patch):
    kernel.run(f"import types; from unittest import mock; b = mib(1000); mock.patch({patch}).start();")
    kernel.run("%gpupark --idle 1s")
    eventually(lambda: is_parked(kernel) or getattr(idle_processes().get(kernel.pid), "refusal", ""))
    assert not is_parked(kernel)
    assert re.search("left this kernel on the GPU. Cannot park .*(host RAM|safety copy)", kernel.run("pass").text)


@pytest.mark.newest_only
def test_kernels_take_turns_and_only_as_many_park_as_the_gpu_needs(start_kernel, arm, tmp_path):
    kernels = [start_kernel("simulated", {"GPUMAGIC_SIMULATE": str(tmp_path / "gpu")}) for _ in range(2)]
    for kernel in kernels:
        kernel.outside = lambda pid: int((tmp_path / f"gpu/{pid}.bytes").read_text())
        kernel.run(f"{kernel.import_cp}\na = cp.empty(2**20, 'u1')\n%config GpuMagics.idle_above_percent = 7")
    with machine_lock("idle", TIMEOUT):
        waits = [arm(kernel) for kernel in kernels]
        waits[1]()
        assert not any(map(is_parked, kernels))
    for wait_for_checks in waits:
        eventually(lambda: any(map(is_parked, kernels)))
        wait_for_checks()
    (waiting,) = [kernel for kernel in kernels if not is_parked(kernel)]
    assert idle_processes()[waiting.pid].parks_in_seconds == 0


def ps(nvidia, *flags):
    command = [sys.executable, "-m", "gpumagic", "ps", *flags]
    return subprocess.run(command, env=kernel_environment(nvidia.environment), capture_output=True, text=True).stdout


@pytest.mark.newest_only
def test_ps_shows_the_countdown(start_kernel, nvidia):
    kernel = start_kernel("standin", preload=["tests.support.standin.preload"])
    kernel.run(f"{kernel.import_cp}\na = cp.empty(8)\n%config GpuMagics.idle_above_percent = 80\n%gpupark --idle 3.2h")
    eventually(lambda: kernel.pid in idle_processes())
    assert "parks in 3 hours if the GPU is over 80% full" in ps(nvidia)
    (process,) = json.loads(ps(nvidia, "--json"))["gpus"][0]["processes"]
    assert 3 * 3600 < process["idle"]["parks_in_seconds"] <= 3.2 * 3600


LIBRARIES = {
    "import cupy as cp; x = cp.arange(2**27)": "",
    "import torch; x = torch.arange(2**27, device='cuda')": "",
    "import torch; x = torch.arange(2**27).cuda()": "--offload",
}


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_three_idle_kernels_give_way_to_a_fourth_and_go_on(start_kernel):
    check = "assert int(x.sum()) == 2**26 * (2**27 - 1)"
    *idlers, fourth = [start_kernel("real") for _ in range(4)]
    for kernel, (setup, flags) in zip(idlers, LIBRARIES.items(), strict=True):
        kernel.run(f"{setup}\n{check}\n%gpupark --idle 1h {flags}")
    # It is 2 GiB more than is free, and the three hold over 4 GiB.
    fourth.run("import cupy as cp; size = cp.cuda.runtime.memGetInfo()[0] + 2 * 2**30")
    assert "cudaErrorMemoryAllocation" in fourth.attempt("held = cp.cuda.Memory(size)").text
    for kernel in idlers:
        kernel.run("%config GpuMagics.idle_park = '1s'")
    for kernel in idlers:
        eventually(lambda idler=kernel: is_parked(idler) or getattr(idle_processes().get(idler.pid), "refusal", ""))
        assert is_parked(kernel), idle_processes()[kernel.pid].refusal
    fourth.run("held = [cp.cuda.Memory(size)]; held.append(cp.cuda.Memory(cp.cuda.runtime.memGetInfo()[0] - 2**29))")
    assert "parked this kernel" in idlers[0].run("!nvidia-smi -L\n%gpumem").text
    assert idlers[0].attempt(check).error == "Refused"
    fourth.run("del held")
    for kernel in idlers:
        kernel.run(f"%gpupark --idle off\n{check}\nx += 1\nassert int(x[5]) == 6")
        assert kernel.process_bytes() > 0
