"""The one life cycle of a measurement: for the magic, the function, tracking and Dask.

A fault of gpumagic's costs one warning, and never the measured code. Whatever happens, every hook comes out again.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Generic, Protocol, TypeVar

from gpumagic._core.errors import BudgetExceeded, warn_on_fault
from gpumagic._core.interrupts import interrupts_held

AnyReport = TypeVar("AnyReport")
AnyReport_co = TypeVar("AnyReport_co", covariant=True)


class Run(Protocol[AnyReport_co]):
    """A measurement that has started."""

    def finish(self, succeeded: bool) -> AnyReport_co | None:
        """Ends the run, and gives its report if it has one. `succeeded` is about the measured code."""

    def abandon(self) -> None:
        """Takes out every hook. It does nothing once `finish` has."""
        return

    def budget_error(self) -> BudgetExceeded | None:
        """Gives the error for an exceeded budget, if there is one. Call it after `finish`."""
        return None


class LifeCycle(Generic[AnyReport]):
    """Starts a run, and finishes it. Use `around` for a block of code, and `start` and `finish` from two hooks."""

    def __init__(
        self, start: Callable[[], Run[AnyReport]], deliver: Callable[[AnyReport], None], *, is_remote: bool = False
    ) -> None:
        """Starts nothing yet. A run that `is_remote` installs no hooks here, so an interrupt may end its waiting."""
        self._start = start
        self._deliver = deliver
        self._guard: Callable[[], AbstractContextManager[None]] = nullcontext if is_remote else interrupts_held
        self._run: Run[AnyReport] | None = None

    def start(self) -> None:
        with self._guard(), warn_on_fault("start measuring"):
            self._run = self._start()

    def finish(self, succeeded: bool) -> BudgetExceeded | None:
        """Finishes the run, and gives the error to raise. The code's own error matters more than its budget."""
        run = self._run
        if run is None:
            return None
        try:
            with self._guard(), warn_on_fault("finish measuring"):
                report = run.finish(succeeded)
                if report is not None:
                    self._deliver(report)
        finally:
            # An interrupt can come before it is held.
            run.abandon()
        return run.budget_error() if succeeded else None

    @contextmanager
    def around(self) -> Iterator[None]:
        succeeded = False
        try:
            self.start()
            yield
            succeeded = True
        finally:
            try:
                error = self.finish(succeeded)
            finally:
                if self._run:
                    self._run.abandon()
        if error:
            raise error
