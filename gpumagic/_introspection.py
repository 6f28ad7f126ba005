"""Reads a class or a module through the base type's own descriptors, so that no metaclass or `__getattr__` runs."""

from types import ModuleType

_HAS_GC = 1 << 14

_flags_of = vars(type)["__flags__"].__get__
dict_of = vars(type)["__dict__"].__get__
module_of = vars(type)["__module__"].__get__
mro_of = vars(type)["__mro__"].__get__
class_name = vars(type)["__name__"].__get__
globals_of = vars(ModuleType)["__dict__"].__get__


def can_be_tracked(cls: type) -> bool:
    """Whether the garbage collector can see its instances."""
    return bool(_flags_of(cls) & _HAS_GC)
