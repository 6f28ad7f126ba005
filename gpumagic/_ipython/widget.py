"""The live widget: its thread, its outputs in the notebook, and its Reclaim button."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any
from uuid import uuid4

import ipywidgets  # type: ignore[import-untyped]
from IPython.core.getipython import get_ipython
from IPython.display import display

from gpumagic._core.errors import BadArgument, GpuMagicError, Refused, warn_on_fault
from gpumagic._device.processes import has_children
from gpumagic._ipython.cells import BetweenCells, Cell
from gpumagic._ipython.reclaim import Losses, losses_of, reclaim
from gpumagic._ipython.session import Session, session_of
from gpumagic._process.runtime import Runtime
from gpumagic._records.devices import Level, Levels
from gpumagic._records.ledger import Ledger, Snapshot
from gpumagic._records.report import Report
from gpumagic._render import html, text
from gpumagic._render.live import (
    BUSY_HTML,
    gauges_html,
    hide_table_html,
    holders_view,
    notice_html,
    reclaim_view,
    saved_html,
    table_view,
)
from gpumagic._render.view import Section, view
from gpumagic._setup.runtime import this_runtime
from gpumagic._snapshot.children import read_children
from gpumagic._snapshot.counters import read_counters_in_background
from gpumagic._snapshot.take import read_host, take_raw_snapshot

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/plain": "", "text/html": "<div></div>"}
_LONG_CELL_SECONDS = 2
_of_the_magic: list["Monitor"] = []


def read_levels(runtime: Runtime) -> Levels:
    """Reads the levels of the GPUs that this process uses, or of all of them while it uses none."""
    with runtime.exclusive:
        return _read_levels(runtime)


def _read_levels(runtime: Runtime) -> Levels:
    counters = read_counters_in_background(runtime)
    gpu_monitor = runtime.gpu_monitor
    if counters.no_gpu_reason:
        return Levels((), counters.no_gpu_reason)
    levels = tuple(
        Level(
            gpu_counters.gpu,
            gpu_monitor.memory(gpu_counters.gpu),
            gpu_counters.process_bytes,
            gpu_counters.live_bytes,
            sum(pool.reserved_bytes - pool.live_bytes for pool in gpu_counters.pools),
        )
        for gpu_counters in counters.gpus
    )
    if not levels:
        levels = tuple(Level(gpu, gpu_monitor.memory(gpu), 0, 0, 0) for gpu in gpu_monitor.gpus())
    children = Counter[str]()
    # Listing the processes holds back CUDA calls.
    for child in read_children(gpu_monitor) if has_children() else ():
        children[child.gpu.uuid] += child.size_bytes or 0
    return Levels(tuple(replace(level, children_bytes=children[level.gpu.uuid]) for level in levels))


class Ticker(threading.Thread):
    """The thread that updates the widget."""

    def __init__(self, tick: Callable[[], None], interval: float) -> None:
        super().__init__(name="gpumagic widget", daemon=True)
        self._tick = tick
        self._interval = interval
        self._done = threading.Event()

    def run(self) -> None:
        while not self._done.wait(self._interval):
            # A reading can fail while a cell changes what is being read. The next one may not.
            with suppress(Exception):
                self._tick()

    def finish(self) -> None:
        self._done.set()
        if self.is_alive() and self is not threading.current_thread():
            self.join(timeout=2)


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
        old, new = ([(ledger.rows, ledger.offloaded) for ledger in shown.gpus] for shown in (self.snapshot, snapshot))
        has_changed = old != new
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
