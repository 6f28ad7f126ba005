"""Refuses, before anything runs, what has no meaning on a cluster."""

from gpumagic._errors import BadArgument, Refused
from gpumagic._reset.plan import Request


def check_measure(*, lines: bool, native: bool, repeat: bool = False) -> None:
    if lines or native:
        flag = "--lines" if lines else "--native"
        raise BadArgument(f"{flag} does not work on a Dask cluster, since the workers run tasks and not these lines")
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
