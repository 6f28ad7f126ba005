"""What the side panel can ask of a kernel, and the reports that the kernel sends it after each cell."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gpumagic._errors import warn_on_fault
from gpumagic._ipython.cells import Cell
from gpumagic._ipython.extension import load
from gpumagic._ipython.reclaim import Losses, losses_of, preview, reclaim
from gpumagic._ipython.session import Session, session_of
from gpumagic._records.base import plain_data
from gpumagic._records.ledger import HOLDER_PARTS, PARTS, Kind, Ledger, Row, size_of_rows
from gpumagic._records.messages import Code, Message
from gpumagic._records.report import GpuReport, Report
from gpumagic._records.reset import ResetReport
from gpumagic._snapshot.runtime import no_progress
from gpumagic._snapshot.take import take_raw_snapshot
from gpumagic._units import format_list

CHANNEL = "gpumagic-panel"


class _Publisher:
    """Sends the ledger after each cell, from when it is made."""

    def __init__(self, session: Session) -> None:
        self._session, self._shell = session, session.shell
        session.listeners.append(self)
        self._shell.events.register("post_run_cell", self._follow_extension)

    def close(self) -> None:
        self._shell.events.unregister("post_run_cell", self._follow_extension)
        self._session.listeners.remove(self)

    def __call__(self, cell: Cell, result: Any, report: Report) -> None:
        ledgers = _ledgers([gpu.after for gpu in report.gpus], report.no_gpu_reason, report.top)
        count = getattr(result, "execution_count", None)
        self._send({**ledgers, "cell_id": cell.id, "execution_count": count, "changes": list(_changes(report.gpus))})

    def _follow_extension(self, result: Any) -> None:
        """%reload_ext replaces the session, and %unload_ext leaves none."""
        if (session := session_of(self._shell)) is self._session:
            return
        self.close()
        with warn_on_fault("update the side panel"):
            if session:
                self._send({**_track(self._shell), "cell_id": None, "execution_count": None, "changes": []})
            else:
                self._send({"unloaded": True})

    def _send(self, data: dict[str, Any]) -> None:
        # No comm is opened: a front end without the panel would close it for all, and each reload would leak one.
        kernel, content = self._shell.kernel, {"comm_id": CHANNEL, "data": data}
        kernel.session.send(kernel.iopub_socket, "comm_msg", content, parent=kernel.get_parent())


def _changes(gpus: Sequence[GpuReport]) -> Iterator[dict[str, Any]]:
    for gpu in gpus:
        live = gpu.after.live_bytes - gpu.before.live_bytes
        if gpu.delta_bytes or live:
            names = [one.name for one in gpu.changes if one.part in HOLDER_PARTS and one.delta_bytes]
            yield {"uuid": gpu.gpu.uuid, "process_bytes": gpu.delta_bytes, "live_bytes": live, "names": names[:3]}


def _largest(rows: Sequence[Row], top: int) -> Iterator[Row]:
    """A notebook can have thousands of holders, and this is sent after every cell."""
    for part in PARTS:
        ranked = sorted((row for row in rows if row.part == part), key=lambda row: -(row.size_bytes or 0))
        shown = top if part in HOLDER_PARTS and len(ranked) > top + 1 else len(ranked)
        yield from (replace(row, items=()) for row in ranked[:shown])
        if rest := ranked[shown:]:
            size, names = size_of_rows(rest), format_list([row.name for row in rest])
            yield Row(rest[0].part, Kind.REST, f"{len(rest):,} more", size, Message(Code.NAME, text=names))


def _ledgers(ledgers: Sequence[Ledger], no_gpu_reason: str, top: int) -> dict[str, Any]:
    gpus = [
        {
            "uuid": ledger.gpu.uuid,
            "label": ledger.gpu.label,
            "process_bytes": ledger.process_bytes,
            "live_bytes": ledger.live_bytes,
            "rows": [plain_data(row) for row in _largest(ledger.rows, top)],
            "notes": list(ledger.notes),
        }
        for ledger in ledgers
    ]
    return {"ledgers": gpus, "no_gpu_reason": no_gpu_reason}


def _track(shell: Any) -> dict[str, Any]:
    session = load(shell)
    if not any(isinstance(listener, _Publisher) for listener in session.listeners):
        _Publisher(session)
    raw_snapshot = take_raw_snapshot(session.runtime, session.namespace)
    return _ledgers(raw_snapshot.ledgers, raw_snapshot.counters.no_gpu_reason, session.runtime.settings.top)


def _untrack(shell: Any) -> None:
    if session := session_of(shell):
        for listener in list(session.listeners):
            if isinstance(listener, _Publisher):
                listener.close()
        session.stop_if_unused()


def _reset_data(shell: Any, report: ResetReport) -> dict[str, Any]:
    gpus = [
        {
            "label": gpu.gpu.label,
            "freed_bytes": gpu.freed_bytes,
            "steps": [plain_data(step) for step in gpu.steps],
            "skipped": [plain_data(skipped) for skipped in gpu.skipped],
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
    return load(shell).auto_resume.park(no_progress).to_dict()


def _resume(shell: Any) -> dict[str, Any]:
    return load(shell).auto_resume.resume(no_progress).to_dict()


ACTIONS: dict[str, Any] = {
    "track": _track,
    "untrack": _untrack,
    "preview": _preview,
    "reclaim": _reclaim,
    "park": _park,
    "resume": _resume,
}
