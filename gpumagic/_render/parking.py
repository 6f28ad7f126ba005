"""The view of parking and resuming."""

from gpumagic._core.units import format_size
from gpumagic._records.parking import GpuParking, ParkReport
from gpumagic._render.ledger import no_gpu_section
from gpumagic._render.offload import stayed_notes
from gpumagic._render.view import Section, view

_RACE = (
    "Some values have no safety copy. If the driver cannot resume, as when another process takes the room in the "
    "seconds that the restore lasts, that GPU data is lost."
)


def _sizes(gpu: GpuParking) -> str:
    before = "" if gpu.before_bytes is None else f"{format_size(gpu.before_bytes)} → "
    return before + format_size(gpu.after_bytes)


@view.register
def _(report: ParkReport) -> list[Section]:
    return _sections(report, "`gpumagic.resume()` brings it back, and so does a notebook's next cell.")


def after_cell(report: ParkReport) -> list[Section]:
    way_back = "The next cell resumes by itself; one that starts with `%%gpupark` runs host-only code and stays parked."
    return _sections(report, way_back)


def resumed_by_cell(offloaded_bytes: int) -> list[Section]:
    notes = ["Resumed, because the cell used the GPU. `%gpupark` parks again."]
    if offloaded_bytes:
        notes.append(_stays(offloaded_bytes))
    return [Section(notes=notes)]


def _stays(size: int) -> str:
    return f"{format_size(size)} stays in host RAM; `%gpuoffload --undo` brings it back."


def _sections(report: ParkReport, way_back: str) -> list[Section]:
    if not report.gpus:
        if report.no_gpu_reason:
            return [no_gpu_section(report.no_gpu_reason)]
        return [Section(notes=["Still parked." if report.parked else "This kernel is not parked."])]
    sections = [Section(_title(gpu, report), [_sizes(gpu), f"{report.seconds:.1f} s"]) for gpu in report.gpus]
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
    return sections


def _title(gpu: GpuParking, report: ParkReport) -> str:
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
