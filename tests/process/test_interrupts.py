"""An interrupt at any point of measuring stops the work, and leaves nothing of ours in place."""

import gc
import signal
import weakref

import pytest

import gpumagic
from gpumagic._simulator.driver import this_pool
from tests.support.interrupting import interrupt, interrupt_everywhere, process_state, steps_of

pytestmark = pytest.mark.slow

MEASURING = """
import gpumagic
from tests.support.interrupting import interrupt_everywhere
def work():
    with gpumagic.measure(lines=True, peak=True):
        make()
"""


@pytest.fixture(autouse=True)
def _hear_interrupts():
    """A job that a shell runs in the background starts with them ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_a_measured_block(cupy_kernel):
    cupy_kernel.run(f"{MEASURING}\nmake = lambda: cp.empty(MIB, 'u1')\nkept = make()")
    state = "lambda: (cp.cuda.get_allocator(), dict(cp.cuda.memory_hook.get_memory_hooks()))"
    assert int(cupy_kernel.run(f"interrupt_everywhere(work, {state}, stride=3)").result) > 100
    assert cupy_kernel.mib("kept") == 1


@pytest.mark.gpu
def test_a_measured_block_with_pytorch(torch_kernel):
    torch_kernel.run(f"{MEASURING}\nmake = lambda: mib(1)\nkept = make()")
    state = "lambda: (torch._C._cuda_isHistoryEnabled(), torch._C._cuda_record_memory_history)"
    assert int(torch_kernel.run(f"interrupt_everywhere(work, {state}, stride=3)").result) > 100


def test_a_snapshot(mib):
    kept = [mib(1)]
    assert interrupt_everywhere(gpumagic.snapshot, lambda: list(this_pool().listeners), stride=8) > 30
    assert gpumagic.snapshot().gpus[0].rows[0].size_bytes == kept[0].nbytes


@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        ("pass", "%%gpumem\nbox[0] = mib(1)"),
        ("pass", "get_ipython().run_cell_magic('gpumem', '', 'box[0] = mib(1)')"),
        ("n = 2", "%%gpumem --fit n --budget 1B\nbox[0] = mib(1)"),
        ("%gpumem on", "box[0] = mib(1)"),
        ("%gpumem on", "pass"),
        ("pass", "%gpumem"),
        ("pass", "%gpumem why box"),
    ],
)
def test_a_cell(shell, capsys, setup, cell):
    shell.run(f"%xmode Minimal\nclass Box(list): pass\nbox = Box([mib(1)])\n{setup}")

    def work():
        return shell.run_cell(cell).success

    steps = steps_of(work, stride=8)
    hooks = len(this_pool().listeners), len(shell.ast_transformers), process_state()[:3]
    assert len(steps) > 10
    for step in steps:
        was_sent, succeeded = interrupt(work, step)
        # On the way into a hook or out of it, only IPython can see the interrupt, and it says so.
        assert not was_sent or succeeded is not True or "Error in callback" in "".join(capsys.readouterr()), step
        gone = weakref.ref(shell.user_ns["box"])
        assert "could not" not in shell.run("box = Box([mib(1)])"), step
        assert gone() is None, step
        assert (len(this_pool().listeners), len(shell.ast_transformers), process_state()[:3]) == hooks, step
    assert "late +2 MiB" in shell.run("%gpumem on") + shell.run("late = mib(2)")


def test_an_interrupt_before_a_tracked_cell_keeps_it_from_running(shell):
    shell.run("a = mib(1)\n%gpumem on")
    (step, *_) = (step for step in steps_of(gpumagic.snapshot, stride=1) if step[1] == "Walker.walk")
    was_sent, result = interrupt(lambda: shell.run_cell("ran = True"), step)
    assert was_sent
    assert isinstance(result.error_in_exec, KeyboardInterrupt)
    assert "ran" not in shell.user_ns


def test_a_long_walk_stops_at_once(mib):
    deep, levels = mib(1), []
    for _ in range(2_000):
        deep = [deep]
    (step, *_) = (step for step in steps_of(gpumagic.snapshot, stride=1) if step[1] == "Walker._visit")
    get_referents = gc.get_referents
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "get_referents", lambda *objects: levels.append(0) or get_referents(*objects))
        _, outcome = interrupt(gpumagic.snapshot, step)
    assert isinstance(outcome, KeyboardInterrupt)
    assert len(levels) < 10
