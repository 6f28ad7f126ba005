"""Why memory is still held, and why there was not enough."""

from dataclasses import dataclass

from gpumagic._records.base import Result
from gpumagic._records.devices import Child
from gpumagic._records.diagnosis import Need, Remedy
from gpumagic._records.kinds import Kind, Role
from gpumagic._records.ledger import Ledger
from gpumagic._records.messages import NOTHING, Message


@dataclass(frozen=True)
class Chain:
    root: str
    kind: Kind  # as in the ledger's rows
    path: str
    size_bytes: int  # of the memory in question, what this root keeps
    detail: Message = NOTHING
    advice: Message = NOTHING


@dataclass(frozen=True)
class Condition:
    """These bytes are freed when all of these roots have gone, and not before."""

    size_bytes: int
    roots: tuple[str, ...]


@dataclass(frozen=True)
class HolderPart:
    """The arrays inside a holder that have a path and a role in common."""

    path: str  # with `[*]` for any index; empty for arrays that were too many to trace
    role: Role
    size_bytes: int
    count: int
    array: str  # their type and shape, if all are alike


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    subject: str
    size_bytes: int
    chains: tuple[Chain, ...] = ()
    conditions: tuple[Condition, ...] = ()
    notes: tuple[Message, ...] = ()
    parts: tuple[HolderPart, ...] = ()  # they add up to its size; empty for a single array or a row
    top: int = 10  # how many parts and chains the text and HTML forms list
    children: tuple[Child, ...] = ()  # those that the subject owns


@dataclass(frozen=True)
class Local:
    """A local variable of a failed call."""

    name: str  # with its function
    size_bytes: int
    largest_array: str
    arrays: int


@dataclass(frozen=True)
class FailedCall:
    """What the traceback still holds of the call that ran out of memory."""

    size_bytes: int = 0
    activation_bytes: int = 0  # of that, what only autograd keeps
    locals: tuple[Local, ...] = ()  # the largest first
    module: str = ""
    graph_holder: str = ""  # the local variable whose autograd graph has most of the activations


@dataclass(frozen=True, repr=False)
class OutOfMemory(Result):
    library: str
    asked_bytes: int | None
    ledger: Ledger | None  # None where there was no room even for a context
    reclaimable_bytes: int
    causes: tuple[Message, ...]
    call: FailedCall = FailedCall()
    need: Need | None = None
    remedies: tuple[Remedy, ...] = ()  # all that apply, the best first
    asked_array: str = ""  # the type and shape that the request was probably for
    spilling: Message = NOTHING  # that spilling would work, or why it has not
