"""Lets gpumagic go on with a version of a library that lacks a name which its adapter uses."""

from collections.abc import Callable
from typing import Any

from gpumagic._errors import warn_on_fault
from gpumagic._libraries.protocol import Library, Pool, Watch

_SIGNS_OF_ANOTHER_VERSION = (AttributeError, ImportError, KeyError, TypeError)
# What each question gets in place of an answer. Those that make a reset safe have no such thing, and raise.
_NO_ANSWERS: dict[str, object] = {
    "are_all_users": False,
    "caches": (),
    "describe": "array",
    "holder_role": None,
    "native_references": (),
    "pinned_bytes": None,
    "pools": (),
    "shortage": None,
    "watch": None,
    "why_uncounted": "",
}


def with_fallbacks(library: Library) -> Library:
    """The same adapter. All that it fails to read costs one warning, and is noted in its `unreadable`."""

    def guarded(name: str, read: Callable[..., Any], no_answer: object) -> Callable[..., Any]:
        def attempt(*arguments: object) -> Any:
            try:
                return read(*arguments)
            except _SIGNS_OF_ANOTHER_VERSION:
                is_first, library.unreadable = not library.unreadable, library.unreadable | {name}
                if is_first:
                    with warn_on_fault(f"read all of this version of {library.name}"):
                        raise
                return no_answer

        return attempt

    read_pools, start_watch = library.pools, library.watch

    def pools(*arguments: Any) -> list[Pool]:
        found = list(read_pools(*arguments))
        for pool in found:
            pool.layout = pool.layout and guarded("layout", pool.layout, None)
        return found

    def watch(*arguments: Any) -> Watch | None:
        if started := start_watch(*arguments):
            return _Watch(guarded("watch", started.stop, None))
        return None

    vars(library).update(pools=pools, watch=watch)
    vars(library).update({name: guarded(name, getattr(library, name), none) for name, none in _NO_ANSWERS.items()})
    return library


class _Watch:
    def __init__(self, stop: Callable[..., Any]) -> None:
        self.stop = stop
