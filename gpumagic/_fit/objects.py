"""Saves the Python objects that hold a training's state, and puts them back.

Only classes that are known to be plain state are touched. Anything else may be in step with a file, a process or a
front end, which cannot go back with it.
"""

import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from operator import is_
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any

from gpumagic._core.introspection import (
    attribute_dict,
    class_name,
    derives_from,
    dict_of,
    globals_of,
    is_within,
    mro_of,
    package_of,
)
from gpumagic._fit.host_values import host_types, objects_in
from gpumagic._fit.variables import SavedVariables
from gpumagic._libraries.fitting import Saved, do_all
from gpumagic._process.threads import is_users

_ATOMS = {bool, bytes, complex, float, int, NoneType, str}
_CONTAINERS = (OrderedDict, dict, list, set, deque)  # each is read and written through the first that it derives from
_PLAIN_CLASSES = {*_CONTAINERS, Counter, defaultdict}
# The classes of these packages, and those that derive from them.
_PLAIN_PACKAGES = (
    *("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers"),
    *("scipy.sparse", "scipy.stats", "torch.amp", "torch.nn", "torch.optim", "torch.utils.data"),
)
_PLAIN_NAMES = {
    ("argparse", "Namespace"),
    ("collections", "ChainMap"),
    ("collections", "UserDict"),
    ("collections", "UserList"),
    ("types", "SimpleNamespace"),
}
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
    if _defines(cls, "__next__") or issubclass(cls, threading.Thread) or is_within(package_of(cls), _COMPILERS):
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
    return is_within(package_of(cls), _PLAIN_PACKAGES) or (package_of(cls), class_name(cls)) in _PLAIN_NAMES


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


class _Attributes:
    """The attributes of one of the user's classes or modules. New ones stay, since importing adds some."""

    def __init__(self, owner: object, attributes: Mapping[str, object]) -> None:
        self._owner = owner
        self._attributes = attributes
        self._saved = {name: value for name, value in list(attributes.items()) if not name.startswith("__")}
        self.values = list(self._saved.values())

    def put_back(self) -> None:
        for name, value in self._saved.items():
            if self._attributes.get(name, _ABSENT) is not value:
                setattr(self._owner, name, value)


class _Table:
    """The rows and columns of a pandas `DataFrame` or `Series`. Its arrays are saved as any others."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self._copy = table.copy(deep=False)
        self.values = [block.values for block in table._mgr.blocks]

    def put_back(self) -> None:
        self._table._update_inplace(self._copy.copy(deep=False))


_Part = _Attributes | _Items | _Slot | _Table


def _is_table(cls: type) -> bool:
    return derives_from(cls, "pandas.core.generic", "NDFrame")


def _is_definition(value: object) -> bool:
    return issubclass(type(value), type | ModuleType | FunctionType | BuiltinFunctionType)


def _can_change(value: object) -> bool:
    """Says whether an object has state of its own. A tuple has none, and every thread shares the empty one."""
    return not (_is_definition(value) or type(value) is tuple)


def _passed_on_by(value: Any) -> Iterable[object] | None:
    """Gives what an object leads to if it cannot change itself, and None otherwise."""
    cls = type(value)
    if issubclass(cls, tuple):
        return tuple.__iter__(value)
    if cls is MethodType:
        return value.__self__, value.__func__
    if cls is BuiltinFunctionType:
        return (value.__self__,)
    if cls is partial:
        return value.func, value.args, value.keywords
    if cls is FunctionType and is_users(value.__globals__):
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if cls is FunctionType:
        # A decorator's, such as that of `torch.no_grad`.
        return (vars(value).get("__wrapped__"),)
    if cls is memoryview:
        with suppress(ValueError):  # it has been released
            return (value.obj,)
    return None


class SavedObjects(Saved):
    """The variables, and the plain state that they and `others` lead to.

    Instances of `saved_elsewhere` are only listed. It leaves alone the objects whose ids are `shared` with other
    threads, and large containers once it has met `limit` items.
    """

    def __init__(
        self,
        variables: SavedVariables,
        others: Collection[object],
        saved_elsewhere: Iterable[type],
        shared: Collection[int],
        limit: int,
    ) -> None:
        self.variables = variables
        self.reached: list[Any] = []
        # Each has the names of variables, in order.
        self.too_large: dict[str, None] = {}
        self.unsaved: dict[str, None] = {}  # those that are another package's objects, or lead to an iterator
        self.used_by_threads = {name: None for name, value in variables.spared.items() if not _is_definition(value)}
        self._parts: list[_Part] = []
        self._saved_elsewhere = (*saved_elsewhere, *host_types())
        # One that was built from source lies outside site-packages, and would pass for the user's code.
        self._libraries = tuple(package_of(cls).partition(".")[0] for cls in self._saved_elsewhere)
        self._shared = shared
        self._others = set(map(id, others))
        self._is_plain: Callable[[type], bool] = cache(_is_plain_state)
        self._slots_of: Callable[[type], list[Any]] = cache(_slots_of)
        self._room = limit
        modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
        bookkeeping = [
            *variables.bookkeeping,
            sys.modules,
            sys.modules["__main__"],
            sys.path,
            *map(globals_of, modules),
        ]
        self._seen = set(map(id, bookkeeping))
        self._walk([*variables.before.items(), *(("", other) for other in others)])

    def _walk(self, starts: list[tuple[str, object]]) -> None:
        pending = deque(starts)
        large: deque[tuple[str, object]] = deque()
        while pending or large:
            is_its_turn = not pending
            name, value = (pending or large).popleft()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            length = self._length_of(value)
            if id(value) in self._shared and _can_change(value):
                self.used_by_threads[name] = None
            elif length > _LARGE and not is_its_turn:
                large.append((name, value))
            elif length > max(0, self._room):
                self.too_large[name] = None
            else:
                self._room -= length
                self._seen.add(id(value))
                self.reached.append(value)
                pending += ((name, child) for child in self._save(name, value) if type(child) not in _ATOMS)

    def _length_of(self, value: object) -> int:
        base: Any = tuple if issubclass(type(value), tuple) else _container_base(type(value))
        return base.__len__(value) if base else 0

    def _save(self, name: str, value: Any) -> Iterable[object]:
        """Saves an object's own state, if it is plain, and gives what that leads to."""
        children = _passed_on_by(value)
        if children is not None:
            return children
        cls = type(value)
        if issubclass(cls, self._saved_elsewhere):
            # In a tuple, which counts against the limit. A column of strings adds nothing.
            items = tuple(item for item in objects_in(value) if type(item) not in _ATOMS)
            return [items] if items else []
        parts = [] if id(value) in self._shared else self._parts_of(value)
        self._parts += parts
        children = [child for part in parts for child in part.values]
        if _is_definition(value):
            return children
        if parts and cls not in _PLAIN_CLASSES and not _is_table(cls):
            return [*children, attribute_dict(value)]
        is_foreign = not parts and value is self.variables.before.get(name) and attribute_dict(value) is not None
        # A compiled model is only a wrapper, and what it wraps is among the others.
        if (is_foreign and id(value) not in self._others) or _defines(cls, "__next__"):
            self.unsaved[name] = None
        return children

    def _parts_of(self, value: Any) -> list[_Part]:
        cls = type(value)
        if cls in _PLAIN_CLASSES:
            return [_Items(value)]
        if cls is CellType:
            return [_Slot(value, vars(CellType)["cell_contents"])]
        if issubclass(cls, ModuleType):
            names = globals_of(value)
            is_own = is_users(names) and not is_within(str(names.get("__name__")), self._libraries)
            return [_Attributes(value, names)] if is_own else []
        if issubclass(cls, type):
            is_own = _is_users_class(value) and not is_within(package_of(value), self._libraries)
            return [_Attributes(value, dict_of(value))] if is_own else []
        if _is_table(cls):
            return [_Table(value)]
        if cls is object or not self._is_plain(cls):
            return []
        slots = [_Slot(value, slot) for slot in (vars(object)["__class__"], *self._slots_of(cls))]
        return [*slots, _Items(value)] if _container_base(cls) else [*slots]

    def put_back(self, *, has_gpu: bool = True) -> None:
        do_all([self.variables.put_back, *(part.put_back for part in self._parts)])
