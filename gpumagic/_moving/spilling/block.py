"""Spilling for the length of a block of code, for `gpumagic.spill` and `gpumagic run`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from gpumagic._core.errors import Refused
from gpumagic._heap.roots import Namespace
from gpumagic._moving.spilling.switch import turn_off, turn_on
from gpumagic._moving.spilling.watch import SpillWatch
from gpumagic._process.runtime import Runtime, no_progress
from gpumagic._records.spill import SpillReport, SpillState


@contextmanager
def watching(runtime: Runtime, tell: Callable[[SpillReport], None]) -> Iterator[None]:
    """Tells what spills within a block, and once more at its end, unless that is being told already."""
    spilling = runtime.spilling
    if spilling is None or spilling.is_watched:
        yield
        return
    watch = SpillWatch(runtime, spilling, tell)
    try:
        yield
    finally:
        report = watch.finish()
        if report and report.is_worth_telling:
            tell(report)


@contextmanager
def spilling_within(
    runtime: Runtime, namespace: Namespace, size: int | None, tell: Callable[[SpillReport], None]
) -> Iterator[SpillState]:
    """Turns spilling on, and afterwards puts it back as it was."""
    size_before = runtime.spilling.size if runtime.spilling else None
    last: list[SpillReport] = []

    def tell_but_last(report: SpillReport) -> None:
        if report.is_over:
            last.append(report)
        else:
            tell(report)

    def put_back() -> None:
        moved = None
        if size_before is None:
            _, moved = turn_off(runtime, namespace, no_progress)
        else:
            with suppress(Refused):
                turn_on(runtime, size_before)
        for report in last:
            tell(replace(report, moved=moved, left_bytes=runtime.spilled_bytes()))

    with ExitStack() as stack:
        state = turn_on(runtime, size)
        stack.callback(put_back)
        stack.enter_context(watching(runtime, tell_but_last))
        yield state
