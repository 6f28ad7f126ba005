"""The widget's Reclaim button, with its question and its answer."""

from collections.abc import Callable, Sequence
from functools import partial

import ipywidgets  # type: ignore[import-untyped]

from gpumagic._core.errors import GpuMagicError
from gpumagic._ipython.cells import BetweenCells
from gpumagic._ipython.reclaim import Losses, losses_of, reclaim
from gpumagic._ipython.session import Session
from gpumagic._render.live import notice_html, reclaim_view
from gpumagic._render.view import Section


def button(description: str, tooltip: str, clicked: Callable[[], None], style: str = "") -> ipywidgets.Button:
    widget = ipywidgets.Button(description=description, tooltip=tooltip, button_style=style)
    widget.layout.width = "auto"
    widget.layout.margin = "2px 6px 2px 2px"
    widget.on_click(lambda _: clicked())
    return widget


def _set_shown(widget: ipywidgets.Button, shown: bool) -> None:
    widget.layout.display = None if shown else "none"


class Reclaimer:
    """The widget's Reclaim button."""

    def __init__(self, session: Session, between_cells: BetweenCells, reclaimed: Callable[[], None]) -> None:
        self._session = session
        self._between_cells = between_cells
        self._reclaimed = reclaimed
        self._listed: Losses | None = None
        self._result: Sequence[Section] = []  # of the last reclaim that freed something, since the last cell
        self.message = ipywidgets.HTML()
        self.buttons = (
            button("Reclaim", "Give back all GPU memory that can safely go", lambda: self._ask(None), "primary"),
            button("Drop and reclaim", "Drop what is listed", lambda: self._ask(self._listed), "warning"),
            button("Cancel", "Leave everything as it is", self._withdraw),
        )
        self._start, self._confirm, self._cancel = self.buttons
        self._show([])

    def forget_result(self) -> None:
        """Forgets what was given back before the last cell, which says nothing about now."""
        self._result = []
        if self._is_at_rest:
            self._show([])

    def _show(self, sections: Sequence[Section], *, listed: Losses | None = None, waiting: bool = False) -> None:
        self._listed = listed
        self.is_waiting = waiting
        self._is_at_rest = not (listed or waiting)
        self.message.value = notice_html(sections, is_question=listed is not None)
        _set_shown(self._start, self._is_at_rest)
        _set_shown(self._confirm, listed is not None)
        _set_shown(self._cancel, not self._is_at_rest)

    def _ask(self, agreed: Losses | None) -> None:
        note = "Waiting for the running cell to end…" if self._session.cells.is_any_running else "Working…"
        self._show([Section(notes=[note])], waiting=True)
        self._between_cells.run(partial(self._act, agreed))

    def _withdraw(self) -> None:
        self._between_cells.run(None)
        self._show([])

    def _act(self, agreed: Losses | None) -> None:
        try:
            self._reclaim(agreed)
        except Exception as error:
            # An error that escaped from here would reach only the kernel's log.
            cause = str(error) if isinstance(error, GpuMagicError) else f"{type(error).__name__}: {error}"
            self._show([Section("Could not reclaim", notes=[cause])])

    def _reclaim(self, agreed: Losses | None) -> None:
        earlier = self._result
        report = reclaim(self._session.shell, agreed)
        if report.dry_run:
            self._show(reclaim_view(report), listed=losses_of(self._session.shell, report))
            return
        self._reclaimed()
        # Clicks made during a cell arrive together, and the later ones must not wipe out the answer to the first.
        self._result = reclaim_view(report) if any(gpu.steps for gpu in report.gpus) else earlier
        self._show(self._result or reclaim_view(report))
