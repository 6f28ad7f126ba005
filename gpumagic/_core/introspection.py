"""Reads a class or a module through the base type's own descriptors, so that no metaclass or `__getattr__` runs."""

import gc
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

_IS_HEAP_TYPE = 1 << 9
_HAS_GC = 1 << 14

_flags_of = vars(type)["__flags__"].__get__
dict_of = vars(type)["__dict__"].__get__
module_of = vars(type)["__module__"].__get__
mro_of = vars(type)["__mro__"].__get__
class_name = vars(type)["__name__"].__get__
# Stands for a class as its id would. `id` calls every audit hook, and filelock installs one that makes it far slower.
class_key: Callable[[type], int] = object.__hash__
globals_of = vars(ModuleType)["__dict__"].__get__


def can_be_tracked(cls: type) -> bool:
    """Says whether the garbage collector can see a class's instances."""
    return bool(_flags_of(cls) & _HAS_GC)


def is_heap_type(cls: type) -> bool:
    """Says whether a class's instances refer to it, as those of every class that is written in Python do."""
    return bool(_flags_of(cls) & _IS_HEAP_TYPE)


def package_of(cls: type) -> str:
    """Gives the name of the module that defines a class, or nothing where it has none."""
    try:
        name = module_of(cls)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def derives_from(cls: type, module: str, name: str) -> bool:
    """Says whether a class is or extends the named one, which need not have been imported."""
    return any((package_of(base), class_name(base)) == (module, name) for base in mro_of(cls))


def attribute_dict(value: object) -> Any:
    """Gives the dict of an instance or a class, or None."""
    if issubclass(type(value), type):
        return next((child for child in gc.get_referents(value) if type(child) is dict), None)
    for cls in mro_of(type(value)):
        descriptor = dict_of(cls).get("__dict__")
        if type(descriptor) is GetSetDescriptorType or type(descriptor) is MemberDescriptorType:
            return descriptor.__get__(value)
    return None


@lru_cache(maxsize=4096)
def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return module.startswith(packages) and any(f"{module}.".startswith(f"{package}.") for package in packages)


def all_subclasses(classes: Iterable[type]) -> list[type]:
    """Lists these classes and all that derive from them."""
    found: dict[int, type] = {}
    pending = list(classes)
    while pending:
        cls = pending.pop()
        if id(cls) not in found:
            found[id(cls)] = cls
            pending += type.__subclasses__(cls)
    return list(found.values())
