"""%gpuspill on the simulated GPU, and with CuPy's real pool."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import gpumagic
from gpumagic._diagnosis.diagnose import conclude
from gpumagic._records.facts import Allocation
from gpumagic._records.kinds import PeakRole
from gpumagic._simulator.gpu_monitor import TOTAL_BYTES
from tests.support.kernels import MIB, kernel_environment

FILL = f"filler = mib({TOTAL_BYTES // MIB - 200 - 100})"  # leaves 100 MiB beside the context
# --fit copies the values of every array, which would take 7 GiB of real RAM. A bare block has no values.
FILL_FOR_FIT = f"filler = cp.get_default_memory_pool().allocate({TOTAL_BYTES - 300 * MIB})"


def in_host_ram(kernel):
    return {row["name"]: round(row["size_bytes"] / MIB) for row in kernel.ledger()["offloaded"]}


def test_a_cell_that_does_not_fit_finishes_and_says_so(shell):
    shell.run(f"{FILL}\ndef work(): return mib(300).size + mib(20).size")
    assert re.search(r"OutOfMemoryError(?s:.*)%gpuspill", shell.run("work()"))
    assert "a reserve of 512 MiB of host RAM" in shell.run("%gpuspill 512 mib")
    text = shell.run("work()")
    assert "and up to 300 MiB spilled to host RAM. The cell needed 4.00 GiB, and had 3.80 GiB." in text
    assert shell.run("mib(20);") == ""


def test_what_has_spilled_comes_back_when_there_is_room(shell):
    shell.run(f"{FILL}\n%gpuspill on")
    assert "300 MiB stays in host RAM" in shell.run("kept = mib(300); kept[7] = 5")
    assert re.search(r"Spilled to host RAM · 300 MiB.*\n  300 MiB  kept", shell.run("%gpumem"))
    assert "300 MiB is in host RAM" in shell.run("%gpuspill")
    assert "300 MiB of kept is back on the GPU" in shell.run("del filler")
    assert "host RAM ·" not in shell.run("%gpumem")
    assert shell.user_ns["kept"][7] == 5


def test_what_the_user_offloaded_does_not_come_back(shell):
    shell.run(f"own = mib(8)\n%gpuoffload own\n{FILL}\n%gpuspill on\nkept = mib(300)")
    assert "Offloaded or spilled to host RAM" in shell.run("%gpumem")
    shell.run("del filler")
    assert re.search(r"Offloaded to host RAM · 8 MiB", shell.run("%gpumem"))


@pytest.mark.parametrize(
    "ending", ["%gpuspill off", "%unload_ext gpumagic\n%load_ext gpumagic", "%reload_ext gpumagic"]
)
def test_ending_it_loses_nothing(shell, ending):
    shell.run(f"{FILL}\n%gpuspill on\nkept = mib(300); kept[7] = 5")
    assert re.search(r"pilling (is )?off(?s:.*)300 MiB (is|stays) in host RAM", shell.run(ending))
    assert "Spilling is off · 300 MiB is in host RAM" in shell.run("%gpuspill")
    assert shell.user_ns["kept"][7] == 5
    assert "OutOfMemoryError" in shell.run("mib(300)")


def test_peaks_and_budgets_count_what_spills(shell):
    shell.run(f"{FILL}\n%gpuspill on\nold = mib(200)")
    need = TOTAL_BYTES - 300 * MIB + 600 * MIB
    for flags in ("", "--peak", "--lines"):
        shell.run(f"%%gpumem -o report {flags}\nmib(400)\nmib(300);")
        gpu = shell.user_ns["report"].gpus[0]
        assert (gpu.peak_live_bytes, gpu.peak_live_method) == (need, "exact")
    assert "BudgetExceeded" in shell.run(f"%%gpumem --budget {need - MIB}B\nmib(400);")
    assert "BudgetExceeded" not in shell.run(f"%%gpumem --budget {need}B\nmib(400);")


def test_past_the_reserve_the_note_gives_a_larger_one_that_works(shell):
    shell.run(f"{FILL}\n%gpuspill 128MiB")
    command = re.search(r"%gpuspill \d\w+", shell.run("mib(300)"))[0]
    shell.run(command)
    assert "spilled to host RAM" in shell.run("mib(300);")


def test_no_reserve_is_offered_that_cannot_be_enough(shell):
    shell.run("%gpuspill on")
    assert "too little for one that is large enough" in shell.run("mib(2**30)")


@pytest.mark.parametrize(("guessed_mib", "is_offered"), [(100, True), (2**30, False)])
def test_spilling_is_offered_only_if_the_rest_of_the_work_should_fit_too(shell, monkeypatch, guessed_mib, is_offered):
    def with_a_guess(facts, limit):
        guess = Allocation(0, 9, guessed_mib * MIB, PeakRole.ACTIVATIONS, is_guess=True)
        return conclude(replace(facts, allocations=[*facts.allocations, guess]), limit)

    monkeypatch.setattr("gpumagic._oom.diagnose.conclude", with_a_guess)
    shell.run(FILL)
    note = shell.run("mib(300)")
    assert "it needs at least 4.00 GiB" in note
    assert ("%gpuspill" in note) == is_offered


def test_past_a_blocks_reserve_the_note_gives_a_larger_block(shell):
    shell.run(f"{FILL}\n%gpuspill 2GiB")
    call = re.search(
        r"reserve of 128 MiB .*; (gpumagic.spill\S+)", shell.run("with gpumagic.spill('128MiB'): mib(600)")
    )
    assert "spilled to host RAM" in shell.run(f"with {call[1]}: mib(600)")


def test_what_has_spilled_is_named_and_never_advised_to_move(shell):
    shell.run("%gpuspill 5GiB\nnear = mib(3400)")
    assert re.search(
        r"Spilled to host RAM · 4.39 GiB \(\+4.39 GiB\)\n  4.39 GiB  far", shell.run("%%gpumem\nfar = mib(4500)")
    )
    note = shell.run("mib(1000)")
    assert re.search(r"4.39 GiB  far +in host RAM", note), note
    assert "%gpuoffload far" not in note


def test_a_reset_drops_an_output_that_has_spilled(shell):
    shell.run(f"{FILL}\n%gpuspill 1GiB")
    shell.run("mib(500)")
    assert "freed 500 MiB of offloaded or spilled arrays" in shell.run("%gpureset")


def test_the_peak_of_a_cell_that_spills_is_held_against_the_gpu(shell):
    shell.run(f"{FILL}\n%gpuspill 1GiB")
    assert re.search(
        r"200 MiB above the 3.80 GiB.*\n.*\n.*fits in .* %gpuoffload filler", shell.run("%%gpumem --peak\nmib(300);")
    )


@pytest.mark.parametrize(("on", "off"), [("on 2 gib", "OFF"), ("True", "false"), ("yes", "0")])
def test_other_words_for_on_and_off(shell, on, off):
    assert "Spilling is on" in shell.run(f"%gpuspill {on}")
    assert "Spilling is off" in shell.run(f"%gpuspill {off}")


def test_the_function_warns_outside_a_block():
    with pytest.warns(RuntimeWarning, match="write `with gpumagic.spill"):
        gpumagic.spill()


def test_a_block_that_fails_keeps_its_report(shell):
    shell.run(FILL)
    shell.run("with gpumagic.spill('1GiB') as spilled: mib(300); 1 / 0")
    assert shell.user_ns["spilled"].report.spilled_bytes == 300 * MIB


@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize(("ending", "words"), [("pass", "needed 4.00 GiB"), ("mib(9000)", "needed at least 4.00 GiB")])
def test_the_need_of_code_that_failed_is_only_a_lower_bound(shell, is_on, ending, words):
    shell.run(FILL + "\n%gpuspill 512MiB" * is_on)
    assert words in shell.run(f"with gpumagic.spill('512MiB') as spilled: mib(300); {ending}")
    assert words in shell.user_ns["spilled"].report.to_text()


def test_once_spilling_is_off_the_note_gives_no_room_to_what_has_spilled(shell):
    shell.run("weights = mib(1500)\n%gpuspill 3GiB\nbig = mib(2500)\n%gpuspill off")
    cell = "first = mib(1200); second = mib(1200)"
    note = shell.run(cell)
    assert "needs at least 3.81 GiB" in note, note
    assert "big holds" not in note
    assert "not enough" not in note
    shell.run(re.search(r"%gpuoffload weights", note)[0] + "\ndel first")
    assert "OutOfMemoryError" not in shell.run(cell)


def test_figures_beside_what_has_spilled_say_so_or_leave_it_out(shell):
    shell.run(f"{FILL_FOR_FIT}\n%gpuspill on\nold = mib(600)\n%gpuspill off\nsize = 8")
    assert shell.run("%%gpumem --peak\nmib(50);").count("counting 600 MiB that had spilled to host RAM") == 2
    shell.run("%%gpumem\npass")
    history = shell.run("%gpumem history")
    assert re.search(r"4.29 GiB +4.29 GiB .* pass\n.*up to 600 MiB that had spilled", history), history
    shell.run("%%gpumem --fit size -o fit\nmib(size);")
    fit = shell.user_ns["fit"]
    assert 90 <= fit.value <= 100
    assert fit.needed_bytes <= fit.limit_bytes == TOTAL_BYTES - 200 * MIB
    shell.run(f"%%gpumem --fit size -o fit --budget {TOTAL_BYTES + 350 * MIB}B\nmib(size);")
    assert 48 <= shell.user_ns["fit"].value <= 50


def test_fit_does_not_spill(shell):
    shell.run(f"{FILL_FOR_FIT}\n%gpuspill on\nsize = 8")
    shell.run("%%gpumem --fit size -o fit\nmib(size);")
    assert 90 <= shell.user_ns["fit"].value <= 100
    assert "spilled to host RAM" in shell.run("mib(300);")
    shell.run("%gpuspill off")
    shell.run("%%gpumem --fit size -o fit\nwith gpumagic.spill(): mib(size)")
    assert 90 <= shell.user_ns["fit"].value <= 100


def test_a_lasting_spill_says_what_to_do(shell, monkeypatch):
    monkeypatch.setattr("gpumagic._moving.spilling.tally._STEADY_SECONDS", 0.2)
    shell.run(f"{FILL}\n%gpuspill on\nimport time")
    text = shell.run("for _ in range(30): mib(300); time.sleep(0.05)")
    assert re.search(r"is spilling to host RAM(?s:.*)keeps spilling.*Interrupt.*--peak(?s:.*)It kept spilling", text)


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("8", "could mean 8B, 8MiB or 8GiB"),
        ("8G", "could mean 8GiB or 8GB"),
        ("1kB", "at least 64 MiB"),
        ("maybe", "takes on, off or a size"),
        ("--on", "unrecognized"),
        ("900 PiB", "does not fit: this process can have"),
    ],
)
def test_bad_input_leaves_it_off(shell, words, answer):
    assert answer in shell.run(f"%gpuspill {words}")
    assert "Spilling is off" in shell.run("%gpuspill")


def test_the_reserve_leaves_the_machine_room(shell, monkeypatch):
    monkeypatch.setattr("gpumagic._device.host.available_bytes", lambda: 3000 * MIB)
    command = re.search(r"At most (\w+) would", shell.run("%gpuspill 2GiB"))[1]
    assert "704 MiB of host RAM" in shell.run("%gpuspill ON")
    assert "1.44 GiB of host RAM" in shell.run(f"%gpuspill {command}")


def test_the_function_puts_the_state_back(shell):
    shell.run(FILL)
    text = shell.run("with gpumagic.spill('1GiB') as spilled: mib(300)")
    assert text.count("spilled to host RAM") == 1
    assert shell.user_ns["spilled"].report.spilled_bytes == 300 * MIB
    assert "Spilling is off" in shell.run("%gpuspill")
    shell.run("%gpuspill 128MiB")
    assert "spilled to host RAM" in shell.run("with gpumagic.spill('1GiB') as spilled: mib(400)")
    assert shell.user_ns["spilled"].report.spilled_bytes == 400 * MIB
    assert "a reserve of 128 MiB" in shell.run("%gpuspill")


def test_the_setting_turns_it_on_and_off(shell, caplog):
    shell.run("%config GpuMagics.spill = '256MiB'")
    assert "a reserve of 256 MiB" in shell.run("%gpuspill")
    shell.run("%config GpuMagics.spill = 'much'")
    assert "takes on, off or a size" in caplog.text
    shell.run("%config GpuMagics.spill = False")
    assert "Spilling is off" in shell.run("%gpuspill")


@pytest.mark.parametrize(("size", "program"), [(["512", "MiB"], "__main__.py"), ([], "__main__.py"), ([], "")])
def test_a_script_spills_under_run(tmp_path, size, program):
    (tmp_path / "__main__.py").write_text(
        f"from gpumagic._simulator import arrays\n[arrays.empty({TOTAL_BYTES // 8}, 'u1') for _ in range(8)]"
    )
    command = [sys.executable, "-m", "gpumagic", "run", "--json", tmp_path / "report", "--spill", *size]
    command.append(tmp_path / program)
    environment = kernel_environment({"GPUMAGIC_SIMULATE": str(tmp_path / "gpu")})
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "spilled to host RAM. The code needed" in done.stderr
    report = json.loads((tmp_path / "report").read_text())
    assert (report["spilled"]["spilled_bytes"], report["gpus"][0]["peak_live_bytes"]) == (TOTAL_BYTES // 8, TOTAL_BYTES)


@pytest.fixture
def limited(moving_kernel):
    moving_kernel.run(
        "pool = cp.get_default_memory_pool(); pool.set_limit(64 * MIB); allocator = cp.cuda.get_allocator()"
    )
    moving_kernel.run("%gpuspill 256MiB")
    return moving_kernel


def test_cupy_spills_past_its_limit_and_comes_back(limited):
    kernel = limited
    text = kernel.run("a = [filled(48 * MIB, seed) for seed in range(3)]; want = digest(*a)").text
    assert "up to 96 MiB spilled to host RAM. The cell needed 144 MiB, and had 64 MiB." in text
    assert (kernel.mib("a"), in_host_ram(kernel)) == (48, {"a": 96})
    assert kernel.measure("cp.empty(32 * MIB, 'u1');")["peak_live_bytes"] == 176 * MIB
    assert kernel.measure("cp.empty(32 * MIB, 'u1');", "--peak")["breakdown"]["size_bytes"] == 176 * MIB
    assert "96 MiB of a is back" in kernel.run("pool.set_limit(0)").text
    assert (kernel.mib("a"), in_host_ram(kernel), kernel.value("digest(*a) == want")) == (144, {}, True)
    kernel.run("%gpuspill off")
    assert kernel.value("cp.cuda.get_allocator() == allocator")


def test_cupy_work_that_fits_after_emptying_the_cache_does_not_spill(limited):
    assert limited.run("for size in (40, 50, 60): cp.empty(size * MIB, 'u1')").text == ""


def test_many_small_cupy_arrays_spill_and_reuse_their_pages(limited):
    kernel = limited
    kernel.run("full = cp.empty(64 * MIB, 'u1')")
    kernel.run("for _ in range(8): parts = [filled(2**16, seed) for seed in range(1000)]")
    assert kernel.value("digest(*parts[-3:]) == digest(*(filled(2**16, seed) for seed in (997, 998, 999)))")
    assert in_host_ram(kernel) == {"parts": 62}


def test_small_results_do_not_pin_the_pages_of_temporaries(limited):
    limited.run("full = cp.empty(64 * MIB, 'u1')")
    limited.run("kept = [(cp.empty(2**18, 'u1'), cp.empty(4, 'u1'))[1] for _ in range(2000)]")
    assert in_host_ram(limited) == {"kept": 1}


def test_an_exported_array_stays_in_host_ram(limited):
    kernel = limited
    kernel.run("a = cp.empty(100 * MIB, 'u1'); export = Native(a)")
    kernel.run("pool.set_limit(0)")
    assert in_host_ram(kernel) == {"a": 100}


def test_a_new_cupy_pool_spills_and_another_allocator_is_named(limited):
    kernel = limited
    code = "own = cp.cuda.MemoryPool(); own.set_limit(MIB); cp.cuda.set_allocator(own.malloc); cp.empty(8 * MIB, 'u1');"
    assert "8 MiB spilled" in kernel.run(code).text
    kernel.run("cp.cuda.set_allocator(None)")
    assert "CuPy cannot spill, since its allocator is none of its own pools" in kernel.run("%gpuspill").text


def test_cupy_may_be_imported_afterwards(start_kernel):
    kernel = start_kernel("standin")
    kernel.run("%gpuspill on")
    code = f"{kernel.import_cp}\ncp.get_default_memory_pool().set_limit(2**20); a = cp.empty(2**23, 'u1')"
    assert "8 MiB spilled" in kernel.run(f"%%gpumem --budget 9MiB\n{code}").text


def test_parking_and_a_context_restart_work_beside_it(limited):
    kernel = limited
    kernel.run("a = filled(100 * MIB); want = digest(a)")
    kernel.run("%gpupark")
    assert kernel.process_bytes() == 0
    assert "spilled" in kernel.run("assert digest(a) == want; cp.empty(100 * MIB, 'u1');").text
    assert "have spilled" in kernel.attempt("%gpureset --context").text
    kernel.run("del a")
    kernel.run("%gpureset --context")
    assert "spilled" in kernel.run("cp.empty(100 * MIB, 'u1');").text


def test_the_line_is_updated_in_place_and_an_interrupt_ends_the_cell(limited):
    code = """
        import time
        for turn in range(10**6):
            cp.empty(100 * MIB, 'u1'); time.sleep(0.001)
            if turn == 700: print('now')
    """
    outcome = limited.attempt(code, interrupt_on="now")
    assert outcome.error == "KeyboardInterrupt"
    assert re.search(r"100 MiB is spilling to host RAM(?s:.*)up to 100 MiB spilled", outcome.text), outcome.text
