"""Views for a script or a test, where there are no magics to advise."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpumagic._records.messages import Message
from gpumagic._render.view import Section


def _for_a_program(text: str) -> str:
    return text.in_a_program if isinstance(text, Message) else text


def outside_ipython(sections: Iterable[Section]) -> Iterator[Section]:
    for section in sections:
        lines = [replace(line, advice=_for_a_program(line.advice)) for line in section.lines]
        notes = list(filter(None, map(_for_a_program, section.notes)))
        yield replace(section, lines=lines, notes=notes)
