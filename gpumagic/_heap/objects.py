"""Looks at the whole Python heap. All of this is too slow for an ordinary cell."""

import ctypes
import gc
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress, count, filterfalse, repeat, starmap
from operator import call, is_, is_not, not_
from traceback import clear_frames
from types import CodeType, FrameType, ModuleType, NoneType
from typing import Any, NamedTuple, cast

from gpumagic._core.interrupts import interrupts_held
from gpumagic._core.introspection import all_subclasses, can_be_tracked, class_key, globals_of, is_heap_type
from gpumagic._heap.roots import Root, frame_locals
from gpumagic._records.kinds import Kind
from gpumagic._wording import row_details

_LARGE_LEVELS = 3
_PLAIN_VALUES = {str, bytes, int, bool, float, NoneType, CodeType}
_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, and holds interrupts, for the length of a block.

    A walk makes enough objects to start a collection, which would change what it is looking at.
    """
    with interrupts_held():
        was_enabled = gc.isenabled()
        if was_enabled:
            pause = object()
            _pauses.add(pause)
            gc.disable()
        try:
            yield
        except KeyboardInterrupt as error:
            # The shell keeps the traceback, and with it all that the walk had reached.
            clear_frames(error.__traceback__)
            raise
        finally:
            if was_enabled:
                gc.enable()
                _pauses.discard(pause)


def _resume_collector() -> None:
    """Ends the pause in a forked child. If another thread forked, it would never end there."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collector)


def _selected(source: Callable[[], list[Any]], wanted: Callable[[Iterator[type]], Iterator[bool]]) -> list[Any]:
    """Lists those of the collector's objects whose class is wanted. Tuples must not be wanted.

    A reference to a tuple that another thread is still building makes that thread fail with a `SystemError`. So the
    whole list is made, filtered and emptied in one call that runs no Python, during which no other thread can run.
    `wanted` must not call `id`, which runs the audit hooks.
    """
    everything: list[Any] = []
    list_all = partial(everything.extend, chain.from_iterable(starmap(source, [()])))
    keep: Callable[[], list[Any]] = partial(list, compress(everything, wanted(map(type, everything))))
    steps: list[Callable[[], Any]] = [list_all, keep, everything.clear]
    with collector_paused():
        # Unpacked, since a list of the results would itself be listed, and so make a cycle.
        _, kept, _ = map(call, steps)
    return cast(list[Any], kept)


def listed_objects() -> list[Any]:
    """Gives what the collector lists, without the tuples."""
    return _selected(gc.get_objects, lambda classes: map(is_not, classes, repeat(tuple)))


def listed_instances(classes: Sequence[type]) -> list[Any]:
    """Gives the instances of these classes that the collector lists."""
    tracked = list(filter(can_be_tracked, all_subclasses(classes)))
    wanted = set(map(class_key, tracked))
    # Asking what refers to the classes takes half as long as listing everything.
    are_heap_types = all(map(is_heap_type, tracked))
    source = partial(gc.get_referrers, *tracked) if are_heap_types else gc.get_objects
    return _selected(source, lambda found: map(wanted.__contains__, map(class_key, found)))


def referrers_of(objects: Sequence[object], but: type) -> list[Any]:
    """Lists what refers to these objects, leaving out tuples and the instances of `but`."""
    unwanted = {class_key(tuple), class_key(but)}
    source = partial(gc.get_referrers, *objects)
    return _selected(source, lambda found: map(not_, map(unwanted.__contains__, map(class_key, found))))


def is_frozen(value: object, listed: list[Any]) -> bool:
    """Says whether `gc.freeze()` has hidden this object from the collector."""
    return not any(map(is_, listed, repeat(value)))


def all_objects() -> list[Any]:
    """Lists all that the collector tracks. Tuples and frozen objects are found through whatever refers to them."""
    objects = listed_objects()
    # Python has made this before any code can freeze the heap.
    has_frozen = is_frozen(os.environ, objects)
    # Before Python 3.12.5, asking for the referents of asyncio's C module corrupts the process.
    asyncio = sys.modules.get("_asyncio")
    objects = list(filter(partial(is_not, asyncio), objects))
    seen = {id(asyncio)}
    if has_frozen:
        seen.update(map(id, objects))
    level = [sys.modules, *_running_values(), *gc.get_referents(*objects)]
    while level:
        unlisted = level if has_frozen else compress(level, map(is_, map(type, level), repeat(tuple)))
        fresh = {id(child): child for child in filter(gc.is_tracked, unlisted) if id(child) not in seen}
        seen.update(fresh)
        objects += fresh.values()
        level = gc.get_referents(*fresh.values())
    return objects


def keep_for_good(value: object) -> None:
    """Keeps an object alive. Not even the interpreter's exit will finalise it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def tracked_instances(classes: Sequence[type], objects: Sequence[Any]) -> list[Any]:
    wanted = set(map(class_key, all_subclasses(classes)))
    return list(compress(objects, map(wanted.__contains__, map(class_key, map(type, objects)))))


def all_instances(classes: Sequence[type]) -> list[Any]:
    """Lists the instances of these classes. Any that the collector does not list is found by its referrers."""
    if not classes:
        return []
    if all(map(can_be_tracked, classes)):
        listed = listed_instances([*classes, type(os.environ)])
        if not is_frozen(os.environ, listed):
            return tracked_instances(classes, listed)
    objects = all_objects()
    found = tracked_instances(classes, [*objects, *untracked_locals()])
    for level in references_from(objects):
        found += tracked_instances(classes, level.untracked)
    return found


def untracked_locals() -> list[Any]:
    return list({id(value): value for value in filterfalse(gc.is_tracked, _running_values())}.values())


class Level(NamedTuple):
    """What some objects refer to, with an entry for each reference."""

    children: list[Any]
    untracked: list[Any]  # without strings, numbers and the like

    def instances(self, classes: Sequence[type]) -> list[Any]:
        return tracked_instances(classes, [*filter(gc.is_tracked, self.children), *self.untracked])


def _untracked_among(objects: list[Any]) -> list[Any]:
    # The collector tracks the instances of every class that is written in Python, so no metaclass of the user's runs.
    untracked = list(filterfalse(gc.is_tracked, objects))
    return list(compress(untracked, map(not_, map(_PLAIN_VALUES.__contains__, map(type, untracked)))))


def references_from(objects: list[Any]) -> Iterator[Level]:
    """Gives all that these objects refer to, then what the untracked among those refer to, and so on."""
    level = [*objects, *untracked_locals()]
    entered: set[int] = set()
    for depth in count():
        # Tuples that share their parts would double at each level. Checking is slow, and the first levels are large.
        if depth > _LARGE_LEVELS:
            level = list({id(parent): parent for parent in level}.values())
        if not level:
            return
        arrays = {id(array): array for array in object_arrays(level) if id(array) not in entered}
        entered.update(arrays)
        children = [*gc.get_referents(*level), *chain.from_iterable(map(items_of, arrays.values()))]
        level = _untracked_among(children)
        yield Level(children, level)


def numpys_array_type() -> Any:
    """Gives `numpy.ndarray` if the real NumPy has been imported, or else `()`, from which no class derives."""
    numpy = sys.modules.get("numpy")
    found = globals_of(numpy).get("ndarray") if issubclass(type(numpy), ModuleType) else None
    return found if type(found) is type else ()


def object_arrays(objects: list[Any]) -> list[Any]:
    """Lists the NumPy arrays of objects among these, whose references the collector cannot see."""
    ndarray = numpys_array_type()
    if not ndarray:
        return []
    return [array for array in tracked_instances([ndarray], objects) if ndarray.dtype.__get__(array).kind == "O"]


def items_of(object_array: Any) -> list[Any]:
    """Lists the items of a NumPy array of objects. For a view it lists only the base, which is what holds the items."""
    ndarray = numpys_array_type()
    base = ndarray.base.__get__(object_array)
    return list(ndarray.flat.__get__(object_array)) if base is None else [base]


def ids_in_object_arrays(objects: list[Any]) -> list[int]:
    """Lists an id for each reference from a NumPy array that these objects hold."""
    ndarray = numpys_array_type()
    if not ndarray:
        return []
    arrays = {id(found): found for level in references_from(objects) for found in level.instances([ndarray])}
    # As plain arrays, so that no subclass's code runs. A view has no references of its own.
    pending = [ndarray.view(found, ndarray) for found in arrays.values() if ndarray.base.__get__(found) is None]
    ids: list[int] = []
    while pending:
        array = pending.pop()
        if array.dtype.kind == "O":
            ids += map(id, array.flat)
        elif array.dtype.hasobject:
            pending += (array[field] for field in array.dtype.names or ())
    return ids


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Gives a frame and its callers. `traceback.walk_stack` also reads the line numbers, which is slow."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _other_stacks() -> dict[int, list[FrameType]]:
    # Holding this very frame would make a cycle, and keep our callers' variables alive until a collection.
    tops: dict[int, FrameType | None] = {**sys._current_frames(), threading.get_ident(): None}
    return {ident: list(frames_from(frame)) for ident, frame in tops.items() if frame}


def _callers() -> list[FrameType]:
    return list(filterfalse(_is_ours, frames_from(sys._getframe(1))))


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("gpumagic.")


def _running_values() -> list[Any]:
    return [value for _, _, variables in running_locals() for value in variables.values()]


def _thread_names() -> dict[int | None, str]:
    return {thread.ident: thread.name for thread in threading.enumerate()}


def other_stacks() -> list[tuple[int, str, list[FrameType]]]:
    """Lists every other thread's number, name and running frames, innermost first."""
    names = _thread_names()
    return [(ident, names.get(ident, str(ident)), frames) for ident, frames in _other_stacks().items()]


def running_locals() -> Iterator[tuple[FrameType, str, dict[str, Any]]]:
    """Gives each running frame that is not ours, with its thread's name and its variables.

    The collector cannot see those variables.
    """
    names = _thread_names()
    for ident, frames in {**_other_stacks(), threading.get_ident(): _callers()}.items():
        for frame in filterfalse(_is_ours, frames):
            yield frame, names.get(ident, str(ident)), frame_locals(frame)


def program_roots(bookkeeping: Sequence[object]) -> list[Root]:
    """Lists all that keeps objects alive beside the user's names: modules, and the frames that are running."""
    roots = [
        Root(f"{name}.__dict__", (globals_of(module),), Kind.MODULE)
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
    ]
    skipped = set(map(id, bookkeeping))
    for frame, thread, variables in running_locals():
        if id(frame) not in skipped:
            detail = row_details.running_local(function=frame.f_code.co_name, thread=thread)
            roots += [Root(name, (value,), Kind.THREAD, detail) for name, value in variables.items()]
    return roots


def held_from_outside(objects: list[Any], holders: Sequence[object] = (), known: Mapping[int, int] = {}) -> list[Any]:
    """Lists the objects with more references than they get from each other and `holders`, plus those `known` by id."""
    inside = Counter(map(id, gc.get_referents(*objects, *holders)))
    inside.update(known)
    # The new list stands for an object that nothing else refers to.
    objects.append([])
    *counts, unreferenced = map(sys.getrefcount, objects)
    objects.pop()
    return [item for item, total in zip(objects, counts, strict=True) if total - unreferenced > inside[id(item)]]
