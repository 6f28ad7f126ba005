"""What passes between the client and a worker. Both have the same version of gpumagic."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpumagic._freeing.plan import Request
from gpumagic._process.runtime import Settings
from gpumagic._records.cluster import State
from gpumagic._records.kinds import Kind
from gpumagic._records.messages import Message
from gpumagic._snapshot.holder_rows import RowKey

Operation = Literal["snapshot", "start", "finish", "abandon", "reset"]


def on_a_cluster(message: Message) -> Message:
    """Rewords a message for a cluster. A worker words it for a notebook's own process, where other commands apply."""
    return Message(message.on_a_cluster)


class Owner(NamedTuple):
    """The root in the notebook that holds a result's future."""

    kind: Kind
    name: str


@dataclass(frozen=True)
class WorkerRequest:
    """What the client asks of each worker."""

    operation: Operation
    token: str  # the same for all workers, and for the start and the end of one measurement
    client_id: str
    settings: Settings
    owners: Mapping[Hashable, Owner] = field(default_factory=dict)  # by the task's key
    request: Request = field(default_factory=Request)
    device: int | str | None = None
    code: tuple[str, ...] = ()  # the cells that may have chosen a stack limit


@dataclass(frozen=True)
class Reply:
    """What one worker replies."""

    state: State
    reason: str = ""
    result: Any = None
    process: str = ""  # the same for workers that share one
    pid: int | None = None
    running_tasks: int = 0
    prefixes: Mapping[RowKey, frozenset[str]] = field(default_factory=dict)
    unknown_device: bool = False
