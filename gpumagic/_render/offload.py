"""The view of an offload and of its undoing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_list, format_size
from gpumagic._records.messages import Code
from gpumagic._records.offload import GpuOffload, OffloadReport, Stayed
from gpumagic._render.ledger import no_gpu_section
from gpumagic._render.view import Section, view

_WORTH_TELLING = 32 * 2**20
_SLOWER = "It still works, more slowly, and at new raw addresses. `%gpuoffload --undo` brings it back."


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


def _title(gpu: GpuOffload, report: OffloadReport) -> str:
    names = format_list([item.path for item in gpu.moved])
    what = f"{format_size(gpu.moved_bytes)} of {names}" if gpu.moved else "nothing"
    if report.undo:
        return f"{'Would bring' if report.dry_run else 'Brought'} back {what}"
    where = " to host RAM" if gpu.moved else ""
    return f"{'Would offload' if report.dry_run else 'Offloaded'} {what}{where}"


def _section(gpu: GpuOffload, report: OffloadReport) -> Section:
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
    return Section(_title(gpu, report), facts, notes=notes)


@view.register
def _(report: OffloadReport) -> list[Section]:
    if report.no_gpu_reason:
        return [no_gpu_section(report.no_gpu_reason)]
    if not report.gpus:
        note = "Nothing of that is in host RAM." if report.undo else "Nothing of that is left on the GPU."
        return [Section(notes=[note])]
    return [_section(gpu, report) for gpu in report.gpus]
