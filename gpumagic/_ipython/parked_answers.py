"""What `%gpumem` and `%gpumem why` show in a parked kernel, where no array can be read."""

from gpumagic._core.errors import Refused
from gpumagic._moving.parking.parked import Parked
from gpumagic._process.runtime import Suspension
from gpumagic._render.parked import holder, waiting
from gpumagic._render.view import Section


def answer(suspension: Suspension, subject: str | None, top: int) -> list[Section]:
    """Answers from the ledgers of before parking. The subject is never evaluated, since it may use the GPU."""
    if subject is None:
        return waiting(suspension.ledgers, top, has_left=isinstance(suspension, Parked))
    name = subject.strip("'\"")
    rows = []
    for ledger in suspension.ledgers:
        rows += [row for row in (*ledger.rows, *ledger.offloaded) if row.name == name]
    if not rows:
        raise Refused(
            f"While this kernel is parked, `why` knows only the rows of `%gpumem`, and {name!r} is not one. "
            "Run `%gpuresume` first."
        )
    return holder(name, rows, top)
