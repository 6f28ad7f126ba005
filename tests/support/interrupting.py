"""Interrupts a piece of work at one step after another. It is also imported inside kernels."""

import gc
import signal
import sys
import threading
from traceback import walk_stack

from tests.support.steps import at_each_step


def steps_of(work, stride):
    """Lists every step at which an interrupt lands at once, and every `stride`-th of those at which it is held."""
    is_open = {}

    def note(step):
        is_open[step] = is_open.get(step) or signal.getsignal(signal.SIGINT) is signal.default_int_handler

    work()
    with at_each_step(note):
        work()
    return [step for step in is_open if is_open[step]] + [step for step in is_open if not is_open[step]][::stride]


def interrupt(work, step):
    """Runs the work, and interrupts it at the step.

    Gives the functions running at the step, if it was reached, and the work's result or the interrupt that it raised.
    """
    sent = []

    def send(here):
        if here == step:
            sent.extend(frame.f_code.co_name for frame, _ in walk_stack(sys._getframe(1)))
            signal.raise_signal(signal.SIGINT)
        return bool(sent)

    try:
        with at_each_step(send):
            outcome = work()
    except KeyboardInterrupt as error:
        return sent, error
    return sent, outcome


def process_state():
    threads = [thread for thread in threading.enumerate() if thread.name in ("gpumagic sampler", "gpumagic tracer")]
    return gc.isenabled(), signal.getsignal(signal.SIGINT), list(sys.meta_path), threads


def interrupt_everywhere(work, library_state, stride):
    """Interrupts the work at each step in turn, and returns how many interrupts were sent.

    Each must come out of the work, and leave all as it was.
    """
    steps = steps_of(work, stride)
    count = 0
    before = process_state(), library_state()
    for step in steps:
        running, outcome = interrupt(work, step)
        # Python drops an interrupt that lands in a finaliser, and CuPy reports frees from one.
        assert bool(running) == isinstance(outcome, KeyboardInterrupt) or "free_postprocess" in running, step
        assert (process_state(), library_state()) == before, step
        count += bool(running)
    return count
