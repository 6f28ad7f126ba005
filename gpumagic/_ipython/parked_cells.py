"""Tells from its source whether a cell can run in a parked kernel."""

import re
import sys
from typing import Any

from IPython.core.autocall import ExitAutocall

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


def runs_while_parked(source: str, shell: Any) -> bool:
    code = _LEADING_COMMENTS.sub("", source, count=1)
    if _OUR_MAGICS.match(code):
        return True
    if call := _BARE_NAME.match(code):
        return _resumes_or_exits(call[1], bool(call[2]), shell)
    if header := _SCRIPT.match(code):
        return not _reads_variables(header[0], shell)
    lines = [line.strip() for line in re.sub(r"^(\s*[!%](?:.*\\\n)+)", _on_one_line, code, flags=re.M).splitlines()]
    return all(_NEEDS_NO_GPU.fullmatch(line) and not _reads_variables(line, shell) for line in lines)


def _on_one_line(command: re.Match[str]) -> str:
    return command[0].replace("\\\n", " ")


def _reads_variables(line: str, shell: Any) -> bool:
    """IPython evaluates {x} and $x in the line of a command, which may read an array."""
    names = re.findall(r"\w+", "" if line.startswith("#") else " ".join(_EXPANSION.findall(line)))
    values = (shell.user_ns.get(name, "") for name in names)
    return not all(value is sys or type(value) in (str, int, float) for value in values)


def _resumes_or_exits(name: str, has_attribute: bool, shell: Any) -> bool:
    """By what the name is bound to, since it may be a function of the user's that uses the GPU."""
    value, package = shell.user_ns.get(name), sys.modules["gpumagic"]
    if has_attribute:
        return value is package
    is_automagic = name in ("gpuresume", "gpumem") and name not in shell.user_ns
    return is_automagic or value is package.resume or issubclass(type(value), ExitAutocall)
