"""The views of offloading, parking and resuming, and of a parked kernel's memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_list, format_size
from gpumagic._records.devices import Child
from gpumagic._records.ledger import Ledger, Row, size_of_rows
from gpumagic._records.messages import Code
from gpumagic._records.moving import GpuOffload, GpuParking, OffloadReport, ParkReport, Stayed
from gpumagic._render.ledger import bar_of, children_sections, host_title, line_of, no_gpu_section, row_lines
from gpumagic._render.view import Line, Section, view

_WORTH_TELLING = 32 * 2**20
_SLOWER = "It still works, more slowly, and at new raw addresses. `%gpuoffload --undo` brings it back."
_MOST_CHILDREN = 5
_NOT_PARKED = "they are not parked"
_RACE = (
    "Some values have no safety copy. If the driver cannot resume, as when another process takes the room in the "
    "seconds that the restore lasts, that GPU data is lost."
)


def stayed_notes(stayed: Sequence[Stayed]) -> Iterator[str]:
    groups: dict[str, list[Stayed]] = defaultdict(list)
    for arrays in stayed:
        groups[arrays.reason].append(arrays)
    for reason, group in groups.items():
        size = format_size(sum(arrays.size_bytes for arrays in group))
        names = format_list([arrays.name for arrays in group])
        what = f"{size} of {names}"
        if group[0].reason.code is Code.NO_ROOM:
            yield f"{what} stays in host RAM, and works from there: {reason}."
        else:
            yield f"Skipped {what}: {reason}."


def _offload_title(gpu: GpuOffload, report: OffloadReport) -> str:
    names = format_list([item.path for item in gpu.moved])
    what = f"{format_size(gpu.moved_bytes)} of {names}" if gpu.moved else "nothing"
    if report.undo:
        return f"{'Would bring' if report.dry_run else 'Brought'} back {what}"
    where = " to host RAM" if gpu.moved else ""
    return f"{'Would offload' if report.dry_run else 'Offloaded'} {what}{where}"


def _offload_section(gpu: GpuOffload, report: OffloadReport) -> Section:
    facts = [gpu.gpu.label]
    notes = list(stayed_notes(gpu.stayed))
    if gpu.moved and not report.dry_run:
        if gpu.before_bytes is not None:
            facts = [f"{gpu.gpu.label}: {format_size(gpu.before_bytes)} → {format_size(gpu.after_bytes)}"]
        facts.append(f"{report.seconds:.1f} s")
        if not report.undo:
            notes.append(_SLOWER)
    if gpu.stuck_bytes >= max(_WORTH_TELLING, gpu.moved_bytes // 10):
        notes.append(
            f"{format_size(gpu.stuck_bytes)} of it is free only for the same library; "
            "`%gpureset --compact` gives that back to the GPU."
        )
    return Section(_offload_title(gpu, report), facts, notes=notes)


@view.register
def _(report: OffloadReport) -> list[Section]:
    if report.no_gpu_reason:
        return [no_gpu_section(report.no_gpu_reason)]
    sections = [_offload_section(gpu, report) for gpu in report.gpus]
    if report.awaited:
        verb = "would go" if report.dry_run else "goes"
        note = f"The state that the next step of {format_list(report.awaited)} makes {verb} to host RAM as it is made."
        sections.append(Section(notes=[note]))
    nothing = "Nothing of that is in host RAM." if report.undo else "Nothing of that is left on the GPU."
    return sections or [Section(notes=[nothing])]


def _sizes(gpu: GpuParking) -> str:
    before = "" if gpu.before_bytes is None else f"{format_size(gpu.before_bytes)} → "
    return before + format_size(gpu.after_bytes)


@view.register
def _(report: ParkReport) -> list[Section]:
    return _parking_sections(report, "`gpumagic.resume()` brings it back, and so does a notebook's next cell.")


def after_cell(report: ParkReport) -> list[Section]:
    way_back = "The next cell resumes by itself; one that starts with `%%gpupark` runs host-only code and stays parked."
    return _parking_sections(report, way_back)


def resumed_by_cell(offloaded_bytes: int) -> list[Section]:
    notes = ["Resumed, because the cell used the GPU. `%gpupark` parks again."]
    if offloaded_bytes:
        notes.append(_stays(offloaded_bytes))
    return [Section(notes=notes)]


def _stays(size: int) -> str:
    return f"{format_size(size)} stays in host RAM; `%gpuoffload --undo` brings it back."


def _parking_sections(report: ParkReport, way_back: str) -> list[Section]:
    if not report.gpus:
        if report.no_gpu_reason:
            return [no_gpu_section(report.no_gpu_reason)]
        return [Section(notes=["Still parked." if report.parked else "This kernel is not parked."])]
    seconds = f"{report.seconds:.1f} s"
    sections = [Section(_parking_title(gpu, report), [_sizes(gpu), seconds]) for gpu in report.gpus]
    notes: list[str] = []
    if report.offload and (report.why_context_stays or not report.parked):
        stayed = [arrays for gpu in report.offload.gpus for arrays in gpu.stayed]
        notes += stayed_notes(stayed)
    if report.offloaded_bytes and not notes:
        notes.append(_stays(report.offloaded_bytes))
    if report.why_context_stays:
        notes.append(f"The CUDA context stays, since {report.why_context_stays}.")
    if report.parked:
        notes.append(f"{_in_host_ram(report)} {way_back}")
        if not report.is_safe:
            notes.append(_RACE)
    if notes:
        sections.append(Section(notes=notes))
    return [*sections, *children_sections(report.children, _MOST_CHILDREN, _NOT_PARKED)]


def _parking_title(gpu: GpuParking, report: ParkReport) -> str:
    if report.why_context_stays:
        return f"Offloaded the arrays on {gpu.gpu.label}"
    return f"Parked, and left {gpu.gpu.label}" if report.parked else f"Resumed on {gpu.gpu.label}"


def _in_host_ram(report: ParkReport) -> str:
    size = format_size(report.host_bytes)
    if report.offload and not report.why_context_stays:
        total = report.host_bytes + sum(gpu.moved_bytes for gpu in report.offload.gpus)
        return f"{format_size(total)} waits in host RAM, and only {size} of it needs room to come back."
    copy = f", beside a safety copy of the arrays ({format_size(report.copy_bytes)})" if report.copy_bytes else ""
    return f"{size} waits in host RAM{copy}."


def _waiting_sections(ledger: Ledger, top: int, has_left: bool) -> Iterator[Section]:
    size = format_size(size_of_rows(ledger.rows))
    title = f"Parked from {ledger.gpu.label}" if has_left else f"Still on {ledger.gpu.label}"
    fact = f"{size} waits in host RAM" if has_left else size
    yield Section(title, [fact], bar_of(ledger.rows), row_lines(ledger.rows, top))
    rows = ledger.offloaded
    if rows:
        yield Section(host_title(ledger), [format_size(size_of_rows(rows))], lines=row_lines(rows, top))


def waiting(ledgers: Sequence[Ledger], children: Sequence[Child], top: int, *, has_left: bool) -> list[Section]:
    """Shows what waits while the kernel is parked.

    `has_left` is false where the driver could not take the CUDA context off the GPU.
    """
    sections: list[Section] = []
    for ledger in ledgers:
        sections += _waiting_sections(ledger, top, has_left)
    sections += children_sections(children, top, _NOT_PARKED)
    return [*sections, Section(notes=["These figures stay as they are while this kernel is parked."])]


def holder(name: str, rows: Sequence[Row], top: int) -> list[Section]:
    inside: list[Line] = []
    for row in rows:
        line = line_of(row, format_size(row.size_bytes))
        inside += line.children or [line]
    lines = inside[:top]
    if inside[top:]:
        lines.append(Line("", f"{len(inside) - top:,} more", advice=f"`--top {len(inside)}` lists all"))
    note = "This is from just before parking. After `%gpuresume`, `why` also lists what else keeps this memory."
    return [Section(name, [format_size(size_of_rows(rows))], lines=lines, notes=[note])]
