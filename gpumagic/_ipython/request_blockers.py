"""Turns away the requests that look at the user's objects outside any cell. In a parked kernel they would block."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from IPython.core.completer import Completion

from gpumagic._core.patching import replaced
from gpumagic._process.runtime import Runtime

PARKED = "This kernel is parked, and runs nothing in the background. Run a cell to resume it."
_PLAIN_NAME = re.compile(r"\s*%{0,2}\w*")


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
