"""Answers an editor's requests in a parked kernel: completion, help, expressions and the debugger's variables.

Any code of the user's objects might use the GPU, so these answers read only the dicts of objects and classes.
"""

import builtins
import html
import inspect
import keyword
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from glob import escape, iglob
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType, NoneType
from typing import Any

from IPython.core.completer import Completion

from gpumagic._core.introspection import attribute_dict, class_name, dict_of, globals_of, mro_of
from gpumagic._core.patching import replaced
from gpumagic._ipython.internals import debug_requests_answered_by
from gpumagic._process.runtime import Runtime

PARKED = "This kernel is parked, and runs nothing in the background. Run a cell to resume it."
_NOT_READ = "Values are not read while this kernel is parked, with its GPU memory in host RAM. Run a cell to resume it."
_DOTTED_NAME = re.compile(r"(?<![\w.)\]])((?:\w+\.)*)(%{0,2}\w*)\Z")
_IMPORTED_MODULE = re.compile(r"\s*(?:from\s+|import\s+(?:.*,\s*)?)((?:\w+\.)*)(\w*)")
_IMPORTED_NAME = re.compile(r"\s*from\s+([\w.]+)\s+import\s[\w\s,(]*?(\w*)")
_OPEN_KEY = re.compile(r"""(?<![\w.)\]])([\w.]+)\[['"]([^'"]*)\Z""")
_OPEN_STRING = re.compile(r"""(?:[^'"]|'[^']*'|"[^"]*")*+['"]([^'"]*)""")
_ROUTINES = (FunctionType, BuiltinFunctionType, MethodDescriptorType)
_PLAIN_DEFAULTS = (bool, int, float, str, NoneType)
_MOST_FILES = 1000
_UNKNOWN = object()


def _is_any(value: object, *classes: type) -> bool:
    """Says what `isinstance` would, without asking the value for its `__class__`."""
    return issubclass(type(value), classes)


def _lookup(shell: Any, dotted_name: str) -> object:
    """Gives what a dotted name stands for, or `_UNKNOWN` where only running code could tell."""
    first, *attributes = dotted_name.split(".")
    value = shell.user_ns.get(first, vars(builtins).get(first, _UNKNOWN))
    for attribute in attributes:
        if value is _UNKNOWN:
            break
        # What a module holds is never a property, whatever its class can do.
        if _is_any(value, ModuleType):
            value = globals_of(value).get(attribute, _UNKNOWN)
            continue
        value = inspect.getattr_static(value, attribute, _UNKNOWN)
        if _is_any(value, staticmethod, classmethod):
            value = object.__getattribute__(value, "__func__")
        is_computed = any("__get__" in dict_of(cls) for cls in mro_of(type(value)))
        if is_computed and not _is_any(value, *_ROUTINES):
            return _UNKNOWN
    return value


def _attribute_names(value: object) -> list[str]:
    if value is _UNKNOWN:
        return []
    classes = mro_of(value if _is_any(value, type) else type(value))
    tables = [attribute_dict(value) or {}, *map(dict_of, classes)]
    return [name for table in tables for name in list(table) if type(name) is str]


def _module_names(package: str) -> list[str]:
    """Lists the top-level modules, or those in a package that has been imported. It imports none."""
    if not package:
        return [*sys.builtin_module_names, *(module.name for module in pkgutil.iter_modules())]
    folders = inspect.getattr_static(sys.modules.get(package), "__path__", None)
    return [module.name for module in pkgutil.iter_modules(folders)] if type(folders) is list else []


def _candidates(shell: Any, line: str) -> tuple[str, list[str]]:
    """Gives the start of a name that the line ends with, and all names that can stand there."""
    typed = _IMPORTED_NAME.fullmatch(line)
    if typed:
        module, start = typed.groups()
        return start, [*_module_names(module), *_attribute_names(sys.modules.get(module, _UNKNOWN))]
    typed = _IMPORTED_MODULE.fullmatch(line)
    if typed:
        package, start = typed.groups()
        return start, _module_names(package.removesuffix("."))
    typed = _DOTTED_NAME.search(line)
    if not typed:
        return "", []
    owner, start = typed.groups()
    if owner:
        return start, _attribute_names(_lookup(shell, owner.removesuffix(".")))
    magics = shell.magics_manager.magics
    names = [*shell.user_ns, *vars(builtins), *keyword.kwlist]
    names += [f"%{magic}" for magic in magics["line"]]
    names += [f"%%{magic}" for magic in magics["cell"]]
    return start, names


def _matches(shell: Any, line: str) -> tuple[str, list[str]]:
    """Gives the end of the line that is being completed, and what can take its place."""
    key = _OPEN_KEY.search(line)
    table: Any = _lookup(shell, key[1]) if key else None
    if key and _is_any(table, dict):
        return key[2], sorted(name for name in list(dict.keys(table)) if type(name) is str and name.startswith(key[2]))
    string = _OPEN_STRING.fullmatch(line)
    if string and "{" not in string[1]:
        paths = iglob(f"{escape(string[1])}*")  # noqa: PTH207  # It keeps the path as it was typed.
        return string[1], sorted(islice(paths, _MOST_FILES))
    start, names = _candidates(shell, line)
    return start, sorted({name for name in names if name.startswith(start) and (start or not name.startswith("_"))})


def _signature(function: Any) -> str:
    """Spells a function's parameters. It leaves out annotations and any default whose text would take code to make."""
    if type(function) is FunctionType:
        # A copy has none of the attributes, such as `__signature__`, that `inspect` would look into.
        keyword_defaults = function.__kwdefaults__
        function = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
        function.__kwdefaults__ = keyword_defaults
    with suppress(ValueError):
        signature = inspect.signature(function)
        parameters = []
        for parameter in signature.parameters.values():
            is_plain = parameter.default is parameter.empty or type(parameter.default) in _PLAIN_DEFAULTS
            default = parameter.default if is_plain else ...
            parameters.append(parameter.replace(default=default, annotation=parameter.empty))
        return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    return "(...)"


def _help(shell: Any, name: str) -> str:
    value: Any = _lookup(shell, name)
    # Not with `find_magic`, which may load an extension.
    magics = shell.magics_manager.magics
    magic = {**magics["cell"], **magics["line"]}.get(name.lstrip("%"))
    if value is _UNKNOWN and _is_any(magic, FunctionType, MethodType):
        return f"{name}\n\n{inspect.getdoc(magic) or ''}"
    if value is _UNKNOWN:
        return _NOT_READ
    note = ""
    if _is_any(value, *_ROUTINES):
        heading = name + _signature(value)
        docstring = value.__doc__
    elif _is_any(value, ModuleType):
        heading = f"module {name}"
        docstring = globals_of(value).get("__doc__")
    elif _is_any(value, type):
        initialiser = inspect.getattr_static(value, "__init__")
        heading = name + (_signature(initialiser) if _is_any(initialiser, FunctionType) else "(...)")
        docstring = dict_of(value).get("__doc__")
    else:
        heading = f"{name}: {class_name(type(value))}"
        # NumPy's functions are objects that each have their own.
        docstring = (attribute_dict(value) or {}).get("__doc__", dict_of(type(value)).get("__doc__"))
        note = _NOT_READ
    text = inspect.cleandoc(docstring) if type(docstring) is str else ""
    return "\n\n".join(filter(None, [heading, note, text]))


class ParkedEditor:
    """The stand-ins for IPython's methods, which have no hook, and for the debugger's handlers."""

    def __init__(self, shell: Any, runtime: Runtime) -> None:
        self._shell = shell
        self._runtime = runtime

    @contextmanager
    def installed(self) -> Iterator[None]:
        completer = self._shell.Completer
        stand_ins = [
            (self._shell, "user_expressions", partial(self._evaluate, self._shell.user_expressions)),
            (self._shell, "object_inspect_mime", self._inspect),
            (completer, "completions", self._completions),
            (completer, "complete", self._complete),
        ]
        with ExitStack() as stack:
            for owner, name, stand_in in stand_ins:
                stack.enter_context(replaced(owner, name, partial(self._choose, getattr(owner, name), stand_in)))
            stack.enter_context(debug_requests_answered_by(self._shell, self._debug_answer))
            yield

    def _choose(self, method: Any, stand_in: Any, *arguments: Any, **keywords: Any) -> Any:
        """Calls the real method if the kernel has resumed by another way, such as a signal."""
        chosen = stand_in if self._runtime.suspension else method
        return chosen(*arguments, **keywords)

    def _evaluate(self, method: Any, expressions: Mapping[str, str]) -> dict[str, Any]:
        refusal = {"status": "error", "ename": "Refused", "evalue": PARKED, "traceback": [PARKED]}
        from_panel = {key: code for key, code in expressions.items() if "gpumagic._ipython.panel" in code}
        return {**dict.fromkeys(expressions, refusal), **method(from_panel)}

    def _inspect(self, name: str, *_: Any, **__: Any) -> dict[str, str]:
        text = _help(self._shell, name)
        # Without both forms, ipykernel answers that the name was not found.
        return {"text/plain": text, "text/html": f"<pre>{html.escape(text)}</pre>"}

    def _completions(self, text: str, offset: int) -> list[Any]:
        start, names = _matches(self._shell, text[:offset].rpartition("\n")[2])
        return [Completion(offset - len(start), offset, name) for name in names]

    def _complete(
        self, text: str | None = None, line_buffer: str | None = None, cursor_pos: int | None = None
    ) -> tuple[str, list[str]]:
        return _matches(self._shell, (line_buffer or text or "")[:cursor_pos])

    def _debug_answer(self, command: str) -> dict[str, Any] | None:
        """Gives the body of the answer to a request for variables, or None once the debugger can read them."""
        if not self._runtime.suspension:
            return None
        if command == "richInspectVariables":
            return {"data": {"text/plain": _NOT_READ}, "metadata": {}}
        if command == "variables":
            return {"variables": []}
        variables = []
        for name, value in list(self._shell.user_ns.items()):
            if not (name.startswith("_") or name in self._shell.user_ns_hidden):
                names = {"name": name, "evaluateName": name, "type": class_name(type(value))}
                variables.append({**names, "value": "not read while parked", "variablesReference": 0})
        return {"variables": variables}
