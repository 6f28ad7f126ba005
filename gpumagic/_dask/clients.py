"""Finds the client that the user means, and refuses what has no meaning on a cluster. It never imports Dask."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpumagic._core.errors import BadArgument, Refused
from gpumagic._freeing.plan import Request
from gpumagic._snapshot.paths import type_name

if TYPE_CHECKING:
    from distributed import Client

_START_ONE = "start one with `client = distributed.Client(...)`"


def default_client() -> "Client":
    distributed = sys.modules.get("distributed")
    if distributed is None:
        advice = _START_ONE if find_spec("distributed") else "`pip install 'gpumagic[dask]'` brings Dask"
        raise BadArgument(f"there is no Dask client; {advice}")
    try:
        client = distributed.default_client()
    except ValueError:
        raise BadArgument(f"there is no default Dask client; {_START_ONE}, or name one with `--client`") from None
    return checked_client(client, "the default Dask client")


def has_default_client() -> bool:
    try:
        return "distributed" in sys.modules and default_client() is not None
    except BadArgument:
        return False


def checked_client(value: object, name: str) -> "Client":
    distributed = sys.modules.get("distributed")
    if distributed is None or not issubclass(type(value), distributed.Client):
        is_cluster = distributed and issubclass(type(value), distributed.deploy.Cluster)
        hint = "; `.get_client()` gives one" if is_cluster else ""
        raise BadArgument(f"{name} is of type {type_name(value)}, not a Dask client{hint}")
    client: Client = value  # type: ignore[assignment]
    if client.asynchronous:
        raise BadArgument(f"{name} is asynchronous; connect a blocking one with `Client(client.scheduler.address)`")
    if client.status != "running":
        raise BadArgument(f"{name} is not connected to a scheduler (its status is {client.status!r})")
    return client


def check_measure(*, lines: bool, native: bool, peak: bool, repeat: bool = False) -> None:
    for flag, is_given in (("--lines", lines), ("--native", native), ("--peak", peak)):
        if is_given:
            raise BadArgument(
                f"{flag} does not work on a Dask cluster, since the workers run tasks and not these lines"
            )
    if repeat:
        raise BadArgument("--repeat does not work on a Dask cluster, which answers a repeated task from its memory")


def check_reset(request: Request) -> None:
    if request.names:
        raise BadArgument(
            f"a reset of a Dask cluster never drops task results, so it takes no names. To let results go, `del` their "
            f"variable first; to choose a client, write `--client {request.names[0]}`"
        )
    if request.context or request.compact:
        flag = "--context" if request.context else "--compact"
        raise Refused(
            f"{flag} does not work on a Dask cluster, whose workers use the GPU from many threads; nothing was freed. "
            "`client.restart()` gives each worker a new context, and drops all task results"
        )
    if request.force:
        raise BadArgument("--force only goes with --context, which does not work on a Dask cluster")
