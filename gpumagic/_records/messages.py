"""What a record says in words. `_wording` has each message."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Self


class Code(Enum):
    """Marks the few messages on which other code depends."""

    COMPACTING_HELPS = auto()
    KEEPS_A_GRAPH = auto()
    NO_ROOM = auto()
    RESET_HELPS = auto()
    SEARCH_INCOMPLETE = auto()


class Message(str):
    """The text for a notebook, in which commands are in backticks. It also carries its other wordings."""

    code: Code | None
    in_a_program: str  # for a script or a test, which has no magics
    on_a_cluster: str  # for a Dask worker, where some commands take --dask and others do not apply
    variables: Sequence[str]  # those that it names, where a report goes on to advise on them

    def __new__(
        cls,
        text: str,
        code: Code | None = None,
        *,
        in_a_program: str | None = None,
        on_a_cluster: str | None = None,
        variables: Sequence[str] = (),
    ) -> Self:
        message = super().__new__(cls, text)
        message.code = code
        message.in_a_program = str(text) if in_a_program is None else in_a_program
        message.on_a_cluster = str(text) if on_a_cluster is None else on_a_cluster
        message.variables = variables
        return message


NOTHING = Message("")
