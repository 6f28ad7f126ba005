"""The widget itself."""

from collections.abc import Sequence
from typing import Any

import ipywidgets  # type: ignore[import-untyped]
from IPython.core.getipython import get_ipython
from IPython.display import display

from gpumagic._core.errors import BadArgument, Refused, warn_on_fault
from gpumagic._ipython.cells import BetweenCells, Cell
from gpumagic._ipython.session import Session, session_of
from gpumagic._ipython.widget.levels import Ticker, read_levels
from gpumagic._ipython.widget.outputs import Outputs
from gpumagic._ipython.widget.reclaim import Reclaimer, button
from gpumagic._records.ledger import Ledger, Snapshot
from gpumagic._records.report import Report
from gpumagic._render import html, text
from gpumagic._render.live import BUSY_HTML, gauges_html, holders_view
from gpumagic._render.view import view
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.take import read_host, take_raw_snapshot

_LONG_CELL_SECONDS = 2
_of_the_magic: list["Monitor"] = []


def _check(interval: float) -> None:
    if isinstance(interval, bool) or not isinstance(interval, int | float) or not 0.05 <= interval <= 3600:
        raise BadArgument(f"interval must be from 0.05 to 3600 seconds, not {interval!r}")


def _this_session() -> Session:
    shell: Any = get_ipython()
    if not hasattr(getattr(shell, "kernel", None), "io_loop"):
        raise Refused("The live widget needs a notebook. In a terminal, use %gpumem on, or gpumagic ps.")
    shell.extension_manager.load_extension("gpumagic")
    session = session_of(shell)
    assert session is not None
    return session


class Monitor(ipywidgets.VBox):  # type: ignore[misc]
    """A live view of this kernel's GPU memory, with a Reclaim button. It goes wherever any ipywidget can.

    `top` is how many holders it lists, and `interval` the seconds between readings. `close` ends it.
    """

    __module__ = "gpumagic"
    _is_open = False

    def __init__(self, *, top: int | None = None, interval: float = 0.5) -> None:
        _check(interval)
        self._top = this_runtime().settings.top_or_default(top)
        session = _this_session()
        self._session = session
        self._gauges = ipywidgets.HTML()
        self._holders = ipywidgets.HTML()
        self._outputs = Outputs(Snapshot((), read_host(session.runtime), "", self._top))
        self._refresh()

        self._between_cells = BetweenCells(session.shell.kernel, session.cells)
        self._ticker = Ticker(self._tick, interval)
        self._reclaimer = Reclaimer(session, self._between_cells, self._refresh)
        buttons = [*self._reclaimer.buttons, button("Stop watching", "Keep the last figures", self.close)]
        self._busy_note = ipywidgets.HTML()
        row = ipywidgets.HBox([*buttons, self._busy_note], layout=ipywidgets.Layout(flex_flow="row wrap"))
        parts = [self._gauges, self._holders, self._reclaimer.message, row]
        super().__init__(parts, layout=ipywidgets.Layout(max_width="760px"))
        self.add_class(self._outputs.widget_class)
        self._parts = [self.layout, *row.children, *parts]

        self._is_open = True
        self.comm.on_close(lambda _: self.close())
        session.listeners.append(self._after_cell)
        # This cell began before there was a listener, so what the rest of it does may go unreported.
        self._between_cells.run(self._refresh)
        self._ticker.start()

    def close(self) -> None:
        """End the thread and the measuring of cells, and leave the last figures in the widget's place."""
        if not self._is_open:
            return
        self._is_open = False
        self._ticker.finish()
        self._between_cells.close()
        self._session.listeners.remove(self._after_cell)
        self._session.shell.kernel.io_loop.add_callback(self._session.stop_if_unused)
        with warn_on_fault("show the last figures"):
            self._outputs.close()
        super().close()
        for part in self._parts:
            for widget in (part, getattr(part, "layout", None), getattr(part, "style", None)):
                if widget is not None:
                    widget.close()

    def _ipython_display_(self) -> None:
        """Shows the widget, or its last figures once it is closed. Both ipywidgets 7 and 8 give way to this method."""
        if self._is_open:
            self._outputs.show_live(self.model_id)
        else:
            self._outputs.show_closed()

    def __repr__(self) -> str:
        return text.write(view(self._outputs.snapshot))

    def _tick(self) -> None:
        if session_of(self._session.shell) is not self._session:
            self._session.shell.kernel.io_loop.add_callback(self.close)
        else:
            self._show_levels()
            self._show_whether_busy()

    def _show_whether_busy(self) -> None:
        """Says that a cell is running. It does so before any click, which may not arrive until the cell ends."""
        is_busy = self._session.cells.busy_seconds > _LONG_CELL_SECONDS and not self._reclaimer.is_waiting
        self._busy_note.value = BUSY_HTML if is_busy else ""

    def _show_levels(self) -> None:
        # An equal value sends nothing. That matters, as each message keeps the kernel from being culled.
        self._gauges.value = gauges_html(read_levels(self._session.runtime)) + self._outputs.style_html

    def _refresh(self) -> None:
        raw_snapshot = take_raw_snapshot(self._session.runtime, self._session.namespace)
        self._show_ledgers(raw_snapshot.ledgers, raw_snapshot.counters.no_gpu_reason)
        self._show_levels()

    def _after_cell(self, cell: Cell, result: Any, report: Report) -> None:
        self._show_ledgers([gpu.after for gpu in report.gpus], report.no_gpu_reason)
        self._reclaimer.forget_result()
        self._busy_note.value = ""

    def _show_ledgers(self, ledgers: Sequence[Ledger], no_gpu_reason: str) -> None:
        self._outputs.update(Snapshot(tuple(ledgers), read_host(self._session.runtime), no_gpu_reason, self._top))
        self._holders.value = html.write(holders_view(ledgers, self._top))


def watch(top: int | None) -> None:
    """Shows the magic's monitor and closes its last one, so that running the cell again leaves no thread behind."""
    monitor = Monitor(top=top)
    while _of_the_magic:
        _of_the_magic.pop().close()
    _of_the_magic.append(monitor)
    display(monitor)
