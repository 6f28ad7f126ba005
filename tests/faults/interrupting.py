"""Interrupts a piece of work at one step after another. It is also imported inside kernels."""

import gc
import signal
import sys
import threading

from tests.faults.steps import at_each_step


def steps_of(work, stride):
    """Every step at which an interrupt lands at once, and every `stride`-th of those at which it is held."""
    is_open = {}

    def note(step):
        is_open[step] = is_open.get(step) or signal.getsignal(signal.SIGINT) is signal.default_int_handler

    work()
    with at_each_step(note):
        work()
    return [step for step in is_open if is_open[step]] + [step for step in is_open if not is_open[step]][::stride]


def interrupt(work, step):
    """Whether the step was reached, and what the work returned or the interrupt that it raised."""
    sent = []

    def send(here):
        if here == step:
            sent.append(here)
            signal.raise_signal(signal.SIGINT)
        return bool(sent)

    try:
        with at_each_step(send):
            outcome = work()
    except KeyboardInterrupt as error:
        return bool(sent), error
    return bool(sent), outcome


def process_state():
    threads = [thread for thread in threading.enumerate() if thread.name in ("gpumagic sampler", "gpumagic tracer")]
    return gc.isenabled(), signal.getsignal(signal.SIGINT), list(sys.meta_path), threads


def interrupt_everywhere(work, library_state, stride):
    """Each interrupt must come out of the work, and leave all as it was. Returns how many were sent."""
    steps, count = steps_of(work, stride), 0
    before = process_state(), library_state()
    for step in steps:
        was_sent, outcome = interrupt(work, step)
        # Python drops an interrupt that lands in a finaliser, and CuPy reports frees from one.
        assert was_sent == isinstance(outcome, KeyboardInterrupt) or step[1].endswith("free_postprocess"), step
        assert (process_state(), library_state()) == before, step
        count += was_sent
    return count
