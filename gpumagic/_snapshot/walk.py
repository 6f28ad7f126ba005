"""The walk from roots to arrays.

It follows the references that the garbage collector sees, so it needs no list of known classes and runs
none of the user's code. It takes a whole level at a time, which keeps the loops in C.
"""

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, compress, islice, repeat
from operator import is_not, or_
from types import FunctionType, ModuleType
from typing import Any

from gpumagic._core.errors import UnknownVersion
from gpumagic._core.interrupts import allow_interrupt
from gpumagic._core.introspection import can_be_tracked, class_key, mro_of, package_of
from gpumagic._heap.objects import numpys_array_type
from gpumagic._libraries.protocol import Library
from gpumagic._libraries.readings import Findings, Link, Pool, Span
from gpumagic._records.kinds import Role


class Reach(Enum):
    DATA = auto()  # containers and attributes
    USER_CODE = auto()  # also NumPy's object arrays, closures, the user's classes and autograd graphs
    MODULES = auto()  # for a walk from every module: their data, but only the user's functions and classes
    EVERYTHING = auto()  # also the other functions and classes, which are most of the heap


_SKIP, _PLAIN, _CONTAINER, _SUBCLASS, _FUNCTION, _CLASS, _NUMPY, _FIRST_LIBRARY = range(8)
_MASKS = [bytes(code == wanted for code in range(256)) for wanted in range(32)]
_BASES: tuple[Any, ...] = (dict, list, tuple, set, frozenset, deque)
_CONTAINER_KEYS = set(map(class_key, (*_BASES, OrderedDict, defaultdict)))

_LARGE = 5_000  # a container this long is sampled before it is walked
_SAMPLE = 8
_BATCH = 500  # one odd array, such as a sparse tensor, puts its whole batch on the adapter's slow path
_COST_PER_ARRAY = 3  # in its container, when it is visited, and for its key or its gradient
_MOST_COST_WITHOUT_ARRAYS = 30_000  # how much a quick walk may spend on one root before it has found an array
_LEVEL_COST = 100  # a level takes about as long as this many objects
_MOST_EMPTY_LEVELS = 100  # how much deeper a quick walk goes after the last array that it found


@dataclass
class WalkResult:
    """What one walk reached."""

    levels: list[list[Any]] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)
    spans: list[Span] = field(default_factory=list)
    links: dict[int, Link] = field(default_factory=dict)  # by the id of the child
    stopped_at: set[int] = field(default_factory=set)  # other variables' values, where the walk stopped
    cost: int = 0
    allowance: int = 0
    exempt: int = 0  # the part of the cost that went on containers of arrays, which the limit does not count
    is_promising: bool = False  # a sample has shown arrays ahead


def _base_of(container: object) -> Any:
    return next(base for base in _BASES if issubclass(type(container), base))


def _sample_of(container: Any) -> list[Any]:
    base = _base_of(container)
    # The iterator is made within the one call that uses it, so no other thread can change the container between.
    items = chain.from_iterable(map(dict.values if base is dict else base.__iter__, [container]))
    sample = list(islice(items, _SAMPLE))
    if base is list:
        sample += list.__getitem__(container, slice(-_SAMPLE, None))
    return sample


def inspect(library: Library, arrays: Sequence[Any], *, thorough: bool, strict: bool = False) -> Findings:
    """Finds the memory behind arrays. Those that cannot be read are left out, and their memory stays unnamed.

    Where a decision rests on knowing them all, `strict` raises `UnknownVersion` instead.
    """
    parts: Iterable[Sequence[Any]]
    # A thorough look follows the graphs that arrays share, which each batch would go through again.
    if len(arrays) > _BATCH and not thorough:
        parts = (arrays[start : start + _BATCH] for start in range(0, len(arrays), _BATCH))
    else:
        try:
            return library.inspect(arrays, thorough)
        except Exception as error:
            if strict and len(arrays) <= 1:
                cause = f"{type(error).__name__}: {error}"
                raise UnknownVersion(f"Not all of {library.name}'s arrays can be read ({cause})") from None
            # An array that cannot be read, such as one whose constructor failed, must not hide the others.
            parts = (arrays[::2], arrays[1::2]) if len(arrays) > 1 else ()
    whole = Findings([], [])
    for part in parts:
        spans, links = inspect(library, part, thorough=thorough, strict=strict)
        whole.spans.extend(spans)
        whole.links.extend(links)
    return whole


class Walker:
    """Walks roots one after another, within one limit for them all."""

    def __init__(
        self,
        libraries: Sequence[Library],
        reach: Reach,
        limit: int,
        barriers: Iterable[object] = (),
        stopped_at: Iterable[object] = (),
        *,
        skips_host_data: bool = False,
        users_modules: Collection[str] = ("__main__",),
    ) -> None:
        """Makes a walker. With `skips_host_data`, it passes over large containers in which a sample shows no array."""
        self._libraries = libraries
        self._reach = reach
        self._budget = limit
        self._users_modules = users_modules
        self._skims = skips_host_data
        self._ndarray = numpys_array_type()
        # By key, since hashing a class would call its metaclass.
        self._codes: dict[int, int] = {}
        self._array_codes = {
            class_key(cls): code
            for code, library in enumerate(libraries, _FIRST_LIBRARY)
            for cls in library.array_types
        }
        self._classes: list[type] = []
        # Grows by each walk that held nothing, so that shared host data is walked once.
        self._closed = set(map(id, barriers))
        self._other_variables = {id(value) for value in stopped_at if _SKIP < self._code_of(value) < _FIRST_LIBRARY}
        self._least_allowance = limit // 100
        self.ran_out = self.passed_over = False

    def library_of(self, value: object) -> Library | None:
        code = self._code_of(value)
        return self._libraries[code - _FIRST_LIBRARY] if code >= _FIRST_LIBRARY else None

    def close(self, ids: Iterable[int]) -> None:
        self._closed.update(ids)

    def is_opaque(self, value: object) -> bool:
        return self._code_of(value) == _SKIP or id(value) in self._closed

    def _code_of(self, value: object) -> int:
        return self._code_of_class(type(value))

    def _code_of_class(self, cls: type) -> int:
        key = class_key(cls)
        if key not in self._codes:
            self._codes[key] = self._classify(cls)
            self._classes.append(cls)
        return self._codes[key]

    def _classify(self, cls: type) -> int:
        # Not with issubclass, since a library's metaclass may look at the class's attributes.
        array_codes = map(self._array_codes.get, map(class_key, mro_of(cls)))
        code = next(filter(None, array_codes), None)
        if code:
            return code
        if issubclass(cls, _BASES):
            return _CONTAINER if class_key(cls) in _CONTAINER_KEYS else _SUBCLASS
        for base, code in ((FunctionType, _FUNCTION), (type, _CLASS), (self._ndarray, _NUMPY)):
            if issubclass(cls, base):
                return _SKIP if self._reach is Reach.DATA else code
        return _PLAIN if can_be_tracked(cls) and not issubclass(cls, ModuleType) else _SKIP

    def _group(self, objects: list[Any]) -> dict[int, list[Any]]:
        classes = list(map(type, objects))
        # The usual large level is a list of arrays, which one comparison each shows to be of one class.
        if len(objects) > _LARGE and not any(map(is_not, classes, repeat(classes[0]))):
            code = self._code_of_class(classes[0])
            return {} if code == _SKIP else {code: objects}
        keys = list(map(class_key, classes))
        try:
            codes = bytes(map(self._codes.__getitem__, keys))
        except KeyError:
            for cls in dict(zip(keys, classes, strict=True)).values():
                self._code_of_class(cls)
            codes = bytes(map(self._codes.__getitem__, keys))
        present = list(filter(codes.__contains__, range(_PLAIN, _FIRST_LIBRARY + len(self._libraries))))
        if len(present) == 1 and _SKIP not in codes:
            return {present[0]: objects}
        return {code: list(compress(objects, codes.translate(_MASKS[code]))) for code in present}

    def walk(self, values: Sequence[object], *, until: Collection[int] = (), probing: bool = False) -> WalkResult:
        """Walks from these values. With `until`, it stops early once the objects with those ids are seen."""
        walked = WalkResult()
        objects = list(values)
        wanted = set(until)
        # One huge root must leave something for the roots after it.
        walked.allowance = max(self._budget // 2, self._least_allowance)
        empty_levels = 0
        while objects:
            allow_interrupt()
            found = len(walked.spans)
            children, links = self._visit(objects, walked, probing)
            empty_levels = 0 if len(walked.spans) > found else empty_levels + 1
            for link in links:
                if id(link.child) not in walked.seen:
                    walked.links.setdefault(id(link.child), link)
            wanted -= walked.seen & wanted
            objects = [] if until and not wanted else children
            objects[:0] = [link.child for link in links]
            walked.cost += _LEVEL_COST + len(objects)
            is_empty = walked.cost > _MOST_COST_WITHOUT_ARRAYS and not (walked.spans or walked.is_promising)
            if self._skims and objects and (is_empty or empty_levels > _MOST_EMPTY_LEVELS):
                self.passed_over = True
                break
            if objects and walked.cost > walked.allowance:
                self.ran_out = True
                break
        self._budget -= max(0, walked.cost - walked.exempt - _LEVEL_COST)
        if not (probing or walked.spans or walked.stopped_at or objects):
            self._closed |= walked.seen
        return walked

    def _visit(self, objects: list[Any], walked: WalkResult, probing: bool) -> tuple[list[Any], list[Link]]:
        level: list[Any] = []
        children: list[Any] = []
        links: list[Link] = []
        for code, group in self._group(objects).items():
            candidates = list(filter(None, group)) if code == _CONTAINER else group
            members = self._unseen(candidates, walked)
            level += members
            if code >= _FIRST_LIBRARY:
                library = self._libraries[code - _FIRST_LIBRARY]
                links += self._inspect(library, members, walked)
                if library.naming.arrays_have_attributes:
                    children += self._children_of(members)
            elif code == _NUMPY:
                links += self._items_of_object_arrays(members, walked)
            else:
                children += self._referents(code, members, walked, probing)
        walked.levels.append(level)
        return children, links

    def _unseen(self, objects: list[Any], walked: WalkResult) -> list[Any]:
        ids = list(map(id, objects))
        fresh = set(ids)
        stops = (fresh & walked.seen) | (fresh & self._closed)
        if walked.levels:
            stopped_at = (fresh & self._other_variables) - walked.seen
            walked.stopped_at |= stopped_at
            stops |= stopped_at
        fresh -= stops
        if len(fresh) < len(objects):
            is_fresh = map(fresh.__contains__, ids)
            by_id = dict(compress(zip(ids, objects, strict=True), is_fresh))
            objects = list(by_id.values())
        smaller, walked.seen = sorted((fresh, walked.seen), key=len)
        walked.seen |= smaller
        return objects

    def _inspect(self, library: Library, arrays: list[Any], walked: WalkResult) -> list[Link]:
        spans, links = inspect(library, arrays, thorough=self._reach is not Reach.DATA)
        if not walked.links or walked.links.keys().isdisjoint(map(id, arrays)):
            walked.spans += spans
            return links
        for span in spans:
            link = walked.links.get(id(span.array))
            if link is None or not link.role:
                walked.spans.append(span)
            elif link.role != Role.BASE:
                walked.spans.append(Span(*span[:-1], link.role))
        return links

    def _referents(self, code: int, members: list[Any], walked: WalkResult, probing: bool) -> list[Any]:
        if code in (_CONTAINER, _SUBCLASS):
            if code == _CONTAINER:
                sizes = list(map(len, members))
            else:
                sizes = [_base_of(member).__len__(member) for member in members]
            if sum(sizes) > _LARGE:
                members = self._worth_walking(members, sizes, walked, probing)
        elif self._reach is not Reach.EVERYTHING and code == _CLASS:
            members = [cls for cls in members if package_of(cls) in self._users_modules]
        elif self._reach is Reach.MODULES and code == _FUNCTION:
            members = [function for function in members if self._is_users(function.__module__)]
        elif self._reach is Reach.USER_CODE and code == _FUNCTION:
            self._closed.update(
                id(names) for function in members for names in (function.__globals__, function.__builtins__)
            )
        return self._children_of(members)

    def _is_users(self, module: object) -> bool:
        return type(module) is str and module in self._users_modules

    def _children_of(self, parents: list[Any]) -> list[Any]:
        # What the collector does not track can hold no tracked array, but it can hold a NumPy array of them.
        children = gc.get_referents(*parents)
        # A list gives its items last first, and the first are the ones to name.
        if len(children) > _LARGE and len(parents) == 1 and issubclass(type(parents[0]), list | tuple):
            children.reverse()
        if self._reach in (Reach.DATA, Reach.MODULES):
            return list(filter(gc.is_tracked, children))
        # Strings are half of what is left, and this is the cheapest way to be rid of them.
        is_not_string = map(is_not, map(type, children), repeat(str))
        return list(compress(children, is_not_string))

    def _worth_walking(self, members: list[Any], sizes: list[int], walked: WalkResult, probing: bool) -> list[Any]:
        # Many containers of middling length are as slow as one large one.
        is_bulk = self._skims and not walked.spans and sum(sizes) > _MOST_COST_WITHOUT_ARRAYS and max(sizes) <= _LARGE
        if is_bulk and (probing or not self.walk([members[0], members[-1]], probing=True).spans):
            self.passed_over = True
            return []
        chosen = []
        room = walked.allowance - walked.cost
        for member, size in zip(members, sizes, strict=True):
            if size > _LARGE and not probing and self._is_all_arrays(member):
                exempt = size * _COST_PER_ARRAY
                walked.exempt += exempt
                walked.allowance += exempt
                walked.is_promising = True
                room += exempt
            elif size > _LARGE and self._skims:
                if probing or not self._sample_has_arrays(member):
                    self.passed_over = True
                    continue
                walked.is_promising = True
            if size > room:
                self.ran_out = True
                continue
            room -= size
            chosen.append(member)
        # Numbers and strings cost time too, though they never reach the next level.
        walked.cost = walked.allowance - room
        return chosen

    def _sample_has_arrays(self, container: Any) -> bool:
        probe = self.walk(_sample_of(container), probing=True)
        return bool(probe.spans or probe.stopped_at)

    def _is_all_arrays(self, container: Any) -> bool:
        return all(map(self.library_of, _sample_of(container)))

    def _items_of_object_arrays(self, arrays: list[Any], walked: WalkResult) -> Iterable[Link]:
        """Gives links to what NumPy's arrays of objects hold, which NumPy does not tell the collector."""
        ndarray = self._ndarray
        links = []
        for array in arrays:
            if not ndarray.dtype.__get__(array).hasobject:
                continue
            size = ndarray.size.__get__(array)
            if size > _LARGE and self._skims:
                self.passed_over = True
                continue
            if size > walked.allowance - walked.cost:
                self.ran_out = True
                continue
            walked.cost += size
            # As a plain array, since a copy of a subclass would call its `__array_finalize__`.
            items = ndarray.view(array, ndarray).ravel().tolist()
            is_array = map(self._array_codes.__contains__, map(class_key, map(type, items)))
            held = compress(enumerate(items), map(or_, map(gc.is_tracked, items), is_array))
            links.append([Link(array, f".flat[{index}]", item) for index, item in held])
        return chain.from_iterable(links)


class TypeMatcher(Library):
    """A library with no memory, which lets a walk find other objects than arrays.

    Its spans are the `wanted` objects, and a walk enters neither those nor `walls`.
    """

    name = "gpumagic"
    packages = ()

    def __init__(self, wanted: tuple[type, ...] = (), walls: tuple[type, ...] = ()) -> None:
        self._wanted = wanted
        self.array_types = (*wanted, *walls)

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        spans = [Span(value, 0, id(value), 0, 0) for value in arrays if issubclass(type(value), self._wanted)]
        return Findings(spans, [])

    def describe(self, array: Any) -> str:
        return ""

    def pools(self, ordinal: int) -> Sequence[Pool]:
        return ()
