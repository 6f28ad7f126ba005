"""The note after an out-of-memory error: the verdict and its remedies first, then what was alive."""

from collections.abc import Iterator
from dataclasses import replace

from gpumagic._core.units import format_size
from gpumagic._records.explanations import FailedCall, OutOfMemory
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import LIVE_PARTS, TRACEBACK_NAME, Ledger, Row
from gpumagic._records.messages import Message
from gpumagic._records.report import Report
from gpumagic._render.ledger import line_of
from gpumagic._render.remedies import code_sections, need_text, remedy_sections
from gpumagic._render.report import lines_section, peak_sections
from gpumagic._render.view import Line, Section
from gpumagic._wording import oom_notes

_HOLDERS = 5
_PLUMBING = ("args", "kwargs", "self", "unpickler")  # locals whose names say nothing to the user
_LEFT_OUT = (Kind.TRACEBACK, Kind.WORKSPACES)
_LEAST_BYTES = 4 * 2**20
_LEAST_SHARE = 0.02  # of what was alive
_WORTH_FREEING = 0.1  # of that


def _means_something(name: str) -> bool:
    return bool(name) and name.partition(" in ")[0] not in _PLUMBING


def _call_lines(call: FailedCall) -> Iterator[tuple[int, Line]]:
    size = call.activation_bytes
    if size:
        detail = "saved for backward"
        if _means_something(call.graph_holder) and not call.graph_holder.endswith(" in forward"):
            detail += f", most through {call.graph_holder}"
        yield size, Line(format_size(size), "activations", detail, part="hidden")
    shown = [local for local in call.locals if _means_something(local.name)][:_HOLDERS]
    for local in shown:
        detail = local.largest_array
        if local.arrays > 1:
            detail += f" and {local.arrays - 1:,} more"
        yield local.size_bytes, Line(format_size(local.size_bytes), local.name, detail, part="hidden")
    rest = call.size_bytes - size - sum(local.size_bytes for local in shown)
    if rest > 0:
        yield rest, Line(format_size(rest), "other locals", "of the failed call", part="hidden")


def _without_traceback(row: Row) -> Row:
    return replace(row, also_held_by=tuple(name for name in row.also_held_by if name != TRACEBACK_NAME))


def _holder_lines(ledger: Ledger, call: FailedCall) -> list[Line]:
    rows = [row for row in ledger.rows if row.part in LIVE_PARTS and row.kind not in _LEFT_OUT]
    if ledger.spilled_bytes:
        rows += [replace(row, detail=Message("in host RAM")) for row in ledger.offloaded if row.kind not in _LEFT_OUT]
    rows.sort(key=lambda row: -(row.size_bytes or 0))
    largest = map(_without_traceback, rows[:_HOLDERS])
    sized = [(row.size_bytes or 0, line_of(row, format_size(row.size_bytes))) for row in largest]
    sized += _call_lines(call)
    sized.sort(key=lambda pair: -pair[0])
    least_bytes = max(_LEAST_BYTES, ledger.needed_bytes * _LEAST_SHARE)
    # The remedies say what to do.
    return [replace(line, advice="") for size, line in sized if size >= least_bytes]


def _request(note: OutOfMemory) -> list[str]:
    if not note.asked_bytes:
        return []
    module = f" in {note.call.module}" if note.call.module else ""
    array = f", probably for {note.asked_array}" if note.asked_array else ""
    return [f"{note.library[0].upper()}{note.library[1:]} asked for {format_size(note.asked_bytes)}{module}{array}"]


def note_sections(note: OutOfMemory, report: Report | None = None, *, condition: str = "") -> list[Section]:
    """Shows the note. It takes the place of the failed code's `report`, and shows what that knows better."""
    ledger = note.ledger
    if ledger is None or note.need is None:
        return [Section("Out of GPU memory", _request(note), notes=note.causes)]
    title = f"Out of memory on {ledger.gpu.label}{condition}"
    sections = [Section(title, [f"it {need_text(note.need)}"], notes=note.causes)]
    sections += remedy_sections(note.remedies, note.need)
    if note.spilling:
        sections.append(Section(notes=[note.spilling]))
    sections += code_sections(note.remedies)
    measured = next((gpu for gpu in report.gpus if gpu.gpu.uuid == ledger.gpu.uuid), None) if report else None
    if report and measured and measured.breakdown:
        sections.append(Section(facts=_request(note)))
        sections += peak_sections(
            measured.breakdown, ledger.gpu, report.top, spilled_bytes=measured.before.spilled_bytes
        )
    else:
        lines = _holder_lines(ledger, note.call)
        sections.append(Section(facts=[*_request(note), *(["in use then:"] if lines else [])], lines=lines))
    if measured and measured.lines:
        sections.append(lines_section(measured.lines))
    if min(note.call.size_bytes, note.reclaimable_bytes) >= max(_LEAST_BYTES, ledger.needed_bytes * _WORTH_FREEING):
        sections.append(Section(notes=[oom_notes.traceback_holds(size=note.call.size_bytes)]))
    return sections
