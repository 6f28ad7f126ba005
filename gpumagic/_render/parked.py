"""The views of a parked kernel's memory, from the ledgers that were taken as it left."""

from collections.abc import Iterator, Sequence

from gpumagic._core.units import format_size
from gpumagic._records.ledger import Ledger, Row, size_of_rows
from gpumagic._render.ledger import bar_of, line_of, row_lines
from gpumagic._render.view import Line, Section


def _sections(ledger: Ledger, top: int, has_left: bool) -> Iterator[Section]:
    size = format_size(size_of_rows(ledger.rows))
    title = f"Parked from {ledger.gpu.label}" if has_left else f"Still on {ledger.gpu.label}"
    fact = f"{size} waits in host RAM" if has_left else size
    yield Section(title, [fact], bar_of(ledger.rows), row_lines(ledger.rows, top))
    rows = ledger.offloaded
    if rows:
        yield Section("Offloaded to host RAM", [format_size(size_of_rows(rows))], lines=row_lines(rows, top))


def waiting(ledgers: Sequence[Ledger], top: int, *, has_left: bool) -> list[Section]:
    """Shows what waits while the kernel is parked.

    `has_left` is false where the driver could not take the CUDA context off the GPU.
    """
    sections: list[Section] = []
    for ledger in ledgers:
        sections += _sections(ledger, top, has_left)
    return [*sections, Section(notes=["These figures stay as they are while this kernel is parked."])]


def holder(name: str, rows: Sequence[Row], top: int) -> list[Section]:
    inside: list[Line] = []
    for row in rows:
        line = line_of(row, format_size(row.size_bytes))
        inside += line.children or [line]
    note = "This is from just before parking. After `%gpuresume`, `why` also lists what else keeps this memory."
    return [Section(name, [format_size(size_of_rows(rows))], lines=inside[:top], notes=[note])]
