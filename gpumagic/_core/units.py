"""Reads and writes sizes, counts and lists as people write them."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal

from gpumagic._core.errors import BadArgument

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) *([kmgtpe]?)(i?)(b|bytes?)?", re.ASCII)
_PREFIXES = ["", *"kmgtpe"]
_SPAN = re.compile(r"(\d{1,6}(?:\.\d{0,6})?|\.\d{1,6}) *([a-z]*)[ ,]*", re.ASCII)
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def parse_size(text: str) -> int:
    """GB is a power of 1000 and GiB a power of 1024, in any letter case."""
    if not (size := _SIZE.fullmatch(text.strip().lower())) or (size[3] and not size[2]):
        raise BadArgument(f"{text[:40]!r} is not a size; write it as 2GiB, 1.5 GB or 512MiB")
    number, prefix, binary, unit = size.groups()
    if not (unit or binary):
        letter = prefix.upper() or "M"
        choices = f"{number}{letter}iB or {number}{letter}B" if prefix else f"{number}B, {number}MiB or {number}GiB"
        raise BadArgument(f"{text!r} could mean {choices}; say which")
    return int(Decimal(number) * (1024 if binary else 1000) ** _PREFIXES.index(prefix))


def parse_duration(text: str) -> float:
    """In seconds, and 0 for "off"."""
    if (words := text.strip().lower()) in ("off", "never"):
        return 0.0
    spans = _SPAN.findall(words)
    if spans == [(words, "")]:
        raise BadArgument(f"{text!r} could mean {words}s, {words}m or {words}h; say which, or say off")
    if not spans or _SPAN.sub("", words) or not all(unit in _SECONDS for _, unit in spans):
        raise BadArgument(f"{text[:40]!r} is not a time; write it as 90s, 30m, 2h or off")
    if (seconds := sum(float(number) * _SECONDS[unit] for number, unit in spans)) < 1:
        raise BadArgument(f"{text!r} is less than a second; give a longer time, or say off")
    return seconds


def format_duration(seconds: float) -> str:
    from humanize import precisedelta

    return precisedelta(round(seconds), format="%.0f")


def checked_size(size: object, name: str) -> int:
    """For an argument that takes bytes or a size."""
    if isinstance(size, str):
        return parse_size(size)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size < math.inf:
        raise BadArgument(f'{name} must be a number of bytes or a size such as "2GiB", not {size!r}')
    return int(size)


def format_size(size: int | None) -> str:
    # Imported late, to keep %load_ext quick.
    from humanize import naturalsize

    if size is None:
        return "unknown"
    return naturalsize(size, binary=True, format="%.2f" if abs(size) >= 2**30 else "%.4g")


def format_delta(delta: int) -> str:
    return f"{'-' if delta < 0 else '+'}{format_size(abs(delta))}" if delta else "±0"


def format_list(names: Sequence[str], most: int = 3) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + f" and {rest:,} more" if rest > 1 else ", ".join(names)


def format_threads(names: Sequence[str]) -> str:
    return f"the thread{'s' * (len(names) > 1)} {format_list([repr(name) for name in names])}"


def format_times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
