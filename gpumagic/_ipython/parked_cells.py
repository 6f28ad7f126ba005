"""Tells from its source whether a cell can run in a parked kernel."""

import re
import sys
from pathlib import Path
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
_HOST_TYPES = (bool, float, int, str, type(None), type(Path()))
_BARE_NAME = re.compile(r"(\w+)(\.resume)?(\(\))?\s*\Z")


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
    return not all(value is sys or type(value) in _HOST_TYPES for value in values)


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
