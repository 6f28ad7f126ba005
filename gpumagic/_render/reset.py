"""The view of a reset."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from gpumagic._core.units import format_list, format_size, total_size
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import Row
from gpumagic._records.messages import Code
from gpumagic._records.reset import GpuReset, ResetReport, Step
from gpumagic._render.ledger import children_sections, no_gpu_section
from gpumagic._render.view import Line, Section, view

_PARTS = {Kind.VARIABLE: "variable", Kind.CACHE: "cache"}
_PARTS |= dict.fromkeys((Kind.STACK, Kind.OUTSIDE, Kind.CONTEXT, Kind.NATIVE), "outside")
_STILL_HELD = 5


def step_line(step: Step, dry_run: bool) -> Line:
    names = step.detail.variables
    advice = ""
    if step.kind == Kind.TRACEBACK:
        advice = "`--keep-traceback` spares it" if dry_run else "`%debug` can no longer open it"
    elif step.kind == Kind.OUTPUT and dry_run:
        advice = "`--keep-outputs` spares outputs"
    elif 0 < len(names) <= _STILL_HELD:
        advice = f"add `{' '.join(names)}` to" if dry_run else f"`%gpureset {' '.join(names)}` can"
        advice += " delete those too" if len(names) > 1 else " delete that too"
    return Line(format_size(step.freed_bytes), step.name, step.detail, advice, _PARTS.get(step.kind, "hidden"))


def _next_step(row: Row, tried: GpuReset, suggests_parking: bool) -> str:
    can_compact = row.advice.code is Code.COMPACTING_HELPS and not any(
        skip.kind == Kind.COMPACT for skip in tried.skipped
    )
    if can_compact or row.kind == Kind.GRAPH_POOL:
        return row.advice
    return "`%gpupark` frees all" if suggests_parking and row.kind == Kind.OUTSIDE else ""


def _losses(gpu: GpuReset, dry_run: bool) -> Iterator[str]:
    if gpu.moved:
        names = format_list([f"{item.path} ({format_size(item.size_bytes)})" for item in gpu.moved], most=10)
        if dry_run:
            yield f"Would move {names}. Raw addresses that you took from them would no longer work."
        else:
            yield f"Moved {names}. Raw addresses that you took from them no longer work."
    restart = gpu.restart
    if restart is None:
        return
    if restart.cuda_lost:
        yield "This kernel cannot use CUDA again. Save what you need from host memory, then restart it."
        return
    kept = f"{format_size(restart.kept_bytes)} of CuPy arrays"
    if dry_run:
        yield f"The context can be restarted, keeping {kept}. Loaded CUDA kernels go too, uncounted."
    elif restart.kept_bytes:
        yield f"Restarted the context, and the self-test passed. {kept} kept their values, but not their raw addresses."
    else:
        yield "Restarted the context. There were no arrays to keep."
    if restart.lost_random_state:
        yield "CuPy's global random state does not survive a restart; call `cupy.random.seed` again."
    if restart.forced_libraries:
        yield f"What {format_list(restart.forced_libraries)} kept on the GPU is gone, with its handles."


def still_held(held: Sequence[Row], dry_run: bool, magic: str, advice: Callable[[Row], str]) -> Section:
    rows = sorted(held, key=lambda row: -abs(row.size_bytes or 0))
    shown = _STILL_HELD if len(rows) > _STILL_HELD + 1 else len(rows)
    lines = [Line(format_size(row.size_bytes), row.name, row.detail, advice(row), row.part) for row in rows[:shown]]
    rest = rows[shown:]
    if rest:
        size = format_size(total_size(row.size_bytes for row in rest))
        lines.append(Line(size, f"{len(rest):,} more", "", f"`{magic}` lists them", "variable"))
    return Section("Would stay" if dry_run else "Still held", lines=lines)


def _section(gpu: GpuReset, report: ResetReport) -> Section:
    size = format_size(gpu.freed_bytes) if gpu.freed_bytes else "nothing"
    if report.dry_run:
        about = "about " if gpu.freed_bytes else ""
        title = f"%gpureset would give back {about}{size} on {gpu.gpu.label}"
    else:
        title = f"%gpureset gave back {size} on {gpu.gpu.label}"
    facts = []
    if gpu.freed_bytes and gpu.before_bytes is not None:
        facts.append(f"{format_size(gpu.before_bytes)} → {format_size(gpu.after_bytes)}")
    if not report.dry_run:
        facts.append(f"{report.seconds:.1f} s")
    steps = sorted(gpu.steps, key=lambda step: -step.freed_bytes)
    lines = [step_line(step, report.dry_run) for step in steps]
    notes = list(_losses(gpu, report.dry_run))
    notes += [f"Skipped {skipped.name}: {skipped.reason}." for skipped in gpu.skipped]
    return Section(title, facts, lines=lines, notes=notes)


def _fate_of_children(report: ResetReport) -> Iterator[str]:
    """Says what deleting their owners does to child processes. That is in none of the reset's own figures."""
    running = {child.pid for child in report.children}
    ended = [child for child in report.children_of_deleted if child.pid not in running]
    others = [child for child in report.children_of_deleted if child.pid in running]
    for children in filter(None, [ended, others]):
        owners = format_list(sorted({child.owner for child in children}))
        size = format_size(total_size(child.size_bytes for child in children))
        if children is ended:
            yield f"Deleting {owners} also ended child processes that held {size}."
        else:
            yield f"Deleting {owners} may also end child processes that hold {size}, and any work that they are doing."


@view.register
def _(report: ResetReport) -> list[Section]:
    sections = []
    for gpu in report.gpus:
        sections.append(_section(gpu, report))
        rows = gpu.still_held.rows
        if rows:
            advice = partial(_next_step, tried=gpu, suggests_parking=report.suggests_parking)
            section = still_held(rows, report.dry_run, "%gpumem", advice)
            sections.append(replace(section, notes=gpu.still_held.notes))
    # What went without freeing anything has no line above, but the user must still hear of it.
    shown = {step.kind for gpu in report.gpus for step in gpu.steps}
    gone = list(report.deleted_names)
    if Kind.OUTPUT not in shown:
        gone += report.dropped_outputs
    if report.dropped_traceback and Kind.TRACEBACK not in shown:
        gone.append("the last traceback")
    notes = []
    if gone:
        notes.append(f"{'Would delete' if report.dry_run else 'Deleted'} {format_list(gone, most=10)}.")
    if report.offloaded_freed_bytes:
        notes.append(
            f"That freed {format_size(report.offloaded_freed_bytes)} of offloaded or spilled arrays in host RAM."
        )
    notes += _fate_of_children(report)
    promise = "" if report.children_of_deleted else "a reset never ends them"
    sections += children_sections(report.children, _STILL_HELD, promise)
    if not sections:
        sections.append(no_gpu_section(report.no_gpu_reason))
    if (report.pinned_freed_bytes or 0) >= 2**20:
        pinned = f"gave back {format_size(report.pinned_freed_bytes)} of pinned host RAM"
        if any(gpu.freed_bytes for gpu in report.gpus):
            notes.append(f"Also {pinned}.")
        else:
            sections.insert(0, Section(f"%gpureset {pinned}"))
    if notes:
        sections.append(Section(notes=notes))
    return sections
