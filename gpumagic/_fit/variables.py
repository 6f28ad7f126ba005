"""Saves what each of the user's names is bound to, and puts that back."""

from collections.abc import Collection, MutableMapping
from typing import Any

from gpumagic._heap.roots import Namespace
from gpumagic._records.kinds import Kind

_ABSENT = object()


class SavedVariables:
    """The variables before `cell` runs. Those that are `spared`, since other threads use them, are never set."""

    def __init__(
        self, namespace: Namespace, variables: MutableMapping[str, Any], cell: str, spared: Collection[str]
    ) -> None:
        self._namespace = namespace
        self._variables = variables
        roots = namespace.roots()
        self.bookkeeping = roots.bookkeeping
        self._code = [cell, *roots.code]
        self._spared = spared
        everything = self._now()
        # Those that the cell names come first, also in the report.
        names = sorted(everything, key=lambda name: name not in cell)
        self.before = {name: everything[name] for name in names if name not in spared}
        self.spared = {name: everything[name] for name in names if name in spared}

    def _now(self) -> dict[str, object]:
        return {root.name: root.values[0] for root in self._namespace.roots().entries if root.kind == Kind.VARIABLE}

    def replaced(self) -> dict[str, object]:
        """Gives the old value of each name that has another, or none."""
        return {name: value for name, value in self.before.items() if self._variables.get(name, _ABSENT) is not value}

    def _is_users(self, name: str) -> bool:
        """Says whether the user has written a name. `torch.compile` adds its own, and its code needs them for good."""
        return any(name in source for source in self._code)

    def made(self) -> list[str]:
        """Lists the names that the cell has added."""
        new = self._now().keys() - self.before.keys() - set(self._spared)
        return list(filter(self._is_users, new))

    def put_back(self) -> None:
        self._namespace.drop(Kind.VARIABLE, self.made())
        self._variables.update(self.replaced())
