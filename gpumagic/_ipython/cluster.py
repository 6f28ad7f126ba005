"""--dask and --client. Dask is imported only once there is a client, so the user has imported it already."""

import warnings
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from gpumagic._dask.clients import checked_client, default_client
from gpumagic._dask.flags import check_measure, check_reset
from gpumagic._errors import BadArgument, warn_on_fault
from gpumagic._ipython.cells import Cell
from gpumagic._ipython.output import fail_cell, plain_errors, show
from gpumagic._ipython.session import Session
from gpumagic._measure.inquiry import unchecked_budget_warning
from gpumagic._reclaim.plan import Request
from gpumagic._render.view import view

if TYPE_CHECKING:
    from distributed import Client

    from gpumagic._dask.cluster import Cluster
    from gpumagic._errors import BudgetExceeded


def _client(session: Session, flags: Namespace) -> "Client":
    if flags.client is None:
        return default_client()
    if flags.client not in session.shell.user_ns:
        raise BadArgument(f"--client takes the name of a Dask client, and there is no variable {flags.client!r}")
    return checked_client(session.shell.user_ns[flags.client], repr(flags.client))


def _cluster(session: Session, flags: Namespace) -> "Cluster":
    client = _client(session, flags)
    from gpumagic._dask.cluster import Cluster

    return Cluster(client, session.namespace, session.machine.settings)


def _deliver(session: Session, flags: Namespace, result: object) -> None:
    if flags.store:
        session.shell.user_ns[flags.store] = result
    if not flags.quiet:
        show(view(result))


def show_snapshot(session: Session, flags: Namespace) -> None:
    with plain_errors():
        if flags.action:
            raise BadArgument(f"'{flags.action}' works on this kernel only, so it takes no --dask or --client")
        snapshot = _cluster(session, flags).snapshot(session.machine.settings.top_or_default(flags.top))
    _deliver(session, flags, snapshot)


def show_reset(session: Session, flags: Namespace, request: Request) -> None:
    with plain_errors():
        check_reset(request)
        report = _cluster(session, flags).reset(request, flags.device)
    show(view(report))


class ClusterCell:
    """One run of a cell under `%%gpumem --dask`. Making it checks the flags and the client, then starts it."""

    def __init__(self, session: Session, flags: Namespace) -> None:
        self._session, self._flags, self._measurement = session, flags, None
        with plain_errors():
            check_measure(lines=flags.lines, native=flags.native, repeat=bool(flags.repeat))
            cluster = _cluster(session, flags)
        with warn_on_fault("start measuring"):
            self._measurement = cluster.measure(session.machine.settings.top_or_default(flags.top), flags.budget)

    def finish(self) -> "BudgetExceeded | None":
        with warn_on_fault("finish measuring"):
            if self._measurement:
                _deliver(self._session, self._flags, report := self._measurement.finish())
                if self._flags.quiet and (warning := unchecked_budget_warning(report.budget)):
                    warnings.warn_explicit(warning, RuntimeWarning, "%%gpumem", 1)
                return self._measurement.budget_error()
        return None

    def follow(self, cell: Cell, line: str) -> None:
        def finish(result: Any) -> None:
            error = self.finish()
            # The panel has not been told what the cell did to this kernel.
            self._session.announce_reclaim()
            # The cell's own error matters more than its budget.
            if error and result is not None and result.success:
                fail_cell(self._session.shell, result, error)

        cell.at_end.append(finish)
        cell.measured = line
