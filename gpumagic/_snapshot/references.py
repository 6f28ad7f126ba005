"""What reference counts prove about the holders of some objects, which spares a walk of the whole heap."""

import ast
import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from itertools import chain
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from gpumagic._heap.objects import held_from_outside, listed_instances, referrers_of, tracked_instances
from gpumagic._heap.roots import Root, Roots
from gpumagic._libraries.protocol import Library
from gpumagic._process.runtime import Runtime
from gpumagic._process.threads import readable_libraries
from gpumagic._records.kinds import Kind, Role
from gpumagic._snapshot.allocations import AllocationId, id_of
from gpumagic._snapshot.walk import Reach, Walker, inspect

_SHARE_OF_A_SECOND_WALK = 0.25


class Unshared(NamedTuple):
    """The memory that is proven to go with some roots. It keeps none of the user's objects."""

    ids: Set[AllocationId] = frozenset()
    # For those that are in a cycle which the collector cannot see, what breaks it.
    cycles: Sequence[tuple[AllocationId, Callable[[], None]]] = ()


def held_by_others(
    libraries: Sequence[Library], objects: list[Any], holders: Sequence[object] = (), known: Iterable[int] = ()
) -> list[Any]:
    """Lists the objects that Python or compiled code refers to from outside the others and `holders`."""
    native = Counter(known)
    for library in libraries:
        native.update(dict(library.references.native_counts(objects)))
    return held_from_outside(objects, holders, native)


def in_native_cycles(libraries: Sequence[Library], objects: list[Any]) -> list[Any]:
    """Lists the objects that the collector cannot free even if nothing else refers to them."""
    tied = {key for library in libraries for key, _ in library.references.native_cycles(objects)}
    return [value for value in objects if id(value) in tied] if tied else []


def garbage_of_errors(libraries: Sequence[Library], new_walker: Callable[..., Walker]) -> list[Any]:
    """Lists what tracebacks lead to, and nothing alive refers to."""
    objects, _ = _reached(new_walker(walls=_parsed_source_types()), _around_tracebacks())
    anchors = held_by_others(libraries, objects) + in_native_cycles(libraries, objects)
    # A way that leaves the objects can only come back at an anchor. So the second walk stays among them, and must be
    # able to pass them all.
    walker = new_walker(share=_SHARE_OF_A_SECOND_WALK)
    walker.close(set(map(id, gc.get_referents(*objects))).difference(map(id, objects)))
    alive = walker.walk(anchors).seen
    if walker.ran_out:
        return []
    return [value for value in objects if id(value) not in alive]


def _parsed_source_types() -> tuple[type, ...]:
    """Gives the classes in which IPython keeps each file of a printed traceback. They would be most of a walk."""
    source = getattr(sys.modules.get("executing"), "Source", None)
    return (ast.AST, source) if isinstance(source, type) else (ast.AST,)


def _around_tracebacks() -> list[Any]:
    """Lists the tracebacks, with all that refers to their frames, as the garbage from printing them does."""
    tracebacks = listed_instances([TracebackType])
    # Each frame once, since the search compares every reference in the heap with each.
    frames = list(dict.fromkeys(traceback.tb_frame for traceback in tracebacks))
    # A search's own lists would lead to all that it has found.
    others = referrers_of(frames, but=list)
    return [*tracebacks, *others]


def with_dicts(objects: Iterable[object]) -> list[Any]:
    """Lists the objects and their dicts. Python moves attributes into a dict when they are first read by name."""
    found = {id(value): value for value in objects}
    found.update({id(child): child for child in gc.get_referents(*found.values()) if type(child) is dict})
    return list(found.values())


def _frames_of(errors: Iterable[object]) -> Iterator[FrameType]:
    pending = list(errors)
    seen = set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is FrameType:
            yield value
        elif issubclass(type(value), BaseException | TracebackType):
            pending += gc.get_referents(value)


def ids_of_last_error(roots: Iterable[Root]) -> set[int]:
    """Gives the ids of the last error and its frames.

    Others' references to these keep nothing: they are the sys module's, and garbage from printing the frames.
    """
    errors: list[object] = []
    for root in roots:
        if root.kind == Kind.TRACEBACK:
            errors += root.values
    return {*map(id, errors), *map(id, _frames_of(errors))}


def unshared_memory(runtime: Runtime, roots: Roots, goes: Callable[[Root], bool], listed: list[Any]) -> Unshared:
    """Finds the memory that is proven to go with the roots that `goes` picks.

    `listed` has every array in the heap. Call this before any other walk, whose references would count as holders.
    """
    libraries, threads = readable_libraries(runtime)
    if threads:
        return Unshared()
    going = list(filter(goes, roots.entries))
    staying = {id(root.values[0]) for root in roots.entries if not goes(root)}
    limit = runtime.settings.walk_limit
    barriers = [*roots.bookkeeping, *roots.hosts]
    walker = Walker(
        libraries, Reach.USER_CODE, limit, barriers, skips_host_data=True, users_modules=roots.users_modules
    )
    walker.close(staying)
    objects, has_graphs = _reached(walker, [value for root in going for value in root.values])
    if not objects:
        return Unshared()
    inside = set(map(id, objects))
    errors = ids_of_last_error(going)
    holders = [*bookkeeping_of(roots), *(root.values for root in going), listed]
    kept = [value for value in held_by_others(libraries, objects, holders) if id(value) not in errors]
    if has_graphs:
        # No count shows that another array's autograd graph shares nodes with these.
        kept += (array for array in listed if id(array) not in inside and walker.library_of(array))
    walker = Walker(libraries, Reach.USER_CODE, limit, barriers, users_modules=roots.users_modules)
    # What a variable refers to has been counted, unless it is an array, which may have a graph.
    walker.close(id(root.values[0]) for root in roots.entries if not (goes(root) or walker.library_of(root.values[0])))
    alive = walker.walk(kept).seen
    if walker.ran_out:
        return Unshared()
    return _sole(libraries, [value for value in objects if id(value) not in alive])


def bookkeeping_of(roots: Roots) -> list[Any]:
    """Lists the containers that refer to the roots."""
    namespaces = [container for container in roots.bookkeeping if issubclass(type(container), dict)]
    others = (container for container in roots.bookkeeping if not issubclass(type(container), dict))
    return [*namespaces, *with_dicts(others)]


def _reached(walker: Walker, values: Collection[object]) -> tuple[list[Any], bool]:
    """Lists all that the values reach, or nothing if no array is among that, and says whether an autograd graph is."""
    walked = walker.walk(list(values))
    has_graphs = any(link.role == Role.AUTOGRAD_GRAPH for link in walked.links.values())
    objects = list(chain.from_iterable(walked.levels)) if walked.spans else []
    return objects, has_graphs


def _sole(libraries: Sequence[Library], going: list[Any]) -> Unshared:
    """Finds the memory that no array uses but these."""
    ids: set[AllocationId] = set()
    cycles = []
    for library in libraries:
        arrays = tracked_instances(library.array_types, going)
        users = defaultdict(list)
        for span in inspect(library, arrays, thorough=False).spans:
            users[id_of(span.address)].append(span.array)
        references = library.references
        are_all = references.are_all_users(list(chain.from_iterable(users.values())))
        sole = {key: sharers for key, sharers in users.items() if are_all or references.are_all_users(sharers)}
        ids.update(sole)
        allocations = {id(array): key for key, sharers in sole.items() for array in sharers}
        cycles += [(allocations[key], cut) for key, cut in references.native_cycles(arrays) if key in allocations]
    return Unshared(ids, cycles)
