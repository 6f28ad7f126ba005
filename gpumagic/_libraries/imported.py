"""Finds the array libraries that the user has imported."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from gpumagic._core.errors import warn_on_fault
from gpumagic._core.introspection import class_name, globals_of
from gpumagic._libraries.fallbacks import UnreadableLibrary, with_fallbacks
from gpumagic._libraries.protocol import Libraries, Library

# The module whose presence shows that a library is in use, and the name of its adapter in this package.
ADAPTERS = {
    "cupy": "cupy",
    "torch": "torch",
    "jax": "jax",
    "numba.cuda": "numba",
    "rmm": "rmm",
    "tensorflow": "tensorflow",
}


def adapter_class(module: str) -> Any:
    """Gives the class of the adapter for one of `ADAPTERS`. That does not import the library."""
    return import_module(f"{__package__}.{ADAPTERS[module]}").Adapter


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
        loader = spec.loader if spec else None
        if isinstance(loader, SourceFileLoader):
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
        self._adapters: dict[str, Library] = {}

    def __call__(self) -> list[Library]:
        for name in ADAPTERS:
            if name not in self._adapters and _is_ready(sys.modules.get(name)):
                self._adopt(name)
        return [self._adapters[name] for name in ADAPTERS if name in self._adapters]

    def _adopt(self, name: str) -> Library:
        cls = adapter_class(name)
        adapter: Library = UnreadableLibrary(cls)
        with warn_on_fault(f"read this version of {name}"):
            adapter = with_fallbacks(cls(sys.modules[name]))
        return self._adapters.setdefault(name, adapter)

    @contextmanager
    def on_import(self, callback: Callable[[Library], None]) -> Iterator[None]:
        def imported(name: str) -> None:
            with warn_on_fault(f"watch {name}"):
                callback(self._adopt(name))

        listener = _ImportListener(imported)
        sys.meta_path.insert(0, listener)
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not listener]
