"""Views for a script or a test, where there are no magics to advise."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpumagic._render.view import Section

_CLAUSE_END = re.compile(r"(?<=[.;]) ")


def _without_magics(text: str) -> str:
    kept = [clause for clause in _CLAUSE_END.split(text) if "`%" not in clause]
    return text if "`%" not in text else re.sub(r";(?=$| [A-Z`])", ".", " ".join(kept))


def outside_ipython(sections: Iterable[Section]) -> Iterator[Section]:
    for section in sections:
        lines = [replace(line, advice=_without_magics(line.advice).removesuffix(".")) for line in section.lines]
        yield replace(section, lines=lines, notes=list(filter(None, map(_without_magics, section.notes))))
