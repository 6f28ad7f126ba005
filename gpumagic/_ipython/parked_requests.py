"""Decides which cells can run in a parked kernel, and turns away the other requests that would look at its objects."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from IPython.core.autocall import ExitAutocall
from IPython.core.completer import Completion

from gpumagic._core.patching import replaced
from gpumagic._process.runtime import Runtime

_LEADING_COMMENTS = re.compile(r"(?:\s*#.*\n)*\s*")
_EXPANSION = re.compile(r"\$\w+|\{.*\}")
# These see to the GPU themselves before any other line runs.
_OUR_MAGICS = re.compile(r"%%gpupark\b|%gpuresume\b(?!\?)")
_SCRIPT = re.compile(r"%%(bash|sh)\b.*")
_NEEDS_NO_GPU = re.compile(
    r"""
    | \#.*
    | !.*
    | %gpupark\b.*
    | %%?gpu\w+\?+ | \?+%%?gpu\w+
    # Code that reads a record from -o expects a GPU in it.
    | %gpumem (?!.*\s-o) (\s+why\s.* | \s(?!.*\b(watch|doctor|dask|client)\b).*)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_BARE_NAME = re.compile(r"(\w+)(\.resume)?(\(\))?\s*\Z")
PARKED = "This kernel is parked, and runs nothing in the background. Run a cell to resume it."
_PLAIN_NAME = re.compile(r"\s*%{0,2}\w*")


def runs_while_parked(source: str, shell: Any) -> bool:
    code = _LEADING_COMMENTS.sub("", source, count=1)
    if _OUR_MAGICS.match(code):
        return True
    call = _BARE_NAME.match(code)
    if call:
        return _resumes_or_exits(call[1], bool(call[2]), shell)
    header = _SCRIPT.match(code)
    if header:
        return not _reads_variables(header[0], shell)
    joined = re.sub(r"^(\s*[!%](?:.*\\\n)+)", _on_one_line, code, flags=re.M)
    lines = [line.strip() for line in joined.splitlines()]
    return all(_NEEDS_NO_GPU.fullmatch(line) and not _reads_variables(line, shell) for line in lines)


def _on_one_line(command: re.Match[str]) -> str:
    return command[0].replace("\\\n", " ")


def _reads_variables(line: str, shell: Any) -> bool:
    """Says whether the line of a command may read an array. IPython evaluates {x} and $x in it."""
    if line.startswith("#"):
        return False
    expansions = " ".join(_EXPANSION.findall(line))
    names = re.findall(r"\w+", expansions)
    values = (shell.user_ns.get(name, "") for name in names)
    return not all(value is sys or type(value) in (str, int, float) for value in values)


def _resumes_or_exits(name: str, has_attribute: bool, shell: Any) -> bool:
    """Says whether a bare name resumes or exits.

    It goes by what the name is bound to, since that may be a function of the user's that uses the GPU.
    """
    value = shell.user_ns.get(name)
    package = sys.modules["gpumagic"]
    if has_attribute:
        return value is package
    is_automagic = name in ("gpuresume", "gpumem") and name not in shell.user_ns
    return is_automagic or value is package.resume or issubclass(type(value), ExitAutocall)


class RequestBlockers:
    """The stand-ins for completion and inspection in a parked kernel.

    IPython has no hook for these requests, so its methods are shadowed for as long as the kernel is parked.
    """

    def __init__(self, shell: Any, runtime: Runtime) -> None:
        self._shell = shell
        self._runtime = runtime

    def all(self) -> list[Any]:
        completer = self._shell.Completer
        return [
            self._shadow(self._shell, "user_expressions", self._evaluate),
            self._shadow(self._shell, "object_inspect_mime", self._inspect),
            self._shadow(completer, "completions", self._completions),
            self._shadow(completer, "complete", self._complete),
        ]

    def _shadow(self, owner: Any, name: str, shield: Callable[..., Any]) -> Any:
        method = getattr(owner, name)

        def shielded(*arguments: Any, **keywords: Any) -> Any:
            if self._runtime.suspension:
                return shield(method, *arguments, **keywords)
            return method(*arguments, **keywords)

        return replaced(owner, name, shielded)

    def _evaluate(self, method: Any, expressions: Mapping[str, str]) -> dict[str, Any]:
        refusal = {"status": "error", "ename": "Refused", "evalue": PARKED, "traceback": [PARKED]}
        from_panel = {key: code for key, code in expressions.items() if "gpumagic._ipython.panel" in code}
        return {**dict.fromkeys(expressions, refusal), **method(from_panel)}

    def _inspect(self, method: Any, name: str, *_: Any, **__: Any) -> dict[str, str]:
        return {"text/plain": PARKED}

    def _names(self, line: str) -> list[str]:
        """Lists the completions of a name at the start of a line. Only these can be found without reading an object."""
        if not _PLAIN_NAME.fullmatch(line):
            return []
        magics = self._shell.magics_manager.magics
        names = list(self._shell.user_ns)
        names += [f"%{magic}" for magic in magics["line"]]
        names += [f"%%{magic}" for magic in magics["cell"]]
        start = line.lstrip()
        return sorted(name for name in names if name.startswith(start) and (start or not name.startswith("_")))

    def _completions(self, method: Any, text: str, offset: int) -> list[Any]:
        line = text[:offset].rpartition("\n")[2]
        return [Completion(offset - len(line.lstrip()), offset, name) for name in self._names(line)]

    def _complete(
        self, method: Any, text: str | None = None, line_buffer: str | None = None, cursor_pos: int | None = None
    ) -> tuple[str, list[str]]:
        line = (line_buffer or text or "")[:cursor_pos]
        return line.lstrip(), self._names(line)
