"""Goes on with a version of a library that its adapter cannot read, and keeps what is unknown from looking empty."""

from collections.abc import Callable, Sequence
from typing import Any

from gpumagic._core.errors import warn_on_fault
from gpumagic._libraries.protocol import Findings, Library, Pool, Watch

_SIGNS_OF_ANOTHER_VERSION = (AttributeError, ImportError, KeyError, TypeError)
# What each question gets in place of an answer. Those that make a reset safe have no such thing, and raise.
_NO_ANSWERS: dict[str, object] = {
    "are_all_users": False,
    "caches": (),
    "describe": "array",
    "holder_role": None,
    "limit_bytes": None,
    "native_cycles": (),
    "native_references": (),
    "pinned_bytes": None,
    "pool_rules": None,
    "pools": (),
    "failed_allocation": None,
    "find_pools": None,
    "trace": None,
    "watch": None,
    "why_uncounted": "",
    "why_unsupported": "",
}
_COUNTING = {"pools", "why_uncounted"}


class UnreadableLibrary(Library):
    """Stands for a library whose adapter could not be made. Nothing about its memory is known."""

    array_types = ()

    def __init__(self, adapter: type[Library]) -> None:
        self.name = adapter.name
        self.packages = adapter.packages
        self.polls_the_gpu = adapter.polls_the_gpu

    def inspect(self, arrays: Sequence[Any], thorough: bool) -> Findings:
        raise LookupError("this version is not built as expected")

    def describe(self, array: Any) -> str:
        return "array"

    def pools(self, ordinal: int) -> Sequence[Pool]:
        return ()

    def pinned_bytes(self) -> None:
        return None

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

    def unguarded(name: str) -> Callable[..., Any]:
        # From the class, since a copy of an adapter starts with the guarded methods of the original.
        return lambda *arguments: getattr(type(library), name)(library, *arguments)

    methods = {name: guarded(name, unguarded(name), no_answer) for name, no_answer in _NO_ANSWERS.items()}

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
        return with_fallbacks(unguarded("beside_threads")(), failed)

    vars(library).update(methods, pools=pools, watch=watch, why_uncounted=why_uncounted, beside_threads=beside_threads)
    return library


class _GuardedWatch:
    def __init__(self, watch: Watch, stop: Callable[..., Any]) -> None:
        self.stop = stop
        self.keep_up = watch.keep_up
        self.switch_events = watch.switch_events
        self.control_events = watch.control_events
