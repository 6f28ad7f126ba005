"""The errors that gpumagic raises, and the guard that keeps its own faults away from the user's code."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import clear_frames
from typing import TypeVar

AnyError = TypeVar("AnyError", bound=BaseException)


class GpuMagicError(Exception):
    """The base of every error that gpumagic raises."""

    __module__ = "gpumagic"


class BudgetExceeded(GpuMagicError):
    """Live GPU memory peaked above the budget."""

    __module__ = "gpumagic"


class Refused(GpuMagicError):
    """An operation was not safe or not possible, and no data was lost."""

    __module__ = "gpumagic"


class BadArgument(GpuMagicError, ValueError):
    """The magics show this as a usage error."""


class UnknownVersion(GpuMagicError):
    """A library, or Python itself, is not built as expected. The message says how."""


def without_frames(error: AnyError) -> AnyError:
    """Strips an error of its traceback and context, and returns it.

    A kept error's frames would keep every array that a command had in hand, and make it look shared.
    """
    clear_frames(error.__traceback__)
    error.__context__ = None
    return error.with_traceback(None)


@contextmanager
def warn_on_fault(task: str) -> Iterator[None]:
    """Turns a fault of ours into one warning, so that it never fails the measured code."""
    try:
        yield
    except Exception as error:
        with warnings.catch_warnings():
            # Under "-W error" the warning would fail the code that it is meant to spare.
            warnings.simplefilter("always")
            message = f"gpumagic could not {task}: {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
