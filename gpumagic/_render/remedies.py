"""The lines of a diagnosis that the out-of-memory note, `--peak` and a failed budget share."""

from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_estimate, format_size
from gpumagic._records.diagnosis import Need, Remedy
from gpumagic._render.view import Grid, Section


def need_text(need: Need) -> str:
    text = f"needs {'at least' if need.is_lower_bound else 'about'} {format_estimate(need.size_bytes)}"
    if need.room_bytes is not None:
        text += f", and has {format_size(need.room_bytes)}"
    if need.limit:
        text += f" under the limit from `{need.limit}`"
    if need.gap_bytes and need.size_bytes <= (need.room_bytes or 0):
        text += f", less {format_size(need.gap_bytes)} in gaps"
    return text


def _outcome(remedy: Remedy, need: Need | None) -> str:
    if remedy.peak_bytes is None:
        return ""
    if need is None:
        words = "down to about"
    elif remedy.is_enough:
        words = "fits in about"
    else:
        words = "needs at least" if need.is_lower_bound else "needs about"
    return f"{words} {format_estimate(remedy.peak_bytes)}"


def remedy_sections(remedies: Sequence[Remedy], need: Need | None) -> Iterator[Section]:
    """Lists the advised remedies. `need` is None for work that has fitted."""
    rows = [(_outcome(remedy, need), remedy.text) for remedy in remedies if remedy.is_advised]
    if any(outcome for outcome, _ in rows):
        rows = [(outcome or "no estimate", text) for outcome, text in rows]
    if rows:
        yield Section(grid=Grid(("", ""), "><", rows))


def code_sections(remedies: Sequence[Remedy]) -> Iterator[Section]:
    """Gives the code of the advised remedies whose own words are nothing to paste."""
    for remedy in remedies:
        if remedy.is_advised and remedy.shows_code:
            name = remedy.kind.replace("_", " ").replace("+", " and ")
            yield Section(code=remedy.code, facts=[f"To paste, for {name}:"])
