"""The view of a snapshot, and the pieces that other views share with it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from gpumagic._core.units import format_delta, format_list, format_size, total_size
from gpumagic._records.devices import Child, Gpu, Host, OtherProcess
from gpumagic._records.ledger import HOLDER_PARTS, PARTS, Ledger, Row, Snapshot, size_of_rows
from gpumagic._records.report import Change
from gpumagic._render.view import Line, Section, view
from gpumagic._wording import report_notes

Entry = TypeVar("Entry", Row, Change)
_WORTH_SHOWING = 2**20
_LONGEST_COMMAND = 48
_SCRIPT = re.compile(r"^python\S* (-\w )*(\S+\.py\b|-m (?!gpumagic|ipykernel|joblib))")


def title_of(gpu: Gpu) -> str:
    return f"{gpu.label} {gpu.name}"


def bar_of(rows: Sequence[Row]) -> list[tuple[str, int]]:
    sizes = Counter(dict.fromkeys(PARTS, 0))
    for row in rows:
        sizes[row.part] += row.size_bytes or 0
    return list(sizes.items())


def line_of(entry: Row | Change, size: str, status: str = "") -> Line:
    shared = f"also held by {format_list(entry.also_held_by)}" if entry.also_held_by else ""
    detail = ", ".join(filter(None, [status, entry.detail]))
    detail = "; ".join(filter(None, [detail, shared]))
    children = [Line(format_size(item.size_bytes), item.path, item.detail) for item in entry.items]
    if len(children) == 1 and children[0].name in (entry.name, entry.detail):
        children = []
    return Line(f"~{size}" if entry.estimated else size, entry.name, detail, entry.advice, entry.part, children)


def _top_lines(
    entries: Sequence[Entry], top: int, line: Callable[[Entry], Line], total: Callable[[Sequence[Entry]], str]
) -> Iterator[Line]:
    """Lists the largest holders, then one line for the other holders, then all that is not a holder."""
    holders = [entry for entry in entries if entry.part in HOLDER_PARTS]
    yield from map(line, holders[:top])
    rest = holders[top:]
    if rest:
        names = format_list([entry.name for entry in rest])
        yield Line(total(rest), f"{len(rest):,} more", names, f"`--top {len(holders)}` lists all", "variable")
    others = (entry for entry in entries if entry.part not in HOLDER_PARTS)
    yield from map(line, sorted(others, key=lambda entry: PARTS.index(entry.part)))


def row_lines(rows: Sequence[Row], top: int) -> list[Line]:
    def line(row: Row) -> Line:
        return line_of(row, format_size(row.size_bytes))

    return list(_top_lines(rows, top, line, lambda rest: format_size(size_of_rows(rest))))


def change_lines(changes: Sequence[Change], top: int) -> list[Line]:
    def line(change: Change) -> Line:
        status: str = change.status if change.part in HOLDER_PARTS and change.status != "moved" else ""
        if status in ("grown", "shrunk"):
            status += f" to {format_size(change.after_bytes)}"
        return line_of(change, format_delta(change.delta_bytes), status)

    def total(rest: Sequence[Change]) -> str:
        return format_delta(sum(change.delta_bytes for change in rest))

    return list(_top_lines(changes, top, line, total))


def free_fact(ledger: Ledger) -> list[str]:
    return [f"{format_size(ledger.memory.free_bytes)} free"] if ledger.memory else []


def _name_of(process: OtherProcess) -> str:
    return process.notebook or f"{process.name or 'PID'} {process.pid}"


def notes_of(ledger: Ledger) -> list[str]:
    others = [other for other in ledger.other_processes or () if not other.is_child]
    if not others:
        return list(ledger.notes)
    total = total_size(process.size_bytes for process in others)
    names = format_list([f"{_name_of(other)} ({format_size(other.size_bytes)})" for other in others])
    return [*ledger.notes, f"Other processes hold {format_size(total)}: {names}"]


def no_gpu_section(reason: str) -> Section:
    unused = "This process is not using a GPU. `gpumagic ps` shows who is."
    return Section(notes=[f"No GPU figures: {reason}." if reason else unused])


def _child_line(child: Child, names_gpu: bool) -> Line:
    # A worker's command is only that of its parent, or of the library that has started it.
    name = "worker process" if child.is_worker else child.command
    whole_command = []
    if len(name) > _LONGEST_COMMAND:
        whole_command = [Line("", "", name)]
        name = f"{name[: _LONGEST_COMMAND - 1]}…"
    facts = [f"PID {child.pid}"]
    if names_gpu:
        facts.append(f"on {child.gpu.label}")
    if child.owner:
        facts.append(f"started by {child.owner}")
    size = child.size_bytes
    if child.peak_bytes is not None:
        size = child.peak_bytes
        facts.append("has left the GPU" if child.size_bytes == 0 else f"now {format_size(child.size_bytes)}")
    return Line(format_size(size), name, ", ".join(facts), child.advice, children=whole_command)


def children_sections(children: Sequence[Child], top: int, remark: str = "") -> list[Section]:
    """Shows the descendants that hold GPU memory: with their peaks in a report, and otherwise with their sizes."""
    if not children:
        return []
    names_gpu = len({child.gpu.uuid for child in children}) > 1
    lines = [_child_line(child, names_gpu) for child in children[:top]]
    if children[top:]:
        lines.append(Line("", f"{len(children) - top:,} more"))
    facts = ["sampled peaks"]
    if all(child.peak_bytes is None for child in children):
        facts = [format_size(total_size(child.size_bytes for child in children))]
    if not names_gpu:
        facts.append(f"on {children[0].gpu.label}")
    if remark:
        facts.append(remark)
    has_script = any(_SCRIPT.search(child.command) for child in children if not child.is_worker)
    notes = ["`gpumagic run`, in place of `python`, shows what holds a script's memory."] if has_script else []
    return [Section("Child processes", facts, lines=lines, notes=notes)]


def host_section(host: Host, before: Host | None = None) -> Section:
    def figure(now: int | None, then: int | None) -> str:
        delta = f" ({format_delta(now - then)})" if now is not None and then is not None else ""
        return format_size(now) + delta

    facts = [f"Host RAM {figure(host.resident_bytes, before.resident_bytes if before else None)}"]
    pinned_sizes = [host.pinned_bytes, (before or host).pinned_bytes]
    if any(size is None or size >= _WORTH_SHOWING for size in pinned_sizes):
        facts.append(f"of it pinned {figure(host.pinned_bytes, before.pinned_bytes if before else None)}")
    return Section(facts=facts)


def _section(ledger: Ledger, top: int) -> Section:
    facts = [f"this process {format_size(ledger.process_bytes)}", f"in use {format_size(ledger.live_bytes)}"]
    facts += free_fact(ledger)
    return Section(title_of(ledger.gpu), facts, bar_of(ledger.rows), row_lines(ledger.rows, top), notes_of(ledger))


def host_title(ledger: Ledger) -> str:
    if not ledger.spilled_bytes:
        return "Offloaded to host RAM"
    is_all = ledger.spilled_bytes >= size_of_rows(ledger.offloaded)
    return "Spilled to host RAM" if is_all else "Offloaded or spilled to host RAM"


def _offloaded_sections(ledger: Ledger, top: int) -> list[Section]:
    if not ledger.offloaded:
        return []
    facts = [format_size(size_of_rows(ledger.offloaded)), "not counted above"]
    note = report_notes.STILL_WORKS
    return [Section(host_title(ledger), facts, lines=row_lines(ledger.offloaded, top), notes=[note])]


@view.register
def _(snapshot: Snapshot) -> list[Section]:
    sections = []
    for ledger in snapshot.gpus:
        sections.append(_section(ledger, snapshot.top))
        sections += _offloaded_sections(ledger, snapshot.top)
    sections += children_sections(snapshot.children, snapshot.top)
    if not sections:
        sections.append(no_gpu_section(snapshot.no_gpu_reason))
    return [*sections, host_section(snapshot.host)]
