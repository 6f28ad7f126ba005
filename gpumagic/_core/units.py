"""Reads and writes sizes, counts and lists as people write them."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

from gpumagic._core.errors import BadArgument

LEAST_RESERVE = 64 * 2**20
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
    """Reads a size as bytes. GB is a power of 1000 and GiB a power of 1024, in any letter case."""
    if re.match(r" *\d+,\d", text[:40]):
        raise BadArgument(f"a comma in {text[:40]!r} could mark thousands or decimals; write it as 1024MiB or 1.5GB")
    size = _SIZE.fullmatch(text.strip().lower())
    # An "i" needs a prefix before it.
    if not size or (size[3] and not size[2]):
        raise BadArgument(f"{text[:40]!r} is not a size; write it as 2GiB, 1.5 GB or 512MiB")
    number, prefix, binary, unit = size.groups()
    if not (unit or binary):
        letter = prefix.upper() or "M"
        choices = f"{number}{letter}iB or {number}{letter}B" if prefix else f"{number}B, {number}MiB or {number}GiB"
        raise BadArgument(f"{text!r} could mean {choices}; say which")
    base = 1024 if binary else 1000
    return int(Decimal(number) * base ** _PREFIXES.index(prefix))


def parse_duration(text: str) -> float:
    """Reads a time as seconds, and "off" as 0."""
    words = text.strip().lower()
    if words in ("off", "never"):
        return 0.0
    spans = _SPAN.findall(words)
    if spans == [(words, "")]:
        raise BadArgument(f"{text!r} could mean {words}s, {words}m or {words}h; say which, or say off")
    if not spans or _SPAN.sub("", words) or not all(unit in _SECONDS for _, unit in spans):
        raise BadArgument(f"{text[:40]!r} is not a time; write it as 90s, 30m, 2h or off")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in spans)
    if seconds < 1:
        raise BadArgument(f"{text!r} is less than a second; give a longer time, or say off")
    return seconds


def format_duration(seconds: float) -> str:
    from humanize import precisedelta

    return precisedelta(round(seconds), format="%.0f")


def checked_size(size: object, name: str) -> int:
    """Gives the bytes for an argument that takes a number or a size, and raises `BadArgument` for anything else."""
    if isinstance(size, str):
        return parse_size(size)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size < math.inf:
        raise BadArgument(f'{name} must be a number of bytes or a size such as "2GiB", not {size!r}')
    return int(size)


def means_off(word: object) -> bool:
    return str(word).strip().lower() in ("off", "false", "no", "0")


def checked_reserve(size: object) -> int | None:
    """Gives the bytes for the size of a reserve to spill to, and None for "on" or no size."""
    if isinstance(size, str):
        size = re.sub(r"^(on|true|yes)\b", "", size.strip(), flags=re.IGNORECASE).strip()
        if size[:1].isalpha():
            raise BadArgument(f"spilling takes on, off or a size such as 8GiB, not {size!r}")
    if size is None or size is True or size == "":
        return None
    checked = checked_size(size, "size")
    if checked < LEAST_RESERVE:
        raise BadArgument(f"a reserve must be at least {format_size(LEAST_RESERVE)}, not {format_size(checked)}")
    return checked


def format_estimate(size: int) -> str:
    """Gives a size without digits that an estimate does not have."""
    return format_size(round(size / 2**20) * 2**20 if size >= 10 * 2**20 else size)


def format_size(size: int | None) -> str:
    # Imported late, to keep %load_ext quick.
    from humanize import naturalsize

    if size is None:
        return "unknown"
    return naturalsize(size, binary=True, format="%.2f" if abs(size) >= 2**30 else "%.4g")


def format_size_to_type(size: int) -> str:
    """Gives a size as one word, such as 12GiB, rounded down."""
    unit = 2**30 if size >= 4 * 2**30 else 2**26
    rounded = max(unit, size - size % unit)
    return f"{rounded >> 20}MiB" if rounded % 2**30 else f"{rounded >> 30}GiB"


def format_delta(delta: int) -> str:
    if not delta:
        return "±0"
    sign = "-" if delta < 0 else "+"
    return f"{sign}{format_size(abs(delta))}"


def format_list(names: Sequence[str], most: int = 3) -> str:
    rest = len(names) - most
    if rest > 1:
        return ", ".join(names[:most]) + f" and {rest:,} more"
    return ", ".join(names)


def format_threads(names: Sequence[str]) -> str:
    noun = "threads" if len(names) > 1 else "thread"
    quoted = [repr(name) for name in names]
    return f"the {noun} {format_list(quoted)}"


def format_times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def total_size(sizes: Iterable[int | None]) -> int | None:
    """Adds sizes up. The total is unknown if any of them is."""
    listed = list(sizes)
    return None if None in listed else sum(filter(None, listed))


def format_count(count: int, noun: str) -> str:
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"
