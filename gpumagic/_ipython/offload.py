"""Works out what the user means by `%gpuoffload ...`."""

import re
from collections.abc import Iterator

from gpumagic._core.errors import BadArgument
from gpumagic._ipython.output import plain_errors, show, view
from gpumagic._ipython.parsers import OFFLOAD
from gpumagic._ipython.progress import progress_in
from gpumagic._ipython.session import Session
from gpumagic._moving.offload import checked_request, run_offload

_PIECES = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|.""", re.DOTALL)


def _words(line: str) -> Iterator[str]:
    """Splits the line at the spaces and commas outside brackets and strings, as far as a comment."""
    word = ""
    depth = 0
    for piece in _PIECES.findall(line):
        if piece == "#":
            break
        if piece in "([{":
            depth += 1
        elif piece in ")]}":
            depth -= 1
        if depth > 0 or not (piece.isspace() or piece == ","):
            word += piece
        elif word:
            yield word
            word = ""
    if word:
        yield word


def _value_of(session: Session, expression: str) -> object:
    try:
        return eval(expression, session.shell.user_global_ns, session.shell.user_ns)
    except Exception as error:
        raise BadArgument(f"{expression!r} gives {type(error).__name__}: {error}. Nothing was moved") from None


def offload(session: Session, line: str) -> None:
    words = list(_words(line))
    flags = OFFLOAD.parse(" ".join(word for word in words if word.startswith("-")))
    with plain_errors(if_interrupted="every array is whole and usable"), progress_in(session.shell) as progress:
        targets = {word: _value_of(session, word) for word in words if not word.startswith("-")}
        try:
            request = checked_request(targets, flags.all, flags.undo, flags.dry_run)
            report = run_offload(session.runtime, session.namespace, request, progress)
        finally:
            # The traceback of an interrupt keeps this frame.
            targets.clear()
    cell = session.cells.current
    if cell:
        cell.reported = not flags.dry_run
    show(view(report))
