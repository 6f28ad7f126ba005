"""What passes between the client and a worker. Both have the same version of gpumagic."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpumagic._measure.holder_rows import RowKey
from gpumagic._measure.machine import Settings
from gpumagic._reclaim.plan import Request
from gpumagic._records.cluster import State

TASK = "task"  # the kind of a row of task results that nothing in the notebook holds

Verb = Literal["snapshot", "start", "finish", "abandon", "reset"]


def about_a_worker(text: str) -> str:
    """For a note or an error that was written for a notebook's own process."""
    return re.sub(r"Only a kernel restart helps.*", "Only `client.restart_workers` helps.", text)


class Owner(NamedTuple):
    """The root in the notebook that holds a result's future."""

    kind: str
    name: str


@dataclass(frozen=True)
class Question:
    verb: Verb
    token: str  # the same for all workers, and for the start and the end of one measurement
    client_id: str
    settings: Settings
    owners: Mapping[Hashable, Owner] = field(default_factory=dict)  # by the task's key
    request: Request = field(default_factory=Request)
    device: int | str | None = None
    code: tuple[str, ...] = ()  # the cells that may have chosen a stack limit


@dataclass(frozen=True)
class Answer:
    state: State
    reason: str = ""
    result: Any = None
    process: str = ""  # the same for workers that share one
    pid: int | None = None
    running_tasks: int = 0
    prefixes: Mapping[RowKey, frozenset[str]] = field(default_factory=dict)
    unknown_device: bool = False
