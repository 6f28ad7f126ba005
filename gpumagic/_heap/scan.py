"""One look at the whole heap, for the instances of some classes and the references to them."""

import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

from gpumagic._heap.objects import all_objects, references_from, running_locals, tracked_instances, untracked_locals
from gpumagic._introspection import mro_of


def _ids_of_locals() -> Iterator[int]:
    """The collector does not see a running function's variables, apart from those in cells."""
    for frame, _, variables in running_locals():
        cells = {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
        yield from (id(value) for name, value in variables.items() if name not in cells)


def _search(classes: Sequence[type]) -> tuple[dict[int, Any], Counter[int]]:
    objects = all_objects()
    found = tracked_instances(classes, [*objects, *untracked_locals()])
    references = [one for level in references_from(objects) for one in level.instances(classes)]
    return {id(one): one for one in (*found, *references)}, Counter(map(id, references))


class Scan:
    """The instances of some classes, and the references to them.

    It keeps what it found alive, so it must go before anything is freed. Make it with the collector paused.
    """

    def __init__(self, classes: Sequence[type]) -> None:
        objects, self.references = _search(classes)
        self.references.update(filter(objects.__contains__, _ids_of_locals()))
        # The new list stands for an object that nothing else refers to.
        objects[0] = []
        *counts, unreferenced = map(sys.getrefcount, objects.values())
        del objects[0]
        # By id, how many references each has that Python cannot see, such as a DLPack capsule's.
        self.unseen = {
            key: more
            for key, count in zip(objects, counts, strict=True)
            if (more := count - unreferenced - self.references[key]) > 0
        }
        self._by_class: dict[type, list[Any]] = defaultdict(list)
        for one in objects.values():
            self._by_class[type(one)].append(one)

    def find(self, classes: Sequence[type]) -> list[Any]:
        # Not with issubclass, which would ask each class's metaclass.
        wanted = set(map(id, classes))
        groups = (group for cls, group in self._by_class.items() if not wanted.isdisjoint(map(id, mro_of(cls))))
        return list(chain.from_iterable(groups))

    def freed_with(self, caches: Sequence[Any], parts: Collection[str] = ()) -> set[int]:
        """The ids of what has no holder but these caches. `parts` names the classes that a cache is made of."""
        left, use_device = self.references.copy(), set(map(id, caches))
        level = gc.get_referents(*{id(cache): cache for cache in caches}.values())
        while level:
            left.subtract(filter(self.references.__contains__, map(id, level)))
            going = {id(one): one for one in level if id(one) not in use_device and self._goes(one, left, parts)}
            use_device.update(going)
            level = gc.get_referents(*going.values())
        return use_device

    def _goes(self, one: object, left: Counter[int], parts: Collection[str]) -> bool:
        if id(one) in self.references:
            return left[id(one)] <= 0 and id(one) not in self.unseen
        return type(one) in (tuple, list, dict, set) or type(one).__name__ in parts
