"""One line that says how a long task is going, and goes when it is done."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpumagic._process.runtime import Progress

_SECONDS_BETWEEN_UPDATES = 0.2


class ProgressLine:
    """A line of progress. `shell` is None outside IPython, where only a terminal gets the line."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._handle: Any = None
        self._shown_at = time.monotonic()
        self._text = ""

    def show(self, text: str) -> None:
        if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_UPDATES:
            self._write(text)

    def clear(self) -> None:
        if self._text:
            self._write("")

    def _write(self, text: str) -> None:
        if self._handle:
            self._handle.update({"text/plain": text}, raw=True)
        elif hasattr(self._shell, "kernel"):
            from IPython.display import display

            self._handle = display({"text/plain": text}, raw=True, display_id=True)
        elif self._shell or sys.stderr.isatty():
            print(f"\r{text:{len(self._text)}}\r", end="", file=sys.stderr, flush=True)
        self._text = text
        self._shown_at = time.monotonic()


@contextmanager
def progress_in(shell: Any) -> Iterator[Progress]:
    line = ProgressLine(shell)
    try:
        yield line.show
    finally:
        line.clear()
