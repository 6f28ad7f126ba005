"""The wording of what an idle kernel will do, and has done."""

from collections.abc import Iterator
from datetime import datetime

from humanize import naturaldelta

from gpumagic._core.units import format_duration, format_size
from gpumagic._records.idle import IdleReport, IdleSettings, IdleStatus
from gpumagic._records.moving import ParkReport
from gpumagic._render.view import Section, view


def _condition(percent: int) -> str:
    return f" if the GPU is over {percent}% full" if percent else ""


def _way_to_stop_for_good(settings: IdleSettings) -> str:
    if settings.own_file == settings.source:
        return f'To stop it for good, set `idle_park` to "off" in {settings.own_file}.'
    return f'To stop it for good, add `c.GpuMagics.idle_park = "off"` to {settings.own_file}.'


def plan(settings: IdleSettings) -> str:
    condition = _condition(settings.above_percent)
    if settings.park_seconds:
        step = "offloads and parks" if settings.offload else "parks"
        return (
            f"This kernel {step} whenever it has been idle for {format_duration(settings.park_seconds)}{condition}. "
            "The next cell resumes it. `%gpupark --idle off` ends that."
        )
    text = "This kernel does not park when idle."
    if settings.own_file:
        text = f"This kernel does not park when idle, until it is restarted. {_way_to_stop_for_good(settings)}"
    if settings.reclaim_seconds:
        text += f" It still empties its caches after {format_duration(settings.reclaim_seconds)}{condition}."
    return text


def countdown(status: IdleStatus) -> Iterator[str]:
    if status.parks_in_seconds is not None:
        when = f"in {naturaldelta(max(1, status.parks_in_seconds))}" if status.parks_in_seconds else "soon"
        yield f"parks {when}{_condition(status.above_percent)}"
    elif status.busy_with:
        yield f"kept on the GPU by {status.busy_with}"
    elif status.refusal:
        yield "could not park"


def _moment(timestamp: float) -> str:
    """Says when something happened. It names the time zone, which on a server is often not the user's."""
    then = datetime.fromtimestamp(timestamp).astimezone()
    return f"At {then:%H:%M %Z}" if then.date() == datetime.now().date() else f"On {then.day} {then:%b at %H:%M %Z}"


def _what_was_done(report: IdleReport) -> str:
    size = format_size(report.freed_bytes)
    if report.parked:
        return f"parked this kernel: it moved {size} of GPU memory to host RAM, so that others could use the GPU."
    if report.offloaded:
        return f"moved this kernel's arrays to host RAM, which freed {size} of GPU memory."
    if report.freed_bytes:
        return f"emptied this kernel's caches, which freed {size} of GPU memory."
    return "left this kernel on the GPU."


def _way_to_stop(settings: IdleSettings) -> str:
    if not settings.source:
        return "`%gpupark --idle off` stops that."
    origin = f"That is set in {settings.source}."
    return f"{origin} `%gpupark --idle off` stops it for this kernel. {_way_to_stop_for_good(settings)}"


def news(report: IdleReport, resumed: ParkReport | None, settings: IdleSettings) -> list[Section]:
    """Tells what was done while the kernel was idle, to someone who may never have heard of gpumagic."""
    when = f"{_moment(report.at)}, after {naturaldelta(report.idle_seconds)} idle"
    sentences = [f"{when}, gpumagic {_what_was_done(report)}"]
    has_moved = report.parked or report.offloaded
    if has_moved or report.freed_bytes:
        sentences.append("All variables are intact.")
    if report.parked and report.offloaded:
        sentences.append("The arrays have new raw addresses.")
    if report.refusal:
        sentences.append(" ".join(report.refusal.split()))
    if resumed is not None:
        sentences.append(f"Resumed in {resumed.seconds:.1f} s.")
        for section in view(resumed):
            sentences += section.notes
    notes = [" ".join(sentences)]
    if has_moved and settings.park_seconds:
        notes.append(_way_to_stop(settings))
    return [Section(notes=notes)]
