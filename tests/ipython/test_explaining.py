"""Hidden holders, `%gpumem why`, and the note after an out-of-memory error."""

import ctypes
import gc
import os
import sys
import types
import weakref

import pytest

import gpumagic

HIDDEN = [
    ("def make():\n    big = a\n    return lambda: big\nf = make()", "f", "closure", "big in the closure of <lambda>"),
    ("def f(x=a): pass", "f", "default_argument", "a default argument of f"),
    ("def f(*, x=a): pass", "f", "default_argument", "a default argument of f"),
    ("def g(x):\n    yield\nit = g(a); next(it)", "it", "generator", "x in g, a suspended generator"),
    ("import functools\n@functools.cache\ndef f(n): return a\nf(1);", "f", "function_cache", "lru_cache"),
    ("class Model: table = a", "Model", "class_attribute", "a class attribute"),
    ("def f(x): 1 / 0\ntry: f(a)\nexcept Exception as e: error = e", "error", "exception", "x in f of a stored"),
    ("library.cache = {'k': a}", "library.cache", "module", "a module's global"),
    ("library.Kind = type('Kind', (), {'table': a})", "library.Kind", "class_attribute", "a class attribute"),
    ("import threading; library.own = threading.local(); library.own.x = a", "library.own", "thread", "for a thread"),
    ("ring = [a]; ring.append(ring); del ring", "garbage", "garbage", "unreachable"),
    ("hold_natively([a])", "native references", "native", "compiled"),
    ("hold_natively((lambda x: lambda: [x])([[a]]))", "native references", "native", "compiled"),
]


@pytest.fixture(autouse=True)
def library(shell, monkeypatch):
    module = shell.user_ns["library"] = types.ModuleType("library")
    monkeypatch.setitem(sys.modules, "library", module)
    gc.disable()
    yield
    gc.enable()
    vars(module).clear()


@pytest.fixture
def hold_natively():
    addresses = []

    def hold(box):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))
        addresses.append(id(box))

    yield hold
    for address in addresses:
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))


def holders():
    return [row for row in gpumagic.snapshot().gpus[0].rows if row.part not in ("cache", "outside")]


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize(("code", "name", "kind", "words"), HIDDEN, ids=[f"{case[1]}-{case[2]}" for case in HIDDEN])
def test_a_hidden_holder_is_named(shell, hold_natively, code, name, kind, words):
    shell.push({"hold_natively": hold_natively})
    shell.run(f"a = mib(8)\n{code}")
    # Garbage and native references get a row only once nothing else explains the memory.
    verdict = {"garbage": "is freed when a goes.", "native": "may stay when these holders go"}
    assert f"8 MiB {verdict.get(kind, f'is freed only if both a and {name} go.')}" in shell.run("%gpumem why a")
    shell.run("del a")
    (row,) = holders()
    assert (row.part, row.name, row.kind, row.size_bytes >> 20) == ("hidden", name, kind, 8)
    assert words in row.detail
    assert row.advice
    assert f"8 MiB is freed when {name} goes." in shell.run(f"%gpumem why {name}")


def test_an_earlier_error_is_found_to_be_garbage_without_a_walk_of_the_heap(shell, monkeypatch):
    monkeypatch.delattr("gpumagic._snapshot.search.program_roots")
    shell.run("def fail(x): 1 / 0")
    shell.run("fail(mib(8))")
    shell.run("fail(mib(2))")
    assert {row.name: row.size_bytes >> 20 for row in holders()} == {"garbage": 8, "last traceback": 2}


def test_a_running_threads_local(shell):
    shell.run("""import threading
ready, done = threading.Event(), threading.Event()
def work():
    batch = mib(8); ready.set(); done.wait(60)
threading.Thread(target=work, name='loader').start(); ready.wait(60);""")
    try:
        (row,) = holders()
    finally:
        shell.run("done.set()")
    assert row.name == "batch"
    assert "local variable of work, running in loader" in row.detail


def test_the_heap_is_searched_only_for_unexplained_bytes(shell, monkeypatch):
    shell.run("a = [mib(8)]")
    monkeypatch.setattr(gc, "get_objects", None)
    assert [row.name for row in holders()] == ["a"]


def test_why_shows_each_way_from_one_root_and_from_several_modules(shell):
    shell.run("a = mib(8); both = {'x': [a], 'y': (a,)}; library.one = [a]; library.two = {'k': a}; a")
    shown = shell.run("%gpumem why both['x'][0]")
    for path in ("both['x'][0]", "both['y'][0]", "library.one[0]", "library.two['k']", "Out[2]"):
        assert f"8 MiB  {path}" in shown
    assert "only if all of a, both, Out[2], library." in shown


def test_why_splits_memory_by_what_would_free_it(shell):
    shell.run("model = [mib(8), mib(2)]; opt = {'params': [model[0]]}")
    shown = shell.run("%gpumem why model")
    assert "8 MiB is freed only if both model and opt go.\n2 MiB is freed when model goes." in shown


def test_why_looks_inside_a_holder(shell):
    shell.run("class Box: pass\nbox = Box(); box.outputs = [mib(4) for _ in range(6)]; box.table = other = mib(16)")
    assert shell.run("%gpumem why box").splitlines() == [
        "box · 40 MiB",
        "  24 MiB  box.outputs[*]  6 × simulated uint8 (4194304,)",
        "  16 MiB  box.table       simulated uint8 (16777216,)",
        "Kept also by",
        "  16 MiB  other",
        "24 MiB is freed when box goes.",
        "16 MiB is freed only if both box and other go.",
        "%gpureset box other frees all of it.",
    ]
    assert "Box of 7 simulated arrays, the largest in box.outputs" in shell.run("%gpumem")
    assert "16 MiB is still held by other; %gpureset other can delete that too" in shell.run("%gpureset box")


def test_why_promises_no_command_for_what_a_module_keeps(shell):
    shell.run("pair = [mib(8), mib(2)]; library.kept = pair[0]")
    assert shell.run("%gpumem why pair").endswith("%gpureset pair frees 2 MiB.\n")


def test_why_takes_flags_after_the_expression_and_limits_its_rows(shell):
    shell.run("a = mib(8); n = 3; globals().update({f'name{number}': [a] for number in range(30)})")
    assert "21 more" in shell.run("%gpumem why a")
    assert "28 more" in shell.run("%gpumem why a --top $n")
    assert shell.run("%gpumem why {'k': a}['k'] -q -o answer") == ""
    assert len(shell.user_ns["answer"].chains) == 31


@pytest.mark.slow
@pytest.mark.newest_only
def test_why_in_deep_and_in_long_containers(shell):
    shell.run("deep = mib(8)\nfor _ in range(20_000): deep = [deep]\na = mib(2); long = [None] * 10**6 + [a]")
    assert "deep · 8 MiB" in shell.run("%gpumem why deep")
    assert "long[1000000]" in shell.run("%gpumem why a")
    shell.run("%config GpuMagics.walk_limit = 1000")
    assert "no GPU memory found" in shell.run("%gpumem why deep")


def test_why_takes_a_row_of_the_last_report(shell):
    shell.run("a = mib(8); b = mib(4); library.kept = a\n%gpumem -q")
    shell.run("del a, b\n%gpumem -q")
    assert "freed when library.kept goes" in shell.run("%gpumem why a")
    assert "It has been freed." in shell.run("%gpumem why b")
    shell.run("def train():\n    acts = mib(16)\n    1 / 0\ntrain()")
    assert "16 MiB  acts in train" in shell.run("%gpumem why 'Last Traceback'")
    assert "CUDA context" in shell.run("%gpumem why outside the pools")


@pytest.mark.parametrize(
    ("subject", "words"),
    [("", "say what to explain"), ("nope", "NameError"), ("a[", "SyntaxError"), ("{1: 2}", "holds no GPU memory")],
)
def test_why_with_nothing_to_explain(shell, subject, words):
    assert words in shell.run(f"%gpumem why {subject}")


@pytest.mark.parametrize(
    ("before", "failing", "words"),
    [
        ("grid = mib(2000)", "grid = mib(2000)", "The old grid (1.95 GiB) was alive"),
        ("def f():\n    for _ in 'ab':\n        x = mib(2000)", "f()", "The old x (1.95 GiB) was alive"),
        (
            "mib(3000).size; pin = mib(1); gap = mib(1500); end = mib(1); del gap",
            "mib(2000)",
            "Fragmentation: 2.93 GiB",
        ),
        ("x = mib(2000)", "x = mib(x.size >> 20)", "work in place, since it is also an input"),
        ("x = [mib(2000)]; x", "x = mib(2000)", "%gpureset x first"),
        ("mib(2000)", "x = mib(2000)", "Leftovers hold 1.95 GiB: Out[2]"),
        ("def f(): a = mib(2000); 1 / 0\nf()", "f()", "earlier error's traceback"),
        ("kept = []", "for _ in 'abcd':\n    h = mib(1200)\n    kept.append(h)", "kept grows as the loop goes on"),
        ("def f():\n    k = []\n    while 1:\n        h = mib(1200); k += [h]", "f()", "k in f grows"),
        ("def f(): a = mib(2000); b = mib(2000)", "f()", "that it makes do not fit: 3.91 GiB at once"),
        ("x = mib(1000); mib(1000)", "x = mib(3500)", "%gpureset, and also del x first"),
        (
            "def f(): many = [mib(900) for _ in 'abcd']; mib(900)",
            "f()",
            "many in f  simulated uint8 (943718400,) and 3",
        ),
        ("a = mib(3000)", "b = mib(2000)", "leaves too little room; a holds 2.93 GiB"),
        ("a = mib(3000)", "try: mib(2000)\nexcept MemoryError as e: raise RuntimeError from e", "2.93 GiB  a"),
    ],
)
def test_the_note_names_the_cause(shell, before, failing, words):
    shell.run(before)
    assert words in shell.run(failing).partition("Out of memory on")[2]


def test_the_note_blames_another_process(shell, tmp_path):
    shell.run("a = mib(1)")
    (tmp_path / "gpu" / f"{os.getppid()}.bytes").write_text(str(3 * 2**30))
    assert "but for other processes, which hold 3.00 GiB" in shell.run("b = mib(2000)")


def test_room_for_one_request_is_no_cure_for_a_call_that_keeps_growing(shell, tmp_path):
    shell.run("def gather():\n    parts = []\n    while True: parts.append(mib(400))\na = mib(1)")
    (tmp_path / "gpu" / f"{os.getppid()}.bytes").write_text(str(500 * 2**20))
    note = shell.run("gather()").partition("Out of memory on")[2]
    assert "but for other processes" not in note
    assert "parts in gather grows as the loop goes on" in note


def test_other_errors_get_no_note(shell):
    assert "Out of memory on" not in shell.run("a = mib(1); raise MemoryError")


def test_huge_host_data_does_not_hide_the_variables_after_it(shell):
    shell.run("%config GpuMagics.walk_limit = 20_000\nrecords = [[[n]] for n in range(9_000)]; d = {'w': mib(8)}")
    assert "8 MiB  d['w']" in shell.run("%gpumem why d")


def test_why_takes_a_module_and_a_temporary(shell):
    shell.run("library.table = mib(8)")
    assert "8 MiB  library.table" in shell.run("%gpumem why library")
    assert "made a temporary array" in shell.run("%gpumem why mib(4)")


def test_a_context_variable(shell):
    shell.run("import contextvars; library.context = contextvars.Context(); slot = contextvars.ContextVar('slot')")
    shell.run("library.context.run(slot.set, mib(8));")
    assert [row.name for row in holders()] == ["context variables"]
    assert "8 MiB is freed when context variables goes" in shell.run("%gpumem why context variables")


@pytest.mark.parametrize("command", ["%gpumem", "%%gpumem\npass", "%gpumem why box", "%gpureset --dry-run box"])
def test_a_search_of_the_heap_keeps_nothing_alive(shell, command):
    shell.run("class Box(list): pass\nbox = Box([mib(8)]); library.kept = [box[0], mib(4)]")
    shell.run(command)
    gone = weakref.ref(shell.user_ns.pop("box"))
    assert gone() is None


def test_why_of_a_deleted_variable_lists_the_likely_holders(shell):
    shell.run("big = mib(64); part = big[:10]; other = mib(8)")
    shell.run("mib(2)")
    shell.run("del big")
    lines = shell.run("%gpumem why big").splitlines()
    assert lines[0] == "big · deleted; its memory may be kept by"
    assert [line.split()[2] for line in lines[1:4]] == ["Out[3]", "part", "other"]
    shell.run("table = {'key': 1}; del table['key']")
    assert "NameError" in shell.run("%gpumem why key")


@pytest.mark.parametrize("deletion", ["del big", "del table['key'], big", "%reset_selective -f ^big$"])
@pytest.mark.parametrize("earlier", ["", "big = mib(8)\n%gpumem -q"], ids=["unseen", "seen with other memory"])
def test_why_never_calls_a_deleted_variable_freed_without_knowing(shell, earlier, deletion):
    shell.run(earlier)
    shell.run("big = mib(64); part = big[:10]; table = {'key': 1}")
    shell.run(deletion)
    shown = shell.run("%gpumem why big")
    assert "64 MiB  part" in shown
    assert "has been freed" not in shown


def test_why_finds_the_path_wherever_the_ledger_finds_the_array(start_kernel):
    kernel = start_kernel("simulated")
    kernel.run(f"{kernel.import_cp}\n%config GpuMagics.walk_limit = 50_000")
    kernel.run("table = {key: [key] for key in range(50_000)}; table[900].append(cp.empty(2**26, 'u1'))")
    assert kernel.mib("table") == 64
    shown = kernel.run("%gpumem why table").text
    assert "64 MiB  table[900][1]" in shown
    assert "The search stopped at its limit" in shown


def test_a_cell_that_is_run_again_first_drops_its_own_traceback(shell):
    shell.run("n = 2000\ndef step(): first = mib(n); second = mib(n)")
    assert "OutOfMemoryError" in shell.run("step()")
    assert "dropped" not in shell.run("n = 1500")
    assert (
        shell.run("step()") == "The traceback of this cell's out-of-memory error was dropped, which freed 1.95 GiB.\n"
    )
    assert shell.run("step()") == ""
    shell.run("n = 2000")
    shell.run("step()")
    shell.run("n = 1; 1 / 0")
    assert (shell.run("step()"), type(sys.last_value)) == ("", ZeroDivisionError)


@pytest.mark.newest_only
def test_an_edited_cell_is_known_by_its_id(shell):
    shell.run("def step(n): first = mib(n); second = mib(n)")
    assert not shell.run_cell("step(2000)", cell_id="one").success
    shell.run_cell("%gpumem -o now", cell_id="one")
    assert shell.user_ns["now"].gpus[0].live_bytes == 2000 * 2**20
    assert shell.run_cell("step(1500)", cell_id="one").success
    assert not shell.run_cell("step(2000)", cell_id="one").success
    assert not shell.run_cell("step(1500)", cell_id="another").success
