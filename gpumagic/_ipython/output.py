"""Shows results and errors in the notebook."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from traceback import clear_frames
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.display import display

from gpumagic._core.errors import BadArgument, GpuMagicError
from gpumagic._ipython.internals import mark_failed

if TYPE_CHECKING:
    from gpumagic._render.view import Section


def view(record: object) -> Sequence["Section"]:
    """Gives the sections that show a record. The renderers are imported late, to keep %load_ext quick."""
    from gpumagic._render.view import view

    return view(record)


def show(sections: Sequence["Section"]) -> None:
    """Displays the sections. Unlike a returned value, they take no place in Out."""
    from gpumagic._render import html, text

    if sections:
        display({"text/plain": text.write(sections), "text/html": html.write(sections)}, raw=True)


def deliver(shell: Any, flags: Namespace, result: object) -> None:
    """Stores and shows the result, as -o and -q ask."""
    if flags.store:
        shell.user_ns[flags.store] = result
    if not flags.quiet:
        show(view(result))


def say(note: str) -> None:
    from gpumagic._render.view import Section

    show([Section(notes=[note])])


def hint_at_cluster() -> None:
    """Points to --dask after an empty result, since whoever has a Dask client may not have meant this kernel."""
    from gpumagic._dask.clients import has_default_client

    if has_default_client():
        say("That is this kernel alone. `%gpumem --dask` and `%gpureset --dask` look at the cluster's workers.")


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
