"""%%gpumem --fit in a shell: its flags, its trials and its answer."""

import json
import re

import pytest

from tests.support.kernels import MIB


def test_it_finds_the_largest_value_within_a_budget(any_kernel):
    any_kernel.run("n = 1000; weights = cp.empty(100 * MIB, 'u1')")
    cell = "%%gpumem --fit n --budget 1GiB -o fit\n[cp.empty(n * MIB, 'u1') for _ in 'abc'];"
    shown = any_kernel.run(cell).text
    fit = any_kernel.value("fit.to_dict()")
    assert 0.95 * 308 <= fit["value"] <= 308
    assert (fit["verdict"], fit["needed_bytes"]) == ("found", (100 + 3 * fit["value"]) * MIB)
    assert f"n = {fit['value']} fits in the budget of 1.00 GiB" in shown
    assert "the peak is about 100 MiB + 3 MiB × n" in shown
    assert "n is 1,000 again." in shown


def test_a_pools_limit_is_what_the_process_can_have_and_stays(cupy_kernel):
    cupy_kernel.run("n = 5000; pool = cp.get_default_memory_pool(); pool.set_limit(500 * MIB)")
    shown = cupy_kernel.run(
        "%%gpumem --fit n -o fit\nprint('cached', pool.total_bytes()); cp.empty(n * MIB, 'u1');"
    ).text
    assert "fits in the 500 MiB that this process can have" in shown
    assert "with a margin of 15 MiB" in shown
    assert 0.95 * 485 <= cupy_kernel.value("fit.value") <= 485
    assert shown.count("cached 0\n") == cupy_kernel.value("fit.runs")
    assert cupy_kernel.value("[pool.get_limit() // MIB, pool.total_bytes()]") == [500, 0]


def test_other_processes_keep_a_share_of_the_free_memory(start_kernel, nvidia):
    nvidia.add_process(6 * 1024 * MIB)
    kernel = start_kernel("standin")
    kernel.run(f"{kernel.import_cp}; n = 2**20; kept = cp.empty(1, 'u1'); pool = cp.get_default_memory_pool()")
    free = kernel.ledger()["memory"]["free_bytes"]
    shown = kernel.run("%%gpumem --fit n -o fit\nprint('limit', pool.get_limit()); cp.empty(n * 2**20, 'u1');").text
    assert all(0 < int(limit) <= 0.9 * free + MIB for limit in re.findall(r"limit (\d+)", shown))
    assert 0.8 * free < kernel.value("fit.value") * MIB < 0.9 * free
    assert "of its free memory was left for them" in shown
    assert kernel.value("pool.get_limit()") == 0


@pytest.mark.parametrize("cell", ["x = mib(n)", "x = mib(n); mib(3 * n)", "x = mib(n); y = mib(2 * n); mib(5 * n)"])
def test_the_answer_holds_for_a_cell_that_replaces_its_own_variables(shell, cell):
    shell.run(f"n = 4\n{cell};")
    shown = shell.run(f"%%gpumem --fit n -o fit\n{cell};")
    assert "Error" not in shown + shell.run(f"n = fit.value\nfor _ in range(5): {cell}")
    shell.run("x = y = None\n%gpureset")
    assert "OutOfMemoryError" in shell.run(f"n = int(fit.value / 0.9)\nfor _ in range(5): {cell}"), shown


def test_a_small_result_that_pins_a_large_block_counts_when_the_cell_is_repeated(cupy_kernel):
    cupy_kernel.run("n = 5; cp.get_default_memory_pool().set_limit(900 * MIB)")
    cell = "a = cp.empty(n * MIB, 'u1'); b = cp.empty(n * MIB, 'u1'); del a; x = cp.empty(n * MIB // 16, 'u1'); del b"
    cupy_kernel.run(f"%%gpumem --fit n -o fit\n{cell}")
    assert 275 <= cupy_kernel.value("fit.value") <= 300
    cupy_kernel.run(f"n = fit.value\nfor _ in range(8): {cell}")


def test_what_only_a_first_run_needs_does_not_count(shell):
    shell.run("n = 8")
    shell.run("%%gpumem --fit n --budget 1000MiB -o fit\nmib(10 * n if 'tuned' in globals() else 1500); tuned = True")
    assert 95 <= shell.user_ns["fit"].value <= 100


def test_when_only_one_fits_the_errors_leave_nothing_behind(shell):
    shell.run("n = 8\ndef step(): first = mib(n); second = mib(3800 * n)")
    shown = shell.run("%%gpumem --fit n -o fit\nstep()")
    assert ("n = 1 fits" in shown, "Error" in shown, shell.last_execution_succeeded) == (True, False, True)
    assert shell.run("gpumagic.snapshot().gpus[0].live_bytes").endswith(" 0\n")


def test_if_nothing_fits_it_says_why(shell):
    shell.run("n = 8; table = mib(10)\ndef step(): first = mib(3000); second = mib(1000 * n)")
    shown = shell.run("%%gpumem --fit n -o fit\nstep()")
    assert "n = 1 runs out of memory" in shown
    assert re.search(r"Out of memory on .* with n = 1 · it needs at least 3.92 GiB(?s:.*)in pieces", shown), shown
    assert re.search(r"2.93 GiB +first in step", shown)
    assert ("--fit" in shown, "The traceback holds" in shown) == (False, False)
    assert json.loads(json.dumps(shell.user_ns["fit"].to_dict()))["diagnosis"]["asked_bytes"] == 1000 * MIB


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        ("import types; args = types.SimpleNamespace(data=types.SimpleNamespace(size=7))", "args.data.size"),
        ("cfg = {'batch size': 7}", "cfg['batch size']"),
        ("cfg = {'a': [0, 7]}", 'cfg["a"][-1]'),
        ("import collections; key, cfg = 'n', collections.UserDict(n=7)", "cfg[key]"),
        ("import numpy; n = numpy.int64(7)", "n"),
        ("import numpy; sizes = numpy.array([7], 'u1')", "sizes[0]"),
    ],
)
def test_attributes_items_and_numpys_integers(shell, setup, name):
    shell.run(f"{setup}\nkind = type({name})")
    cell = f"assert type({name}) is kind\nmib(int({name}));"
    assert f"{name} = 20 fits" in shell.run(f"%%gpumem --fit {name} --budget 20MiB -o fit\n{cell}")
    assert shell.run(f"print({name}, type({name}) is kind)") == "7 True\n"
    assert json.loads(json.dumps(shell.user_ns["fit"].to_dict()))["original_value"] == 7


def test_min_max_and_step(shell):
    shell.run("n = 7")
    shell.run("%%gpumem --fit n --min 20 --MAX=1,000 --step 16 --budget 100MiB -o fit\nmib(n);")
    values = [trial.value for trial in shell.user_ns["fit"].trials]
    assert (shell.user_ns["fit"].value, min(values), {value % 16 for value in values}) == (96, 32, {0})


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("--fit n\nmib(8)", "The peak does not depend on n · it was 8 MiB up to n = 8,192"),
        ("--fit n --budget 4MiB\nmib(8 + n)", "No value of n fits in the budget of 4 MiB · n = 1 needs 9 MiB"),
        ("--fit n\n1 / 0", "too few trials were completed\nThe trial with n = 7 did not finish."),
        ("--fit n\nmib(n); assert n <= 40", "it is an error, and not the memory, that stops a larger value"),
        ("--fit n\nglobals().setdefault('results', []).append(mib(n))", "Each run adds to what the last one kept"),
        ("--fit n\nmib(n)\nif n > 7: raise KeyboardInterrupt", "n = 7 fits"),
        ("--fit n\nmib(n)\nif n > 7: raise SystemExit", "a larger value may fit too"),
        ("--fit n\nmib(min(n, 50))", "The peak did not grow beyond n = "),
        ("--fit n --max 14\nmib(8)", "a larger value may fit too"),
        ("--fit n\nprint(n)", "This process is not using a GPU"),
        ("--fit n\nmib(2000 // n)", "The peak falls as n rises"),
        ("--fit n\ntry: mib(n * 5000)\nexcept MemoryError: pass", "out of memory, which the cell caught"),
        ("--fit n\ntry: mib(n * 3000)\nexcept MemoryError as error: raise ValueError from error", "n = 1 fits"),
        ("--FIT=n\n%%time\nmib(n * 1000)", "n = 3 fits in the"),
        ("--fit n\ndef step(n): n = mib(n)\nstep(n)", "fits in the"),
        ("--fit n\nimport asyncio; await asyncio.sleep(0); mib(n)", "fits in the"),
    ],
)
@pytest.mark.filterwarnings("ignore:To exit")
def test_every_ending_restores_the_variable(shell, cell, words):
    shell.run("n = 7")
    assert words in shell.run(f"%%gpumem {cell}")
    assert shell.user_ns["n"] == 7


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("--fit m", "there is none named m"),
        ("--fit rate", "rate is of type float"),
        ("--fit 3", "--fit takes a name"),
        ("--fit cfg.get()", "--fit takes a name"),
        ("--fit cfg['size']", "cannot vary cfg['size']: KeyError"),
        ("--fit shape[0]", "does not support item assignment"),
        ("--fit n -o n", "-o would replace n"),
        ("--fit n --peak", "--fit does not go with --peak"),
        ("--fit n --dask", "--fit does not go with --dask"),
        ("--fit n --min 9 --max 15 --step 8", "there is no multiple of 8 from 9 to 15"),
        ("--fit n --step 0", "'0' is not a whole number from 1"),
        ("--max 5", "--max goes only with --fit"),
        ("--fit n\nn = 4096", "since this cell sets n;"),
        ("--fit cfg['n']\ncfg = dict(n=4096)", "since this cell sets cfg;"),
        ("$flags", "write --fit itself in the first line"),
    ],
)
def test_a_refused_cell_does_not_run(shell, cell, words):
    shell.run("n, rate, flags, cfg, shape = 7, 0.1, '--fit n', {'n': 7}, (7, 7)")
    shown = shell.run(f"%%gpumem {cell}\nprint('has', 'run')")
    assert (words in shown, "has run" in shown) == (True, False), shown


def test_the_traceback_of_an_out_of_memory_error_is_dropped_first(shell):
    shell.run("n = 64\ndef step(n): first = mib(50 * n); second = mib(50 * n)\nstep(n)")
    assert "out-of-memory error was dropped" in shell.run("%%gpumem --fit n -o fit\nstep(n)")
    assert 36 <= shell.user_ns["fit"].value <= 37


def test_old_outputs_and_old_values_that_take_room_are_named(shell):
    shell.run("n = 8; x = mib(20)\nmib(30)")
    shown = shell.run("%%gpumem --fit n --budget 100MiB -o fit\nx = None; x = mib(n)")
    assert "30 MiB of the room went to Out[2]. %gpureset gives that back." in shown
    assert "20 MiB of the room went to the old x, which had to be put back. After del x, a larger" in shown
    shell.run("del x\n%gpureset")
    shell.run("%%gpumem --fit n --budget 100MiB -o fit\nx = None; x = mib(n)")
    assert shell.user_ns["fit"].value >= 96


def test_a_result_that_each_run_makes_again_is_named(shell):
    shell.run("n = 8")
    cell = "%%gpumem --fit n --budget 100MiB -o fit\nresult = mib(n)"
    shown = shell.run(cell)
    assert shell.user_ns["fit"].value == 50
    assert "each run began with the result of the run before, which held 50 MiB" in shown
    advice = re.search(r"If the cell ends with (.*), a larger", shown)[1]
    for mended in (f"{cell}\n{advice}", cell.replace("result =", "result = None; result =")):
        assert "the run before" not in shell.run(mended)
        assert shell.user_ns["fit"].value >= 96


def test_a_cell_of_comments_ends(shell):
    shell.run("n = 8; a = mib(1)")
    shell.run("%%gpumem --fit n -o fit\n# step()")
    assert shell.user_ns["fit"].verdict == "independent"


def test_a_pools_limit_is_named_even_if_no_allocation_succeeds(shell):
    shell.run("n = 100; cp.get_default_memory_pool().set_limit(64 * 2**20); a = mib(1)")
    assert "No value of n fits in the 64 MiB" in shell.run("%%gpumem --fit n --min 100\nmib(n)")


@pytest.mark.parametrize("flags", ["--fit n", "--budget 50MiB"])
@pytest.mark.parametrize("magic", ["%reload_ext", "%unload_ext"])
def test_a_cell_cannot_end_its_own_trials_or_budget(shell, flags, magic):
    shell.run("n = 8; runs = []")
    shown = shell.run(f"%%gpumem {flags}\n{magic} gpumagic\nruns.append(mib(n + 60))")
    assert "gpumagic cannot be unloaded in a cell with --fit or --budget" in shown
    assert (shell.last_execution_succeeded, shell.user_ns["runs"], shell.user_ns["n"]) == (False, [], 8)
    assert "peak in use 1 MiB" in shell.run("%%gpumem\nmib(1);")


def test_the_cell_is_in_the_history(shell):
    shell.run("n = 8")
    shell.run("%%gpumem --fit n --max 100\nmib(n);")
    assert re.search(r"\[3\] .* 0 Bytes +100 MiB .* mib\(n\);", shell.run("%gpumem history"))


def test_an_exported_notebook(shell):
    shell.run("n = 7000; seen = []")
    shown = shell.run("get_ipython().run_cell_magic('gpumem', '--fit n --budget 16MiB', 'seen.append(n); mib(n)')")
    assert ("n = 16 fits in the budget" in shown, shell.user_ns["seen"]) == (True, [])


def test_a_sum_of_hundreds_of_terms(shell):
    total = " + ".join(["1"] * 600)
    shell.run("n = 2")
    assert "Warning" not in shell.run(f"%%gpumem --repeat 2\nx = {total}")
    shell.run(f"%%gpumem --fit n --budget 64MiB -o fit\nmib(n).size + {total}")
    assert (shell.user_ns["x"], shell.user_ns["fit"].verdict, shell.ast_transformers) == (600, "found", [])
