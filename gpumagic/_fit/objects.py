"""Saves the variables and the Python objects that hold a training's state, and puts them back.

Only classes that are known to be plain state are touched. Anything else may be in step with a file, a process or a
front end, which cannot go back with it.
"""

import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import cache
from operator import is_
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any

from gpumagic._core.introspection import attribute_dict, class_name, dict_of, globals_of, is_within, mro_of, package_of
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.fitting import Saved
from gpumagic._process.threads import Shared, is_users
from gpumagic._records.kinds import Kind

_ATOMS = {bool, bytes, complex, float, int, NoneType, str}
_CONTAINERS = (OrderedDict, dict, list, set, deque)  # each is read and written through the first that it derives from
_PLAIN_CLASSES = {*_CONTAINERS, Counter, defaultdict}
# The classes of these packages, and those that derive from them.
_TRAINING_PACKAGES = (
    *("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers"),
    *("torch.amp", "torch.nn", "torch.optim", "torch.utils.data"),
)
_PLAIN_NAMES = {("argparse", "Namespace"), ("types", "SimpleNamespace")}
_SIGNS_OF_PLAIN_STATE = ("state_dict", "__dataclass_fields__")
_COMPILERS = ("torch._dynamo", "torch._functorch", "torch._inductor", "torch.fx")
_LARGE = 10_000  # a container with more items is probably data, and waits for all else
_ABSENT = object()


def _defines(cls: type, name: str) -> bool:
    return any(name in dict_of(base) for base in mro_of(cls))


def _is_users_class(cls: type) -> bool:
    module = sys.modules.get(package_of(cls))
    return issubclass(type(module), ModuleType) and is_users(globals_of(module))


def _is_plain_state(cls: type) -> bool:
    if _defines(cls, "__next__") or issubclass(cls, threading.Thread | type) or is_within(package_of(cls), _COMPILERS):
        return False
    if cls in _PLAIN_CLASSES or any(_defines(cls, name) for name in _SIGNS_OF_PLAIN_STATE):
        return True
    bases = mro_of(cls)
    if any(map(_is_plain_base, bases)):
        return True
    # A class of the user's that extends another package's has that one's state too.
    others = (base for base in bases if not (_is_users_class(base) or base in _PLAIN_CLASSES))
    return all(base is object or package_of(base) in ("abc", "typing") for base in others)


def _is_plain_base(cls: type) -> bool:
    return is_within(package_of(cls), _TRAINING_PACKAGES) or (package_of(cls), class_name(cls)) in _PLAIN_NAMES


def _container_base(cls: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


class _Items:
    """What a dict, a list, a set or a deque contains."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._base = _container_base(type(container))
        self._keys = list(self._base.__iter__(container))
        self.values = list(self._base.values(container)) if issubclass(self._base, dict) else self._keys

    def put_back(self) -> None:
        base = self._base
        container = self._container
        now = _Items(container)
        if _are_same(now._keys, self._keys) and _are_same(now.values, self.values):
            return
        base.clear(container)
        if issubclass(base, dict):
            for key, value in zip(self._keys, self.values, strict=True):
                base.__setitem__(container, key, value)
        elif base is set:
            set.update(container, self._keys)
        else:
            base.extend(container, self._keys)


def _are_same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class _Slot:
    """One value that is kept outside any dict: a slot, an object's class, or a variable of a closure."""

    def __init__(self, owner: object, descriptor: Any) -> None:
        self._owner = owner
        self._descriptor = descriptor
        self.values = [self._get()]

    def _get(self) -> object:
        with suppress(AttributeError, ValueError):
            return self._descriptor.__get__(self._owner)
        return _ABSENT

    def put_back(self) -> None:
        (value,) = self.values
        if self._get() is value:
            return
        if value is _ABSENT:
            self._descriptor.__delete__(self._owner)
        else:
            self._descriptor.__set__(self._owner, value)


def _slots_of(cls: type) -> list[Any]:
    tables = (dict_of(base) for base in mro_of(cls) if "__slots__" in dict_of(base))
    return [field for table in tables for field in table.values() if type(field) is MemberDescriptorType]


class _Variables:
    """What each of the user's names is bound to."""

    def __init__(self, namespace: Namespace, variables: MutableMapping[str, Any], spared: Collection[str]) -> None:
        self._namespace = namespace
        self._variables = variables
        self._spared = spared
        self.before = self._now()

    def _now(self) -> dict[str, object]:
        roots = (root for root in self._namespace.roots().entries if root.kind == Kind.VARIABLE)
        return {root.name: root.values[0] for root in roots if root.name not in self._spared}

    def replaced(self) -> dict[str, object]:
        """Gives the old value of each name that has another, or none."""
        return {name: value for name, value in self.before.items() if self._variables.get(name, _ABSENT) is not value}

    def put_back(self) -> None:
        self._namespace.drop(Kind.VARIABLE, self._now().keys() - self.before.keys())
        self._variables.update(self.replaced())


class SavedObjects(Saved):
    """The variables, and the plain state that they and `others` lead to.

    It leaves alone what is `shared` with other threads, and large containers once it has met `limit` items.
    """

    def __init__(
        self,
        namespace: Namespace,
        variables: MutableMapping[str, Any],
        others: Iterable[object],
        shared: Shared,
        limit: int,
    ) -> None:
        self.variables = _Variables(namespace, variables, shared.names)
        self.reached: list[Any] = []
        self.too_large: dict[str, None] = {}  # the variables with contents that were not saved
        self.used_by_threads = {name: None for name in variables if name in shared.names}
        self._parts: list[_Items | _Slot] = []
        self._shared = shared.ids
        self._is_plain: Callable[[type], bool] = cache(_is_plain_state)
        self._slots_of: Callable[[type], list[Any]] = cache(_slots_of)
        self._room = limit
        modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
        bookkeeping = [*namespace.roots().bookkeeping, sys.modules, sys.path, *map(globals_of, modules)]
        self._seen = set(map(id, bookkeeping))
        self._walk([*self.variables.before.items(), *(("", other) for other in others)])

    def _walk(self, starts: list[tuple[str, object]]) -> None:
        pending = deque(starts)
        large: deque[tuple[str, object]] = deque()
        while pending or large:
            is_its_turn = not pending
            name, value = (pending or large).popleft()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            length = self._length_of(value)
            if id(value) in self._shared:
                self.used_by_threads[name] = None
            elif length > _LARGE and not is_its_turn:
                large.append((name, value))
            elif length > max(0, self._room):
                self.too_large[name] = None
            else:
                self._room -= length
                self._seen.add(id(value))
                self.reached.append(value)
                pending += ((name, child) for child in self._save(value) if type(child) not in _ATOMS)

    def _length_of(self, value: object) -> int:
        base: Any = tuple if issubclass(type(value), tuple) else _container_base(type(value))
        return base.__len__(value) if base else 0

    def _save(self, value: Any) -> Iterator[object]:
        """Saves an object's own state, if it is plain, and gives what that leads to."""
        cls = type(value)
        parts: list[_Items | _Slot] = []
        if issubclass(cls, tuple):
            yield from tuple.__iter__(value)
        elif cls is MethodType:
            yield from (value.__self__, value.__func__)
        elif cls is FunctionType:
            yield from (value.__closure__ or ()) if is_users(value.__globals__) else ()
        elif cls is CellType:
            parts.append(_Slot(value, vars(CellType)["cell_contents"]))
        elif issubclass(cls, ModuleType):
            yield from list(globals_of(value).values()) if is_users(globals_of(value)) else ()
        elif cls is not object and self._is_plain(cls):
            if _container_base(cls):
                parts.append(_Items(value))
            if cls not in _PLAIN_CLASSES:
                parts += (_Slot(value, slot) for slot in (vars(object)["__class__"], *self._slots_of(cls)))
                yield attribute_dict(value)
        self._parts += parts
        for part in parts:
            yield from part.values

    def put_back(self, *, has_gpu: bool = True) -> None:
        self.variables.put_back()
        for part in self._parts:
            part.put_back()
