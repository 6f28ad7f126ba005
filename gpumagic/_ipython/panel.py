"""What the side panel can ask of a kernel, and the reports that the kernel sends it after each cell."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gpumagic._core.errors import GpuMagicError, Refused, warn_on_fault
from gpumagic._core.units import format_list
from gpumagic._ipython.cells import Cell
from gpumagic._ipython.extension import load
from gpumagic._ipython.internals import comms_of
from gpumagic._ipython.reclaim import Losses, losses_of, preview, reclaim
from gpumagic._ipython.session import Session, session_of
from gpumagic._moving.offload import OffloadRequest, run_offload
from gpumagic._process.runtime import no_progress
from gpumagic._records.base import plain_data
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import HOLDER_PARTS, PARTS, Ledger, Row, size_of_rows
from gpumagic._records.messages import Message
from gpumagic._records.report import GpuReport, Report
from gpumagic._records.reset import ResetReport
from gpumagic._render.idle import plan
from gpumagic._render.view import view
from gpumagic._snapshot.take import take_raw_snapshot

CHANNEL = "gpumagic-panel"
PROTOCOL = 4  # the panel must have the same, so raise both when a request or an answer changes


class _Flag:
    """An entry among the kernel's comms, by which a page learns that tracking is on without running code.

    It is never opened as a comm: a front end without the panel would close it for all.
    """

    comm_id = target_name = CHANNEL

    def close(self, *_: object, **__: object) -> None:
        """Does nothing, so that whatever is done to all comms leaves tracking alone."""

    handle_msg = handle_close = close


class _Publisher:
    """Sends the ledger after each cell, to every page. Tracking is on while there is one."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._shell = session.shell
        self._kernel: Any = getattr(self._shell, "kernel", None)
        self._comms = comms_of(self._kernel)
        self._comms[CHANNEL] = _Flag()
        session.listeners.append(self)
        self._shell.events.register("post_run_cell", self._follow_extension)

    def close(self) -> None:
        self._shell.events.unregister("post_run_cell", self._follow_extension)
        self._session.listeners.remove(self)
        self._comms.pop(CHANNEL, None)

    def say_started(self, ledgers: dict[str, Any]) -> None:
        self._send({**ledgers, "cell_id": None, "execution_count": None, "changes": []})

    def say_stopped(self) -> None:
        self._send({"stopped": True})

    def __call__(self, cell: Cell, result: Any, report: Report) -> None:
        ledgers = _ledgers([gpu.after for gpu in report.gpus], report.no_gpu_reason, report.top)
        count = getattr(result, "execution_count", None)
        self._send({**ledgers, "cell_id": cell.id, "execution_count": count, "changes": list(_changes(report.gpus))})

    def _follow_extension(self, result: Any) -> None:
        """Moves to the new session after %reload_ext, and stops after %unload_ext, which leaves none."""
        session = session_of(self._shell)
        if session is self._session:
            return
        self.close()
        with warn_on_fault("update the side panel"):
            if session:
                _track(self._shell)
            else:
                self.say_stopped()

    def _send(self, data: dict[str, Any]) -> None:
        kernel = self._kernel
        if kernel:
            content = {"comm_id": CHANNEL, "data": data}
            kernel.session.send(kernel.iopub_socket, "comm_msg", content, parent=kernel.get_parent())


def _changes(gpus: Sequence[GpuReport]) -> Iterator[dict[str, Any]]:
    for gpu in gpus:
        live = gpu.after.live_bytes - gpu.before.live_bytes
        if gpu.delta_bytes or live:
            names = [change.name for change in gpu.changes if change.part in HOLDER_PARTS and change.delta_bytes]
            yield {"uuid": gpu.gpu.uuid, "process_bytes": gpu.delta_bytes, "live_bytes": live, "names": names[:3]}


def _largest(rows: Sequence[Row], top: int) -> Iterator[Row]:
    """Gives each part's largest rows, and one for the rest.

    A notebook can have thousands of holders, and this is sent after every cell.
    """
    for part in PARTS:
        ranked = sorted((row for row in rows if row.part == part), key=lambda row: -(row.size_bytes or 0))
        shown = top if part in HOLDER_PARTS and len(ranked) > top + 1 else len(ranked)
        yield from (replace(row, items=()) for row in ranked[:shown])
        rest = ranked[shown:]
        if rest:
            size = size_of_rows(rest)
            names = format_list([row.name for row in rest])
            yield Row(rest[0].part, Kind.REST, f"{len(rest):,} more", size, Message(names))


def _ledgers(ledgers: Sequence[Ledger], no_gpu_reason: str, top: int) -> dict[str, Any]:
    gpus = [
        {
            "uuid": ledger.gpu.uuid,
            "label": ledger.gpu.label,
            "process_bytes": ledger.process_bytes,
            "live_bytes": ledger.live_bytes,
            "rows": [plain_data(row) for row in _largest(ledger.rows, top)],
            "offloaded": [plain_data(row) for row in _largest(ledger.offloaded, top)],
            "notes": list(ledger.notes),
        }
        for ledger in ledgers
    ]
    return {"pid": os.getpid(), "ledgers": gpus, "no_gpu_reason": no_gpu_reason}


def _publisher_of(session: Session) -> _Publisher | None:
    return next((listener for listener in session.listeners if isinstance(listener, _Publisher)), None)


def _ledgers_now(session: Session) -> dict[str, Any]:
    raw_snapshot = take_raw_snapshot(session.runtime, session.namespace)
    return _ledgers(raw_snapshot.ledgers, raw_snapshot.counters.no_gpu_reason, session.runtime.settings.top)


def _track(shell: Any) -> dict[str, Any]:
    session = load(shell).session
    ledgers = _ledgers_now(session)
    publisher = _publisher_of(session)
    if publisher is None:
        publisher = _Publisher(session)
    publisher.say_started(ledgers)
    return ledgers


def _read(shell: Any) -> dict[str, Any] | None:
    """Gives the ledgers, or None unless tracking is on."""
    session = session_of(shell)
    return _ledgers_now(session) if session and _publisher_of(session) else None


def _untrack(shell: Any) -> None:
    session = session_of(shell)
    if session is None:
        return
    publisher = _publisher_of(session)
    if publisher:
        publisher.close()
        publisher.say_stopped()
        session.stop_if_unused()


def _reset_data(shell: Any, report: ResetReport) -> dict[str, Any]:
    gpus = [
        {
            "label": gpu.gpu.label,
            "freed_bytes": gpu.freed_bytes,
            "steps": [plain_data(step) for step in gpu.steps],
            "skipped": [plain_data(skipped) for skipped in gpu.skipped],
            "kept_cache": [plain_data(row) for row in gpu.kept_cache],
        }
        for gpu in report.gpus
    ]
    losses = losses_of(shell, report)
    return {"dry_run": report.dry_run, "gpus": gpus, "losses": losses, "no_gpu_reason": report.no_gpu_reason}


def _preview(shell: Any) -> dict[str, Any]:
    return _reset_data(shell, preview(shell))


def _reclaim(shell: Any, accepted: Losses) -> dict[str, Any]:
    return _reset_data(shell, reclaim(shell, accepted))


def _park(shell: Any) -> dict[str, Any]:
    return load(shell).session.auto_resume.park(no_progress).to_dict()


def _resume(shell: Any) -> dict[str, Any]:
    return load(shell).session.auto_resume.resume(no_progress).to_dict()


def _offload(shell: Any, name: str, *, undo: bool = False) -> dict[str, Any]:
    session = load(shell).session
    if name not in shell.user_ns:
        raise Refused(f"There is no variable `{name}` any more.")
    try:
        report = run_offload(session.runtime, session.namespace, OffloadRequest({name: shell.user_ns[name]}, undo))
    finally:
        session.announce_reclaim()
    lines = []
    for section in view(report):
        if section.title:
            lines.append(f"{section.title}.")
        lines += [note for note in section.notes if note]
    return {"lines": lines}


def _park_when_idle(shell: Any, seconds: float) -> dict[str, Any]:
    load(shell)
    settings = shell.magics_manager.registry["GpuMagics"].set_idle_parking(seconds)
    return {"lines": [plan(settings)]}


_ACTIONS: dict[str, Any] = {
    "track": _track,
    "read": _read,
    "untrack": _untrack,
    "preview": _preview,
    "reclaim": _reclaim,
    "park": _park,
    "resume": _resume,
    "park_when_idle": _park_when_idle,
    "offload": _offload,
    "bring_back": partial(_offload, undo=True),
}


def answer(shell: Any, protocol: int, action: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Carries out one request, which arrives as a silent execution. The reply is plain data."""
    if protocol != PROTOCOL:
        return {"error": "This kernel has another version of gpumagic than Jupyter. Install the same one in both."}
    try:
        return {"value": _ACTIONS[action](shell, **arguments)}
    except GpuMagicError as error:
        return {"error": str(error)}
