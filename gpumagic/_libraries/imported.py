"""Finds the array libraries that the user has imported, and goes on with a version that lacks a name."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from gpumagic._errors import warn_on_fault
from gpumagic._introspection import class_name, globals_of
from gpumagic._libraries.protocol import Libraries, Library, Pool, Watch

# The module whose presence shows that a library is in use, and the name of its adapter in this package.
ADAPTERS = {
    "cupy": "cupy",
    "torch": "torch",
    "jax": "jax",
    "numba.cuda": "numba",
    "rmm": "rmm",
    "tensorflow": "tensorflow",
}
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
    "trace": None,
    "watch": None,
    "why_uncounted": "",
}


def _is_ready(module: object) -> bool:
    # A mock or a lazy loader's placeholder has no file yet, and asking one for it would import it.
    if not issubclass(type(module), ModuleType) or class_name(type(module)) == "_LazyModule":
        return False
    names = globals_of(module)
    return bool(names.get("__file__")) and not getattr(names.get("__spec__"), "_initializing", False)


class _ImportListener:
    """A finder that finds nothing itself, and calls back when one of some modules has been run."""

    def __init__(self, imported: Callable[[str], None]) -> None:
        self._imported = imported

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ADAPTERS or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and isinstance(loader := spec.loader, SourceFileLoader):
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                run(module)
                if self in sys.meta_path:
                    self._imported(name)

            vars(loader)["exec_module"] = exec_module
        return spec


class ImportedLibraries(Libraries):
    """The adapters of the libraries that the user has imported."""

    def __init__(self) -> None:
        self._adapters: dict[str, Library | None] = {}

    def __call__(self) -> list[Library]:
        for name in ADAPTERS:
            if name not in self._adapters and _is_ready(sys.modules.get(name)):
                self._adopt(name)
        return [adapter for name in ADAPTERS if (adapter := self._adapters.get(name))]

    def _adopt(self, name: str) -> Library | None:
        adapter = None
        with warn_on_fault(f"read this version of {name}"):
            adapter = with_fallbacks(import_module(f"{__package__}.{ADAPTERS[name]}").Adapter(sys.modules[name]))
        return self._adapters.setdefault(name, adapter)

    @contextmanager
    def on_import(self, callback: Callable[[Library], None]) -> Iterator[None]:
        def imported(name: str) -> None:
            if adapter := self._adopt(name):
                with warn_on_fault(f"watch {name}"):
                    callback(adapter)

        listener = _ImportListener(imported)
        sys.meta_path.insert(0, listener)
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not listener]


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
            return _GuardedWatch(started, guarded("watch", started.stop, None))
        return None

    vars(library).update(pools=pools, watch=watch)
    vars(library).update({name: guarded(name, getattr(library, name), none) for name, none in _NO_ANSWERS.items()})
    return library


class _GuardedWatch:
    def __init__(self, watch: Watch, stop: Callable[..., Any]) -> None:
        self.stop, self.switch_events, self.control_events = stop, watch.switch_events, watch.control_events
