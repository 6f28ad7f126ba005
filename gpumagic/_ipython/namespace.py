"""The user's variables, and the places where IPython keeps old outputs and the last error."""

import sys
from collections.abc import Collection
from typing import Any

from gpumagic._heap.roots import Root, Roots, variables_of
from gpumagic._ipython import internals
from gpumagic._records.kinds import Kind
from gpumagic._records.ledger import TRACEBACK_NAME
from gpumagic._wording import row_advice


class ShellNamespace:
    """The `Namespace` of an IPython shell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def roots(self) -> Roots:
        shell = self._shell
        errors = internals.error_holders(shell)
        advice = row_advice.RESET_DROPS
        entries = variables_of(internals.users_variables(shell))
        outputs = internals.outputs(shell)
        entries += [Root(name, (value,), Kind.OUTPUT, advice=advice) for name, value in outputs.items()]
        if errors:
            entries.append(Root(TRACEBACK_NAME, errors, Kind.TRACEBACK, advice=advice))
        hosts = [shell, getattr(shell, "kernel", None), *internals.first_frames(errors)]
        return Roots(entries, internals.bookkeeping(shell), hosts, internals.cell_sources(shell))

    def bindings(self, names: Collection[str]) -> dict[str, int]:
        """Gives the id of each name's value. It differs between two calls if a name was deleted or bound anew."""
        return {name: id(self._value_of(name)) for name in names}

    def _value_of(self, name: str) -> object:
        if name == TRACEBACK_NAME:
            return getattr(sys, "last_value", None)
        if name.startswith("Out["):
            number = name[4:-1]
            if number.isdecimal():
                return internals.numbered_output(self._shell, int(number))
        return self._shell.user_ns.get(name)

    def can_delete(self, name: str) -> bool:
        return name in internals.users_variables(self._shell)

    def drop(self, kind: Kind, names: Collection[str]) -> None:
        if kind == Kind.OUTPUT:
            ids = {id(value) for name, value in internals.outputs(self._shell).items() if name in names}
            internals.drop_outputs(self._shell, ids)
        elif kind == Kind.TRACEBACK:
            internals.drop_errors(self._shell)
        else:
            for name in names:
                internals.delete_variable(self._shell, name)
