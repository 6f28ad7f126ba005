"""The views of who holds each GPU, and of what the doctor found."""

from collections.abc import Iterator, Mapping

from humanize import naturaldelta

from gpumagic._core.units import format_list, format_size
from gpumagic._records.status import Diagnosis, GpuStatus, KernelStatus, ProcessStatus, Status
from gpumagic._render.idle import countdown
from gpumagic._render.ledger import no_gpu_section, title_of
from gpumagic._render.view import Line, Section, view

_LONGEST_COMMAND = 60
_LONGEST_NAME = 60


def _facts(gpu: GpuStatus) -> Iterator[str]:
    memory = gpu.memory
    vitals = gpu.vitals
    yield f"{format_size(memory.used_bytes)} of {format_size(memory.total_bytes)} used" if memory else "memory unknown"
    if vitals.utilization_percent is not None:
        yield f"{vitals.utilization_percent}% utilised"
    if vitals.temperature_celsius is not None:
        yield f"{vitals.temperature_celsius} °C"
    if vitals.power_watts is not None:
        yield f"{vitals.power_watts:.0f} W"


def _short(command: str) -> str:
    """Shortens a command line. The program's folder says least, so it is cut first."""
    program, space, arguments = command.partition(" ")
    if program.startswith("/"):
        program = program.rpartition("/")[2]
    command = program + space + arguments
    return command if len(command) <= _LONGEST_COMMAND else command[: _LONGEST_COMMAND - 1] + "…"


def _activity(kernel: KernelStatus) -> str:
    if kernel.execution_state != "idle" or kernel.idle_seconds is None:
        return kernel.execution_state
    return f"idle for {naturaldelta(kernel.idle_seconds)}"


def _line(process: ProcessStatus, kernels: Mapping[str | None, KernelStatus]) -> Line:
    name = process.name or "unknown"
    details = [f"PID {process.pid}"]
    if process.stopped:
        details.append("STOPPED")
    if process.orphaned:
        details.append("ORPHANED")
    if process.parked_bytes is not None:
        details.append(f"{format_size(process.parked_bytes)} to take back")
    kernel = kernels.get(process.kernel_id)
    if kernel:
        name = format_list(kernel.notebooks) or f"kernel {kernel.id[:8]}"
        details.append(_activity(kernel))
    if process.idle and process.parked_bytes is None:
        details += countdown(process.idle)
    if process.command is None:
        if process.user:
            details.append(f"user {process.user}")
    elif not (kernel and kernel.id in process.command):
        details.append(_short(process.command))
    advice = f"end it with `{process.end_command}`" if process.end_command else ""
    size = format_size(process.size_bytes) if process.parked_bytes is None else "parked"
    # The end of a path says most.
    if len(name) > _LONGEST_NAME:
        name = "…" + name[1 - _LONGEST_NAME :]
    return Line(size, name, ", ".join(details), advice)


def _notes(gpu: GpuStatus) -> Iterator[str]:
    if gpu.error:
        yield f"Figures are missing: {gpu.error}."
    elif gpu.processes is None:
        yield "The driver does not list this GPU's processes."
    elif any(process.name is None for process in gpu.processes):
        yield "Unknown processes cannot be seen from here. In a container, their PIDs are the host's: look there."


def _section(gpu: GpuStatus, kernels: Mapping[str | None, KernelStatus]) -> Section:
    facts = list(_facts(gpu))
    if gpu.processes == ():
        facts.append("no compute processes")
    lines = [_line(process, kernels) for process in gpu.processes or ()]
    return Section(title_of(gpu.gpu), facts, lines=lines, notes=list(_notes(gpu)), widest_name=_LONGEST_NAME)


@view.register
def _(status: Status) -> list[Section]:
    if not status.gpus:
        return [no_gpu_section(status.no_gpu_reason)]
    kernels: dict[str | None, KernelStatus] = {kernel.id: kernel for kernel in status.kernels}
    return [_section(gpu, kernels) for gpu in status.gpus]


@view.register
def _(diagnosis: Diagnosis) -> list[Section]:
    lines = [
        Line("FAULT" if check.verdict == "fault" else check.verdict, check.subject, check.finding, check.remedy)
        for check in diagnosis.checks
    ]
    summary = {0: "No faults.", 1: "1 fault."}.get(diagnosis.faults, f"{diagnosis.faults} faults.")
    return [Section(f"gpumagic {diagnosis.version}", [diagnosis.python], lines=lines, notes=[summary])]
