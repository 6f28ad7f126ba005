"""What --fit puts back: variables, objects, arrays and random states."""

from importlib.util import find_spec
from textwrap import dedent

import pytest

FIT = "%%gpumem --fit n --max 2\nmib(n)\n"
ENDINGS = ["pass", "raise KeyboardInterrupt", "1 / 0", "mib(9000)"]
STATE = """
    import argparse, array, collections, dataclasses, functools, random, numpy
    @dataclasses.dataclass(slots=True)
    class Progress:
        step: int = 0
        best: list = dataclasses.field(default_factory=list)
    class Meter:
        def __init__(self): self.total, self.recent = 0, collections.deque([1], maxlen=2)
    class Subclass(Meter): made = 0
    def remember(item=None, items=[]): items += filter(None, [item]); return items
    noise = functools.partial(random.Random(2).random)
    def make_counter():
        count = 0
        def counter(change):
            nonlocal count
            count += change
            return count
        return counter
    n, epoch, gone = 1, 0, 'here'
    progress, meters, counter = Progress(), {'loss': (Meter(),)}, make_counter()
    args, order, seen = argparse.Namespace(rate=1), collections.OrderedDict(a=1, b=2), {1}
    host, device = numpy.arange(6), cp.ones(4)
    part = numpy.zeros(4)[1:]
    buffers = bytearray(b'ab'), array.array('d', [1])
    random.seed(0); numpy.random.seed(0)
    own, generator, legacy = random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)
    def state():
        (meter,) = meters['loss']
        randoms = random.getstate(), own.getstate(), generator.bit_generator.state, noise.func.__self__.getstate()
        legacies = [source.get_state()[1:] for source in (numpy.random, legacy)]
        objects = progress, type(meter), vars(meter), counter(0), args, order, seen, Subclass.made, remember()
        return repr([epoch, gone, objects, buffers, host, part.base, device, randoms, legacies, 'new' in globals()])
"""
CHANGES = """
    epoch += 1; new = 1; globals().pop('gone', None)
    progress.step += 1; progress.best.append(n); counter(1); Subclass.made += 1; remember(1); noise()
    (meter,) = meters['loss']
    meter.total += 1; meter.recent.append(n); meter.extra = 1; meter.__class__ = Subclass
    args.rate /= 2; order.move_to_end('a'); seen.add(epoch + 5)
    host *= 2; part += 1; device += 1; buffers[0][0] += 1; buffers[1].append(n)
    random.random(), own.random(), generator.random(), numpy.random.normal(), legacy.normal()
"""


@pytest.mark.parametrize("ending", ENDINGS)
def test_all_is_as_it_was(shell, ending):
    shell.run(dedent(STATE))
    before = shell.user_ns["state"]()
    shown = shell.run(f"{FIT}{dedent(CHANGES)}print('ran', 'through')\n{ending}")
    assert ("ran through" in shown, "are as they were" in shown) == (True, True)
    assert shell.user_ns["state"]() == before
    shell.run(f"{dedent(CHANGES)}gone = 'here'")
    assert shell.user_ns["state"]() != before


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("a = numpy.arange(5_000_000)", "a.resize(1000, refcheck=False)"),
        ("a = numpy.arange(6)", "a.resize(a.size * 100, refcheck=False); a += 1"),
        ("a = numpy.arange(8)[2:]", "a.resize(2, 3)"),
        ("a = numpy.array([numpy.ones(2), [1]], object)", "a[0] *= 2; a[1].append(n)"),
        ("a = numpy.ma.array([1, 2])", "a[0] = numpy.ma.masked"),
        ("a = numpy.ma.array([1, 2], mask=[0, 1])", "a[0] = numpy.ma.masked"),
        ("a = numpy.frombuffer(bytearray(2), 'u1')", "a += 1"),
        ("view = memoryview(bytearray(b'ab')); a = Shown(view.tobytes)", "view[0] += 1"),
        ("class Bytes(bytearray): pass\na = Bytes(b'ab')", "a.append(1)"),
        ("empty = array.array('f'); view = numpy.frombuffer(empty, 'f4'); a = numpy.ones(1)", "a += 1"),
        ("a = {'cfg': collections.UserDict(rate=1)}", "a['cfg']['rate'] /= 2"),
        ("def count(): count.calls += 1\ncount.calls = 0; a = Shown(lambda: count.calls)", "count()"),
        ("@numpy.errstate()\ndef log(new=(), items=[]): items += new; return items\na = Shown(log)", "log([1])"),
    ],
)
def test_arrays_and_what_they_lead_to(shell, setup, change):
    shell.run("""
        import array, collections, numpy
        class Shown:
            def __init__(self, read): self.read = read
            def __repr__(self): return repr(self.read())
        n = 1
    """)
    assert shell.run(setup) == ""
    before = repr(shell.user_ns["a"])
    assert "n = 2 fits" in shell.run(FIT + change)
    assert repr(shell.user_ns["a"]) == before
    shell.run(change)
    assert repr(shell.user_ns["a"]) != before


@pytest.mark.all_packages
@pytest.mark.newest_only
@pytest.mark.skipif(not find_spec("pandas"), reason="no pandas")
def test_tables_and_the_users_modules(start_kernel, tmp_path):
    (tmp_path / "helpers.py").write_text("steps = 0\ndef step():\n    global steps\n    steps += 1")
    kernel = start_kernel("simulated")
    kernel.run(f"""
        {kernel.import_cp}; import sys; sys.path.append({str(tmp_path)!r}); import helpers, pandas
        n, table, log = 1, pandas.DataFrame(dict(x=[1.0, 2.0], y=['a', 'b'], z=[3, 4])), pandas.Series([1])
        before = repr([table, log])
    """)
    cell = "cp.ones(n); helpers.step(); table.iloc[0, 0] += 1; log.loc[len(log)] = 2; taken = table.pop('z')"
    assert kernel.attempt(f"%%gpumem --fit n\n{cell}").error == "KeyError"
    assert kernel.value("[repr([table, log]) == before, helpers.steps]") == [True, 0]


def test_each_trial_starts_from_the_same_state(shell):
    shell.run("n, steps, total = 1, 0, cp.zeros(1)")
    shown = shell.run(f"{FIT}steps += 1; total += 1; print(n, steps, int(total[0]))")
    assert shown.startswith("1 1 1\n1 2 2\n1 3 3\n2 1 1\n2 2 2\n2 3 3\n")


def test_what_is_tied_to_the_outside_is_left_alone_and_said(shell):
    shell.run("import queue; n, batches, jobs = 1, iter(range(100)), queue.Queue()")
    assert "iterators and other packages' objects, such as batches, jobs." in shell.run(f"{FIT}jobs.put(next(batches))")
    assert shell.run("print(next(batches), jobs.qsize(), jobs.unfinished_tasks)") == "6 6 6\n"


def test_what_another_thread_records_is_not_undone(shell):
    shell.run(
        dedent("""
        import queue, threading
        n, requests, samples, latest = 1, queue.Queue(), [], None
        def record():
            global latest
            for latest in iter(requests.get, 'end'):
                samples.append(latest)
                requests.task_done()
        thread = threading.Thread(target=record); thread.start()
    """)
    )
    shown = shell.run(f"{FIT}requests.put(n); requests.join()")
    assert shell.run("requests.put('end'); thread.join(); print(samples)") == "[1, 1, 1, 2, 2, 2]\n"
    assert "Not put back, since another thread uses them: " in shown


def test_it_is_refused_beside_a_thread_that_uses_the_gpu(shell):
    shell.run("import threading; n, x, stop = 1, cp.ones(1), threading.Event()")
    shell.run(
        "def work():\n    while not stop.wait(0.01): x[0] += 1\nthread = threading.Thread(target=work); thread.start()"
    )
    shown = shell.run(f"{FIT}print('has', 'run')")
    shell.run("stop.set(); thread.join()")
    assert ("Refused: Cannot put the arrays back" in shown, "has run" in shown) == (True, False)


def test_it_is_refused_without_the_host_ram_for_a_copy(shell, monkeypatch):
    monkeypatch.setattr("gpumagic._device.host.available_bytes", lambda: 300 * 2**20)
    shell.run("import numpy; n, data = 1, numpy.zeros(2**23)")
    shown = shell.run(f"{FIT}print('has', 'run')")
    assert ("it needs 320 MiB of host RAM" in shown, "has run" in shown) == (True, False)
    shell.run("data.flags.writeable = False")
    assert "n = 2 fits" in shell.run(FIT)


def test_a_mapped_file_is_not_copied(shell, tmp_path, monkeypatch):
    monkeypatch.setattr("gpumagic._device.host.available_bytes", lambda: 300 * 2**20)
    shell.run(f"import numpy; n, data = 1, numpy.memmap({str(tmp_path / 'data')!r}, 'u1', 'w+', shape=2**28)[5:]")
    assert "n = 2 fits" in shell.run(FIT)


def test_large_data_does_not_crowd_out_the_state(shell):
    shell.run("%config GpuMagics.walk_limit = 30_000\nn, data, state = 1, [[i] for i in range(50_000)], [[[[0]]]]")
    assert "Not all was put back in data" in shell.run(f"{FIT}state[0][0][0].append(1)")
    assert shell.user_ns["state"] == [[[[0]]]]


FILL = """
    from cuda.bindings import driver
    def spoil(array): assert not driver.cuMemcpyHtoD(array.data.ptr, bytes(array.nbytes), array.nbytes)[0]
    n, arrays = 1, [filled(MIB, 1), filled(100, 2), filled(3 * MIB, 3)[MIB:], filled(2 * MIB, 4)]
    offloaded = arrays[3]
    %gpuoffload offloaded
    before = digest(*arrays)
"""


def test_cupys_arrays_are_as_they_were_and_where_they_were(moving_kernel):
    moving_kernel.run(FILL)
    addresses = moving_kernel.value("[array.data.ptr for array in arrays]")
    moving_kernel.run("%%gpumem --fit n --max 2\nfor array in arrays: spoil(array)\narrays.reverse(); filled(n * MIB);")
    assert moving_kernel.value("[digest(*arrays) == before, [array.data.ptr for array in arrays]]") == [True, addresses]


def test_an_array_that_the_cell_moves_gets_its_values_back(moving_kernel):
    moving_kernel.run(FILL)
    moving_kernel.run("%%gpumem --fit n --max 2\n%gpuoffload --undo\nspoil(offloaded); filled(n * MIB);")
    assert moving_kernel.value("digest(*arrays) == before")


def test_after_a_fatal_error_the_values_can_be_saved(start_kernel, nvidia):
    kernel = start_kernel("standin")
    kernel.run(f"{kernel.import_cp}; from tests.support.contents import *; import pathlib; MIB = 2**20")
    kernel.run(FILL + "    import hashlib")
    fail = f"pathlib.Path({str(nvidia.folder / 'fail/cuCtxSynchronize')!r}).write_text('710')"
    outcome = kernel.attempt(f"%%gpumem --fit n\nspoil(arrays[0]); filled(n * MIB)\nif n > 1: {fail}")
    assert "CUDA failed for good with n = 16 (CUDA_ERROR_ASSERT)" in outcome.text
    assert ("n = 1 fits" in outcome.text, "are as they were" in outcome.text, outcome.status) == (True, False, "error")
    assert kernel.value("[hashlib.sha256(b''.join(array.get() for array in arrays)).hexdigest() == before, n]") == [
        True,
        1,
    ]


@pytest.mark.gpu
def test_cupys_random_states(gpu_kernel):
    seed = "cp.random.seed(0); own, generator = cp.random.RandomState(1), cp.random.default_rng(2)"
    draw = "[float(x.sum()) for s in (cp.random, own) for x in (s.rand(99), s.standard_t(2, 99), generator.random(99))]"
    gpu_kernel.run(f"n = 1; {seed}; {draw}; expected = {draw}; {seed}; {draw};")
    gpu_kernel.run(f"%%gpumem --fit n --max 2\ncp.empty(n * MIB); {draw}; cp.random.seed(5)")
    assert gpu_kernel.value(f"{draw} == expected")


@pytest.mark.gpu
def test_the_plans_of_one_trial_take_no_room_from_the_next(gpu_kernel):
    gpu_kernel.run("n, plans = 1009, cp.fft.config.get_plan_cache()")
    cell = "print('plans', plans.get_curr_size()); cp.fft.fft(cp.ones((64, n), 'complex64'));"
    shown = gpu_kernel.run(f"%%gpumem --fit n --budget 256MiB -o fit\n{cell}").text
    assert (shown.count("plans 0"), "plans 2" in shown) == (gpu_kernel.value("fit.runs"), False)


@pytest.mark.all_packages
@pytest.mark.newest_only
@pytest.mark.skipif(not find_spec("jax"), reason="no JAX")
def test_jax_arrays_that_were_donated_come_back(start_kernel):
    kernel = start_kernel("simulated", {"JAX_PLATFORMS": "cpu"})
    kernel.run(f"""
        {kernel.import_cp}; cp.empty(1)
        import jax, jax.numpy as jnp
        from gpumagic._libraries.jax import Adapter
        from gpumagic._setup.runtime import this_runtime
        from tests.libraries.test_other_versions import Only
        this_runtime().libraries = Only(Adapter(jax, 'cpu'))
        n, params = 1, ({{'weights': jnp.arange(4.0) * 2}}, jnp.asarray(0), jax.random.key(3))
        def update(p): return {{'weights': p[0]['weights'] + 1}}, p[1] + 1, jax.random.fold_in(p[2], 1)
        step = jax.jit(update, donate_argnums=0)
        state = lambda: repr(params)
        before = repr(jax.tree.map(lambda x: x.copy(), params))
    """)
    kernel.run("%%gpumem --fit n --max 2\nold = params[0]['weights']; params = step(params); assert old.is_deleted()")
    assert kernel.value("state()") == kernel.value("before")
