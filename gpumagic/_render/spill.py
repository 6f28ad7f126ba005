"""The views of the state of spilling, and of what has spilled."""

from collections.abc import Iterator

from gpumagic._core.units import format_list, format_size
from gpumagic._records.messages import Code, Message
from gpumagic._records.moving import OffloadReport
from gpumagic._records.spill import SpillReport, SpillState
from gpumagic._render.ledger import no_gpu_section
from gpumagic._render.view import Section, view
from gpumagic._wording import spill_notes

_WORTH_TIMING = 0.5


def obstacle_notes(state: SpillState) -> list[str]:
    return [f"{obstacle.library} cannot spill, since {obstacle.reason}." for obstacle in state.obstacles]


@view.register
def _(state: SpillState) -> list[Section]:
    if state.no_gpu_reason:
        return [no_gpu_section(state.no_gpu_reason)]
    spilled = [f"{format_size(state.spilled_bytes)} is in host RAM"] if state.spilled_bytes else []
    if not state.reserve_bytes:
        note = spill_notes.STAYS_AFTER_OFF if state.spilled_bytes else spill_notes.HOW_TO_TURN_ON
        return [Section("Spilling is off", spilled, notes=[note])]
    facts = [f"a reserve of {format_size(state.reserve_bytes)} of host RAM", *spilled]
    return [Section("Spilling is on", facts, notes=[spill_notes.WHAT_IT_DOES, *obstacle_notes(state)])]


def _when(report: SpillReport) -> str:
    if report.first_step and report.spilled_steps > 1:
        return f" in {report.spilled_steps:,} steps, first in step {report.first_step:,}"
    if report.first_step:
        return f" in step {report.first_step:,}"
    return f" after {report.first_seconds:.1f} s" if report.first_seconds >= _WORTH_TIMING else ""


def _what_happened(report: SpillReport) -> Message:
    size = format_size(report.spilled_bytes)
    if not report.is_new:
        return Message(f"{size} that spilled earlier is in host RAM, which makes work on it slower.")
    fact = f"The GPU was full{_when(report)}, and up to {size} spilled to host RAM."
    verb = "needed at least" if report.is_cut_short else "needed"
    need = f"{verb} {format_size(report.needed_bytes)}, and had {format_size(report.room_bytes)}"
    if report.needed_bytes <= report.room_bytes:
        need += ", but the free memory was in pieces"
    return Message(f"{fact} The cell {need}.", in_a_program=f"{fact} The code {need}.")


def is_news(moved: OffloadReport) -> bool:
    """Says whether anything came back, or stayed although there is room."""
    reasons = (arrays.reason for gpu in moved.gpus for arrays in gpu.stayed)
    return any(gpu.moved for gpu in moved.gpus) or any(reason.code is not Code.NO_ROOM for reason in reasons)


def return_notes(moved: OffloadReport | None, left_bytes: int) -> Iterator[str]:
    """Says what came back to the GPU, and what did not."""
    gpus = moved.gpus if moved else ()
    items = [item for gpu in gpus for item in gpu.moved]
    if items:
        size = format_size(sum(item.size_bytes for item in items))
        yield f"{size} of {format_list([item.path for item in items])} is back on the GPU, at new raw addresses."
    if left_bytes:
        stayed = [arrays for gpu in gpus for arrays in gpu.stayed]
        fixed = [arrays for arrays in stayed if arrays.reason.code is not Code.NO_ROOM]
        reason = f"{fixed[0].name} cannot move, since {fixed[0].reason}" if fixed else ""
        yield spill_notes.stays(size=left_bytes, reason=reason)


def view_after_unloading(state: SpillState, moved: OffloadReport | None) -> list[Section]:
    notes = ["Unloading gpumagic turned spilling off. Loading it again turns it on only if the setting `spill` does."]
    notes += return_notes(moved, 0)
    if state.spilled_bytes:
        # The magics have gone.
        notes.append(spill_notes.stays(size=state.spilled_bytes, reason="").in_a_program)
    return [Section(notes=notes)]


@view.register
def _(report: SpillReport) -> list[Section]:
    if report.is_steady and not report.is_over:
        size = report.step_bytes or report.spilled_bytes
        return [Section(notes=[spill_notes.steadily(size=size, step_seconds=report.step_seconds)])]
    if report.is_spilling and report.is_new:
        return [Section(notes=[f"The GPU is full, and {format_size(report.spilled_bytes)} is spilling to host RAM."])]
    notes: list[str] = [_what_happened(report)]
    if report.is_steady:
        notes.append(spill_notes.was_steady(step_seconds=report.step_seconds))
    notes += return_notes(report.moved, report.left_bytes if report.is_new else 0)
    return [Section(notes=notes)]
