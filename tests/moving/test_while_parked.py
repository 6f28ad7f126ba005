"""Whatever reaches a parked kernel resumes it, waits, or gets a true answer. Nothing is dropped."""

import os
import signal

import numpy
import pytest

from tests.moving.test_idle import ask_control
from tests.support.kernels import MIB
from tests.support.servers import eventually

NO_ROOM = """
import os, unittest.mock
problem = lambda sizes: "No room." * os.path.exists({0!r})
unittest.mock.patch("gpumagic._moving.parking.parked.free_memory_problem", problem).start()
"""


@pytest.fixture
def full(tmp_path):
    """While this file is there, a kernel that has run `NO_ROOM` finds no room to resume."""
    return tmp_path / "full"


@pytest.mark.parametrize("has_room", [True, False])
def test_a_shutdown_runs_exit_handlers_and_finalisers(moving_kernel, tmp_path, full, has_room):
    moving_kernel.run(NO_ROOM.format(str(full)))
    moving_kernel.run(f"""
        import atexit, numpy, os
        from gpumagic._setup.runtime import this_runtime
        os.chdir({str(tmp_path)!r})
        a, stray = filled(MIB), cp.cuda.Memory(MIB)
        def save():
            from cuda.bindings import driver
            values = numpy.empty(MIB, "u1")
            if this_runtime().suspension:
                values = a.get()
            else:
                driver.cuMemcpyDtoH(values.ctypes.data, a.data.ptr, MIB)
            numpy.save("resumed" if this_runtime().suspension is None else "copied", values)
        atexit.register(save)
        class Writer:
            def __del__(self, open=open):
                with open("footer", "w") as file: file.write("whole")
        writer, log = Writer(), open("log", "w")
        log.write("unflushed")
        %gpupark
    """)
    if not has_room:
        full.touch()
    assert moving_kernel.exit_code_on_shutdown() == 0
    saved = numpy.load(tmp_path / ("resumed.npy" if has_room else "copied.npy"))
    assert (saved == numpy.random.default_rng(0).integers(0, 256, MIB, "u1")).all()
    assert [(tmp_path / name).read_text() for name in ("footer", "log")] == ["whole", "unflushed"]


def test_a_slow_finaliser_outlasts_jupyters_sigterm(any_kernel, tmp_path):
    any_kernel.run(f"""
        import os, pathlib, signal
        class Writer:
            def __del__(self, kill=os.kill, pid=os.getpid(), file=open({str(tmp_path / "footer")!r}, "w", 1)):
                kill(pid, {signal.SIGTERM.value})
                file.write("whole\\n")
        a, writer = cp.empty(MIB, "u1"), Writer()
        writer.itself = writer
        %gpupark
    """)
    assert any_kernel.exit_code_on_shutdown() == 0
    assert (tmp_path / "footer").read_text() == "whole\n"


@pytest.mark.gpu
@pytest.mark.parametrize("has_room", [True, False])
def test_a_shutdown_saves_a_model(torch_kernel, tmp_path, full, has_room):
    import torch

    torch_kernel.run(NO_ROOM.format(str(full)))
    torch_kernel.run(f"""
        import atexit
        net = torch.nn.Linear(1024, 1024).cuda().requires_grad_(False)
        net.weight.copy_(torch.ones(1024, 1024).pin_memory(), non_blocking=True)
        event, stream = torch.cuda.Event(), torch.cuda.Stream()
        event.record(); net.bias.record_stream(stream)
        atexit.register(torch.save, net.state_dict(), {str(tmp_path / "net.pt")!r})
        %gpupark
    """)
    if not has_room:
        full.touch()
    assert torch_kernel.exit_code_on_shutdown() == 0
    assert torch.load(tmp_path / "net.pt", map_location="cpu")["weight"].sum() == 2**20


def test_a_signal_handler_waits_for_room_and_runs_on_the_gpu(moving_kernel, tmp_path, full):
    kernel, done = moving_kernel, tmp_path / "done"
    kernel.run(NO_ROOM.format(str(full)))
    kernel.run(f"""
        import pathlib, signal
        from gpumagic._device.bindings import bindings, checked
        a, calls = filled(MIB), []
        def tick(*_):
            checked(bindings().cuCtxSynchronize())
            calls.append(digest(a))
            pathlib.Path({str(done)!r}).touch()
        signal.signal(signal.SIGUSR1, tick); signal.signal(signal.SIGUSR2, lambda *_: None)
        %gpupark --offload
    """)
    os.kill(kernel.pid, signal.SIGUSR2)
    kernel.run("%%gpupark\npass")
    assert kernel.process_bytes() == 0
    full.touch()
    os.kill(kernel.pid, signal.SIGUSR1)
    assert kernel.run("%%gpupark\ncalls").result == "[]"
    full.unlink()
    eventually(done.exists)
    kernel.run("assert calls == [digest(a)] and signal.getsignal(signal.SIGUSR1) is tick")
    assert kernel.ledger()["offloaded"] == []


@pytest.mark.parametrize("waits_in", ["generator", "consumer"])
def test_a_task_over_an_async_generator_is_named(any_kernel, waits_in):
    any_kernel.run(f"""
        import asyncio
        a, waits_in = cp.empty(MIB, "u1"), {waits_in!r}
        async def pause(place): await asyncio.sleep(999 * (place == waits_in))
        async def batches():
            while True:
                await pause("generator")
                yield a.size
        async def numbers():
            while True:
                await pause("generator")
                yield 1
        async def consume(make):
            async for _ in make.pop()(): await pause("consumer")
        tasks = [asyncio.ensure_future(consume([make])) for make in (batches, numbers)]
        await asyncio.sleep(0.01)
    """)
    outcome = any_kernel.attempt("%gpupark")
    assert (outcome.error, "which runs consume" in outcome.text) == ("Refused", True), outcome.text
    any_kernel.run("tasks[0].cancel(); await asyncio.sleep(0.01)\n%gpupark")
    assert any_kernel.process_bytes() == 0


def test_a_widgets_value_arrives_at_once_and_its_callback_once_there_is_room(any_kernel, full):
    kernel = any_kernel
    kernel.run(NO_ROOM.format(str(full)))
    kernel.run("""
        import ipywidgets
        from gpumagic._setup.runtime import this_runtime
        a, on_gpu, on_host, seen = cp.empty(MIB, "u1"), ipywidgets.IntSlider(1), ipywidgets.IntSlider(1), []
        on_gpu.observe(lambda change: seen.append([change.new, a.size, this_runtime().suspension is None]), "value")
        twin = ipywidgets.link((on_gpu, "value"), (ipywidgets.IntSlider(), "value")).target[0]
        on_host.observe(lambda change: seen.append(change.new), "value")
    """)
    on_gpu, on_host = kernel.value("[on_gpu.model_id, on_host.model_id]")

    def slide(comm_id, value):
        data = {"method": "update", "state": {"value": value}, "buffer_paths": []}
        kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data}))

    kernel.run("%gpupark")
    slide(on_host, 7)
    assert (kernel.run("%%gpupark\nseen").result, kernel.process_bytes()) == ("[7]", 0)
    full.touch()
    slide(on_gpu, 41)
    slide(on_gpu, 42)
    assert kernel.run("%%gpupark\non_gpu.value, len(seen)").result == "(42, 1)"
    full.unlink()
    kernel.run("assert seen == [7, [41, MIB, True], [42, MIB, True]] and twin.value == on_gpu.value == 42, seen")


def test_an_editors_requests_leave_the_last_error_and_the_history_alone(any_kernel):
    kernel = any_kernel

    def ask_as_an_editor():
        options = {"store_history": False, "stop_on_error": False}
        return kernel.client.execute("b = cp.empty(8)", reply=True, timeout=20, **options)["content"]["status"]

    kernel.run("import gpumagic, sys\n%gpumem on")
    kernel.run("a = cp.empty(MIB, 'u1')")
    assert [ask_as_an_editor() for _ in range(2)] == ["ok", "ok"]
    kernel.attempt("{}['mine']")
    kernel.run("%gpupark")
    assert ask_as_an_editor() == "error"
    kernel.run("assert repr(sys.last_value) == \"KeyError('mine')\"")
    sources = kernel.value("[cell.source for cell in gpumagic.history()]")
    assert (sources[0], "b = cp.empty(8)" in sources) == ("a = cp.empty(MIB, 'u1')", False)


@pytest.mark.all_packages
@pytest.mark.newest_only
def test_it_parks_and_resumes_with_the_debugger_on(any_kernel):
    any_kernel.run("a = cp.empty(MIB, 'u1')")
    for command, arguments in (("initialize", {"adapterID": "python3"}), ("attach", {})):
        reply = ask_control(any_kernel, "debug_request", type="request", seq=1, command=command, arguments=arguments)
        assert reply["success"], reply
    any_kernel.run("%gpupark")
    assert any_kernel.process_bytes() == 0
    assert "Resumed" in any_kernel.run("pass").text


@pytest.mark.all_packages
@pytest.mark.newest_only
def test_the_debuggers_button_resumes_and_its_variables_say_that_they_are_not_read(any_kernel):
    def ask(command, **arguments):
        reply = ask_control(any_kernel, "debug_request", type="request", seq=1, command=command, arguments=arguments)
        assert reply["success"], reply
        return reply.get("body")

    any_kernel.run("a = cp.empty(MIB, 'u1')\n%gpupark")
    ask("initialize", adapterID="python3")
    ask("attach")
    assert any_kernel.process_bytes() > 0
    any_kernel.run("%gpupark")
    variables = {variable["name"]: variable for variable in ask("inspectVariables")["variables"]}
    assert (variables["a"]["type"], variables["a"]["value"]) == ("ndarray", "not read while parked")
    assert "this kernel is parked" in ask("richInspectVariables", variableName="a")["data"]["text/plain"]
    any_kernel.run("n = 42")
    assert ask("richInspectVariables", variableName="n")["data"]["text/plain"] == "42"


def test_completion_and_help_work_without_running_the_users_code(start_kernel):
    kernel = start_kernel("simulated")
    kernel.run(f"""
        {kernel.import_cp}
        import json, numpy, os
        calls, config = [], dict(rate=1, size=2)
        class Model:
            "A model."
            def __init__(self, width=8): self.weights = cp.empty(width)
            def __getattr__(self, name): calls.append(name)
            def __dir__(self): calls.append("dir")
            def __repr__(self): calls.append("repr"); return "model"
            loss = property(lambda self: calls.append("loss"))
        model = Model()
        def train(batch, target=model, rate=0.1): "Takes a step."
        train.__signature__ = model
        open("results.csv", "w").close()
        get_ipython().magics_manager.register_lazy("lazy", "no_such_extension")
        %gpupark
    """)
    for typed, expected in {
        "x = mod": ["model"],
        "print(model.wei": ["weights"],
        "model.lo": ["loss"],
        "model.loss.": [],
        "os.path.isf": ["isfile"],
        "f'{mod": ["model"],
        "whil": ["while"],
        "%gpures": ["%gpureset", "%gpuresume"],
        "f('a', 'resu": ["results.csv"],
        "import os, colorsy": ["colorsys"],
        "from json.dec": ["decoder"],
        "from json import load, dum": ["dump", "dumps"],
        "from json import too": ["tool"],
        "from tabnanny import che": [],
        "print(config['r": ["rate"],
    }.items():
        content = kernel.client.complete(typed, reply=True, timeout=20)["content"]
        assert content["matches"] == expected, typed
        assert all(match.startswith(typed[content["cursor_start"] :]) for match in expected), typed
    for name, expected in {
        "train": "train(batch, target=..., rate=0.1)\n\nTakes a step.",
        "Model": "Model(self, width=8)\n\nA model.",
        "model": "model: Model\n\nValues are not read while this kernel is parked",
        "model.loss": "Values are not read",
        "json.dumps": "json.dumps(obj, *, skipkeys=False",
        "%gpureset": "gpureset\n\n",
        "%lazy": "Values are not read",
    }.items():
        content = kernel.client.inspect(name, reply=True, timeout=20)["content"]
        assert content["found"], name
        assert content["data"]["text/plain"].startswith(expected), content
    assert "Sum of array" in kernel.client.inspect("numpy.sum", reply=True, timeout=20)["content"]["data"]["text/plain"]
    assert kernel.process_bytes() == 0
    assert kernel.run("calls").result == "[]"
