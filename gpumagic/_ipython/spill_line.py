"""The one line that says what is spilling, with or without IPython."""

import sys
from contextlib import suppress
from typing import Any

from gpumagic._records.spill import SpillReport, SpillState
from gpumagic._render import html, text
from gpumagic._render.spill import obstacle_notes
from gpumagic._render.view import outside_ipython, view


def _print_news(news: str) -> None:
    # The program may have closed the stream.
    with suppress(OSError, ValueError):
        print(f"gpumagic: {news}", file=sys.stderr, flush=True)


class SpillLine:
    """A line that is updated in a notebook. Elsewhere, `shell` may be None, and each piece of news is printed once."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._handle: Any = None
        self._text = ""
        self._printed: set[tuple[bool, bool]] = set()

    def show(self, report: SpillReport) -> None:
        if hasattr(self._shell, "kernel"):
            self._display(report)
        else:
            self._print(report)

    def show_obstacles(self, state: SpillState) -> None:
        for note in obstacle_notes(state):
            _print_news(note)

    def _display(self, report: SpillReport) -> None:
        from IPython.display import display

        sections = view(report)
        forms = {"text/plain": text.write(sections), "text/html": html.write(sections)}
        if self._handle is None:
            self._handle = display(forms, raw=True, display_id=True)
        elif forms["text/plain"] != self._text:
            self._handle.update(forms, raw=True)
        self._text = forms["text/plain"]

    def _print(self, report: SpillReport) -> None:
        news = report.is_steady, report.is_over
        if news in self._printed:
            return
        self._printed.add(news)
        sections = view(report) if self._shell else list(outside_ipython(view(report)))
        _print_news(text.write(sections))
