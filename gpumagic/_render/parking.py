"""The view of parking and resuming."""

from gpumagic._records.parking import ParkReport
from gpumagic._render.ledger import no_gpu_section
from gpumagic._render.sizes import format_size
from gpumagic._render.view import Section, view

_RACE = (
    "Resuming checks for room first. But if another process takes that room in the seconds that the restore lasts, "
    "this kernel's GPU data is lost, so save what you cannot make again."
)


@view.register
def _(report: ParkReport) -> list[Section]:
    if not report.gpus:
        if report.no_gpu_reason:
            return [no_gpu_section(report.no_gpu_reason)]
        return [Section(notes=["Still parked." if report.parked else "This kernel is not parked."])]
    sections = [
        Section(
            f"Parked, and left {gpu.gpu.label}" if report.parked else f"Resumed on {gpu.gpu.label}",
            [f"{format_size(gpu.before_bytes)} → {format_size(gpu.after_bytes)}", f"{report.seconds:.1f} s"],
        )
        for gpu in report.gpus
    ]
    usage = (
        f"{format_size(report.host_bytes)} waits in host RAM. The next cell resumes by itself; "
        "one that starts with `%%gpupark` runs host-only code and stays parked."
    )
    return [*sections, Section(notes=[usage, _RACE])] if report.parked else sections
