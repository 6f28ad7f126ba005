"""Where a walk starts: the user's variables, and what their shell keeps for them."""

import inspect
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FrameType, FunctionType, MethodType
from typing import Any, Protocol

from gpumagic._records.kinds import Kind
from gpumagic._records.messages import NOTHING, Message


def least_worth_dropping(kind: Kind) -> int:
    """Says how many bytes a root must free for a reset to drop it. An output may be the only copy of a result."""
    return 2**20 if kind == Kind.OUTPUT else 1


@dataclass(frozen=True)
class Root:
    """A name, an output or another place from which a walk starts."""

    name: str
    values: Sequence[object]
    kind: Kind = Kind.VARIABLE
    detail: Message = NOTHING
    advice: Message = NOTHING


@dataclass(frozen=True)
class Roots:
    """The roots of a namespace at one moment."""

    entries: Sequence[Root]
    # The containers that hold the roots. A walk never enters them, or all would seem to hold all.
    bookkeeping: Sequence[object] = ()
    # Objects such as the shell, which variables may refer to but do not keep alive.
    hosts: Sequence[object] = ()
    code: Sequence[str] = ()  # the cells that have run, where they are known
    users_modules: Collection[str] = ("__main__",)  # a walk looks inside their functions and classes


class Namespace(Protocol):
    """The user's variables, in a shell or a script."""

    def roots(self) -> Roots: ...

    def can_delete(self, name: str) -> bool: ...

    def drop(self, kind: Kind, names: Collection[str]) -> None:
        """Lets go of these roots."""


def _may_be_traced(frame: FrameType) -> bool:
    if frame.f_trace is not None:
        return True
    profiler = threading.getprofile() or sys.getprofile()
    return type(profiler) in (FunctionType, MethodType)


def frame_locals(frame: FrameType) -> dict[str, Any]:
    """Copies a function's local variables, and leaves no other reference to them behind."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    view = frame.f_locals
    variables = dict(view)
    # Before Python 3.13 the frame keeps this dict, and with it values that the function later deletes.
    # The three references are the frame's, `view` and the argument; a fourth is the user's `locals()`.
    # A debugger or profiler that has stopped in the frame writes the dict back, so there it must stay whole.
    if type(view) is dict and sys.getrefcount(view) == 3 and not _may_be_traced(frame):
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return variables


def variables_of(names: Mapping[str, object]) -> list[Root]:
    return [
        Root(name, (value,))
        for name, value in list(names.items())
        if type(name) is str and not (name.startswith("__") and name.endswith("__") and name.strip("_"))
    ]


class ScriptNamespace:
    """The globals of a program that runs without IPython."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables

    def roots(self) -> Roots:
        return Roots(variables_of(self._variables), bookkeeping=[self._variables])

    def can_delete(self, name: str) -> bool:
        return name in self._variables

    def drop(self, kind: Kind, names: Collection[str]) -> None:
        for name in names:
            del self._variables[name]


class FunctionNamespace:
    """A running function's locals, in front of another namespace."""

    def __init__(self, frame: FrameType, outer: Namespace) -> None:
        self._frame = frame
        self._outer = outer

    def roots(self) -> Roots:
        variables = frame_locals(self._frame)
        outer = self._outer.roots()
        others = [
            Root(f"{root.name} (global)", root.values) if root.name in variables else root for root in outer.entries
        ]
        return replace(
            outer,
            entries=[*variables_of(variables), *others],
            bookkeeping=[*outer.bookkeeping, self._frame],
            users_modules={*outer.users_modules, str(self._frame.f_globals.get("__name__"))},
        )

    def can_delete(self, name: str) -> bool:
        return name not in frame_locals(self._frame) and self._outer.can_delete(name)

    def drop(self, kind: Kind, names: Collection[str]) -> None:
        self._outer.drop(kind, names)
