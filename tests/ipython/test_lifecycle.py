"""Loading and unloading, and IPython's own magics that change what gpumagic looks at."""

import os
import re
import sys

import pytest

# All that the extension could leave behind.
TRACES = """
import gc, signal, sys, threading, weakref
def traces():
    shell = get_ipython()
    return [
        {event: len(callbacks) for event, callbacks in shell.events.callbacks.items()},
        [len(shell.input_transformers_cleanup), len(shell.ast_transformers), len(shell.configurables)],
        [sorted(shell.magics_manager.magics[kind]) for kind in ("line", "cell")],
        [len(sys.meta_path), len(gc.callbacks), gc.isenabled(), repr(signal.getsignal(signal.SIGINT))],
        [thread.name for thread in threading.enumerate() if "gpumagic" in thread.name],
        [repr(cp.cuda.get_allocator()), len(cp.cuda.memory_hook.get_memory_hooks())],
    ]
"""
SESSION = "get_ipython().magics_manager.registry['GpuMagics'].hooks.session"


@pytest.mark.parametrize("kind", ["standin", pytest.param("real", marks=pytest.mark.gpu)])
def test_however_it_is_loaded_and_unloaded_nothing_is_left(start_kernel, kind):
    kernel = start_kernel(kind, load=False)
    kernel.run(f"{kernel.import_cp}\n{TRACES}\nkept = [cp.empty(2**20, 'u1')]\n%config\nsessions = weakref.WeakSet()")
    bare, grow = kernel.value("traces()"), "kept.append(cp.empty(2**20, 'u1'))"
    for cells in (
        ["%load_ext gpumagic", "import gpumagic; gpumagic.load_ipython_extension(get_ipython())", "%gpumem on", grow],
        ["%gpumem on", grow, "%reload_ext gpumagic", "%gpumem on", grow],
        ["%gpumem on", grow, f"%%gpumem --lines\n{grow}\n%reload_ext gpumagic", f"%%gpumem\n{grow}"],
        ["%gpumem on", "saved = cp.cuda.get_allocator()", grow, "cp.cuda.set_allocator(saved); del saved", grow],
        ["%gpumem on", "block = gpumagic.measure(); block.__enter__();", grow, "block.__exit__(None, None, None);"],
    ):
        kernel.run(f"%load_ext gpumagic\nsessions.add({SESSION})")
        for cell in cells:
            assert kernel.run(cell).text.count("GPU 0") <= 1, "a cell is reported once"
        kernel.run(f"sessions.add({SESSION})")
        kernel.run(f"%%gpumem\n{grow}\n%unload_ext gpumagic" if len(cells) == 5 else "%unload_ext gpumagic")
        assert kernel.value("traces()") == bare, cells
    assert kernel.value("[gc.collect(), len(sessions)][1]") == 0


def test_loading_imports_only_what_every_cell_needs(start_kernel):
    kernel = start_kernel("standin", load=False)
    kernel.run("import sys; before = set(sys.modules)\n%load_ext gpumagic")
    late = ("pynvml", "cuda", "humanize", "ipywidgets", "gpumagic._render", "gpumagic._snapshot.walk")
    assert kernel.value(f"[name for name in {late} if name in sys.modules.keys() - before]") == []


@pytest.mark.parametrize("tracking", ["on", "off"])
def test_reset_of_the_namespace(shell, tracking):
    shell.run(f"a = mib(8)\n%gpumem {tracking}")
    shell.run("mib(4)")
    shown = shell.run("%reset -f out" if tracking == "on" else "%%gpumem\n%reset -f out")
    # IPython leaves the latest output in `_`.
    assert re.search(r"Out\[3\] -4 MiB|-4 MiB  Out\[3\]", shown)
    shown = shell.run("%reset -f" if tracking == "on" else "%%gpumem\n%reset -f")
    assert re.search("a -8 MiB|-8 MiB  a", shown)
    assert "gave back 12 MiB" in shell.run("%gpureset")
    assert "+2 MiB  b" in shell.run("%%gpumem\nfrom gpumagic._simulator import arrays\nb = arrays.empty(2**21, 'u1')")


def test_measuring_from_inside_the_debugger(start_kernel):
    kernel = start_kernel("simulated")
    kernel.run(f"{kernel.import_cp}; import gpumagic, json\njson.kept = cp.empty(2**20, 'u1')\n%gpumem on")
    kernel.run("def inner(acts):\n    1 / 0\ndef outer():\n    return inner(cp.empty(2**23, 'u1'))")
    kernel.attempt("outer()")
    commands = ["p gpumagic.snapshot()", "p get_ipython().run_line_magic('gpumem', '')", "p acts.size", "q"]
    outcome = kernel.attempt("%%gpumem\n%debug", typed=commands)
    assert outcome.status == "ok"
    assert "8 MiB  last traceback" in outcome.text
    assert str(2**23) in outcome.text
    assert "could not" not in outcome.text
    assert kernel.reset() == 8


def test_looking_from_a_breakpoint_leaves_the_stopped_frame_whole(shell):
    """Before Python 3.13, a frame's variables are written back from its dict of locals after each trace call."""
    shell.run("""
import sys
def look(frame, event, argument):
    if frame.f_code.co_name == "train":
        frame.f_locals
        gpumagic.snapshot()
        return look
def train():
    acts = mib(8)
    return acts.size
before = sys.gettrace(); sys.settrace(look)
try: size = train()
finally: sys.settrace(before)
""")
    assert shell.user_ns["size"] == 2**23


def test_autoreload(shell, tmp_path, monkeypatch):
    source = (
        "from gpumagic._simulator import arrays\ntable = arrays.empty({} * 2**20, 'u1')\nclass Model: version = {}\n"
    )
    file = tmp_path / "edited.py"
    file.write_text(source.format(2, 1))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    callbacks = {event: list(hooks) for event, hooks in shell.events.callbacks.items()}
    try:
        shell.run("%load_ext autoreload\n%autoreload 1\n%aimport edited\n%gpumem on")
        shell.run("model = edited.Model(); model.weights = mib(8)")
        file.write_text(source.format(16, 2))
        stat = file.stat()
        os.utime(file, (stat.st_atime, stat.st_mtime + 10))
        assert "could not" not in shell.run("pass")
        shown = shell.run("%gpumem")
        assert shell.user_ns["model"].version == 2
        assert "8 MiB  model" in shown
        assert "16 MiB  edited.table" in shown
        assert "gave back 10 MiB" in shell.run("%gpureset model")
    finally:
        shell.events.callbacks.update(callbacks)
        sys.modules.pop("edited", None)
