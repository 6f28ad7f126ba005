"""%%gpumem --fit in a shell."""

import json
import re

import pytest

from tests.support.kernels import MIB


def test_it_finds_the_largest_value_within_a_budget(any_kernel):
    any_kernel.run("n = 10_000; weights = cp.empty(100 * MIB, 'u1'); seen = []")
    cell = "%%gpumem --fit n --budget 1GiB -o fit\nseen.append(n); [cp.empty(n * MIB, 'u1') for _ in 'abc'];"
    shown = any_kernel.run(cell).text
    fit = any_kernel.value("fit.to_dict()")
    assert 300 <= fit["value"] <= 308
    assert (fit["verdict"], fit["needed_bytes"]) == ("found", (100 + 3 * fit["value"]) * MIB)
    assert any_kernel.value("[n, seen]") == [10_000, [trial["value"] for trial in fit["trials"]]]
    assert f"n = {fit['value']} fits in the budget of 1.00 GiB" in shown
    assert "needs about 100 MiB + 3 MiB × n" in shown
    assert f"The cell ran {len(fit['trials'])} times. n is 10,000 again." in shown


def test_a_pools_limit_is_what_the_process_can_have(cupy_kernel):
    cupy_kernel.run("n = 5; cp.get_default_memory_pool().set_limit(500 * MIB)")
    shown = cupy_kernel.run("%%gpumem --fit n -o fit\ncp.empty(n * MIB, 'u1');").text
    assert "fits in the 500 MiB that this process can have" in shown
    assert 425 <= cupy_kernel.value("fit.value") <= 460


def test_what_a_run_leaves_in_a_variable_counts_for_the_next(shell):
    shell.run("n = 1")
    assert "What a run keeps" in shell.run("%%gpumem --fit n -o fit\nx = mib(n)")
    value = shell.user_ns["fit"].value
    assert value > 1650
    assert "Error" not in shell.run(f"x = mib({value})")
    assert json.loads(json.dumps(shell.user_ns["fit"].to_dict()))["name"] == "n"


@pytest.mark.parametrize(
    ("first", "cell"),
    [(2500, "x = mib(n)"), (4, "x = mib(n); mib(3 * n)"), (400, "x = mib(n); y = mib(2 * n); mib(5 * n)")],
)
def test_a_cell_that_replaces_its_own_variables(shell, first, cell):
    shell.run(f"n = {first}\n{cell};")
    shown = shell.run(f"%%gpumem --fit n -o fit\n{cell};")
    assert "Error" not in shown
    assert re.search(r"The runs have left .*x \([\d.]+ [MG]iB\)", shown), shown
    assert "Error" not in shell.run(f"n = fit.value\nfor _ in range(5): {cell}")
    shell.run("x = y = None\n%gpureset")
    assert "OutOfMemoryError" in shell.run(f"n = int(fit.value / 0.85)\nfor _ in range(5): {cell}"), shown


@pytest.mark.newest_only
def test_a_replaced_array_counts_only_until_it_is_freed(any_kernel):
    any_kernel.run("n = 64; weights = cp.empty(128 * MIB, 'u1')")
    cell = "batch = cp.empty(4 * n * MIB, 'u1'); cp.empty(4 * n * MIB, 'u1');"
    shown = any_kernel.run(f"%%gpumem --fit n --budget 1GiB -o fit\n{cell}").text
    assert 108 <= any_kernel.value("fit.value") <= 112, shown
    assert any_kernel.value("max(trial.peak_bytes for trial in fit.trials)") <= 1024 * MIB
    assert "needs about 128 MiB + 8 MiB × n" in shown


@pytest.mark.parametrize(("step", "largest"), [("x = mib(n)", 500), ("x = None; x = mib(n)", 1000)])
@pytest.mark.newest_only
def test_where_allocations_cannot_be_recorded_a_repeat_shows_what_counts(cupy_kernel, step, largest):
    cupy_kernel.run(f"""
        from concurrent.futures import ThreadPoolExecutor
        n, mib = 8, lambda n: cp.empty(n * MIB, 'u1')
        def step(): global x; {step}
    """)
    cell = "%%gpumem --fit n --budget 1000MiB -o fit\nwith ThreadPoolExecutor() as pool: pool.submit(step).result()"
    shown = cupy_kernel.run(cell).text
    values = cupy_kernel.value("[trial.value for trial in fit.trials]")
    assert values[1] == values[2], shown
    assert 0.85 * largest <= cupy_kernel.value("fit.value") <= largest, shown


@pytest.mark.parametrize(
    ("cell", "largest"),
    [
        ("mib(10 * n if 'tuned' in globals() else 900); tuned = True", 100),
        ("mib(10 * n if 'tuned' in globals() else 1500); tuned = True", 100),
        ("x = mib(40 * n * n)", 3),
        ("parts = [mib(8 * n) and mib(min(n, 300 - i)) for i in range(0, 300, n)]; mib(300); del parts", 100),
    ],
)
def test_first_runs_and_loops_that_mislead(shell, cell, largest):
    shell.run("n = 8")
    shown = shell.run(f"%%gpumem --fit n --budget 1000MiB -o fit\n{cell}")
    assert "Error" not in shown
    assert 0.85 * largest <= shell.user_ns["fit"].value <= largest, shown


def test_a_numpy_integer_is_varied_and_put_back(shell):
    shell.run("import numpy; n = first = numpy.int64(7)")
    assert "n is 7 again" in shell.run("%%gpumem --fit n --budget 64MiB -o fit\nmib(n);")
    assert shell.user_ns["n"] is shell.user_ns["first"]
    assert json.loads(json.dumps(shell.user_ns["fit"].to_dict()))["original_value"] == 7


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("--fit n\nmib(8)", "The peak does not depend on n · it was 8 MiB up to n = 8,192"),
        ("--fit n --budget 4MiB\nmib(8 + n)", "No value of n fits in the budget of 4 MiB · n = 1 needs 9 MiB"),
        ("--fit n\n1 / 0", "too few runs were completed\nThe run with n = 2 did not finish.\n--fit starts at 2"),
        ("--fit n\n1 / 0", "The cell ran once. n is 7 again."),
        ("--fit n\nglobals().setdefault('results', []).append(mib(n))", "Each run adds to what the last one kept"),
        ("--fit n\nmib(n * (2 if 100 < n < 300 else 10))", "A larger n once needed less"),
        ("--fit n\nmib(n)\nif n > 2: raise KeyboardInterrupt", "a larger value may fit too"),
        ("--fit n\nmib(min(n, 50))", "The peak did not grow beyond n = 340, so"),
        ("--fit n\nprint(n)", "This process is not using a GPU"),
        ("--fit n\nmib(2000 // n)", "The peak falls as n rises"),
        ("--fit n\ntry: mib(n * 5000)\nexcept MemoryError: pass", "n = 1 runs out of memory"),
        ("--fit n\nmib(1000); cp.empty(n * n * 2**16, 'u1')", "to spare"),
        ("--FIT=n\n%%time\nmib(n)", "fits in the"),
        ("--fit n\ndef step(n): n = mib(n)\nstep(n)", "fits in the"),
    ],
)
def test_every_ending_restores_the_variable(shell, cell, words):
    shell.run("n = 7")
    assert words in shell.run(f"%%gpumem {cell}")
    assert shell.user_ns["n"] == 7


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("--fit m", "there is none named m"),
        ("--fit rate", "rate is of type float"),
        ("--fit 3", "'3' cannot be the name of a variable"),
        ("--fit n --peak", "--fit does not go with --peak"),
        ("--fit n --dask", "--fit does not go with --dask"),
        ("--fit n\nn = 4096", "since this cell sets it"),
        ("$flags", "write --fit itself in the first line"),
    ],
)
def test_a_refused_cell_does_not_run(shell, cell, words):
    shell.run("n, rate, flags = 7, 0.1, '--fit n'")
    assert words in shell.run(f"%%gpumem {cell}\nhas_run = True")
    assert "has_run" not in shell.user_ns


def test_a_run_that_catches_an_out_of_memory_error_does_not_fit(shell):
    shell.run("n = 1")
    cell = "try: mib(n); mib(3000 if n < 4 else 5000)\nexcept MemoryError: pass"
    assert "ran out of memory, and caught the error" in shell.run(f"%%gpumem --fit n -o fit\n{cell}")
    assert shell.user_ns["fit"].value == 3


def test_it_is_refused_while_a_failed_call_holds_the_room(shell):
    shell.run("n = 64\ndef step(n): first = mib(50 * n); second = mib(50 * n)\nstep(n)")
    assert "the last traceback holds 3.12 GiB" in shell.run("%%gpumem --fit n\nstep(n)")
    shell.run("%gpureset")
    shell.run("%%gpumem --fit n -o fit\nstep(n)")
    assert 33 <= shell.user_ns["fit"].value <= 38


def test_an_exported_notebook(shell):
    shell.run("n = 7; seen = []")
    shown = shell.run("get_ipython().run_cell_magic('gpumem', '--fit n --budget 64MiB', 'seen.append(n); mib(n)')")
    assert f"n = {shell.user_ns['seen'][-1]} fits in the budget" in shown


@pytest.mark.newest_only
def test_the_cache_of_one_value_is_not_left_for_the_next(cupy_kernel):
    cupy_kernel.run("n = 5; pool = cp.get_default_memory_pool(); pool.set_limit(500 * MIB); cached = []")
    cupy_kernel.run("%%gpumem --fit n\ncached.append(pool.total_bytes()); cp.empty(n * MIB, 'u1');")
    assert cupy_kernel.value("[len(cached) > 2, max(cached), pool.total_bytes()]") == [True, 0, 0]


def test_a_small_result_that_pins_a_large_block_counts_when_the_cell_is_repeated(cupy_kernel):
    cupy_kernel.run("n = 5; cp.get_default_memory_pool().set_limit(900 * MIB)")
    cell = "a = cp.empty(n * MIB, 'u1'); b = cp.empty(n * MIB, 'u1'); del a; x = cp.empty(n * MIB // 16, 'u1'); del b"
    assert "to fragmentation" in cupy_kernel.run(f"%%gpumem --fit n -o fit\n{cell}").text
    assert 255 <= cupy_kernel.value("fit.value") <= 300
    cupy_kernel.run(f"n = fit.value\nfor _ in range(4): {cell}")


def test_a_sum_of_hundreds_of_terms(shell):
    total = " + ".join(["1"] * 600)
    shell.run("n = 2")
    assert "Warning" not in shell.run(f"%%gpumem --repeat 2\nx = {total}")
    shell.run(f"%%gpumem --fit n --budget 64MiB -o fit\nmib(n).size + {total}")
    assert (shell.user_ns["x"], shell.user_ns["fit"].verdict, shell.ast_transformers) == (600, "found", [])
