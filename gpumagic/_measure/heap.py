"""Looks at the whole Python heap. All of this is too slow for an ordinary cell."""

import gc
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress, filterfalse
from operator import is_not
from traceback import clear_frames
from types import FrameType, ModuleType
from typing import Any

from gpumagic._interrupts import interrupts_held
from gpumagic._introspection import can_be_tracked, globals_of
from gpumagic._measure.roots import Root, frame_locals

MODULE, THREAD = "module", "thread"
_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """A walk makes enough objects to start a collection, which would change what it is looking at."""
    with interrupts_held():
        if was_enabled := gc.isenabled():
            _pauses.add(pause := object())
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
    """If another thread forked, the pause never ends in the child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collector)


def all_objects() -> list[Any]:
    """Without asyncio's C module. Before Python 3.12.5, asking for its referents corrupts the process."""
    return list(filter(partial(is_not, sys.modules.get("_asyncio")), gc.get_objects()))


def _with_subclasses(classes: Iterable[type]) -> Iterator[type]:
    for cls in classes:
        yield cls
        yield from _with_subclasses(type.__subclasses__(cls))


def tracked_instances(classes: Sequence[type], objects: list[Any]) -> list[Any]:
    wanted = set(map(id, _with_subclasses(classes)))
    return list(compress(objects, map(wanted.__contains__, map(id, map(type, objects)))))


def all_instances(classes: Sequence[type]) -> list[Any]:
    """Also finds instances that the collector does not track, through whatever refers to them."""
    level = all_objects() if classes else []
    found = tracked_instances(classes, level)
    if not all(map(can_be_tracked, classes)):
        while level := list(filterfalse(gc.is_tracked, gc.get_referents(*level))):
            found += tracked_instances(classes, level)
    return found


def program_roots(bookkeeping: Sequence[object]) -> list[Root]:
    """All that keeps objects alive beside the user's names: modules, and the frames that are running."""
    roots = [
        Root(f"{name}.__dict__", (globals_of(module),), MODULE)
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
    ]
    threads, skipped = (
        {thread.ident: thread.name for thread in threading.enumerate()},
        set(map(id, bookkeeping)),
    )
    # Holding this very frame would make a cycle, and keep our callers' variables alive until a collection.
    tops = sys._current_frames() | {threading.get_ident(): sys._getframe(1)}
    for ident, top in tops.items():
        roots += _locals_of(top, threads.get(ident, str(ident)), skipped)
    return roots


def _locals_of(frame: FrameType | None, thread: str, skipped: set[int]) -> Iterator[Root]:
    while frame is not None:
        if id(frame) not in skipped and not str(frame.f_globals.get("__name__")).startswith("gpumagic."):
            detail = f"local variable of {frame.f_code.co_name}, running in {thread}"
            yield from (Root(name, (value,), THREAD, detail) for name, value in frame_locals(frame).items())
        frame = frame.f_back


def held_from_outside(objects: list[Any], holders: Sequence[object] = (), known: Mapping[int, int] = {}) -> list[Any]:
    """The objects with more references than they get from each other and `holders`, and than are `known` by id."""
    inside = Counter(map(id, gc.get_referents(*objects, *holders)))
    inside.update(known)
    # The new list stands for an object that nothing else refers to.
    objects.append([])
    *counts, unreferenced = map(sys.getrefcount, objects)
    objects.pop()
    return [item for item, count in zip(objects, counts, strict=True) if count - unreferenced > inside[id(item)]]
