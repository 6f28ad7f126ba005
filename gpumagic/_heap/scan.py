"""One look at the whole heap, for the instances of some classes and the references to them."""

import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from platform import python_version
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType
from typing import Any, TypeVar

from gpumagic._core.errors import UnknownVersion
from gpumagic._core.introspection import class_name, mro_of
from gpumagic._heap.objects import all_objects, references_from, running_locals, tracked_instances, untracked_locals

Value = TypeVar("Value")
_GENERATORS = {GeneratorType: "gi", CoroutineType: "cr", AsyncGeneratorType: "ag"}


class _Probe:
    """An object whose references are known, by which a scan checks its own counting."""


def _probe_counts(count: Callable[[], Value], probes: list[_Probe]) -> Value:
    """Calls `count` below two frames that count as the user's, which have a probe as a local and as an argument."""
    inner = _in_another_module(lambda argument, call: call())
    outer = _in_another_module(lambda local, inner, call: inner(local, call))
    result: Value = outer(probes.pop(), inner, count)
    return result


def _in_another_module(function: Any) -> Any:
    return FunctionType(function.__code__, {"__name__": "probe"})


def _borrows_arguments() -> bool:
    """Says whether a local variable that is passed to a function gains no reference, as since Python 3.14."""

    def count_in_callee(argument: object) -> int:
        return sys.getrefcount(argument)

    local = _Probe()
    return count_in_callee(local) == sys.getrefcount(local)


def _ids_of_locals() -> Iterator[int]:
    """Gives an id for each reference that a running function's variables own, apart from those in cells."""
    may_borrow = _borrows_arguments()
    in_callers: set[tuple[str, int]] = set()
    for frame, thread, variables in reversed(list(running_locals())):
        code = frame.f_code
        cells = {*code.co_cellvars, *code.co_freevars}
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if may_borrow else ()
        for name, value in variables.items():
            is_borrowed = name in arguments and (thread, id(value)) in in_callers
            if name not in cells and not is_borrowed:
                yield id(value)
        in_callers.update((thread, id(value)) for value in variables.values())


def _without_running_generators(objects: list[Any]) -> list[Any]:
    """Leaves out the generators and coroutines that are running.

    The collector sometimes sees their variables, which are counted with those of all running functions.
    """
    running = {id(frame) for frame, _, _ in running_locals()}
    left_out = set()
    for cls, prefix in _GENERATORS.items():
        for generator in tracked_instances([cls], objects):
            if getattr(generator, f"{prefix}_running") and id(getattr(generator, f"{prefix}_frame")) in running:
                left_out.add(id(generator))
    if not left_out:
        return objects
    return [found for found in objects if id(found) not in left_out]


def _search(classes: Sequence[type]) -> tuple[dict[int, Any], Counter[int]]:
    objects = _without_running_generators(all_objects())
    found = tracked_instances(classes, [*objects, *untracked_locals()])
    references = [instance for level in references_from(objects) for instance in level.instances(classes)]
    return {id(instance): instance for instance in (*found, *references)}, Counter(map(id, references))


def _count(classes: Sequence[type]) -> tuple[dict[int, Any], Counter[int], dict[int, int]]:
    """Gives the instances, the references to each that Python shows, and all references to each, by id."""
    objects, references = _search(classes)
    # The new list stands for an object that nothing else refers to.
    objects[0] = []
    # Before the locals are read again, which empties the frames' own dicts of references that were counted.
    *counts, unreferenced = map(sys.getrefcount, objects.values())
    del objects[0]
    references.update(filter(objects.__contains__, _ids_of_locals()))
    return objects, references, {key: count - unreferenced for key, count in zip(objects, counts, strict=True)}


class Scan:
    """The instances of some classes, and the references to them.

    It keeps what it found alive, so it must go before anything is freed. Make it with the collector paused.
    Making it raises `UnknownVersion` if this Python's reference counts would hide an export.
    """

    def __init__(self, classes: Sequence[type]) -> None:
        # This frame is not counted, so its variable is a reference like an export's.
        probe = _Probe()
        objects, self.references, totals = _probe_counts(partial(_count, [*classes, _Probe]), [probe])
        # By id, how many references each has that Python cannot see, such as a DLPack capsule's.
        self.unseen = {
            key: total - self.references[key] for key, total in totals.items() if total > self.references[key]
        }
        if id(probe) not in self.unseen:
            raise UnknownVersion(f"Python {python_version()} does not count references as expected")
        self._by_class: dict[type, list[Any]] = defaultdict(list)
        for instance in objects.values():
            self._by_class[type(instance)].append(instance)

    def find(self, classes: Sequence[type]) -> list[Any]:
        # Not with issubclass, which would ask each class's metaclass.
        wanted = set(map(id, classes))
        groups = (group for cls, group in self._by_class.items() if not wanted.isdisjoint(map(id, mro_of(cls))))
        return list(chain.from_iterable(groups))

    def freed_with(self, caches: Sequence[Any], parts: Collection[str] = ()) -> set[int]:
        """Gives the ids of what has no holder but these caches. `parts` names the classes that a cache is made of."""
        left = self.references.copy()
        freed = set(map(id, caches))
        level = gc.get_referents(*{id(cache): cache for cache in caches}.values())
        while level:
            left.subtract(filter(self.references.__contains__, map(id, level)))
            going = {id(child): child for child in level if id(child) not in freed and self._goes(child, left, parts)}
            freed.update(going)
            level = gc.get_referents(*going.values())
        return freed

    def _goes(self, child: object, left: Counter[int], parts: Collection[str]) -> bool:
        if id(child) in self.references:
            return left[id(child)] <= 0 and id(child) not in self.unseen
        is_container = any(type(child) is cls for cls in (tuple, list, dict, set))
        return is_container or class_name(type(child)) in parts
