"""Shows gpumagic's errors in a cell, by their message alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import clear_frames
from typing import Any

from IPython.core.error import UsageError

from gpumagic._core.errors import BadArgument, GpuMagicError
from gpumagic._ipython.internals import mark_failed


def without_traceback(error: BaseException) -> BaseException:
    lines = [f"{type(error).__name__}: {error}".replace("`", "")]
    vars(error)["_render_traceback_"] = lambda: lines
    return error


def fail_cell(shell: Any, result: Any, error: BaseException) -> None:
    """Fails a cell from a hook that runs after it, whose own exceptions fail nothing."""
    if result.success:
        mark_failed(shell, result, error)
    shell.showtraceback((type(error), without_traceback(error).with_traceback(None), None))


@contextmanager
def plain_errors(*, if_interrupted: str = "") -> Iterator[None]:
    """Shows our errors by their message alone. Our frames would be noise, and would keep the user's objects alive."""
    try:
        yield
    except KeyboardInterrupt as error:
        # Even a cleared frame keeps its function's closure.
        caller = error.__traceback__.tb_next if error.__traceback__ else None
        if caller:
            caller.tb_next = None
        if if_interrupted:
            error.args = (if_interrupted,)
            without_traceback(error)
        raise
    except BadArgument as error:
        clear_frames(error.__traceback__)
        error.__traceback__ = None
        raise UsageError(str(error)) from None
    except GpuMagicError as error:
        clear_frames(error.__traceback__)
        raise without_traceback(error).with_traceback(None) from None
