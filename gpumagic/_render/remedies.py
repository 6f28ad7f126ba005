"""The lines of a diagnosis that the out-of-memory note, `--peak` and a failed budget share."""

from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_size
from gpumagic._records.diagnosis import Need, Remedy
from gpumagic._render.view import Grid, Section


def need_text(need: Need) -> str:
    text = f"needs {'at least' if need.is_lower_bound else 'about'} {format_size(need.size_bytes)}"
    if need.room_bytes is not None:
        text += f", and has {format_size(need.room_bytes)}"
    return f"{text} under the limit of `{need.limit}`" if need.limit else text


def remedy_sections(remedies: Sequence[Remedy], *, is_lower_bound: bool) -> Iterator[Section]:
    about = "at least" if is_lower_bound else "about"
    rows = [
        ("" if remedy.peak_bytes is None else f"{about} {format_size(remedy.peak_bytes)}", remedy.text)
        for remedy in remedies
        if remedy.is_advised
    ]
    if rows:
        yield Section(grid=Grid(("", ""), "><", rows))


def code_sections(remedies: Sequence[Remedy]) -> Iterator[Section]:
    """Gives the code of the advised remedies whose own words are nothing to paste."""
    for remedy in remedies:
        if remedy.is_advised and remedy.shows_code:
            yield Section(
                code=remedy.code, facts=[f"To paste, for {remedy.kind.replace('_', ' ').replace('+', ' and ')}:"]
            )
