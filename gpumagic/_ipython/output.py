"""Shows results in the notebook."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from IPython.display import display

from gpumagic._dask.clients import has_default_client
from gpumagic._render import html, text
from gpumagic._render.view import Section, view


def show(sections: Sequence[Section]) -> None:
    """Displays the sections. Unlike a returned value, they take no place in Out."""
    if sections:
        display({"text/plain": text.write(sections), "text/html": html.write(sections)}, raw=True)


def deliver(shell: Any, flags: Namespace, result: object) -> None:
    """Stores and shows the result, as -o and -q ask."""
    if flags.store:
        shell.user_ns[flags.store] = result
    if not flags.quiet:
        show(view(result))


def say(note: str) -> None:
    show([Section(notes=[note])])


def hint_at_cluster() -> None:
    """Points to --dask after an empty result, since whoever has a Dask client may not have meant this kernel."""
    if has_default_client():
        say("That is this kernel alone. `%gpumem --dask` and `%gpureset --dask` look at the cluster's workers.")
