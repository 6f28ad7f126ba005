"""Views for a script or a test, where there are no magics to advise."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpumagic._records.messages import Message
from gpumagic._render.messages import in_a_program
from gpumagic._render.view import Section


def _without_magics(text: str) -> str:
    """Rewords a text for programs. What has no wording of its own for them is left out if it names a magic."""
    if isinstance(text, Message):
        text = in_a_program(text)
    return "" if "`%" in text else text


def outside_ipython(sections: Iterable[Section]) -> Iterator[Section]:
    for section in sections:
        lines = [replace(line, advice=_without_magics(line.advice)) for line in section.lines]
        notes = list(filter(None, map(_without_magics, section.notes)))
        yield replace(section, lines=lines, notes=notes)
