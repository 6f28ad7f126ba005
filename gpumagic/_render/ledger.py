"""The view of a snapshot, and the pieces that other views share with it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from gpumagic._records.devices import Gpu, Host
from gpumagic._records.ledger import Ledger, Row, Snapshot
from gpumagic._records.report import Change
from gpumagic._render.sizes import format_delta, format_list, format_size
from gpumagic._render.view import Line, Section, view

Entry = TypeVar("Entry", Row, Change)
_HOLDERS = ("variable", "hidden")
_WORTH_SHOWING = 2**20
_LAST = {"unnamed": 1, "cache": 2, "outside": 3}


def title_of(gpu: Gpu) -> str:
    return f"{gpu.label} {gpu.name}"


def bar_of(ledger: Ledger) -> list[tuple[str, int]]:
    sizes = Counter(dict.fromkeys((*_HOLDERS, *_LAST), 0))
    for row in ledger.rows:
        sizes[row.part] += row.size_bytes or 0
    return list(sizes.items())


def line_of(entry: Row | Change, size: str, status: str = "") -> Line:
    shared = f"also held by {format_list(entry.also_held_by)}" if entry.also_held_by else ""
    detail = "; ".join(filter(None, [", ".join(filter(None, [status, entry.detail])), shared]))
    children = [Line(format_size(item.size_bytes), item.path, item.detail) for item in entry.items]
    if len(children) == 1 and children[0].name in (entry.name, entry.detail):
        children = []
    return Line(f"~{size}" if entry.estimated else size, entry.name, detail, entry.advice, entry.part, children)


def top_lines(
    entries: Sequence[Entry], top: int, line: Callable[[Entry], Line], total: Callable[[Sequence[Entry]], str]
) -> Iterator[Line]:
    """The largest holders, one line for the other holders, then all that is not a holder."""
    holders = [entry for entry in entries if entry.part in _HOLDERS]
    yield from map(line, holders[:top])
    if rest := holders[top:]:
        names = format_list([entry.name for entry in rest])
        yield Line(total(rest), f"{len(rest):,} more", names, f"`--top {len(holders)}` lists all", "variable")
    yield from map(line, sorted((e for e in entries if e.part in _LAST), key=lambda entry: _LAST[entry.part]))


def free_fact(ledger: Ledger) -> list[str]:
    return [f"{format_size(ledger.memory.free_bytes)} free"] if ledger.memory else []


def notes_of(ledger: Ledger) -> list[str]:
    if not (others := ledger.other_processes):
        return list(ledger.notes)
    sizes = [process.size_bytes for process in others]
    total = None if None in sizes else sum(filter(None, sizes))
    names = format_list([f"{one.name or 'PID'} {one.pid} ({format_size(one.size_bytes)})" for one in others])
    return [*ledger.notes, f"Other processes hold {format_size(total)}: {names}"]


def no_gpu_section(reason: str) -> Section:
    unused = "This process is not using a GPU. `gpumagic ps` shows who is."
    return Section(notes=[f"No GPU figures: {reason}." if reason else unused])


def host_section(host: Host, before: Host | None = None) -> Section:
    def figure(now: int | None, then: int | None) -> str:
        delta = f" ({format_delta(now - then)})" if now is not None and then is not None else ""
        return format_size(now) + delta

    facts = [f"Host RAM {figure(host.resident_bytes, before.resident_bytes if before else None)}"]
    if any(one.pinned_bytes is None or one.pinned_bytes >= _WORTH_SHOWING for one in (host, before or host)):
        facts.append(f"of it pinned {figure(host.pinned_bytes, before.pinned_bytes if before else None)}")
    return Section(facts=facts)


def ledger_section(ledger: Ledger, top: int) -> Section:
    lines = top_lines(
        ledger.rows,
        top,
        lambda row: line_of(row, format_size(row.size_bytes)),
        lambda rows: format_size(sum(row.size_bytes or 0 for row in rows)),
    )
    facts = [f"this process {format_size(ledger.process_bytes)}", f"in use {format_size(ledger.live_bytes)}"]
    return Section(title_of(ledger.gpu), [*facts, *free_fact(ledger)], bar_of(ledger), list(lines), notes_of(ledger))


@view.register
def _(snapshot: Snapshot) -> list[Section]:
    sections = [ledger_section(ledger, snapshot.top) for ledger in snapshot.gpus]
    return [*(sections or [no_gpu_section(snapshot.no_gpu_reason)]), host_section(snapshot.host)]
