"""Spilling for the length of a block of code, for `gpumagic.spill` and `gpumagic run`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from gpumagic._core.errors import Refused
from gpumagic._heap.roots import Namespace
from gpumagic._moving.spilling.switch import turn_off, turn_on
from gpumagic._moving.spilling.watch import SpillWatch
from gpumagic._process.runtime import Runtime, no_progress
from gpumagic._records.spill import SpillReport, SpillState

Listener = Callable[[SpillReport], None]


@contextmanager
def watching(runtime: Runtime, tell: Listener, keep: Listener) -> Iterator[None]:
    """Follows a block. `tell` hears of spilling meanwhile, unless an outer watch does, and `keep` at its end."""
    spilling = runtime.spilling
    is_cut_short = True
    if spilling is None:
        yield
        return
    if isinstance(spilling.watch, SpillWatch):
        with spilling.watch.part(lambda report: keep(replace(report, is_cut_short=is_cut_short))):
            yield
            is_cut_short = False
        return
    watch = SpillWatch(runtime, spilling, tell)
    try:
        yield
        is_cut_short = False
    finally:
        report = watch.finish()
        if report:
            report = replace(report, is_cut_short=is_cut_short)
            keep(report)
            if report.is_worth_telling:
                tell(report)


@contextmanager
def spilling_within(
    runtime: Runtime, namespace: Namespace, size: int | None, tell: Listener, keep: Listener
) -> Iterator[SpillState]:
    """Turns spilling on, and afterwards puts it back as it was."""
    size_before = runtime.spilling.size if runtime.spilling else None
    last: list[SpillReport] = []
    state = turn_on(runtime, size)
    try:
        # The last report waits for what comes back.
        with watching(runtime, lambda report: last.append(report) if report.is_over else tell(report), keep):
            yield state
    except Exception as error:
        runtime.failed_block = id(error), state.reserve_bytes
        raise
    finally:
        moved = None
        if size_before is None:
            _, moved = turn_off(runtime, namespace, no_progress)
        else:
            with suppress(Refused):
                turn_on(runtime, size_before)
        for report in last:
            tell(replace(report, moved=moved, left_bytes=runtime.spilled_bytes()))
