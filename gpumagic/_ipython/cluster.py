"""--dask and --client. Dask is imported only once there is a client, so the user has imported it already."""

from argparse import Namespace
from typing import TYPE_CHECKING

from gpumagic._core.errors import BadArgument
from gpumagic._dask.clients import check_measure, check_reset, checked_client, default_client
from gpumagic._freeing.plan import Request
from gpumagic._ipython.errors import plain_errors
from gpumagic._ipython.output import deliver, show
from gpumagic._ipython.session import Session
from gpumagic._render.view import view

if TYPE_CHECKING:
    from distributed import Client

    from gpumagic._dask.cluster import Cluster


def _client(session: Session, flags: Namespace) -> "Client":
    if flags.client is None:
        return default_client()
    if flags.client not in session.shell.user_ns:
        raise BadArgument(f"--client takes the name of a Dask client, and there is no variable {flags.client!r}")
    return checked_client(session.shell.user_ns[flags.client], repr(flags.client))


def _cluster(session: Session, flags: Namespace) -> "Cluster":
    client = _client(session, flags)
    from gpumagic._dask.cluster import Cluster

    return Cluster(client, session.namespace, session.runtime.settings)


def show_snapshot(session: Session, flags: Namespace) -> None:
    with plain_errors():
        if flags.action:
            raise BadArgument(f"'{flags.action}' works on this kernel only, so it takes no --dask or --client")
        snapshot = _cluster(session, flags).snapshot(session.runtime.settings.top_or_default(flags.top))
    deliver(session.shell, flags, snapshot)


def show_reset(session: Session, flags: Namespace, request: Request) -> None:
    with plain_errors():
        check_reset(request)
        report = _cluster(session, flags).reset(request, flags.device)
    show(view(report))


def cluster_to_measure(session: Session, flags: Namespace) -> "Cluster":
    with plain_errors():
        check_measure(lines=flags.lines, native=flags.native, peak=flags.peak, repeat=bool(flags.repeat))
        return _cluster(session, flags)
