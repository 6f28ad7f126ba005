"""Finds the client that the user means. Whoever has one has imported Dask, so this never does."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpumagic._errors import BadArgument
from gpumagic._snapshot.paths import type_name

if TYPE_CHECKING:
    from distributed import Client

_START_ONE = "start one with `client = distributed.Client(...)`"


def default_client() -> "Client":
    if (distributed := sys.modules.get("distributed")) is None:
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
