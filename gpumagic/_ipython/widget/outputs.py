"""The widget's outputs in the notebook. A saved notebook has no live widget, so a table of figures stands before it."""

from datetime import datetime
from typing import Any
from uuid import uuid4

from IPython.display import display

from gpumagic._records.ledger import Snapshot
from gpumagic._render import html, text
from gpumagic._render.live import hide_table_html, saved_html, table_view

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/plain": "", "text/html": "<div></div>"}


class Outputs:
    """Two outputs for each display, of which styles let only one be seen.

    One would not do: an update of the table would draw the widget anew, and JupyterLab prefers an error to the table.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        # Unique, since the notebook may also have the table of an earlier widget.
        name = f"gpumagic-{uuid4().hex}"
        self._table_class = f"{name}-table"
        self.widget_class = f"{name}-widget"
        self.style_html = hide_table_html(self._table_class, self.widget_class)  # for the widget to hold
        self.snapshot = snapshot
        self._time = datetime.now().astimezone()
        self._handles: list[tuple[Any, Any]] = []

    def show_live(self, model_id: str) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": model_id}
        # A viewer that cannot run widgets has the table, and needs nothing more.
        widget = {_WIDGET_VIEW: view, **_NOTHING}
        table_handle = display(self._table(is_live=True), raw=True, display_id=True)
        widget_handle = display(widget, raw=True, display_id=True)
        self._handles.append((table_handle, widget_handle))

    def show_closed(self) -> None:
        display(self._table(is_live=False), raw=True)

    def update(self, snapshot: Snapshot) -> None:
        """Updates the tables, but only if a holder has changed, since each update makes the notebook unsaved."""
        has_changed = [ledger.rows for ledger in snapshot.gpus] != [ledger.rows for ledger in self.snapshot.gpus]
        self.snapshot = snapshot
        self._time = datetime.now().astimezone()
        if has_changed:
            for table, _ in self._handles:
                table.update(self._table(is_live=True), raw=True)

    def close(self) -> None:
        for table, widget in self._handles:
            widget.update(_NOTHING, raw=True)
            table.update(self._table(is_live=False), raw=True)

    def _table(self, *, is_live: bool) -> dict[str, str]:
        sections = table_view(self.snapshot, self._time)
        markup = saved_html(sections, self._table_class, self.widget_class) if is_live else html.write(sections)
        return {"text/plain": text.write(sections), "text/html": markup}
