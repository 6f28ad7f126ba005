"""Goes on with a version of a library that its adapter cannot read, and keeps what is unknown from looking empty."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpumagic._core.errors import warn_on_fault
from gpumagic._libraries.protocol import Caches, Library
from gpumagic._libraries.readings import Findings, Pool
from gpumagic._libraries.watching import Watch

_SIGNS_OF_ANOTHER_VERSION = (AttributeError, ImportError, KeyError, TypeError)
# What each question gets in place of an answer. Those that make a reset safe have no such thing, and raise.
_NO_ANSWERS: dict[str, object] = {
    "array_info": None,
    "describe": "array",
    "failed_allocation": None,
    "pools": (),
    "watch": None,
    "why_uncounted": "",
}
_NO_ANSWERS_BY_PART: dict[str, dict[str, object]] = {
    "allocator": {"compiled_function": "", "find_pools": None, "limit_bytes": None, "trace": None},
    "caches": {"on_device": (), "pinned_bytes": None},
    "naming": {"holder_role": None},
    "references": {"are_all_users": False, "native_counts": (), "native_cycles": ()},
}
_COUNTING = {"pools", "why_uncounted"}


class _UnknownCaches(Caches):
    def pinned_bytes(self) -> None:
        return None


class UnreadableLibrary(Library):
    """Stands for a library whose adapter could not be made. Nothing about its memory is known."""

    array_types = ()
    caches = _UnknownCaches()

    def __init__(self, adapter: type[Library]) -> None:
        self.name = adapter.name
        self.packages = adapter.packages
        self.pool_packages = adapter.pool_packages
        self.threads = adapter.threads

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        raise LookupError("this version is not built as expected")

    def describe(self, array: Any) -> str:
        return "array"

    def pools(self, ordinal: int) -> Sequence[Pool]:
        return ()

    def why_uncounted(self, cells: Sequence[str]) -> str:
        return _cannot_read_counters(self)


def _cannot_read_counters(library: Library) -> str:
    return f"gpumagic cannot read the counters of this version of {library.name}"


def with_fallbacks(library: Library, failures: set[str] | None = None) -> Library:
    """Guards an adapter's methods, and returns it. `failures` collects the names of those that have failed.

    The first failure costs one warning. Once its counters have failed, the library is uncounted for good.
    """
    failed = set() if failures is None else failures

    def guarded(name: str, read: Callable[..., Any], no_answer: object) -> Callable[..., Any]:
        def attempt(*arguments: object) -> Any:
            try:
                return read(*arguments)
            except _SIGNS_OF_ANOTHER_VERSION:
                is_first = not failed
                failed.add(name)
                if is_first:
                    with warn_on_fault(f"read all of this version of {library.name}"):
                        raise
                return no_answer

        return attempt

    def guarded_methods(owner: object, no_answers: dict[str, object]) -> dict[str, Callable[..., Any]]:
        # From the class, since a copy of an adapter starts with the guarded methods of the original.
        unbound = {name: getattr(type(owner), name) for name in no_answers}
        return {name: guarded(name, partial(method, owner), no_answers[name]) for name, method in unbound.items()}

    for part_name, no_answers in _NO_ANSWERS_BY_PART.items():
        # The class's parts are shared by all adapters, and cannot fail.
        part = vars(library).get(part_name)
        if part:
            vars(part).update(guarded_methods(part, no_answers))
    methods = guarded_methods(library, _NO_ANSWERS)

    def pools(ordinal: int) -> list[Pool]:
        found = list(methods["pools"](ordinal))
        for pool in found:
            if pool.layout:
                pool.layout = guarded("layout", pool.layout, None)
        return found

    def watch(*arguments: object) -> Watch | None:
        started = methods["watch"](*arguments)
        if not started:
            return None
        return _GuardedWatch(started, guarded("watch", started.stop, None))

    def why_uncounted(cells: Sequence[str]) -> str:
        reason: str = methods["why_uncounted"](cells)
        return _cannot_read_counters(library) if failed & _COUNTING else reason

    def beside_threads() -> Library:
        return with_fallbacks(type(library).beside_threads(library), failed)

    vars(library).update(methods, pools=pools, watch=watch, why_uncounted=why_uncounted, beside_threads=beside_threads)
    return library


class _GuardedWatch:
    def __init__(self, watch: Watch, stop: Callable[..., Any]) -> None:
        self.stop = stop
        self.keep_up = watch.keep_up
        self.switch_events = watch.switch_events
        self.control_events = watch.control_events
