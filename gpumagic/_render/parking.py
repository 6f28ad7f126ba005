"""The view of parking and resuming."""

from gpumagic._records.parking import GpuParking, ParkReport
from gpumagic._render.ledger import no_gpu_section
from gpumagic._render.view import Section, view
from gpumagic._units import format_size

_RACE = (
    "Resuming checks for room first. But if another process takes that room in the seconds that the restore lasts, "
    "this kernel's GPU data is lost, so save what you cannot make again."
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


def _sections(report: ParkReport, way_back: str) -> list[Section]:
    if not report.gpus:
        if report.no_gpu_reason:
            return [no_gpu_section(report.no_gpu_reason)]
        return [Section(notes=["Still parked." if report.parked else "This kernel is not parked."])]
    sections = [
        Section(
            f"Parked, and left {gpu.gpu.label}" if report.parked else f"Resumed on {gpu.gpu.label}",
            [_sizes(gpu), f"{report.seconds:.1f} s"],
        )
        for gpu in report.gpus
    ]
    usage = f"{format_size(report.host_bytes)} waits in host RAM. {way_back}"
    return [*sections, Section(notes=[usage, _RACE])] if report.parked else sections
